"""Walks modules, and remembers which engine each prepared one belongs to."""

import contextlib
import pickle
import sys
import threading
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn
from torch.optim.optimizer import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from .. import _engine
from .._engine import Error, OptionError
from . import _quantised
from ._attributes import replaced
from ._late_parameters import LateParameters

Named = list[tuple[str, torch.Tensor]]


def plain_name(name: str) -> str:
    """A name in a state_dict, as it is when no module is wrapped by `torch.compile`."""
    return name.replace("_orig_mod.", "")


# By module: the names of the buffers that each rank keeps for itself.
local_buffers = WeakIdKeyDictionary()


def is_in_model(name: str) -> bool:
    return not name.startswith(_engine.OUTSIDE_MODEL)


def has_gradient(parameter: torch.Tensor) -> bool:
    return parameter.grad is not None


def always(_parameter: torch.Tensor) -> bool:
    return True


class Buffers:
    """The buffers that a model saves, looked up afresh each time as modules may replace them."""

    def __init__(self, model: nn.Module) -> None:
        self._holders = [
            (f"{prefix}." if prefix else "", weakref.ref(module))
            for prefix, module in model.named_modules()
            if len(module._buffers) > 0
        ]

    def current(self) -> Named:
        return [
            (prefix + name, buffer)
            for prefix, holder in self._holders
            if (module := holder()) is not None
            for name, buffer in module._buffers.items()
            if buffer is not None and name not in module._non_persistent_buffers_set
            if not (local_buffers and name in local_buffers.get(module, ()))
        ]


_left_over: list[tuple[_engine.Runtime, torch.Tensor]] = []


def _give_back(runtime: _engine.Runtime, tensor: torch.Tensor) -> None:
    if _engine.absence_of(tensor) == _engine.Absence.WEIGHT:
        runtime.give_back(tensor, tensor.detach().clone())


def give_back_left_over() -> None:
    """Frees the runtimes that were kept for the tensors that only an optimizer had."""
    while _left_over:
        # One that cannot be read, as after a failure, says so when it is used.
        with contextlib.suppress(RuntimeError):
            _give_back(*_left_over.pop())


class Prepared:
    """One model's engine. It lasts as long as any of the model's modules or optimizers."""

    def __init__(
        self,
        runtime: _engine.Runtime,
        model: nn.Module,
        parameters: Named,
        reshard: Callable[..., None],
    ) -> None:
        self.model = weakref.ref(model)
        self.optimizers: list[weakref.ref[Any]] = []
        # None while it runs. It is given what has changed, for errors.
        self.reshard: Callable[..., None] | None = reshard
        # By a parameter's id: the fused optimizer's driver whose moments the engine has for it.
        self.moment_owners: dict[int, weakref.ref[Any]] = {}
        self.track(runtime, model, parameters)
        self.optimizer_sharded = self.trained = False
        # What the option `weights` named.
        self.weights_path: bytes | None = None
        # The bytes that the process held before the model was built, if there is a budget.
        self.held_before = 0
        self.pipelined = runtime.layout()[3] > 1
        self.buffers_may_differ = False
        self.training_thread = threading.get_ident()
        self.zero_grad_calls = 0
        self.unfused_state_bytes = weakref.WeakKeyDictionary[Any, int]()
        self.stepped_by: list[weakref.ref[Any]] = []

    def track(self, runtime: _engine.Runtime, model: nn.Module, parameters: Named) -> None:
        self.runtime = runtime
        self.names = {id(parameter): name for name, parameter in reversed(parameters)}
        self.outside = [each for name, each in parameters if not is_in_model(name)]
        self.moment_owners = {k: v for k, v in self.moment_owners.items() if k in self.names}
        self.wrappers = {
            id(each): (name, wrapper, dict(wrapper.parts("")))
            for name, each in model.named_parameters()
            if _quantised.is_wrapper(each) and (wrapper := _quantised.Wrapper(each))
        }
        self.buffers = Buffers(model)
        self._late = LateParameters(model, is_prepared_parameter)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """Tensors that only an optimizer had are the program's, and outlive the model."""
        for each in () if is_finalizing() else self.outside:
            try:
                _give_back(self.runtime, each)
            except RuntimeError:  # The collector may run in another model's pass.
                _left_over.append((self.runtime, each))

    def late_parameters(self) -> list[tuple[str, nn.Parameter]]:
        """The trainable parameters that the model has gained, and no engine has."""
        return self._late.find(lambda model: setattr(self, "buffers", Buffers(model)))

    def live_optimizers(self) -> list[Any]:
        return [optimizer for each in self.optimizers if (optimizer := each()) is not None]

    def follow_changes(self, late: Callable[[torch.Tensor], bool] = lambda _: False) -> None:
        """Collective if the model has changed, which is then sharded again.

        A new parameter that no optimizer has is a change only if `late` holds of it. The program
        may yet prepare its module by itself, or never train it.
        """
        if self.reshard is not None and (change := self._change(late)) is not None:
            self.shard_again(change)

    def shard_again(self, change: str, joining: Optimizer | None = None) -> None:
        """Collective. `joining` takes the place of the optimizers that have its parameters."""
        reshard = self.reshard
        assert reshard is not None
        with replaced(self, reshard=None):
            reshard(self, change, joining)

    def _change(self, late: Callable[[torch.Tensor], bool]) -> str | None:
        for each, _ in self.runtime.reshaped():
            return f"parameter '{self.names[id(each)]}' has changed its shape"
        for name, each in self.late_parameters():
            if late(each):
                return f"parameter '{name}' was added or replaced"
        groups = (group for each in self.live_optimizers() for group in each.param_groups)
        if not all(id(each) in self.names for group in groups for each in group["params"]):
            return "the optimizer was given a new tensor"
        return None

    def is_settled(self, parameter: object) -> bool:
        """Whether the engine has it, in the shape that it has now."""
        reshaped = (each for each, _ in self.runtime.reshaped())
        return id(parameter) in self.names and not any(each is parameter for each in reshaped)

    def begin_step(self) -> Named:
        """Checks what a step needs, and returns the buffers that it broadcasts."""
        self.training_thread = threading.get_ident()
        for name, wrapper, _ in self.wrappers.values():
            if wrapper.weight.requires_grad:
                raise Error(
                    f"parameter '{name}' cannot be trained: it is a "
                    f"{type(wrapper.weight).__name__}, whose inner tensors are sharded as frozen "
                    "ones; leave its requires_grad False"
                )
        return self.buffers.current()

    def restore_parts(self) -> None:
        """Before the wrappers' parts are given to the engine, which knows them by identity."""
        for _, wrapper, parts in self.wrappers.values():
            wrapper.restore_parts(parts)

    def all_gather_object(self, value: object) -> list[Any]:
        """Collective, while an unfused optimizer has the parameters materialized."""
        return list(map(pickle.loads, self.runtime.exchange(pickle.dumps(value))))

    def step(self) -> None:
        """Steps the optimizers that `train_step` was last given."""
        for reference in self.stepped_by:
            if (optimizer := reference()) is None:
                raise Error(
                    "steps are still under way, and their optimizer has been freed; keep it"
                )
            if self.pipelined and optimizer._optimizer_step_pre_hooks:
                # A hook is to find the other stages' gradients too.
                self.runtime.show_gradients()
            optimizer.step()

    def drain(self, call: str) -> _engine.Runtime:
        """Finishes the passes that an asynchronous schedule has in flight."""
        self.runtime.drain(self.step, call)
        return self.runtime


# By id, and beside the modules rather than on them: a copy of a prepared model is a plain model.
_prepared: dict[int, Prepared] = {}


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise OptionError(f"the model is a {type(model).__name__}; it must be a torch.nn.Module")
    for name, module in model.named_modules():
        if isinstance(module, nn.DataParallel):
            raise OptionError(
                f"'{name or 'the model'}' is wrapped in DataParallel, which copies it to each "
                "device; prepare the plain module, with a process for each device"
            )
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise OptionError(f"'{name}' is lazy and has no shape yet; run the model once first")


def _before_forward(model: nn.Module, _inputs: Any) -> None:
    if torch.compiler.is_compiling() or (prepared := _prepared.get(id(model))) is None:
        return
    _engine.intercept_this_thread()
    if torch.is_grad_enabled():
        if threading.get_ident() == prepared.training_thread:
            prepared.follow_changes()
        if model.training and prepared.trained and (buffers := prepared.buffers.current()):
            prepared.runtime.back_up_buffers(buffers)
    if prepared.pipelined:
        return  # Its ranks are at different places, and share buffers when a call ends.
    if model.training:
        prepared.buffers_may_differ = True
    elif prepared.buffers_may_differ and threading.get_ident() == prepared.training_thread:
        prepared.buffers_may_differ = False
        if buffers := prepared.buffers.current():
            prepared.runtime.try_to_share_buffers(buffers)


def _cast_recurrent_input(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    """RNN modules compare dtypes in Python, before any operator could cast."""
    dtype = next(module.parameters()).dtype
    return (inputs[0].to(dtype=dtype), *inputs[1:]) if inputs else inputs


def _keep_weights_apart() -> None:
    """For `flatten_parameters`, which on a GPU would move the weights out of their shards."""


def register(model: nn.Module, prepared: Prepared, undo: contextlib.ExitStack) -> None:
    """Ties the model's modules to `prepared`, those that are not yet, until `undo` is closed."""
    is_new = _prepared.get(id(model)) is not prepared
    for module in model.modules():
        if not is_new and id(module) in _prepared:
            continue
        if module is not model and next(module.parameters(), None) is None:
            continue  # An activation may be shared with other models.
        _prepared[id(module)] = prepared
        forget = weakref.finalize(module, _prepared.pop, id(module), None)
        forget.atexit = False
        undo.callback(forget)
        if isinstance(module, nn.RNNBase):
            vars(module)["flatten_parameters"] = _keep_weights_apart
            undo.callback(vars(module).pop, "flatten_parameters")
            if next(module.parameters()).dtype.itemsize == 2:
                undo.callback(module.register_forward_pre_hook(_cast_recurrent_input).remove)
    if is_new:
        with contextlib.suppress(RuntimeError):  # A scripted module takes no hooks.
            undo.callback(model.register_forward_pre_hook(_before_forward).remove)


def all_prepared() -> list[Prepared]:
    return list(dict.fromkeys(list(_prepared.values())))


def follow_changes_of(parameters: list[torch.Tensor]) -> None:
    """Before their gradients are used: shards again each model that has one as a new parameter."""
    given = set(map(id, parameters))
    for prepared in all_prepared():
        reshaped = (each for each, _ in prepared.runtime.reshaped())
        late = (each for _, each in prepared.late_parameters() if has_gradient(each))
        if not any(id(each) in given for each in (*reshaped, *late)):
            continue
        if not prepared.trained:
            raise Error(
                "a parameter was added to a model that was prepared with no optimizer, so the "
                "ranks would train it apart; prepare the new module and its optimizer by themselves"
            )
        prepared.follow_changes(has_gradient)


def parameters_of(
    model: nn.Module, optimizers: list[Optimizer], more: Iterable[torch.Tensor] = ()
) -> Named:
    """The engine's parameters: the model's, the tensors that only optimizers have, and `more`."""
    own = _quantised.parameters_of(model)
    known = {id(each) for _, each in own} | set(map(id, model.parameters()))
    held = (each for it in optimizers for group in it.param_groups for each in group["params"])
    outside = {id(each): each for each in (*held, *more) if id(each) not in known}
    return own + [
        (f"{_engine.OUTSIDE_MODEL}{index}", each) for index, each in enumerate(outside.values())
    ]


def owner_of(parameter: torch.Tensor) -> Prepared | None:
    known = set(_prepared.values())
    return next((each for each in known if id(parameter) in each.names), None)


def is_prepared_parameter(parameter: torch.Tensor) -> bool:
    known = set(_prepared.values())
    return any(id(parameter) in each.names or id(parameter) in each.wrappers for each in known)


def is_prepared(module: nn.Module) -> bool:
    return id(module) in _prepared


def find(model: nn.Module) -> Prepared:
    """The engine of a prepared model, of a part of one, or of a wrapper around one."""
    if not isinstance(model, nn.Module):
        raise Error(f"expected a prepared model, and was given a {type(model).__name__}")
    if id(model) in _prepared:
        return _prepared[id(model)]
    found = {_prepared[id(module)] for module in model.modules() if id(module) in _prepared}
    if not found:
        raise Error(f"this {type(model).__name__} has not been through aliquot.prepare")
    if len(found) > 1:
        raise Error(f"this {type(model).__name__} holds several prepared models; pass one of them")
    return found.pop()
