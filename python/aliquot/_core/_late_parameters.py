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
        named = (each for each in model.named_parameters() if isinstance(each[1], nn.Parameter))
        late = [(name, parameter) for name, parameter in named if not self._is_prepared(parameter)]
        if not late:
            self._remember(model)
        return late

    def before_forward(self) -> None:
        """Makes backward raise when it reaches a late parameter."""
        for _, parameter in self._find():
            if parameter.requires_grad and id(parameter) not in self._hooked:
                self._hooked[id(parameter)] = parameter
                parameter.register_hook(functools.partial(self._on_gradient, id(parameter)))

    def refuse(self, is_trained: Callable[[torch.Tensor], bool]) -> None:
        """Raises for the first late parameter of which `is_trained` holds."""
        for name, parameter in self._find():
            if is_trained(parameter):
                raise Error(
                    f"parameter '{name}' was added or replaced after aliquot.prepare, so the ranks "
                    "would train it apart; change the model before aliquot.prepare, or prepare "
                    "the new module and its optimizer by themselves"
                )

    def _on_gradient(self, identity: int, _gradient: torch.Tensor) -> None:
        self.refuse(lambda late: id(late) == identity)


@functools.cache
def _watched() -> weakref.WeakSet[LateParameters]:
    """Every optimizer's step checks these, as a late parameter may have an optimizer of its own."""
    watched: weakref.WeakSet[LateParameters] = weakref.WeakSet()

    def before_any_step(optimizer: Optimizer, *_: object) -> None:
        def steps(late: torch.Tensor) -> bool:
            held = (each for group in optimizer.param_groups for each in group["params"])
            return late.grad is not None and any(each is late for each in held)

        for each in [] if torch.compiler.is_compiling() else list(watched):
            each.refuse(steps)

    register_optimizer_step_pre_hook(before_any_step)
    return watched
