"""A tensor of `optimizer.state` whose values are in the shards, on another rank or offloaded.

It holds no values, so it is never out of date. Each use reads the whole tensor, and stores it again
if the use wrote to it.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NoReturn, Protocol

import torch
from torch.utils._pytree import tree_map_only

from .._engine import Error
from ._operators import METADATA, name_of
from ._walk import storage_of

_POINTERS = frozenset({"data_ptr", "untyped_storage", "storage", "__dlpack__", "share_memory_"})


class Cell(Protocol):
    """One tensor of one parameter's state."""

    def read(self) -> torch.Tensor: ...

    def write(self, whole: torch.Tensor) -> None: ...


def _refuse(use: str) -> NoReturn:
    raise Error(
        f"{use} cannot be used on a tensor of optimizer.state, which has no memory of its own; "
        "work on its clone(), and assign that to its place in the state"
    )


def _geometry(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset()


class StateTensor(torch.Tensor):
    """A view of `cell`'s tensor, with the geometry and dtype of `like`."""

    cell: Cell

    def __new__(cls, cell: Cell, like: torch.Tensor, device: torch.device) -> StateTensor:
        shape, strides, offset = _geometry(like)
        self: StateTensor = torch.Tensor._make_wrapper_subclass(
            cls, shape, strides, offset, dtype=like.dtype, device=device
        )
        self.cell = cell
        return self

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter(self.unbind())

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return self.clone()

    @classmethod
    def __torch_dispatch__(cls, op: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        _refuse(f"{op}, called from compiled code,")

    # Above the dispatcher, as the engine cannot be called from inside an operator on a weight.
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name in METADATA or name in ("dtype", "storage_offset", "is_contiguous", "element_size"):
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs)
        if name in _POINTERS:
            _refuse(f"{name}()")
        if name == "data" and func.__name__ == "__set__":
            if not isinstance(args[0], cls):
                return func(args[0], args[1].clone())
            if args[0].shape != args[1].shape:
                _refuse("an assignment of another shape to .data")
            args[0].copy_(args[1])
            return None
        use = _Use(name)
        real_args, real_kwargs = tree_map_only(cls, use.fetch, (args, kwargs))
        if not use.wholes:
            _refuse(f"{name}, which is given it inside another object,")
        result = func(*real_args, **real_kwargs)
        use.store()
        if name in ("numpy", "__array__"):
            result.flags.writeable = False
        return result if name == "__reduce_ex__" else tree_map_only(torch.Tensor, use.wrap, result)


class _Use:
    """The whole tensors that one call works on."""

    def __init__(self, name: str) -> None:
        self._name = name
        # By cell, with their versions before the call.
        self.wholes: dict[Cell, tuple[torch.Tensor, int]] = {}
        self._views: list[tuple[StateTensor, torch.Tensor]] = []

    def fetch(self, tensor: StateTensor) -> torch.Tensor:
        # An inference tensor has no version.
        with torch.inference_mode(False):
            if tensor.cell not in self.wholes:
                whole = tensor.cell.read()
                self.wholes[tensor.cell] = whole, whole._version
            view = self.wholes[tensor.cell][0].as_strided(*_geometry(tensor))
        self._views.append((tensor, view))
        return view

    def store(self) -> None:
        for tensor, view in self._views:
            moved = storage_of(view) != storage_of(self.wholes[tensor.cell][0])
            if moved or _geometry(view) != _geometry(tensor):
                _refuse(f"{self._name}()")
        for cell, (whole, version) in self.wholes.items():
            if whole._version != version:
                cell.write(whole.detach())

    def wrap(self, result: torch.Tensor) -> torch.Tensor:
        """A view of a whole tensor must write through too."""
        for tensor, view in self._views:
            if result is view:
                return tensor
        for cell, (whole, _) in self.wholes.items():
            if whole.numel() > 0 and storage_of(result) == storage_of(whole):
                if result.dtype != whole.dtype:
                    _refuse("a view of another dtype")
                return StateTensor(cell, result, whole.device)
        return result
