"""Turns plain data into a checkpoint's documents, JSON beside tensors, and back, with no pickle.

An object whose one key begins with `$` stands for a type that JSON lacks.
"""

import base64
import collections
import json
import math
import sys
from collections.abc import Callable, Mapping
from pathlib import Path, PurePath
from typing import Any

import torch

from .. import _engine
from .._engine import Error

_DEEPEST = 100

ABSENT = object()
"""Stands for a tensor that this rank did not read."""


class Encoder:
    # What to do about a value that cannot be saved, if that does not depend on the value.
    remedy = ""

    def __init__(self, what: str) -> None:
        self._what = what
        self.tensors: dict[str, torch.Tensor] = {}

    def place(self, path: tuple[object, ...]) -> str:
        return self._what + "".join(f"[{key!r}]" for key in path[:8])

    def _tensor(self, tensor: torch.Tensor, path: tuple[object, ...]) -> object:
        if tensor.layout == torch.sparse_coo:
            parts = [tensor._indices(), tensor._values(), [*tensor.shape], tensor.is_coalesced()]
            return {"$sparse": self.encode(parts, path)}
        name = "/".join(ascii(str(key))[1:-1][:100] for key in path)
        while name in self.tensors:
            name += "'"
        self.tensors[name] = tensor
        return {"$tensor": name}

    def _mapping(self, value: Mapping[Any, Any], path: tuple[object, ...]) -> object:
        counter = isinstance(value, collections.Counter)
        if not counter and all(isinstance(key, str) and key[:1] != "$" for key in value):
            return {key: self.encode(item, (*path, key)) for key, item in value.items()}
        pairs = [[self.encode(each, (*path, pair[0])) for each in pair] for pair in value.items()]
        return {"$counter" if counter else "$dict": pairs}

    def encode(self, value: Any, path: tuple[object, ...]) -> object:
        if len(path) > _DEEPEST:
            raise Error(f"{self.place(path)}... holds itself, or is nested over {_DEEPEST} deep")
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, numpy.generic):
            value = value.item()
        if isinstance(value, float) and not math.isfinite(value):
            return {"$float": str(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, torch.Tensor):
            return self._tensor(value, path)
        if isinstance(value, Mapping):
            return self._mapping(value, path)
        for kind in (list, tuple, set, frozenset):
            if isinstance(value, kind):
                items = [self.encode(item, (*path, index)) for index, item in enumerate(value)]
                return items if kind is list else {f"${kind.__name__}": items}
        if isinstance(value, collections.deque):
            return {"$deque": [self.encode(list(value), path), value.maxlen]}
        if numpy and isinstance(value, numpy.ndarray) and value.dtype.kind in "biufc":
            array = numpy.array(value, dtype=value.dtype.newbyteorder("="))
            return {"$numpy": self._tensor(torch.from_numpy(array), path)}
        if isinstance(value, bytes):
            return {"$bytes": base64.b64encode(value).decode()}
        if isinstance(value, complex):
            return {"$complex": self.encode([value.real, value.imag], path)}
        for tag, known in (("$dtype", torch.dtype), ("$device", torch.device), ("$path", PurePath)):
            if isinstance(value, known):
                return {tag: str(value).removeprefix("torch." if tag == "$dtype" else "")}
        called = type(value).__name__ + (f" of {value.dtype}" if hasattr(value, "dtype") else "")
        source = "its state_dict()" if hasattr(value, "state_dict") else "what it is made from"
        raise Error(
            f"{self.place(path)} is a {called}, and a checkpoint holds only plain "
            f"data and tensors; {self.remedy or f'save {source}'}"
        )

    def document(self, value: Mapping[Any, Any]) -> _engine.Document:
        text = json.dumps(self.encode(value, ()), separators=(",", ":")) if value else ""
        return _engine.Document(text, list(self.tensors.items()))


def encode(value: Mapping[Any, Any], what: str) -> _engine.Document:
    """`what` names the mapping in errors. An empty one takes no space."""
    return Encoder(what).document(value)


def is_plain(value: object) -> bool:
    try:
        Encoder("").encode(value, ())
    except Error:
        return False
    return True


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"this torch has no dtype {name!r}")
    return dtype


def _sparse(parts: list[Any]) -> object:
    indices, values, shape, coalesced = parts
    if indices is ABSENT:
        return ABSENT
    return torch.sparse_coo_tensor(
        indices, values, shape, is_coalesced=coalesced, check_invariants=True
    )


_DECODERS: dict[str, Callable[[Any], object]] = {
    "$float": float,
    "$tuple": tuple,
    "$set": set,
    "$frozenset": frozenset,
    "$dict": dict,
    "$deque": lambda parts: collections.deque(*parts),
    "$counter": lambda pairs: collections.Counter(dict(pairs)),
    "$bytes": base64.b64decode,
    "$complex": lambda parts: complex(*parts),
    "$numpy": lambda tensor: tensor if tensor is ABSENT else tensor.numpy(),
    "$sparse": _sparse,
    "$dtype": _dtype,
    "$device": torch.device,
    "$path": Path,
}


def decode(
    document: _engine.Document,
    *,
    arrays: bool = True,
    more: Mapping[str, Callable[[Any], object]] | None = None,
) -> dict[Any, Any]:
    """Without `arrays`, NumPy's arrays stay tensors, and NumPy is not needed. `more` has
    the decoders of other tags."""
    tensors = dict(document.tensors)
    decoders = _DECODERS | dict(more or {}) | {"$tensor": lambda name: tensors.get(name, ABSENT)}
    if not arrays:
        decoders["$numpy"] = lambda tensor: tensor

    def revive(found: dict[str, Any]) -> object:
        tag = next(iter(found), "")
        return decoders[tag](found[tag]) if tag.startswith("$") else found

    try:
        return dict(json.loads(document.json or "{}", object_hook=revive))
    except Error:
        raise
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        raise Error(f"the checkpoint has a value that cannot be read: {error!r}") from error
