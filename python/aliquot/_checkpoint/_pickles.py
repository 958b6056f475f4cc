"""Finds where the tensors of a `torch.save` file lie, without running what its pickle names.

`torch.load(weights_only=True)` refuses the objects that DeepSpeed saves beside its tensors.
"""

import importlib
import io
import math
import os
import pickle
import re
import struct
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Callable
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
_NUMPY = re.compile(r"numpy\._?core\.multiarray\.(scalar|_reconstruct)")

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

    def read(self) -> torch.Tensor:
        """A new tensor. Its record's checksum is not verified."""
        if self.numel() == 0:
            return torch.empty(self.shape, dtype=self.dtype)
        last = sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        _, begin, end = self.piece(0, last + 1)
        with open(self.file, "rb") as file:
            file.seek(begin)
            flat = torch.frombuffer(bytearray(file.read(end - begin)), dtype=self.dtype)
        return flat.as_strided(self.shape, self.strides).clone()


class Opaque:
    """Stands for an object of any other class, or the result of any other call."""

    # The class or the function that the file names, its arguments, and the object's attributes.
    maker = ""
    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any, **_: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def _ignore(self, *_: Any) -> None:
        pass

    __setitem__ = append = extend = add = _ignore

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
        ("collections", "Counter"): lambda counts: Counter(dict(counts)),
        ("collections", "defaultdict"): lambda *_: {},
        ("__builtin__", "set"): lambda items: set(items),
        ("__builtin__", "frozenset"): lambda items: frozenset(items),
        ("__builtin__", "bytes"): lambda: b"",
        ("_codecs", "encode"): lambda text, _: str.encode(text, "latin1"),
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
        return type("Opaque", (Opaque,), {"maker": f"{module}.{name}"})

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


class NotPlainError(ValueError):
    """Its message names the class."""


def _numpy_value(value: Opaque) -> Any:
    """Numbers alone: an array of objects would be more pickles."""
    if value.maker.endswith("scalar"):
        (dtype, data), shape, fortran = value.arguments, (), False
    else:
        _, shape, dtype, fortran, data = value.state
    code, byte_order = dtype.arguments[0], dtype.state[1]
    if code[0] not in "biufc":
        raise NotPlainError(f"NumPy value of type {code}")
    numpy = importlib.import_module("numpy")
    flat = numpy.frombuffer(data, byte_order + code)
    return flat.reshape(shape, order="F" if fortran else "C").copy()[()]


def to_plain(value: Any, read: Callable[[Stored], torch.Tensor]) -> Any:
    """A part of what `load` gave, with its tensors read. Raises `NotPlainError` for an object."""
    done: dict[int, Any] = {}  # A small pickle can name one list very many times.

    def convert(each: Any) -> Any:
        if isinstance(each, Stored):
            return read(each)
        if isinstance(each, Opaque) and _NUMPY.fullmatch(each.maker):
            return _numpy_value(each)
        if isinstance(each, Opaque) or callable(each):
            raise NotPlainError(getattr(each, "maker", "") or "Python object")
        if isinstance(each, dict):
            return type(each)({once(key): once(item) for key, item in each.items()})
        if isinstance(each, list | tuple | set | frozenset):
            return type(each)(map(once, each))
        return each

    def once(each: Any) -> Any:
        if id(each) not in done:
            done[id(each)] = convert(each)
        return done[id(each)]

    return once(value)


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
