"""Finds where the tensors of a `torch.save` file lie, without running what its pickle names.

`torch.load(weights_only=True)` refuses the objects that DeepSpeed saves beside its tensors.
"""

import io
import math
import os
import pickle
import struct
import zipfile
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch.storage import _dtype_to_storage_type_map

from .._engine import Error

_MOST_PICKLE_BYTES = 256 << 20
# A quantized tensor's bytes are not its values.
_STORAGES = {"UntypedStorage": torch.uint8} | {
    name: dtype for dtype, name in _dtype_to_storage_type_map().items() if name[0] != "Q"
}

Piece = tuple[bytes, int, int]
"""A file, and a range of its bytes."""


@dataclass(frozen=True)
class Stored:
    """A tensor. `begin` and `end` are bytes of `file`, in its member `record`."""

    file: bytes
    record: str
    begin: int
    end: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def numel(self) -> int:
        return math.prod(self.shape)

    def piece(self, first: int, count: int) -> Piece:
        """The bytes of `count` elements, as they lie in memory."""
        begin, width = self.begin + first * self.dtype.itemsize, self.dtype.itemsize
        if begin + count * width > self.end:
            raise ValueError("a tensor is larger than its storage")
        return self.file, begin, begin + count * width


class Opaque:
    """Stands for an object of any other class, or the result of any other call."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def _ignore(self, *_: Any) -> None:
        pass

    __setstate__ = __setitem__ = append = extend = add = _ignore

    def __call__(self, *_: Any) -> "Opaque":
        return Opaque()


def _whole_numbers(values: Any) -> tuple[int, ...]:
    if not all(type(each) is int and each >= 0 for each in values):
        raise ValueError("a size is not a whole number")
    return tuple(values)


def _tensor(storage: Stored, offset: int, shape: Any, strides: Any, *rest: Any) -> Stored:
    dtype = next((each for each in rest if isinstance(each, torch.dtype)), storage.dtype)
    begin = storage.begin + _whole_numbers([offset])[0] * dtype.itemsize
    sizes = _whole_numbers(shape), _whole_numbers(strides)
    return Stored(storage.file, storage.record, begin, storage.end, dtype, *sizes)


# The C unpickler sizes its memo by an index in the file, however large.
class _Reader(pickle._Unpickler):
    _KNOWN: ClassVar[dict[tuple[str, str], Any]] = {
        ("collections", "OrderedDict"): OrderedDict,
        ("torch", "Size"): _whole_numbers,
        ("torch._utils", "_rebuild_tensor_v2"): _tensor,
        ("torch._utils", "_rebuild_tensor_v3"): _tensor,
        ("torch._utils", "_rebuild_parameter"): lambda data, *_: data,
        ("torch._utils", "_rebuild_parameter_with_state"): lambda data, *_: data,
        ("torch._tensor", "_rebuild_from_type_v2"): lambda make, _, given, __: make(*given),
    }

    def __init__(self, path: bytes, archive: zipfile.ZipFile, folder: str) -> None:
        member = archive.getinfo(f"{folder}/data.pkl")
        if member.file_size > _MOST_PICKLE_BYTES:
            raise ValueError(f"its pickle is over {_MOST_PICKLE_BYTES >> 20} MiB")
        super().__init__(io.BytesIO(archive.read(member)))
        self._path, self._archive, self._folder = path, archive, folder

    def find_class(self, module: str, name: str) -> Any:
        if (known := self._KNOWN.get((module, name))) is not None:
            # A pickle can set attributes of what it is given, so functions go in a wrapper.
            return known if isinstance(known, type) else lambda *given: known(*given)
        if module in ("torch", "torch.storage") and name in _STORAGES:
            return _STORAGES[name]
        if module == "torch" and isinstance(dtype := vars(torch).get(name), torch.dtype):
            return dtype
        return type("Opaque", (Opaque,), {})

    def persistent_load(self, pid: Any) -> Stored:
        _, dtype, key, *_ = pid
        member = self._archive.getinfo(f"{self._folder}/data/{key}")
        if member.compress_type != zipfile.ZIP_STORED or not isinstance(dtype, torch.dtype):
            raise ValueError("a tensor is compressed, or of an unknown dtype")
        file = self._archive.fp
        assert file is not None
        file.seek(member.header_offset + 26)  # The lengths of its name and its padding.
        begin = member.header_offset + 30 + sum(struct.unpack("<HH", file.read(4)))
        return Stored(self._path, member.filename, begin, begin + member.file_size, dtype, (), ())


def _damaged(path: bytes, error: Exception) -> Error:
    why = error.strerror if isinstance(error, OSError) else f"it is damaged ({error})"
    return Error(f"cannot read {os.fsdecode(path)}: {why}")


def load(path: bytes) -> Any:
    """What was saved, with `Stored` for tensors and `Opaque` for all but plain data."""
    try:
        with zipfile.ZipFile(os.fsdecode(path)) as archive:
            folder = archive.namelist()[0].partition("/")[0]
            order = f"{folder}/byteorder"
            if order in archive.namelist() and archive.open(order).read(8) != b"little":
                raise ValueError("it is not little-endian")
            return _Reader(path, archive, folder).load()
    except Exception as error:  # A bad pickle raises all kinds.
        raise _damaged(path, error) from None


def verify_checksums(path: bytes, records: set[str]) -> None:
    """Reads those members of the archive through, which checks their CRCs."""
    try:
        with zipfile.ZipFile(os.fsdecode(path)) as archive:
            # Torch can be told to write no checksums, and then writes zeros.
            for record in sorted(each for each in records if archive.getinfo(each).CRC):
                with archive.open(record) as member:
                    while member.read(4 << 20):
                        pass
    except (OSError, EOFError, zipfile.BadZipFile) as error:
        raise _damaged(path, error) from None
