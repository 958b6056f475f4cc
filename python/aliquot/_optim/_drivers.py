"""What a prepared optimizer's methods do, for the optimizers whose code is known."""

from __future__ import annotations

import abc
import contextlib
import io
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator, MutableMapping
from typing import Any, NoReturn

import torch
from torch.optim import Optimizer

from .. import _engine
from .._core._attributes import replaced
from .._core._model import Prepared
from .._engine import Algorithm, Error
from ._traits import StepTraits
from ._walk import parameters_of

HALVES = (torch.bfloat16, torch.float16)
STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_SCALARS = ("weight_decay", "momentum", "dampening", "eps")
_FLAGS = ("decoupled_weight_decay", "maximize", "nesterov", "amsgrad")

Closure = Callable[[], Any]
State = dict[Any, Any]


def _settings(group: dict[str, Any], algorithm: Algorithm | None) -> _engine.Settings:
    settings = _engine.Settings()
    if algorithm is not None or isinstance(group.get("lr"), float | int | torch.Tensor):
        settings.lr = float(group["lr"])
    if algorithm is not None:
        settings.algorithm = algorithm
        settings.beta1, settings.beta2 = map(float, group.get("betas", (0, 0)))
        for name in _SCALARS:
            setattr(settings, name, float(group.get(name, 0)))
        for name in _FLAGS:
            setattr(settings, name, bool(group.get(name, False)))
    return settings


def describe(
    optimizer: Optimizer, traits: StepTraits, own_step: Callable[[], None]
) -> _engine.OptimizerSpec:
    groups = [
        _engine.GroupSpec(_settings(group, traits.algorithm), list(group["params"]))
        for group in optimizer.param_groups
    ]
    name = type(optimizer).__name__
    spec = _engine.OptimizerSpec(name, groups, own_step if traits.algorithm is None else None)
    spec.materialization, spec.why_whole = traits.materialization, traits.why_whole
    return spec


def _forwarded(name: str) -> Any:
    return lambda self, *arguments: getattr(self._plain(), name)(*arguments)


class ShardedState(MutableMapping[Any, Any]):
    """Replaces `optimizer.state`. Every use raises, until `clear()` makes it a plain
    dictionary, which the optimizer's next call shards."""

    replacement: State | None = None

    def _plain(self) -> State:
        if self.replacement is None:
            raise Error(
                "this optimizer's state is sharded over the ranks; use optimizer.state_dict() and "
                "optimizer.load_state_dict(), or optimizer.state.clear() to start afresh. If this "
                "is a `step` that was taken before aliquot.prepare, call optimizer.step() itself"
            )
        return self.replacement

    def clear(self) -> None:
        self.replacement = defaultdict(dict)

    __getitem__ = _forwarded("__getitem__")
    __setitem__ = _forwarded("__setitem__")
    __delitem__ = _forwarded("__delitem__")
    __iter__ = _forwarded("__iter__")
    __len__ = _forwarded("__len__")
    copy = _forwarded("copy")
    # The base class does the next four by a lookup, which would make the entry.
    __contains__ = _forwarded("__contains__")
    get = _forwarded("get")
    pop = _forwarded("pop")
    setdefault = _forwarded("setdefault")

    def __or__(self, other: State) -> State:
        return self._plain() | other

    def __ior__(self, other: State) -> ShardedState:
        self._plain().update(other)
        return self

    def __reduce_ex__(self, _protocol: Any) -> NoReturn:
        raise Error("optimizer.state cannot be copied or pickled; use optimizer.state_dict()")


class Driver(abc.ABC):
    """Implements a prepared optimizer's methods. `plain` is the class that it had before."""

    def __init__(self, optimizer: Optimizer, prepared: Prepared, traits: StepTraits) -> None:
        self._optimizer = weakref.ref(optimizer)
        self.prepared, self.traits = prepared, traits
        self.plain = type(optimizer)

    @property
    def optimizer(self) -> Any:
        return self._optimizer()

    @abc.abstractmethod
    def start(self) -> None:
        """Collective. Takes the state that the optimizer had before `prepare`."""

    @abc.abstractmethod
    def state_dict(self) -> dict[str, Any]: ...

    @abc.abstractmethod
    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...

    @abc.abstractmethod
    def take_changed_state(self) -> None:
        """Honours `optimizer.state = ...` and `optimizer.state.clear()`."""

    @abc.abstractmethod
    def own_state(self) -> State:
        """For a checkpoint: what this rank has of the state that the engine does not hold."""

    @abc.abstractmethod
    def resume(self, settings: dict[str, Any], state: State) -> None:
        """Collective. `settings` is a state_dict without `state`, which is whole at its owners."""

    def describe(self) -> _engine.OptimizerSpec:
        return describe(self.optimizer, self.traits, self.own_step)

    def step(self, closure: Closure | None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self.take_changed_state()
        self.engine_step()
        return loss

    def engine_step(self) -> None:
        self.prepared.runtime.step(self.describe(), self.prepared.begin_step())
        self.prepared.buffers_may_differ = False

    def own_step(self) -> None:
        """The unfused step, which the engine calls with the parameters materialized."""
        with self.without_hooks():
            self.plain.step(self.optimizer)

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.plain.zero_grad(self.optimizer, *args, **kwargs)
        self.prepared.zero_grad_calls += 1
        self.prepared.runtime.gradients_cleared()

    def plain_state_dict(self, state: State) -> dict[str, Any]:
        with replaced(self.optimizer, state=state):
            return self.plain.state_dict(self.optimizer)

    def parameters_by_key(self, state_dict: dict[str, Any], strict: bool) -> dict[Any, Any]:
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        return dict(zip(keys, parameters_of(self.optimizer), strict=strict))

    def count_state(self, tensors: Iterable[torch.Tensor]) -> None:
        sizes = self.prepared.unfused_state_bytes
        sizes[id(self)] = sum(each.numel() * each.itemsize for each in tensors)
        self.prepared.runtime.count_unfused_state(sum(sizes.values()))

    @contextlib.contextmanager
    def without_hooks(self) -> Iterator[None]:
        """The step's hooks run around the engine's step, where they see the whole model."""
        members = vars(self.optimizer)
        hooks = {name: members[name] for name in STEP_HOOKS}
        members.update({name: OrderedDict() for name in STEP_HOOKS})
        try:
            yield
        finally:
            members.update(hooks)


class _PerParameterDriver(Driver):
    """Its optimizer's state is in torch's usual form, and can be taken apart by parameter."""

    @abc.abstractmethod
    def _take(self, state: State) -> None:
        """Collective. Keeps this rank's shard of a whole state."""

    @abc.abstractmethod
    def _whole_state(self) -> State: ...

    def start(self) -> None:
        self._take(self.optimizer.state)

    def load_settings(self, state_dict: dict[str, Any]) -> None:
        # Torch would round the state to the parameters' half precision.
        self.plain.load_state_dict(self.optimizer, {**state_dict, "state": {}})

    def take_changed_state(self) -> None:
        state = self.optimizer.state
        if isinstance(state, ShardedState):
            if state.replacement is not None:
                self._take(state.replacement)
        elif state is not self.own_state():
            self._take(state)

    def state_dict(self) -> dict[str, Any]:
        self.take_changed_state()
        return self.plain_state_dict(self._whole_state())

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.load_settings(state_dict)
        by_key = self.parameters_by_key(state_dict, strict=True)
        self._take({by_key.get(key, key): entry for key, entry in state_dict["state"].items()})


class FusedDriver(_PerParameterDriver):
    """The engine's fused kernels do the update, and the engine holds the state."""

    def _moment_names(self) -> list[str]:
        assert self.traits.algorithm is not None
        return _engine.moment_names(self.traits.algorithm)

    def own_state(self) -> State:
        return {}

    def resume(self, settings: dict[str, Any], state: State) -> None:
        self.load_settings(settings)
        self.optimizer.state = ShardedState()

    def _whole_state(self) -> State:
        state, names = {}, self._moment_names()
        for parameter in parameters_of(self.optimizer):
            step, moments = self.prepared.runtime.read_optimizer_state(parameter)
            if moments:
                sgd = self.traits.algorithm == Algorithm.SGD
                count = {} if sgd else {"step": torch.tensor(1.0 * step)}
                state[parameter] = count | dict(zip(names, moments, strict=False))
        return state

    def _take(self, state: State) -> None:
        parameters, names, states = parameters_of(self.optimizer), self._moment_names(), []
        for parameter in parameters:
            entry = state.get(parameter, {})
            moments = [entry[name] for name in names if entry.get(name) is not None]
            states.append((int(entry.get("step", bool(moments))), moments))
        self.prepared.runtime.write_optimizer_state(parameters, states)
        self.optimizer.state = ShardedState()


class OwnedDriver(_PerParameterDriver):
    """An unfused optimizer whose step sees, on each rank, the gradients that the rank owns."""

    _shard: State

    def own_state(self) -> State:
        return self._shard

    def resume(self, settings: dict[str, Any], state: State) -> None:
        self.load_settings(settings)
        self._keep(state)

    def _keep(self, state: State) -> None:
        self._shard = defaultdict(dict, state)
        self.optimizer.state = ShardedState() if self.prepared.optimizer_sharded else self._shard
        self._count()

    def own_step(self) -> None:
        with replaced(self.optimizer, state=self._shard):
            super().own_step()
        self._count()

    def _count(self) -> None:
        entries = (entry for entry in self._shard.values() if isinstance(entry, dict))
        values = (value for entry in entries for value in entry.values())
        self.count_state(each for each in values if isinstance(each, torch.Tensor))

    def _whole_state(self) -> State:
        runtime, parameters = self.prepared.runtime, parameters_of(self.optimizer)
        state = dict(self._shard)
        if not self.prepared.optimizer_sharded:
            return state
        own = {i: state[p] for i, p in enumerate(parameters) if p in state and runtime.owns(p)}
        for entries in all_gather(self.prepared, "optimizer.state_dict()", own, in_step_group=True):
            state.update({parameters[index]: entry for index, entry in entries.items()})
        return state

    def _take(self, state: State) -> None:
        self._keep({key: self._own_part(key, entry) for key, entry in state.items()})

    def _own_part(self, parameter: Any, entry: Any) -> Any:
        if not isinstance(parameter, torch.Tensor) or not isinstance(entry, dict):
            return entry
        owned = self.prepared.runtime.owns(parameter)
        part = {}
        for name, value in entry.items():
            if not isinstance(value, torch.Tensor):
                part[name] = value
            elif value.dim() == 0 and parameter.dim() > 0:
                part[name] = value.clone()
            elif owned:
                dtype = torch.float32 if value.dtype in HALVES else value.dtype
                part[name] = value.to(parameter.device, dtype, copy=True)
        return part


def all_gather(
    prepared: Prepared, call: str, value: Any, in_step_group: bool = False
) -> Iterator[Any]:
    """Collective. Every rank's `value`, with its tensors on the CPU unless they are meta."""
    own = io.BytesIO()
    torch.save(value, own)
    for saved in prepared.runtime.all_gather(call, own.getvalue(), in_step_group):
        yield torch.load(io.BytesIO(saved), lambda storage, _: storage, weights_only=False)
