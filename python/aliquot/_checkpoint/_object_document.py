"""Documents of an optimizer's state, which may also hold plain objects; see `_classes`."""

import enum
import random
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any

import torch

from .. import _engine
from .._engine import Error
from .._optim._objects import attributes_of, is_plain_class, new_object, set_attributes
from .._optim._walk import is_dense
from . import _document
from ._classes import is_named_tuple, name_of

REMEDY = (
    "keep that outside optimizer.state, or give the class a state_dict and a load_state_dict that "
    "leave it out"
)

_Path = tuple[object, ...]


class Vocabulary:
    """What one optimizer's documents may name: classes, and its parameters."""

    def __init__(
        self, classes: dict[str, type], parameters: dict[str, torch.Tensor], groups: list[Any]
    ) -> None:
        self.classes, self.parameters = classes, parameters
        self.names = {id(parameter): name for name, parameter in parameters.items()}
        self.layouts = {(each.shape, each.stride()) for each in parameters.values()}
        self.groups = set(map(id, groups))

    def knows(self, kind: type) -> bool:
        return name_of(kind) in self.classes

    def find(self, name: str) -> type:
        if name not in self.classes:
            raise Error(
                f"the optimizer's state has a {name.replace(':', '.')}, and that class is neither "
                "in an imported module of the optimizer's package nor made by its step; resume "
                "with the optimizer that saved it, and import that module first"
            )
        return self.classes[name]


def _has_odd_strides(tensor: torch.Tensor) -> bool:
    """A file keeps only the order of a dense tensor's dimensions, but a matmul's rounding depends
    on all of its operands' strides, and a projection is often a slice of a transposed matrix."""
    if 0 in tensor.stride() or tensor.stride() == torch.empty(tensor.shape, device="meta").stride():
        return False
    return 1 in tensor.shape or tensor.stride() != torch.empty_like(tensor, device="meta").stride()


def _strided(parts: list[Any]) -> object:
    tensor, strides = parts
    if tensor is _document.ABSENT:
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)


class _ObjectEncoder(_document.Encoder):
    remedy = REMEDY

    def __init__(self, what: str, vocabulary: Vocabulary) -> None:
        super().__init__(what)
        self._vocabulary = vocabulary
        # By id, what stands for a tensor or an object that was met before; and that value itself.
        self._met: dict[int, tuple[object, object]] = {}
        self._depth_in_objects = 0

    def _dense(self, tensor: torch.Tensor, path: _Path) -> object:
        if id(tensor) not in self._met:
            saved = super().encode(tensor, path)
            as_parameter = (tensor.shape, tensor.stride()) in self._vocabulary.layouts
            if _has_odd_strides(tensor) and not as_parameter:
                saved = {"$strided": [saved, list(tensor.stride())]}
            self._met[id(tensor)] = saved, tensor
        return self._met[id(tensor)][0]

    def _object(self, value: object, path: _Path) -> object:
        if id(value) in self._met:
            return self._met[id(value)][0]
        head = [name_of(type(value)), len(self._met)]
        self._met[id(value)] = {"$object": [*head, {}]}, value
        self._depth_in_objects += 1
        attributes = self.encode(attributes_of(value), path)
        self._depth_in_objects -= 1
        return {"$object": [*head, attributes]}

    def encode(self, value: Any, path: _Path) -> object:
        kind, vocabulary = type(value), self._vocabulary
        if id(value) in vocabulary.names:
            return {"$parameter": vocabulary.names[id(value)]}
        if is_dense(value):
            return self._dense(value, path)
        if self._depth_in_objects and id(value) in vocabulary.groups:
            raise Error(
                f"{self.place(path)} is a parameter group, which loading replaces; {self.remedy}"
            )
        if kind is torch.Size:
            return {"$size": list(value)}
        if kind is slice or kind is range:
            return {f"${kind.__name__}": self.encode([value.start, value.stop, value.step], path)}
        if kind is torch.Generator:
            state = value.get_state().numpy(force=True).tobytes()
            return {"$generator": self.encode([value.device.type, state], path)}
        if kind is random.Random:
            return {"$random": self.encode(value.getstate(), path)}
        if vocabulary.knows(kind):
            if is_plain_class(kind):
                return self._object(value, path)
            if is_named_tuple(kind):
                return {"$namedtuple": [name_of(kind), self.encode(list(value), path)]}
            if isinstance(value, enum.Enum) and value.name in kind.__members__:
                return {"$enum": [name_of(kind), value.name]}
        return super().encode(value, path)


def encode(value: Mapping[Any, Any], what: str, vocabulary: Vocabulary) -> _engine.Document:
    return _ObjectEncoder(what, vocabulary).document(value)


def _random(state: Any) -> random.Random:
    generator = random.Random()
    generator.setstate(state)
    return generator


def decode(document: _engine.Document, vocabulary: Vocabulary) -> dict[Any, Any]:
    objects: dict[int, object] = {}
    restrided: dict[int, object] = {}

    def find(name: str, fits: Callable[[type], bool]) -> Any:
        if not fits(kind := vocabulary.find(name)):
            raise TypeError(f"{name} is another kind of class now")
        return kind

    def revive(parts: list[Any]) -> object:
        # An object that holds itself is met inside its own attributes first.
        name, number, attributes = parts
        if number not in objects:
            objects[number] = new_object(find(name, is_plain_class))
        set_attributes(objects[number], dict(attributes))
        return objects[number]

    def strided(parts: list[Any]) -> object:
        if id(parts[0]) not in restrided:
            restrided[id(parts[0])] = _strided(parts)
        return restrided[id(parts[0])]

    def generator(parts: list[Any]) -> torch.Generator:
        kind, state = parts
        devices = (each.device for each in vocabulary.parameters.values())
        made = torch.Generator(next((each for each in devices if each.type == kind), "cpu"))
        made.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))
        return made

    decoders: dict[str, Callable[[Any], object]] = {
        "$parameter": vocabulary.parameters.__getitem__,
        "$strided": strided,
        "$size": torch.Size,
        "$slice": lambda parts: slice(*parts),
        "$range": lambda parts: range(*parts),
        "$generator": generator,
        "$random": _random,
        "$object": revive,
        "$namedtuple": lambda parts: tuple.__new__(find(parts[0], is_named_tuple), parts[1]),
        "$enum": lambda parts: find(parts[0], lambda k: issubclass(k, enum.Enum)).__members__[
            parts[1]
        ],
    }

    def inert(parts: list[Any]) -> object:
        """Whatever would call a method of the object's fails on this."""
        name, number, attributes = parts
        hash((number, *dict(attributes)))
        hashed_by_id = find(name, is_plain_class).__hash__ is object.__hash__
        return object() if hashed_by_id else SimpleNamespace()

    # A file could otherwise have a decoder convert, hash or iterate over an object of its making.
    _document.decode(document, more=decoders | {"$object": inert})
    return _document.decode(document, more=decoders)
