"""Plain objects: instances of Python classes that are nothing but their attributes.

Such an object is taken apart and put together without running any of its class's code.
"""

import collections
import copy
from collections.abc import Callable, Iterable, Iterator
from types import MemberDescriptorType, SimpleNamespace
from typing import Any

import torch
from torch.optim import Optimizer

# Of `type.__flags__`. A class statement makes a mutable class on the heap.
_IMMUTABLE, _ON_HEAP = 1 << 8, 1 << 9
_SEQUENCES = (list, tuple, collections.deque)


def is_plain_class(kind: type) -> bool:
    if kind is SimpleNamespace:
        return True
    bases = kind.__mro__[:-1]
    in_python = all(base.__flags__ & (_IMMUTABLE | _ON_HEAP) == _ON_HEAP for base in bases)
    special = any({"__new__", "__del__"} & vars(base).keys() for base in bases)
    return (
        bool(bases)
        and in_python
        and not (special or issubclass(kind, (Optimizer, torch.nn.Module)))
    )


def _slots(kind: type) -> dict[str, Any]:
    members = (item for base in kind.__mro__ for item in vars(base).items())
    slots = ((name, each) for name, each in members if isinstance(each, MemberDescriptorType))
    return {name: each for name, each in slots if name != "__dict__"}


def attributes_of(value: object) -> dict[str, Any]:
    found = dict(vars(value)) if type(value).__dictoffset__ else {}
    for name, slot in _slots(type(value)).items():
        try:
            found[name] = slot.__get__(value)
        except AttributeError:
            continue
    return found


def new_object(kind: type) -> object:
    return SimpleNamespace() if kind is SimpleNamespace else object.__new__(kind)


def set_attributes(value: object, attributes: dict[str, Any]) -> None:
    slots = _slots(type(value))
    for name, item in attributes.items():
        if name in slots:
            slots[name].__set__(value, item)
        else:
            vars(value)[name] = item


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, _SEQUENCES):
        return value
    return attributes_of(value).values() if is_plain_class(type(value)) else ()


def reachable(value: Any) -> Iterator[Any]:
    """`value`, and all that it holds in containers and plain objects, each once."""
    seen, todo = {}, [value]
    while todo:
        if id(each := todo.pop()) not in seen:
            seen[id(each)] = each
            yield each
            todo += _parts(each)


def map_tensors(
    function: Callable[[torch.Tensor], Any],
    value: Any,
    only: Callable[[torch.Tensor], bool] = lambda _: True,
) -> Any:
    """Copies what holds a tensor to be mapped, and shares the rest. What `value` holds twice, the
    result does. Tensors are visited in an order that is the same on all ranks."""
    done: dict[int, Any] = {}

    def visit(item: Any) -> Any:
        if id(item) in done:
            return done[id(item)]
        if not any(isinstance(each, torch.Tensor) and only(each) for each in reachable(item)):
            return item
        result: Any
        if isinstance(item, torch.Tensor):
            result = function(item)
        elif isinstance(item, tuple):
            parts = list(map(visit, item))
            named = hasattr(item, "_fields")
            result = tuple.__new__(type(item), parts) if named else type(item)(parts)
        elif isinstance(item, dict | list | collections.deque):
            result = done[id(item)] = copy.copy(item)
            for key in list(item) if isinstance(item, dict) else range(len(item)):
                result[key] = visit(item[key])
        else:
            result = done[id(item)] = new_object(type(item))
            set_attributes(
                result, {name: visit(part) for name, part in attributes_of(item).items()}
            )
        done[id(item)] = result
        return result

    return visit(value)
