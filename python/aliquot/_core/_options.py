"""Checks the types of `prepare`'s keywords. src/config declares them, and checks their values."""

# tools/generate.py copies the readers' return types to the stub, as they are written.
from __future__ import annotations

import datetime
import numbers
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from .. import _engine
from .._engine import OptionError

_PRECISIONS = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
_SPECS = _engine.option_specs()

PathLike = str | os.PathLike[str]


def _wrong_type(name: str, value: object, wanted: str) -> OptionError:
    return OptionError(f"{name}={value!r} is a {type(value).__name__}; it must be {wanted}")


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise _wrong_type(name, value, "a number")
    return float(value)


def read_whole_number(name: str, value: object, limit: int) -> int:
    number = _number(name, value)
    if not number.is_integer() or abs(number) > limit:
        raise OptionError(f"{name}={value!r} is not a whole number up to {limit}")
    return int(number)


def read_text(name: str, value: object) -> str:
    if not isinstance(value, str):
        raise _wrong_type(name, value, "a string")
    return value


def _choice(name: str, value: object) -> str:
    if not isinstance(value, str):
        *others, last = (f'"{choice}"' for choice in _SPECS[name][1])
        raise _wrong_type(name, value, f"{', '.join(others)} or {last}")
    return value


def _precision(name: str, value: object) -> str:
    if isinstance(value, torch.dtype):
        return _PRECISIONS.get(value, str(value))
    return _choice(name, value)


def _device(name: str, value: object) -> str:
    if not isinstance(value, str | torch.device):
        raise _wrong_type(name, value, '"auto", a string such as "cuda:1", or a torch.device')
    return str(value)


def _names(name: str, value: object) -> list[str]:
    names = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(each, str) for each in names):
        raise OptionError(f"{name} must be the names of modules or parameters, as strings")
    return list(map(str, names))


def _size(name: str, value: object) -> int:
    if isinstance(value, str):
        return _engine.parse_bytes(name, value)
    return read_whole_number(name, value, 2**62)


def read_path(name: str, value: object) -> bytes:
    """Gives bytes, since a file's name need not be text."""
    if not isinstance(value, str | bytes | os.PathLike):
        raise OptionError(f"{name} is a {type(value).__name__}; it must be a path")
    path = os.fsencode(os.path.expanduser(value))
    if not path or b"\0" in path:
        raise OptionError(f"{name}={value!r} is not a path")
    return path


def _seconds(name: str, value: object) -> float:
    return value.total_seconds() if isinstance(value, datetime.timedelta) else _number(name, value)


def read_count(name: str, value: object) -> int:
    return read_whole_number(name, value, 2**20)


def read_flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise _wrong_type(name, value, "True or False")
    return value


def _replicas(name: str, value: object) -> list[int]:
    if isinstance(value, str) and value == "auto":
        return []
    if not isinstance(value, list | tuple) or not value:
        raise OptionError(f'{name}={value!r} must be "auto", or a number for each stage')
    return [read_count(name, each) for each in value]


def _shard_group(name: str, value: object) -> int | str:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real):
        raise _wrong_type(name, value, '"host" or a number of ranks')
    return value if isinstance(value, str) else read_count(name, value)


def _tensor_plan(name: str, value: object) -> list[tuple[str, str]]:
    if isinstance(value, Mapping) and all(isinstance(x, str) for x in (*value, *value.values())):
        return list(value.items())
    raise OptionError(f'{name} must be a dict of strings, such as {{"*.fc1": "column"}}')


_READER_OF_KIND: dict[str, Callable[[str, object], object]] = {
    "FLAG": read_flag,
    "COUNT": read_count,
    "NUMBER": _number,
    "SECONDS": _seconds,
    "SIZE": _size,
    "CHOICE": _choice,
    "PRECISION": _precision,
    "DEVICE": _device,
    "PATH": read_path,
    "NAMES": _names,
    "REPLICAS": _replicas,
    "SHARD_GROUP": _shard_group,
    "TENSOR_PLAN": _tensor_plan,
}
READERS = {name: _READER_OF_KIND[kind.name] for name, (kind, _) in _SPECS.items()}


def read_options(given: Mapping[str, Any]) -> _engine.Options:
    """An option that is None keeps its default."""
    options = read_each_option(given)
    options.check()
    return options


def read_each_option(given: Mapping[str, Any]) -> _engine.Options:
    """For options that others will join: it does not check that they go together."""
    options = _engine.Options()
    for name, value in given.items():
        if name in READERS:
            if value is not None:
                setattr(options, name, READERS[name](name, value))
        elif name != "example":  # `prepare` reads that itself.
            nearest = _engine.nearest(name, [*READERS, "example"])
            raise OptionError(f"prepare has no option '{name}'; the nearest is '{nearest}'")
    options.check_each()
    return options
