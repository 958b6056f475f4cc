"""What a prepared optimizer's methods do, for an unfused optimizer whose code is unknown."""

import collections
import functools
import inspect
import itertools
import numbers
import random
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.optim import Optimizer

from .. import _engine
from .._core._attributes import replaced
from .._core._model import Prepared, has_gradient
from .._engine import Error, Materialization
from ._dataflow import DataFlow, NoCollectives, is_owned
from ._drivers import HALVES, Closure, Driver, all_gather
from ._inputs import Inputs
from ._lost_gradients import LostGradients
from ._objects import map_tensors, reachable
from ._operators import eagerly
from ._state import State
from ._traits import StepTraits, has_own_format, replaced_step
from ._unfused_call import UnfusedCall
from ._walk import is_dense, is_generator, is_shardable, parameters_of, tensors_in, walk


def _state_accessors(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    """The getter and the setter of a random generator's state."""
    if isinstance(generator, random.Random):
        return generator.getstate, generator.setstate
    if bits := getattr(generator, "bit_generator", None):
        return lambda: bits.state, functools.partial(setattr, bits, "state")
    return generator.get_state, generator.set_state


class _MaterializingContext(AbstractContextManager[Any]):
    """A context manager that a method returned. The optimizer's code runs at both of its ends."""

    def __init__(self, run: Callable[[Callable[[], Any]], Any], context: Any) -> None:
        self._run, self._context = run, context

    def __enter__(self) -> Any:
        return self._run(self._context.__enter__)

    def __exit__(self, *error: Any) -> Any:
        return self._run(lambda: self._context.__exit__(*error))


class CustomDriver(Driver):
    """Every rank runs all of the optimizer's code: on all the tensors, or traced on its own."""

    def __init__(self, optimizer: Optimizer, prepared: Prepared, traits: StepTraits) -> None:
        super().__init__(optimizer, prepared, traits)
        self._replaced_step = replaced_step(optimizer)
        self._active: UnfusedCall | None = None
        # During a step: the closure's result, if there was a closure; and then the step's own.
        self._losses: list[Any] = []
        self._result: Any = None
        self._said_crossed = False
        self.inputs = Inputs(prepared)
        self.gradients = LostGradients(prepared)

    def bind(self) -> None:
        super().bind()
        self.flow: DataFlow | None = None
        if self.traits.materialization == Materialization.TRACED:
            engine, call = self.prepared.runtime, f"a method of {self.plain.__name__}"
            self.flow = DataFlow(
                engine.owns,
                lambda p, t: engine.broadcast_from_owner(p, t, call),
                self.residence.release,
            )

    @property
    def is_running(self) -> bool:
        return self._active is not None

    def start(self) -> None:
        self._take_rank_0s()
        self._take_state_as_it_is()

    def _take_state_as_it_is(self) -> None:
        self._shard_state()
        with self.residence.paging():
            self.inputs.remember(self.optimizer)
        self.settle()

    def _take_rank_0s(self) -> None:
        """Its constructor may have drawn on this rank's weights, which are now rank 0's."""
        optimizer, names = self.optimizer, self.prepared.names
        held = [each for each in tensors_in(optimizer) if id(each.value) not in names]
        device = next((each.device for each in parameters_of(optimizer)), None)
        for tensor, _, _, parameter, _ in held:
            if tensor.dim() > 0 and tensor.device == self.traits.device != device:
                torch.utils.swap_tensors(tensor, tensor.detach().to(device))
            if parameter is not None and tensor.dtype in HALVES and tensor.dtype == parameter.dtype:
                tensor.data = tensor.float()
        leaves = list(walk(optimizer))
        fingerprint = [
            f"the optimizer's {key!r} for '{names[id(parameter)]}' is {value!r}"
            for value, _, key, parameter, _ in leaves
            if parameter is not None and isinstance(value, float)
        ]
        tensors = [("a tensor of the optimizer's", each.value.detach()) for each in held]
        self.prepared.runtime.copy_from_rank_0(tensors, fingerprint)
        if generators := [_state_accessors(value) for value, *_ in leaves if is_generator(value)]:
            states = next(all_gather(self.prepared, "prepare()", [get() for get, _ in generators]))
            for (_, restore), state in zip(generators, states, strict=True):
                restore(state)

    def leave(self) -> State:
        if self.flow is None and self.residence.is_offloaded:
            raise Error(
                f"{self.plain.__name__} runs whole and is offloaded, so its state cannot follow a "
                "change of the model; make that before aliquot.prepare"
            )
        state = self.optimizer.state
        for key in self.are_outgrown(state):
            del state[key]
        if self.flow is None:
            return {}
        fetch, held = self.flow.fetch, list(filter(torch.is_tensor, state))
        whole = {each: map_tensors(fetch, state[each], self._is_state) for each in held}
        self.settle()
        return dict(self.residence.readable(dict(state) | whole))

    def restore(self, state: State) -> None:
        if self.flow is not None:
            self.optimizer.state.clear()
            self.resume(self.plain_state_dict({}), state)
        self._take_state_as_it_is()

    def take_changed_state(self) -> None:
        """Nothing to do, as `optimizer.state` is the optimizer's own dictionary."""

    def own_state(self) -> State:
        state: State = self.optimizer.state
        return state

    def call(self, name: str, body: Callable[[], Any], arguments: Any = ()) -> Any:
        """Runs code of the optimizer's other than its step. Collective if that uses a parameter."""
        if self._active is not None:
            return body()
        result = self._run(UnfusedCall(self, name, arguments), body, watched=True)
        if isinstance(result, AbstractContextManager) and result is not self.optimizer:
            return _MaterializingContext(functools.partial(self.call, name), result)
        return result

    def step(self, closure: Closure | None) -> Any:
        if (active := self._active) is not None:
            if active.is_step:
                return self.plain.step(self.optimizer, *([closure] if closure else []))
            with replaced(self, _active=None), active.paused():
                return self.step(closure)
        with torch.enable_grad():
            losses = [] if closure is None else [closure()]
        self.prepared.follow_changes(has_gradient)
        self._losses, self._result = losses, None
        self.gradients.before_call(self.optimizer)
        try:
            self.engine_step()
            return losses[0] if losses else self._result
        finally:
            self._losses, self._result = [], None
            self.gradients.after_call()

    def own_step(self) -> None:
        active = UnfusedCall(self, "step")
        step = self._replaced_step or functools.partial(self.plain.step, self.optimizer)
        if self._losses and inspect.signature(step).parameters:
            step = functools.partial(step, self._repeat(active, self._mean(self._losses[0])))
        guard = eagerly(NoCollectives()) if self.traits.may_communicate else nullcontext()
        with self.without_hooks(), guard:
            self._result = self._run(active, step, bool(self._losses or self._replaced_step))

    def zero_grad(self, *args: Any, **kwargs: Any) -> None:
        if self._active is not None and self._active.is_step:
            self.plain.zero_grad(self.optimizer, *args, **kwargs)
            self.prepared.zero_grad_calls += 1
            return
        with self._active.paused() if self._active else nullcontext():
            super().zero_grad(*args, **kwargs)
            self.gradients.note_zero_grad()

    def state_dict(self) -> dict[str, Any]:
        if self.flow is None or self._active is not None:
            saved = dict(self.call("state_dict", lambda: self.plain.state_dict(self.optimizer)))
            return saved if self._active is not None else dict(self.residence.readable(saved))
        fetch, state = self.flow.fetch, self.optimizer.state
        held = (each for each in parameters_of(self.optimizer) if each in state)
        whole = {each: map_tensors(fetch, state[each], self._is_state) for each in held}
        self.settle()
        return dict(self.residence.readable(self.plain_state_dict({**state, **whole})))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if self.flow is not None and self._active is None:
            by_key = self.parameters_by_key(state_dict, strict=False)
            state = {
                key: self._own_copy(by_key[key], entry) if key in by_key else entry
                for key, entry in state_dict["state"].items()
            }
            state_dict = {**state_dict, "state": state}
        self._load(state_dict)
        if self._active is None:
            self._offload_given()

    def _load(self, state_dict: dict[str, Any]) -> None:
        # Torch casts the state to its parameter's dtype, which is then the master weight's.
        self.call("load_state_dict", lambda: self.plain.load_state_dict(self.optimizer, state_dict))

    def resume(self, settings: dict[str, Any], state: State) -> None:
        if self.flow is not None:
            for parameter in filter(torch.is_tensor, state):
                state[parameter] = self._own_copy(parameter, state[parameter])
        else:
            self.residence.add(t for t in reachable(state) if is_dense(t) and self._is_state(t))
        if self.plain.load_state_dict is Optimizer.load_state_dict or has_own_format(self.plain):
            # Torch would cast integer tensors to floats.
            self._load({**settings, "state": {}})
            self.optimizer.state.update(state)
        else:
            places = {id(each): index for index, each in enumerate(parameters_of(self.optimizer))}
            self._load({**settings, "state": {places.get(id(k), k): v for k, v in state.items()}})
        self._shard_state()

    def _own_copy(self, parameter: torch.Tensor, entry: Any) -> Any:
        assert self.flow is not None
        copy = self.flow.own_copy
        with self.residence.paging():
            return map_tensors(
                lambda t: copy(t, parameter) if is_shardable(t) else t.clone(),
                entry,
                self._is_state,
            )

    def _is_state(self, tensor: torch.Tensor) -> bool:
        return id(tensor) not in self.prepared.names

    def _run(self, active: UnfusedCall, body: Callable[[], Any], watched: bool) -> Any:
        try:
            with replaced(self, _active=active):
                result = active.run(body, watched)
        finally:
            # A step settles once the engine has stored its weights.
            if not active.is_step and (active.was_opened or self.residence.is_offloaded):
                self.settle()
        if self.flow is not None and self.flow.crossed and not self._said_crossed:
            self._said_crossed = True
            if torch.distributed.get_rank() == 0:
                _engine.notice(
                    f"{self.plain.__name__} now needs some whole tensors on every rank, which "
                    f"{active.call} takes more time and memory for"
                )
        return result

    def _mean(self, loss: Any) -> Any:
        """Collective. The loss of all ranks' batches, for an optimizer that steps by it."""
        is_tensor = isinstance(loss, torch.Tensor) and loss.numel() == 1
        own = loss.item() if is_tensor else loss
        losses = self.prepared.all_gather_object(own if isinstance(own, numbers.Real) else None)
        known = [each for each in losses if each is not None]
        if not known:
            return loss
        mean = sum(known) / len(known)
        return torch.full_like(loss.detach(), mean, dtype=torch.float32) if is_tensor else mean

    def _repeat(self, active: UnfusedCall, loss: Any) -> Closure:
        """Replaces the closure, which has run before the gradients were reduced."""
        calls = itertools.count()

        def closure() -> Any:
            if next(calls) or active.wrote:
                raise Error(
                    f"{self.plain.__name__} calls its closure again, or after it has changed the "
                    "weights, and the model cannot be evaluated during a step; run each pass "
                    "between the optimizer's calls, or use one that steps on gradients alone"
                )
            return loss

        return closure

    def _shard_state(self) -> None:
        if self.flow is not None:
            with self.residence.paging():
                self.flow.end(self.optimizer)
        self._offload_given()

    def _offload_given(self) -> None:
        """The state that the optimizer was made or loaded with may be the program's too, so copies
        take its place. A traced optimizer has its own already."""
        if self.flow is not None:
            self.residence.add(filter(is_owned, self.state_tensors()))
        elif self.residence.is_offloaded:
            found = tensors_in(self.optimizer)
            mentions = collections.Counter(id(each.value) for each in found)
            while found:
                tensor, container, key, parameter, _ = found.pop()
                if (
                    (parameter is not None or isinstance(key, torch.Tensor))
                    and type(tensor) is torch.Tensor
                    and is_shardable(tensor)
                    and not isinstance(container, tuple)
                    and mentions[id(tensor)] == 1
                    and not (self.residence.has(tensor) or _engine.has_views(tensor))
                ):
                    container[key] = tensor.detach().clone()
                    self.residence.add([container[key]])
        self.settle()

    def state_tensors(self) -> list[torch.Tensor]:
        held = {id(each.value): each.value for each in tensors_in(self.optimizer)}
        state = filter(self._is_state, held.values())
        return list(state if self.flow is None else filter(self.flow.has_data, state))
