"""Refuses to train a parameter that a model gained after `prepare`, which no rank would share."""

import functools
import weakref
from collections.abc import Callable

import torch
from torch import nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from .._engine import Error


class LateParameters:
    def __init__(self, model: nn.Module, is_prepared: Callable[[torch.Tensor], bool]) -> None:
        self._model = weakref.ref(model)
        self._is_prepared = is_prepared
        self._hooked: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        self._remember(model)
        _watched().add(self)

    def _remember(self, model: nn.Module) -> None:
        self._modules = [weakref.ref(module) for module in model.modules()]
        self._members = self._current_members()

    def _current_members(self) -> list[int]:
        """Far quicker than walking the model. Prepared parameters are kept, so no id is reused."""
        return [
            id(member)
            for reference in self._modules
            if (module := reference()) is not None
            for members in (module._parameters, module._modules)
            for member in members.values()
        ]

    def _find(self) -> list[tuple[str, nn.Parameter]]:
        model = self._model()
        if model is None or self._current_members() == self._members:
            return []
        late = [
            (name, parameter)
            for name, parameter in model.named_parameters()
            if isinstance(parameter, nn.Parameter) and not self._is_prepared(parameter)
        ]
        if not late:
            self._remember(model)
        return late

    def before_forward(self) -> None:
        """Makes backward raise when it reaches a late parameter."""
        for _, parameter in self._find():
            if parameter.requires_grad and id(parameter) not in self._hooked:
                self._hooked[id(parameter)] = parameter
                parameter.register_hook(functools.partial(self._on_gradient, id(parameter)))

    def before_step(self) -> None:
        """For a program that calls the model's parts, and not the model."""
        for name, parameter in self._find():
            if parameter.grad is not None:
                raise _refusal(name)

    def before_step_of(self, optimizer: Optimizer) -> None:
        """For a late parameter that has an optimizer of its own."""
        for name, parameter in self._find():
            held = (each for group in optimizer.param_groups for each in group["params"])
            if parameter.grad is not None and any(each is parameter for each in held):
                raise _refusal(name)

    def _on_gradient(self, identity: int, _gradient: torch.Tensor) -> None:
        for name, parameter in self._find():
            if id(parameter) == identity:
                raise _refusal(name)


@functools.cache
def _watched() -> weakref.WeakSet[LateParameters]:
    """The instances that every optimizer's step checks, from the first call on."""
    watched: weakref.WeakSet[LateParameters] = weakref.WeakSet()

    def before_any_step(optimizer: Optimizer, *_: object) -> None:
        for each in [] if torch.compiler.is_compiling() else list(watched):
            each.before_step_of(optimizer)

    register_optimizer_step_pre_hook(before_any_step)
    return watched


def _refusal(name: str) -> Error:
    return Error(
        f"parameter '{name}' was added or replaced after aliquot.prepare, so the ranks would train "
        "it apart; change the model before aliquot.prepare, or prepare the new module and its "
        "optimizer by themselves"
    )
