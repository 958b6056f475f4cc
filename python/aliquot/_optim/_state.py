"""`optimizer.state` where the state is sharded or offloaded: a view of it, one entry at a time."""

from __future__ import annotations

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple, NoReturn, Protocol

import torch

from .._engine import Error
from ._objects import map_tensors
from ._state_tensor import StateTensor

Entry = dict[Any, Any]
State = dict[Any, Any]


class Like(NamedTuple):
    """Stands for a tensor in the outline of an entry."""

    meta: torch.Tensor
    on_cpu: bool


class Store(Protocol):
    """Has the entries. Its methods may be collective."""

    def parameters(self) -> list[torch.Tensor]:
        """Those that the optimizer has, or has had."""

    def is_settled(self, parameter: torch.Tensor) -> bool:
        """False for one that is new or reshaped, until the model is sharded again."""

    def outline_entries(self, parameters: list[torch.Tensor]) -> list[Entry]: ...

    def read_entry(self, parameter: torch.Tensor) -> Entry:
        """With copies of its whole tensors."""

    def write_entry(self, parameter: torch.Tensor, entry: Entry) -> bool:
        """False if `entry` is not complete; the parameter then has none."""


def _device(like: Like, parameter: torch.Tensor) -> torch.device:
    return torch.device("cpu") if like.on_cpu else parameter.device


def with_values(entry: Any) -> Any:
    """An entry as a plain dictionary of plain tensors, if it is or holds a view of the state."""
    if isinstance(entry, _EntryView):
        return entry.values_now()
    return map_tensors(torch.clone, entry, only=lambda tensor: isinstance(tensor, StateTensor))


def _refuse_outdated() -> NoReturn:
    raise Error(
        "this was taken from optimizer.state before the whole state was cleared, replaced or "
        "loaded; look it up again, or use optimizer.state_dict() to keep the old values"
    )


class _Cell:
    """Once the tensor has left the state, the cell has its last values."""

    def __init__(self, state: ShardedState, parameter: torch.Tensor, name: Any, like: Like) -> None:
        self._state, self._parameter, self._name, self._like = state, parameter, name, like
        self.detached: torch.Tensor | None = None
        self.is_outdated = False

    def read(self) -> torch.Tensor:
        if self.is_outdated:
            _refuse_outdated()
        value = self.detached
        if value is None:
            value = self._state.read(self._parameter)[self._name]
        device = _device(self._like, self._parameter)
        return torch.empty_like(self._like.meta, device=device).copy_(value)

    def write(self, whole: torch.Tensor) -> None:
        if self.detached is not None:
            self.detached.copy_(whole)
        else:
            entry = self._state.read(self._parameter)
            self._state.write(self._parameter, entry | {self._name: whole})


class _EntryView(MutableMapping[Any, Any]):
    """One parameter's entry. Once that has left the state, the view has its values."""

    def __init__(self, state: ShardedState, parameter: torch.Tensor) -> None:
        self._state, self._parameter = state, parameter
        self.detached: Entry | None = None
        self.is_outdated = False

    def _outline(self) -> Entry:
        if self.is_outdated:
            _refuse_outdated()
        return self._state.outline(self._parameter) if self.detached is None else self.detached

    def values_now(self) -> Entry:
        if self.is_outdated:
            _refuse_outdated()
        return self._state.read(self._parameter) if self.detached is None else self.detached

    def _change(self, added: Entry, removed: Any) -> None:
        old = self.values_now()
        if self.detached is None:
            kept = {name: old[name] for name in old if name in added or name not in removed}
            self._state.write(self._parameter, kept | added)
            self._state.detach_tensors(self._parameter, {n: old[n] for n in removed if n in old})
            return
        for name in removed:
            old.pop(name, None)
        old.update(added)

    def __getitem__(self, name: Any) -> Any:
        value = self._outline()[name]
        return self._state.tensor(self._parameter, name, value) if type(value) is Like else value

    def __setitem__(self, name: Any, value: Any) -> None:
        # An augmented assignment ends by putting the same tensor back.
        if self.detached is not None or not self._state.is_tensor(self._parameter, name, value):
            self._change(with_values({name: value}), [name])

    def __delitem__(self, name: Any) -> None:
        if name not in self._outline():
            raise KeyError(name)
        self._change({}, [name])

    def clear(self) -> None:
        self._change({}, list(self._outline()))

    def __iter__(self) -> Iterator[Any]:
        return iter(list(self._outline()))

    def __len__(self) -> int:
        return len(self._outline())

    def copy(self) -> Entry:
        return dict(self)

    def __reduce_ex__(self, _protocol: Any) -> Any:
        return dict, (self.values_now(),)

    def __repr__(self) -> str:
        return repr(self.values_now())


def _unless_plain(method: Callable[..., Any]) -> Any:
    @functools.wraps(method)
    def forwarding(self: ShardedState, *arguments: Any) -> Any:
        if (plain := self.dictionary_for(*arguments)) is None:
            return method(self, *arguments)
        return getattr(plain, method.__name__)(*arguments)

    return forwarding


class ShardedState(MutableMapping[Any, Any]):
    """Replaces `optimizer.state`. After `clear()` it is a plain dictionary, which the optimizer's
    next call takes. `store` gives the optimizer's driver."""

    def __init__(self, store: Callable[[], Store]) -> None:
        self._store = store
        self.replacement: State | None = None
        # Entries that the store cannot have: empty ones, and those that are being filled.
        self._incomplete: State = {}
        # The plain entries of parameters that the store cannot have yet.
        self.unsettled: State = defaultdict(dict)
        self._entries = weakref.WeakValueDictionary[int, _EntryView]()
        self._cells = weakref.WeakValueDictionary[tuple[int, Any], _Cell]()
        self._tensors = weakref.WeakValueDictionary[tuple[int, Any], StateTensor]()

    def reset(self) -> None:
        """The store has been given another state."""
        for entry in self._entries.values():
            entry.is_outdated = True
        for cell in self._cells.values():
            cell.is_outdated = True
        for views in (self._entries, self._cells, self._tensors, self._incomplete, self.unsettled):
            views.clear()
        self.replacement = None

    def require_complete(self) -> None:
        """Before the store's entries are used."""
        for entry in filter(None, self._incomplete.values()):
            raise Error(
                f"an entry of optimizer.state, with {', '.join(map(repr, entry))}, is incomplete; "
                "give it its step and all of its moments in its parameter's shape, or clear it"
            )
        self._incomplete.clear()

    def outline(self, parameter: torch.Tensor) -> Entry:
        return self._incomplete.get(parameter) or self._store().outline_entries([parameter])[0]

    def read(self, parameter: torch.Tensor) -> Entry:
        return dict(self._incomplete.get(parameter) or self._store().read_entry(parameter))

    def write(self, parameter: torch.Tensor, entry: Entry) -> None:
        is_stored = self._store().write_entry(parameter, entry)
        self._incomplete[parameter] = {} if is_stored else entry

    def tensor(self, parameter: torch.Tensor, name: Any, like: Like) -> torch.Tensor:
        key = id(parameter), name
        if (tensor := self._tensors.get(key)) is None:
            cell = self._cells.setdefault(key, _Cell(self, parameter, name, like))
            tensor = self._tensors[key] = StateTensor(cell, like.meta, _device(like, parameter))
        return tensor

    def is_tensor(self, parameter: torch.Tensor, name: Any, value: Any) -> bool:
        return value is not None and self._tensors.get((id(parameter), name)) is value

    def detach_tensors(self, parameter: torch.Tensor, values: Entry) -> None:
        for name, value in values.items():
            self._tensors.pop((id(parameter), name), None)
            if (cell := self._cells.pop((id(parameter), name), None)) is not None:
                cell.detached = value

    def _replace(self, parameter: torch.Tensor, entry: Entry) -> Entry:
        """Gives the old entry."""
        old = self.read(parameter)
        self.write(parameter, entry)
        self.detach_tensors(parameter, old)
        if (view := self._entries.pop(id(parameter), None)) is not None:
            view.detached = old
        return old

    def dictionary_for(self, key: Any = None, *_: Any) -> State | None:
        """The plain dictionary that has the key's entry, if the store does not."""
        if self.replacement is not None or not torch.is_tensor(key):
            return self.replacement
        if self._store().is_settled(key):
            return None
        if self._is_parameter(key) and self.outline(key):
            self.unsettled[key] = self._replace(key, {})
            del self._incomplete[key]
        return self.unsettled

    def _is_parameter(self, key: Any) -> bool:
        return any(key is each for each in self._store().parameters())

    def _require_parameter(self, key: Any) -> None:
        if not self._is_parameter(key):
            raise Error(
                "optimizer.state has entries only for the parameters in this optimizer's groups; "
                "add a parameter to a group first, and keep other values elsewhere"
            )

    def _keys(self) -> list[torch.Tensor]:
        parameters = self._store().parameters()
        outlines = zip(parameters, self._store().outline_entries(parameters), strict=True)
        return [each for each, outline in outlines if outline or each in self._incomplete]

    def clear(self) -> None:
        self.reset()
        self.replacement = defaultdict(dict)

    @_unless_plain
    def __getitem__(self, key: Any) -> _EntryView:
        self._require_parameter(key)
        self._incomplete.setdefault(key, {})
        return self._entries.setdefault(id(key), _EntryView(self, key))

    @_unless_plain
    def __setitem__(self, key: Any, entry: Mapping[Any, Any]) -> None:
        self._require_parameter(key)
        if not isinstance(entry, Mapping):
            raise Error(f"an entry of optimizer.state is a dict, and not a {type(entry).__name__}")
        if entry is not self._entries.get(id(key)):
            self._replace(key, dict(with_values(entry)))

    @_unless_plain
    def pop(self, key: Any, *default: Any) -> Any:
        if key not in self:
            return {}.pop(key, *default)
        old = self._replace(key, {})
        del self._incomplete[key]
        return old

    @_unless_plain
    def __delitem__(self, key: Any) -> None:
        self.pop(key)

    @_unless_plain
    def __contains__(self, key: Any) -> bool:
        return self._is_parameter(key) and (bool(self.outline(key)) or key in self._incomplete)

    @_unless_plain
    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(self._keys())

    @_unless_plain
    def __len__(self) -> int:
        return len(self._keys())

    # The base class does the next two by a lookup, which would make the entry.
    @_unless_plain
    def get(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            return default
        return self[key]

    @_unless_plain
    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    @_unless_plain
    def copy(self) -> State:
        return defaultdict(dict, self.items())

    def __or__(self, other: State) -> State:
        return dict(self.items()) | other

    def __ior__(self, other: State) -> ShardedState:
        self.update(other)
        return self

    def __reduce_ex__(self, _protocol: Any) -> NoReturn:
        raise Error("optimizer.state cannot be copied or pickled; use optimizer.state_dict()")
