"""What a prepared optimizer's methods do, whichever way it is run."""

from __future__ import annotations

import abc
import contextlib
import functools
import io
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from .. import _engine
from .._core._attributes import replaced
from .._core._model import Prepared, has_gradient
from .._engine import Algorithm, Error
from ._objects import reachable
from ._residence import Offloaded, Residence
from ._state import ShardedState, State
from ._traits import StepTraits
from ._walk import parameters_of

HALVES = (torch.bfloat16, torch.float16)
STEP_HOOKS = ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_SCALARS = ("weight_decay", "momentum", "dampening", "eps")
_FLAGS = ("decoupled_weight_decay", "maximize", "nesterov", "amsgrad")

Closure = Callable[[], Any]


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
    spec.paging = traits.paging
    return spec


class Driver(abc.ABC):
    """Implements a prepared optimizer's methods. `plain` is the class that it had before."""

    def __init__(self, optimizer: Optimizer, prepared: Prepared, traits: StepTraits) -> None:
        self._optimizer = weakref.ref(optimizer)
        self.prepared, self.traits = prepared, traits
        self.plain = type(optimizer)
        self.bind()

    def bind(self) -> None:
        """Takes what it keeps of the model's present runtime."""
        pager = self.prepared.runtime.pager()
        self.residence = Residence() if pager is None else Offloaded(pager, self.traits.paging)

    @property
    def optimizer(self) -> Any:
        return self._optimizer()

    @property
    def is_running(self) -> bool:
        """Whether the optimizer's own code is running, which may step optimizers of its own."""
        return False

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
        """Collective. `settings` is a state_dict without `state`, which is whole at its
        owners. A traced optimizer's has meta tensors elsewhere."""

    @abc.abstractmethod
    def leave(self) -> State:
        """Collective, before the model is sharded again. The whole state, but for what stays where
        it is or is moved by the engine, and for entries that `are_outgrown`."""

    def are_outgrown(self, state: State) -> list[Any]:
        """The keys of reshaped parameters whose entries still have a tensor of the old shape."""
        return [
            parameter
            for parameter, shape in self.prepared.runtime.reshaped()
            for values in [reachable(state.get(parameter))]
            if any(torch.is_tensor(each) and list(each.shape) == shape for each in values)
        ]

    @abc.abstractmethod
    def restore(self, state: State) -> None:
        """Collective. Takes what `leave` gave."""

    def rejoin(self, state: State) -> None:
        """Collective, once the model has its new runtime."""
        self.bind()
        names = self.prepared.names
        self.restore({k: v for k, v in state.items() if not torch.is_tensor(k) or id(k) in names})
        self.tell_engine()

    def tell_engine(self) -> None:
        """For the optimizer in backward, which reads its settings."""
        self.prepared.runtime.follow_optimizer(
            functools.partial(_describe_if_alive, self._optimizer)
        )

    def describe(self) -> _engine.OptimizerSpec:
        return describe(self.optimizer, self.traits, self.own_step)

    def step(self, closure: Closure | None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        self.prepared.follow_changes(has_gradient)
        self.take_changed_state()
        self.engine_step()
        return loss

    def engine_step(self) -> None:
        try:
            self.prepared.runtime.step(self.describe(), self.prepared.begin_step())
        finally:
            self.settle()
        self.prepared.buffers_may_differ = False

    def own_step(self) -> None:
        """The unfused step, which the engine calls with the parameters materialized."""
        raise NotImplementedError

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        self.prepared.runtime.before_clearing_gradients()
        self.plain.zero_grad(self.optimizer, *args, **kwargs)
        self.prepared.zero_grad_calls += 1
        self.prepared.runtime.gradients_cleared()

    def plain_state_dict(self, state: State) -> dict[str, Any]:
        with replaced(self.optimizer, state=state):
            return self.plain.state_dict(self.optimizer)

    def parameters_by_key(self, state_dict: dict[str, Any], strict: bool) -> dict[Any, Any]:
        keys = [key for group in state_dict["param_groups"] for key in group["params"]]
        return dict(zip(keys, parameters_of(self.optimizer), strict=strict))

    def state_tensors(self) -> list[torch.Tensor]:
        """The tensors of the state that this rank has, and the engine's shards do not."""
        return []

    def settle(self) -> None:
        """After a change to an unfused optimizer's state: offloads it, or counts it."""
        if self.traits.algorithm is not None:
            return
        tensors = self.state_tensors()
        self.residence.settle(tensors)
        sizes = self.prepared.unfused_state_bytes
        here = (each for each in tensors if not self.residence.has(each))
        sizes[self] = sum(each.numel() * each.itemsize for each in here)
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


def _describe_if_alive(reference: weakref.ref[Any]) -> _engine.OptimizerSpec:
    if (optimizer := reference()) is None:
        raise Error("update_in_backward needs the optimizer, which has been freed")
    if not isinstance(optimizer.state, ShardedState) or optimizer.state.replacement is not None:
        raise Error(
            "optimizer.state was cleared or replaced, which update_in_backward would see too late; "
            "use optimizer.load_state_dict()"
        )
    optimizer.state.require_complete()
    driver: Driver = optimizer._driver
    return driver.describe()


def all_gather(
    prepared: Prepared, call: str, value: Any, in_step_group: bool = False
) -> Iterator[Any]:
    """Collective. Every rank's `value`, with its tensors on the CPU unless they are meta."""
    own = io.BytesIO()
    torch.save(value, own)
    for saved in prepared.runtime.all_gather(call, own.getvalue(), in_step_group):
        yield torch.load(io.BytesIO(saved), lambda storage, _: storage, weights_only=False)
