"""What a prepared optimizer's methods do, for the optimizers whose code is known."""

import abc
import contextlib
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.optim import Optimizer

from .. import _engine
from .._core._attributes import replaced
from .._core._model import Prepared
from .._engine import Algorithm, Error
from ._drivers import HALVES, Driver, all_gather
from ._state import Entry, Like, ShardedState, State, Store, with_values
from ._traits import StepTraits
from ._walk import parameters_of

_CALL = "optimizer.state"


@contextlib.contextmanager
def _with_only(optimizer: Optimizer, parameters: list[torch.Tensor]) -> Iterator[None]:
    wanted = set(map(id, parameters))
    members = [(group, group["params"]) for group in optimizer.param_groups]
    try:
        for group, every in members:
            group["params"] = [each for each in every if id(each) in wanted]
        yield
    finally:
        for group, every in members:
            group["params"] = every


class _PerParameterDriver(Driver):
    """Its optimizer's state is in torch's usual form, and can be taken apart by parameter. It is
    the `Store` behind `optimizer.state`."""

    def __init__(self, optimizer: Optimizer, prepared: Prepared, traits: StepTraits) -> None:
        super().__init__(optimizer, prepared, traits)
        reference = weakref.ref(self)

        def store() -> Store:
            if (driver := reference()) is None or driver.optimizer is None:
                raise Error("the optimizer that this state belongs to has been freed")
            driver.prepared.drain(_CALL)
            return driver

        self._view = ShardedState(store)

    @abc.abstractmethod
    def outline_entries(self, parameters: list[torch.Tensor]) -> list[Entry]: ...

    @abc.abstractmethod
    def read_entry(self, parameter: torch.Tensor) -> Entry: ...

    @abc.abstractmethod
    def write_entry(self, parameter: torch.Tensor, entry: Entry) -> bool: ...

    @abc.abstractmethod
    def _store_whole(self, state: State) -> None:
        """Collective. Keeps this rank's shard of a whole state."""

    @abc.abstractmethod
    def _whole_state(self) -> State: ...

    def parameters(self) -> list[torch.Tensor]:
        present = (p for p in parameters_of(self.optimizer) if id(p) in self.prepared.names)
        self._parameters.update((id(each), each) for each in present)
        return list(self._parameters.values())

    def _take(self, state: State) -> None:
        self._store_whole({key: with_values(entry) for key, entry in state.items()})

    def _show_view(self) -> None:
        self._view.reset()
        self.optimizer.state = self._view

    def start(self) -> None:
        self.parameters()
        self._take(self.optimizer.state)

    def bind(self) -> None:
        super().bind()
        self._parameters: dict[int, torch.Tensor] = {}

    def is_settled(self, parameter: torch.Tensor) -> bool:
        return self.prepared.is_settled(parameter)

    @abc.abstractmethod
    def _carried(self, parameters: list[torch.Tensor]) -> State:
        """Collective. The entries that the engine will not move itself."""

    def leave(self) -> State:
        plain = self.optimizer.state
        if plain is self._view:
            plain = plain.unsettled if plain.replacement is None else plain.replacement
        keys = [key for key in plain if torch.is_tensor(key) and not self.is_settled(key)]
        given = {key: with_values(plain.pop(key)) for key in keys}
        for key in self.are_outgrown(given):
            del given[key]
        with _with_only(self.optimizer, list(filter(self.is_settled, self.parameters()))):
            self.take_changed_state()
        return self._carried(list(filter(self.is_settled, self.parameters()))) | given

    def load_settings(self, state_dict: dict[str, Any]) -> None:
        # Torch would round the state to the parameters' half precision.
        self.plain.load_state_dict(self.optimizer, {**state_dict, "state": {}})

    def take_changed_state(self) -> None:
        state = self.optimizer.state
        if state is not self._view:
            if state is not self.own_state():
                self._take(state)
        elif state.replacement is not None:
            self._take(state.replacement)
        else:
            state.require_complete()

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

    def _claim(self, parameters: list[torch.Tensor]) -> None:
        """The engine has one place for a parameter's moments, which another may have filled."""
        owners, own = self.prepared.moment_owners, weakref.ref(self)
        for each in [p for p in parameters if owners.setdefault(id(p), own) is not own]:
            other = owners[id(each)]()
            if self.prepared.runtime.fused_progress([each])[0][1]:
                if other is not None and other.optimizer is not None:
                    raise Error(
                        f"another optimizer has moments for '{self.prepared.names[id(each)]}', "
                        "and there is a place for only one's; pop its entry of that one's `state`"
                    )
                self.prepared.runtime.write_optimizer_state([each], [(0, [])])
            if other is not None:
                other._parameters.pop(id(each), None)
            owners[id(each)] = own

    def take_changed_state(self) -> None:
        self._claim([p for p in parameters_of(self.optimizer) if id(p) in self.prepared.names])
        super().take_changed_state()

    def own_state(self) -> State:
        return {}

    def resume(self, settings: dict[str, Any], state: State) -> None:
        loaded = map(id, parameters_of(self.optimizer))
        self.prepared.moment_owners.update(dict.fromkeys(loaded, weakref.ref(self)))
        self.load_settings(settings)
        self._show_view()

    def _carried(self, parameters: list[torch.Tensor]) -> State:
        return {}

    def restore(self, state: State) -> None:
        self._show_view()
        for parameter, entry in state.items():
            self._view.write(parameter, entry)

    def _entry(self, step: Any, moments: list[Any]) -> Entry:
        count = {"step": step} if moments and self.traits.algorithm != Algorithm.SGD else {}
        return count | dict(zip(self._moment_names(), moments, strict=False))

    def _for_engine(self, entry: Entry) -> tuple[int, list[torch.Tensor]]:
        moments = [entry[name] for name in self._moment_names() if entry.get(name) is not None]
        return int(entry.get("step", bool(moments))), moments

    def _read_on_cpu(self, parameter: torch.Tensor) -> Entry:
        self._claim([parameter])
        step, moments = self.prepared.runtime.read_optimizer_state(parameter)
        return self._entry(torch.tensor(1.0 * step), moments)

    def _whole_state(self) -> State:
        return {p: entry for p in parameters_of(self.optimizer) if (entry := self._read_on_cpu(p))}

    def _store_whole(self, state: State) -> None:
        parameters = parameters_of(self.optimizer)
        self._claim(parameters)
        states = [self._for_engine(state.get(each, {})) for each in parameters]
        self.prepared.runtime.write_optimizer_state(parameters, states)
        self._show_view()

    def outline_entries(self, parameters: list[torch.Tensor]) -> list[Entry]:
        def like(parameter: torch.Tensor) -> Like:
            dtype = torch.float32 if parameter.dtype in HALVES else parameter.dtype
            return Like(torch.empty(parameter.shape, dtype=dtype, device="meta"), False)

        self._claim(parameters)
        step = Like(torch.empty((), device="meta"), True)
        progress = zip(parameters, self.prepared.runtime.fused_progress(parameters), strict=True)
        return [self._entry(step, [like(p)] * moments) for p, (_, moments) in progress]

    def read_entry(self, parameter: torch.Tensor) -> Entry:
        entry = self._read_on_cpu(parameter).items()
        return {name: t if name == "step" else t.to(parameter.device) for name, t in entry}

    def write_entry(self, parameter: torch.Tensor, entry: Entry) -> bool:
        known = list(self._entry(0, self._moment_names()))
        if unknown := [name for name in entry if name not in known]:
            raise Error(
                f"the state of {self.plain.__name__} is held by the engine, which has "
                f"{', '.join(map(repr, known))} and no place for {unknown[0]!r}; keep it elsewhere"
            )
        # Only amsgrad has a third moment.
        complete = all(entry.get(name) is not None for name in known[:3])
        # A program may pad the moments first, and then the parameter.
        complete = complete and all(t.shape == parameter.shape for t in self._for_engine(entry)[1])
        stored = self._for_engine(entry if complete else {})
        self._claim([parameter])
        self.prepared.runtime.write_optimizer_state([parameter], [stored])
        return complete or all(value is None for value in entry.values())


def _tensors_of(entries: Iterable[Any]) -> list[torch.Tensor]:
    values = (value for entry in entries if isinstance(entry, dict) for value in entry.values())
    return [each for each in values if isinstance(each, torch.Tensor)]


class OwnedDriver(_PerParameterDriver):
    """An unfused optimizer whose step sees, on each rank, the gradients that the rank owns."""

    _shard: State
    _stepping = False

    @property
    def is_running(self) -> bool:
        return self._stepping

    def own_state(self) -> State:
        return self._shard

    def resume(self, settings: dict[str, Any], state: State) -> None:
        self.load_settings(settings)
        self._keep({key: entry for key, entry in state.items() if self._is_kept(key)})

    def restore(self, state: State) -> None:
        self._store_whole(state)

    def _is_kept(self, key: Any) -> bool:
        return not isinstance(key, torch.Tensor) or self.prepared.runtime.owns(key)

    def _keep(self, state: State) -> None:
        self._shard = defaultdict(dict, state)
        self.residence.add(_tensors_of(self._shard.values()))
        if self.prepared.optimizer_sharded or self.residence.is_offloaded:
            self._show_view()
        else:
            self.optimizer.state = self._shard
        self.settle()

    def state_tensors(self) -> list[torch.Tensor]:
        return _tensors_of(self._shard.values())

    def own_step(self) -> None:
        # Torch's wrapper would call the global hooks again, for every batch.
        step: Any = self.plain.step
        step = step.__wrapped__ if getattr(step, "hooked", False) else step
        stepped = [each for each in parameters_of(self.optimizer) if each.grad is not None]
        with replaced(self.optimizer, state=self._shard), replaced(self, _stepping=True):
            for batch in self.residence.batches(stepped):
                gradients: list[Any] = [each.grad for each in batch]
                self.residence.use(gradients, batch + _tensors_of(map(self._shard.get, batch)))
                with _with_only(self.optimizer, batch):
                    step(self.optimizer)
                self.residence.add(_tensors_of(map(self._shard.get, batch)))

    def _from_owners(self, call: str, parameters: list[torch.Tensor], give: Any) -> list[Entry]:
        """Collective if the state is sharded. What `give` makes of each parameter's entry."""
        own = {i: give(self._shard[p]) for i, p in enumerate(parameters) if p in self._shard}
        if self.prepared.optimizer_sharded:
            for entries in all_gather(self.prepared, call, dict(own), in_step_group=True):
                own.update(entries)
        return [own.get(index, {}) for index in range(len(parameters))]

    def _call_for(self, parameters: list[torch.Tensor]) -> str:
        one = len(parameters) == 1
        return f"{_CALL} for '{self.prepared.names[id(parameters[0])]}'" if one else _CALL

    def outline_entries(self, parameters: list[torch.Tensor]) -> list[Entry]:
        def like(value: Any) -> Any:
            if not isinstance(value, torch.Tensor):
                return value
            meta = torch.empty_like(value, device="meta")
            return Like(meta, value.is_cpu)

        def outline(entry: Entry) -> Entry:
            return {name: like(value) for name, value in entry.items()}

        return self._from_owners(f"the keys of {self._call_for(parameters)}", parameters, outline)

    def read_entry(self, parameter: torch.Tensor) -> Entry:
        (entry,) = self._from_owners(
            self._call_for([parameter]), [parameter], self.residence.readable
        )
        copy: Entry = self._own_part(parameter, entry)
        return copy

    def write_entry(self, parameter: torch.Tensor, entry: Entry) -> bool:
        if self._is_kept(parameter):
            self._shard[parameter] = self._own_part(parameter, entry)
            self.residence.add(_tensors_of([self._shard[parameter]]))
            self.settle()
        return True

    def _whole_state(self) -> State:
        return self._carried(parameters_of(self.optimizer))

    def _carried(self, parameters: list[torch.Tensor]) -> State:
        entries = self._from_owners("optimizer.state_dict()", parameters, self.residence.readable)
        others = {k: v for k, v in self._shard.items() if not isinstance(k, torch.Tensor)}
        return {p: entry for p, entry in zip(parameters, entries, strict=True) if entry} | others

    def _store_whole(self, state: State) -> None:
        with self.residence.paging():
            own = {k: self._own_part(k, entry) for k, entry in state.items() if self._is_kept(k)}
        self._keep(own)

    def _own_part(self, parameter: Any, entry: Any) -> Any:
        """A copy of the entry, in fp32 and on the devices that the optimizer expects."""
        if not isinstance(parameter, torch.Tensor) or not isinstance(entry, dict):
            return entry
        part = {}
        for name, value in entry.items():
            if not isinstance(value, torch.Tensor):
                part[name] = value
            elif value.dim() == 0 and (parameter.dim() > 0 or name == "step"):
                part[name] = value.clone()
            else:
                dtype = torch.float32 if value.dtype in HALVES else value.dtype
                part[name] = value.to(parameter.device, dtype, copy=True)
        return part
