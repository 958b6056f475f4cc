"""Python code that reaches a tensor's memory with no operator, when the tensor may have none here.

Torch has no hook that runs before a locked storage refuses its pointer, so its methods are wrapped.
"""

import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from .. import _engine
from .._engine import Absence
from . import _clipping, _regions
from ._patching import wrap

_Reader = Callable[[torch.Tensor], torch.Tensor]

# These ask for a storage's address only to tell which tensors share one.
_COMPARE_ADDRESSES = (
    "torch.serialization",
    "safetensors",
    "huggingface_hub",
    "transformers",
    "accelerate",
    "peft",
)
# And these functions of theirs for a tensor's, to tell whether tied tensors overlap.
_FIND_OVERLAPS = (
    *("_end_ptr", "_find_disjoint", "_find_identical"),
    *("_filter_shared_not_shared", "_is_complete"),
)


def _within_budget(tensor: torch.Tensor) -> torch.Tensor:
    _engine.announce_unseen_read(tensor)
    return tensor


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    _engine.untile(tensor)
    return tensor


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    _engine.intercept_this_thread()
    return _whole(tensor.detach().clone())


def _tiled_array(tensor: torch.Tensor) -> torch.Tensor:
    """An array shares the tensor's memory, so even one of a small part takes all of it."""
    if 4 * tensor.nbytes >= torch._C.TensorBase.untyped_storage(tensor).nbytes():
        return _whole(tensor)
    try:
        return _within_budget(tensor)
    except _engine.Error as error:
        raise _engine.Error(f"{error}. For an array of this part alone, clone() it first") from None


def _weight_array(tensor: torch.Tensor) -> torch.Tensor:
    return _engine.expose_weight(tensor, True) if tensor.is_cpu else tensor


def _weight_pointer(tensor: torch.Tensor) -> torch.Tensor:
    return _engine.expose_weight(tensor, False)


def _real(tensor: torch.Tensor) -> torch.Tensor:
    _engine.make_real(tensor)
    return tensor


def _real_copy(tensor: torch.Tensor) -> torch.Tensor:
    return _real(_copy(tensor))


# By method: what it is called on in place of a tensor that has no memory.
_READERS: dict[str, dict[Absence, _Reader]] = {
    "numpy": {
        Absence.WEIGHT: _weight_array,
        Absence.GRADIENT: _copy,
        Absence.TILED: _tiled_array,
        Absence.DEFERRED: _real,
    },
    "tolist": {
        Absence.WEIGHT: _copy,
        Absence.GRADIENT: _copy,
        Absence.TILED: _copy,
        Absence.DEFERRED: _real_copy,
    },
    "data_ptr": {
        Absence.WEIGHT: _weight_pointer,
        Absence.TILED: _within_budget,
        Absence.DEFERRED: _real,
    },
    "__dlpack__": {
        Absence.WEIGHT: _weight_pointer,
        Absence.TILED: _within_budget,
        Absence.DEFERRED: _real,
    },
    "__reduce_ex__": {Absence.GRADIENT: _copy, Absence.TILED: _whole},
    "__deepcopy__": {Absence.GRADIENT: _copy, Absence.TILED: _whole},
}


def _only_compares(caller: FrameType, tensor: torch.Tensor, absence: Absence) -> bool:
    """Whether a tensor that has no memory need not be given any, as it is only being saved."""
    if not caller.f_globals.get("__name__", "").startswith(_COMPARE_ADDRESSES):
        return False
    has_none = absence == Absence.DEFERRED or _engine.is_locked_weight(tensor)
    return has_none and caller.f_code.co_name in _FIND_OVERLAPS


def _wrap_method(name: str, readers: dict[Absence, _Reader]) -> None:
    def read(method: Callable[..., Any], tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        absence = None if torch.compiler.is_compiling() else _engine.absence_of(tensor)
        if absence is None or absence not in readers:
            return method(tensor, *args, **kwargs)
        if name == "data_ptr" and _only_compares(sys._getframe(2), tensor, absence):
            return tensor.untyped_storage()._cdata + tensor.storage_offset() * tensor.itemsize
        result = method(readers[absence](tensor), *args, **kwargs)
        if name == "numpy" and absence == Absence.GRADIENT:
            result.flags.writeable = False  # It is of a copy, so a write would be lost.
        return result

    wrap(torch.Tensor, name, read)


def _locked_weight_in(storage: object) -> torch.Tensor | None:
    """A weight that is sharded or deferred."""
    if (weight := _engine.weight_in(storage)) is None:
        return _engine.deferred_in(storage)
    return weight if _engine.is_locked_weight(weight) else None


def _readable(storage: Any) -> Any:
    weight = _locked_weight_in(storage)
    return storage if weight is None else _real_copy(weight).untyped_storage()


def _storage_address(method: Callable[..., int], storage: torch.UntypedStorage) -> int:
    if (weight := _locked_weight_in(storage)) is None:
        return method(storage)
    frame: Any = sys._getframe(2)
    while frame.f_globals.get("__name__") == "torch.storage":
        frame = frame.f_back
    if frame.f_globals.get("__name__", "").startswith(_COMPARE_ADDRESSES):
        return int(storage._cdata)
    return weight.data_ptr()


def _wrap_storages() -> None:
    """`torch.save`, pickle and deepcopy then gather one weight at a time."""
    storage = torch.UntypedStorage
    wrap(storage, "data_ptr", _storage_address)
    wrap(storage, "copy_", lambda copy, to, source, *a, **k: copy(to, _readable(source), *a, **k))
    wrap(storage, "_write_file", lambda write, source, *args: write(_readable(source), *args))
    wrap(
        torch._C.PyTorchFileWriter,
        "write_record",
        lambda write, file, name, data, *args: write(file, name, _readable(data), *args),
    )


@functools.cache
def read_from_now_on() -> None:
    """NumPy, lists, DLPack, pickle and deepcopy are given memory to read."""
    for name, readers in _READERS.items():
        _wrap_method(name, readers)
    _wrap_storages()


@functools.cache
def allow_from_now_on() -> None:
    """So are kernels, and clipping."""
    read_from_now_on()
    _regions.hold_from_now_on()
    _clipping.reduce_first_from_now_on()


@functools.cache
def untile_storages_from_now_on() -> None:
    """A tiled tensor's storage has no way back to the tensor, so it gets its memory at once."""
    for name in ("storage", "untyped_storage"):
        _wrap_method(name, {Absence.TILED: _within_budget})
