"""Finds what an optimizer object holds, wherever its author has put that."""

import collections
import random
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeGuard

import torch
from torch.optim import Optimizer

from ._objects import attributes_of, is_plain_class


class Found(NamedTuple):
    value: Any
    container: Any
    key: Any
    # The parameter under which it lies in `optimizer.state`, if it does.
    parameter: torch.Tensor | None
    # The innermost attribute or string key above it.
    name: str


def parameters_of(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def is_dense(value: object) -> TypeGuard[torch.Tensor]:
    """Whether it is a tensor whose values all lie in its storage."""
    return (
        isinstance(value, torch.Tensor)
        and value.layout == torch.strided
        and not value.is_quantized
        and type(value).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    )


def is_shardable(tensor: torch.Tensor) -> bool:
    """Whether a traced optimizer's state has the tensor only at its parameter's owner."""
    return is_dense(tensor) and tensor.dim() > 0


def storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata if is_dense(tensor) else 0


def is_generator(value: object) -> bool:
    numpy = sys.modules.get("numpy")
    kinds = (numpy.random.Generator, numpy.random.RandomState) if numpy else ()
    return isinstance(value, (torch.Generator, random.Random, *kinds))


def _members(value: Any, in_state: bool) -> Any:
    """A dict or a sequence, or None if `value` is a leaf."""
    if isinstance(value, dict | list | tuple | collections.deque):
        return value
    if isinstance(value, Optimizer):
        return vars(value)
    # Elsewhere, an object may lead to the whole program.
    helper = in_state and not (callable(value) or is_generator(value))
    if helper and hasattr(value, "__slots__") and is_plain_class(type(value)):
        return attributes_of(value)
    return getattr(value, "__dict__", None) if helper else None


def walk(optimizer: Optimizer) -> Iterator[Found]:
    """Every leaf but the parameters, in an order that is the same on all ranks."""
    state = getattr(optimizer, "state", None)
    seen = {id(optimizer), *map(id, parameters_of(optimizer))}

    def visit(members: Any, parameter: torch.Tensor | None, outer: str) -> Iterator[Found]:
        items = members.items() if isinstance(members, dict) else enumerate(members)
        for key, value in list(items):
            if id(value) in seen:
                continue
            home = key if members is state and isinstance(key, torch.Tensor) else parameter
            inner = None if isinstance(value, torch.Tensor) else _members(value, home is not None)
            name = key if isinstance(key, str) else outer
            if inner is None:
                yield Found(value, members, key, home, name)
            else:
                seen.add(id(value))
                yield from visit(inner, home, name)

    return visit(vars(optimizer), None, "")


def tensors_in(optimizer: Optimizer) -> list[Found]:
    """The dense tensors that the optimizer holds, but for its parameters."""
    return [found for found in walk(optimizer) if is_dense(found.value)]
