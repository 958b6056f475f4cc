"""Where an unfused optimizer's tensors are: on the device, or offloaded and paged in for each use.

The engine's pager moves the bytes. This module tells it which tensors are about to be used.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .. import _engine
from .._core._batches import tensors_among
from ._objects import map_tensors
from ._operators import eagerly, is_composite, is_over_lists, one_at_a_time, written_arguments
from ._walk import is_dense

_Tensors = Iterable[torch.Tensor]
# The weight, its gradient and up to three moments.
_TENSORS_A_PARAMETER = 5


class Residence:
    """Everything is on the device, so there is nothing to do."""

    is_offloaded = False

    def paging(self) -> AbstractContextManager[Any]:
        """Meanwhile operators page in their tensors, and their results may be paged out."""
        return contextlib.nullcontext()

    def batches(self, parameters: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
        """Runs of `parameters` that may be on the device together, with their state."""
        yield parameters

    def begin_call(self, tensors: _Tensors) -> None:
        """The optimizer's code is about to run, and has these."""

    def use(self, read: _Tensors, written: _Tensors) -> None:
        """They have their data until the next call of a method of this class."""

    def pin(self, tensors: _Tensors) -> None:
        """They have their data until `settle`, for code that uses their memory itself."""

    def add(self, tensors: _Tensors) -> None:
        """They may be paged out from now on, so the program must not hold them."""

    def release(self, tensor: torch.Tensor) -> None:
        """Makes it a placeholder for another rank's."""
        _engine.release_storage(tensor)

    def settle(self, state: _Tensors) -> None:
        """Ends a call. Pages out what it has of `state`, and gives all else back to the program."""

    def has(self, tensor: torch.Tensor) -> bool:
        return False

    def readable(self, value: Any) -> Any:
        """After `settle`: `value`, with copies on the CPU in place of offloaded tensors."""
        return value


def _dense(values: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors whose storages have the values of those among `values`."""
    found = []
    for tensor in tensors_among(values):
        found += [tensor._indices(), tensor._values()] if tensor.is_sparse else [tensor]
    return found


class _Paging(TorchDispatchMode):
    def __init__(self, pager: _engine.Pager, pins: Callable[[], bool]) -> None:
        super().__init__()
        self._pager, self._pins = pager, pins

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(each.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for each in types):
            return NotImplemented  # The subclass's own operators come back here.
        if is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        if op.is_view:
            return op(*args, **kwargs)
        if is_over_lists(op) and "out" not in kwargs:
            return one_at_a_time(self._run, op, args, kwargs)
        return self._run(op, args, kwargs)

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = _dense((*args, *kwargs.values()))
        # Other schemas may not say all that is written.
        trusted = op.namespace == "aten" and "batch_norm" not in op.__name__
        self._pager.use(
            tensors, _dense(written_arguments(op, args, kwargs)) if trusted else tensors
        )
        result = op(*args, **kwargs)
        # An argument that comes back may be the program's.
        given = set(map(id, tensors))
        made = (each for each in tensors_among([result]) if id(each) not in given)
        fresh = [each for each in made if is_dense(each) and not _engine.has_views(each)]
        self._pager.add(fresh)
        if self._pins():
            self._pager.pin([*tensors, *fresh])
        return result


class Offloaded(Residence):
    is_offloaded = True

    def __init__(self, pager: _engine.Pager, paging: _engine.Paging) -> None:
        self._pager, self._by_call = pager, paging == _engine.Paging.BY_CALL
        # From `begin_call` until `settle`, if the optimizer is paged by the call.
        self._pins_all = False

    def paging(self) -> AbstractContextManager[Any]:
        return eagerly(_Paging(self._pager, lambda: self._pins_all))

    def batches(self, parameters: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
        batch: list[torch.Tensor] = []
        size = 0
        for parameter in parameters:
            needs = _TENSORS_A_PARAMETER * parameter.nbytes
            if batch and size + needs > self._pager.capacity:
                yield batch
                batch, size = [], 0
            batch.append(parameter)
            size += needs
        yield batch

    def begin_call(self, tensors: _Tensors) -> None:
        if self._by_call:
            self._pins_all = True
            self.pin(tensors)

    def use(self, read: _Tensors, written: _Tensors) -> None:
        self._pager.use(_dense(read), _dense(written))

    def pin(self, tensors: _Tensors) -> None:
        self._pager.pin(_dense(tensors))

    def add(self, tensors: _Tensors) -> None:
        for tensor in filter(is_dense, tensors):
            self._pager.add([tensor])

    def release(self, tensor: torch.Tensor) -> None:
        self._pager.forget(tensor)
        super().release(tensor)

    def settle(self, state: _Tensors) -> None:
        self._pins_all = False
        self._pager.settle(list(state))

    def has(self, tensor: torch.Tensor) -> bool:
        return self._pager.has(tensor)

    def readable(self, value: Any) -> Any:
        return map_tensors(self._pager.copy_to_cpu, value, only=self.has)
