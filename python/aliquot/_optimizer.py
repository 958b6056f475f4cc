"""Makes the user's optimizer step through the engine, while it stays the same object."""

from __future__ import annotations

import functools
import io
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from . import _engine, _probe
from ._engine import Algorithm, Error
from ._lamb import Lamb
from ._model import Prepared

# These very classes: a subclass may step in its own way.
_ALGORITHMS: dict[type[Optimizer], Algorithm] = {
    torch.optim.SGD: Algorithm.SGD,
    torch.optim.Adam: Algorithm.ADAM,
    torch.optim.AdamW: Algorithm.ADAM,
    Lamb: Algorithm.LAMB,
}
_HALVES = (torch.bfloat16, torch.float16)
_NUMBERS = ("weight_decay", "momentum", "dampening", "eps")
_FLAGS = ("decoupled_weight_decay", "maximize", "nesterov", "amsgrad")
_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def native_algorithm(optimizer: Optimizer) -> Algorithm | None:
    """None if the optimizer's own step has to run."""
    algorithm = _ALGORITHMS.get(type(optimizer))
    known = all(
        parameter.dtype in (torch.float32, *_HALVES) or not parameter.requires_grad
        for parameter in parameters_of(optimizer)
    )
    return algorithm if known or algorithm == Algorithm.LAMB else None


def _settings(group: dict[str, Any], algorithm: Algorithm | None) -> _engine.Settings:
    settings = _engine.Settings()
    if isinstance(group.get("lr"), float | int | torch.Tensor):
        settings.lr = float(group["lr"])
    if algorithm is not None:
        settings.algorithm = algorithm
        settings.lr = float(group["lr"])
        settings.beta1, settings.beta2 = map(float, group.get("betas", (0, 0)))
        for name in _NUMBERS:
            setattr(settings, name, float(group.get(name, 0)))
        for name in _FLAGS:
            setattr(settings, name, bool(group.get(name, False)))
    return settings


def describe(
    optimizer: Optimizer, algorithm: Algorithm | None, own_step: Callable[[], None]
) -> _engine.OptimizerSpec:
    groups = [
        _engine.GroupSpec(_settings(group, algorithm), list(group["params"]))
        for group in optimizer.param_groups
    ]
    name = type(optimizer).__name__
    return _engine.OptimizerSpec(name, groups, own_step if algorithm is None else None)


class _StateInEngine(dict[torch.Tensor, Any]):
    """Stands where `optimizer.state` was, so that code which reaches for it is told why not."""

    cleared = False

    def _refuse(self, *_: Any) -> NoReturn:
        raise Error(
            "this optimizer's state is divided among the ranks; use optimizer.state_dict() and "
            "optimizer.load_state_dict(), or optimizer.state.clear() to start afresh"
        )

    __getitem__ = __setitem__ = __delitem__ = __contains__ = get = pop = _refuse
    items = values = __iter__ = _refuse

    def clear(self) -> None:
        self.cleared = True


class _Sharded(Optimizer):
    """Comes before the optimizer's own class among its bases."""

    _prepared: Prepared
    _algorithm: Algorithm | None
    _habits: _probe.Habits
    _stepping: bool

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._take_changed_state()
        prepared = self._prepared
        prepared.runtime.step(self._describe(), prepared.buffers.current())
        prepared.buffers_may_differ = False
        if self._algorithm is None:
            self._count_state()
        if self._habits.clears_gradients:
            self.zero_grad(set_to_none=self._habits.clears_to_none)
        return loss

    step = Optimizer.profile_hook_step(step)
    step.hooked = True  # type: ignore[attr-defined]

    def _describe(self) -> _engine.OptimizerSpec:
        return describe(self, self._algorithm, self._own_step)

    def _own_step(self) -> None:
        # The hooks run around the whole step, where they see the whole model.
        hooks = {name: vars(self).pop(name) for name in _HOOKS}
        vars(self).update({name: OrderedDict() for name in _HOOKS}, _stepping=True)
        try:
            super().step()
        finally:
            vars(self).update(hooks, _stepping=False)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        super().zero_grad(*args, **kwargs)
        if not self._stepping:
            self._prepared.clearings += 1
            self._prepared.runtime.gradients_cleared()

    def state_dict(self) -> dict[str, Any]:
        """The plain optimizer's: whole, and in fp32. Collective with a pipeline or tensor split."""
        self._prepared.drain("optimizer.state_dict()")
        self._take_changed_state()
        return self._plain_state_dict(
            self._gather_state() if self._algorithm is None else self._read_state()
        )

    def _plain_state_dict(self, state: Any) -> dict[str, Any]:
        own, self.state = self.state, state
        try:
            return super().state_dict()
        finally:
            self.state = own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Collective. Takes the plain optimizer's, and keeps this rank's share."""
        self._prepared.drain("optimizer.load_state_dict()")
        self._load_settings(state_dict)
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        by_key = dict(zip(keys, parameters_of(self), strict=True))
        self._take_state({by_key.get(key, key): v for key, v in state_dict["state"].items()})

    def _load_settings(self, state_dict: dict[str, Any]) -> None:
        # Torch would round the state to the parameters' half precision.
        super().load_state_dict({**state_dict, "state": {}})

    def __reduce_ex__(self, _protocol: Any) -> NoReturn:
        raise Error("a prepared optimizer cannot be copied or pickled; use its state_dict()")

    def _moment_names(self) -> list[str]:
        assert self._algorithm is not None
        return _engine.moment_names(self._algorithm)

    def _read_state(self) -> Any:
        state: dict[torch.Tensor, dict[str, torch.Tensor]] = {}
        for parameter in parameters_of(self):
            step, moments = self._prepared.runtime.read_optimizer_state(parameter)
            if moments:
                count = (
                    {} if self._algorithm == Algorithm.SGD else {"step": torch.tensor(1.0 * step)}
                )
                state[parameter] = count | dict(zip(self._moment_names(), moments, strict=False))
        return state

    def _gather_state(self) -> Any:
        runtime, parameters = self._prepared.runtime, parameters_of(self)
        state = dict(self.state)
        if not self._prepared.optimizer_divided:
            return state
        own = io.BytesIO()
        torch.save(
            {i: state[p] for i, p in enumerate(parameters) if p in state and runtime.owns(p)}, own
        )
        for saved in runtime.all_gather("optimizer.state_dict()", own.getvalue()):
            entries = torch.load(io.BytesIO(saved), map_location="cpu", weights_only=False)
            state.update({parameters[index]: entry for index, entry in entries.items()})
        return state

    def _take_changed_state(self) -> None:
        """Honours `optimizer.state = ...` and `optimizer.state.clear()`."""
        if self._algorithm is None:
            return
        if not isinstance(self.state, _StateInEngine):
            self._take_state(self.state)
        elif self.state.cleared:
            self._take_state({})

    def _take_state(self, state: Any) -> None:
        if self._algorithm is None:
            # In place, as a wrapping optimizer may share the dictionary with the one inside it.
            self.state.update({key: self._own_share(key, entry) for key, entry in state.items()})
            self._count_state()
            return
        parameters, states = parameters_of(self), []
        for parameter in parameters:
            entry = state.get(parameter, {})
            moments = [entry[name] for name in self._moment_names() if entry.get(name) is not None]
            states.append((int(entry.get("step", bool(moments))), moments))
        self._prepared.runtime.write_optimizer_state(parameters, states)
        self.state = _StateInEngine()  # type: ignore[assignment]

    def _own_share(self, parameter: Any, entry: Any) -> Any:
        if not isinstance(parameter, torch.Tensor) or not isinstance(entry, dict):
            return entry
        owned = self._prepared.runtime.owns(parameter)
        share = {}
        for name, value in entry.items():
            if not isinstance(value, torch.Tensor):
                share[name] = value
            elif value.dim() == 0 and parameter.dim() > 0:
                share[name] = value.clone()
            elif owned:
                dtype = torch.float32 if value.dtype in _HALVES else value.dtype
                share[name] = value.to(parameter.device, dtype, copy=True)
        return share

    def _count_state(self) -> None:
        sizes = self._prepared.foreign_state_bytes
        sizes[id(self)] = sum(
            value.numel() * value.element_size()
            for entry in self.state.values()
            if isinstance(entry, dict)
            for value in entry.values()
            if isinstance(value, torch.Tensor)
        )
        self._prepared.runtime.count_foreign_state(sum(sizes.values()))


@functools.cache
def _sharded_class(plain: type) -> type[_Sharded]:
    return type(plain.__name__, (_Sharded, plain), {"__module__": plain.__module__})


def _follow_scheduler(optimizer: Optimizer) -> None:
    """A scheduler that was made earlier has wrapped the plain class's step, to see it called."""
    if not hasattr(vars(optimizer).get("step"), "_wrapped_by_lr_sched"):
        return
    reference = weakref.ref(optimizer)

    def step(*args: Any, **kwargs: Any) -> Any:
        alive: Any = reference()
        alive._opt_called = True
        return type(alive).step(alive, *args, **kwargs)

    vars(step)["_wrapped_by_lr_sched"] = True
    vars(optimizer)["step"] = step


def adopt(
    optimizer: Optimizer, prepared: Prepared, algorithm: Algorithm | None, habits: _probe.Habits
) -> None:
    """Collective."""
    plain: type = type(optimizer)
    optimizer.__class__ = _sharded_class(plain)
    assert isinstance(optimizer, _Sharded)
    vars(optimizer).update(
        _prepared=prepared, _algorithm=algorithm, _habits=habits, _stepping=False
    )
    for name in _HOOKS:
        vars(optimizer).setdefault(name, OrderedDict())
    _follow_scheduler(optimizer)
    optimizer._take_state(optimizer.state)
    prepared.runtime.follow_optimizer(functools.partial(_describe_if_alive, weakref.ref(optimizer)))


def _describe_if_alive(reference: weakref.ref[_Sharded]) -> _engine.OptimizerSpec:
    optimizer = reference()
    if optimizer is None:
        raise Error("update_in_backward needs the optimizer, which has been freed")
    if not isinstance(optimizer.state, _StateInEngine) or optimizer.state.cleared:
        raise Error(
            "optimizer.state was cleared or replaced, which update_in_backward would see too late; "
            "use optimizer.load_state_dict()"
        )
    return optimizer._describe()


def prepared_of(optimizer: object) -> Prepared | None:
    return optimizer._prepared if isinstance(optimizer, _Sharded) else None


def of(prepared: Prepared, optimizers: list[Optimizer]) -> list[_Sharded]:
    """The same optimizers, once they are known to be this model's."""
    own = [each for each in optimizers if isinstance(each, _Sharded) and each._prepared is prepared]
    if len(own) < len(optimizers):
        raise Error("this call needs the optimizer that was prepared with this model")
    return own
