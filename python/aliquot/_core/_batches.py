"""Finds the data in a call's arguments, or in a micro-batch of any objects."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn


def tensors_among(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    """As an operator's arguments hold them: bare, or in lists and tuples."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_among(value)


def tensors_in(value: object, depth: int = 6) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth > 0 and not isinstance(value, nn.Module | type):
        if isinstance(value, Mapping):
            value = list(value.values())
        for item in value if isinstance(value, list | tuple) else _fields(value):
            yield from tensors_in(item, depth - 1)


def _fields(value: object) -> list[object]:
    return [] if callable(value) else list(getattr(value, "__dict__", {}).values())


def data_in(batches: list[Any]) -> list[torch.Tensor]:
    """The batches' tensors, and one with the bytes of their arrays, numbers and strings."""
    text = bytearray(b"=")

    def add(value: Any, depth: int) -> None:
        if isinstance(value, int | float | str | bytes):
            text.extend(repr(value).encode())
        elif hasattr(value, "__array_interface__") and hasattr(value, "tobytes"):
            text.extend(b"" if getattr(value, "dtype", None) == "O" else value.tobytes())
        elif depth > 0 and isinstance(value, Mapping | list | tuple):
            for item in value.values() if isinstance(value, Mapping) else value:
                add(item, depth - 1)
        elif depth > 0 and dataclasses.is_dataclass(value):
            add(_fields(value), depth)

    add(batches, 6)
    return [*tensors_in(batches), torch.frombuffer(text, dtype=torch.uint8)]
