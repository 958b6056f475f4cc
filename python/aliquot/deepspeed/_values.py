"""Checks one value of a DeepSpeed config, or one name."""

import contextlib
import difflib
import math
import numbers
import os
import re
from collections.abc import Callable, Iterable
from typing import Any

from .._engine import OptionError

Reader = Callable[[str, Any], Any]
"""Takes a key's path and value, and gives the value in its one form."""


def _wrong(path: str, value: object, wanted: str) -> OptionError:
    return OptionError(f"{path} is {value!r:.80}; it must be {wanted}")


def anything(_path: str, value: object) -> object:
    return value


def flag(path: str, value: object) -> bool:
    spelt = str(value).lower()
    if spelt not in ("true", "false", "1", "0"):
        raise _wrong(path, value, "true or false")
    return spelt in ("true", "1")


def _as_float(value: object) -> float:
    with contextlib.suppress(ValueError, OverflowError):
        if isinstance(value, numbers.Real | str) and not isinstance(value, bool):
            return float(value)
    return math.nan


def number(path: str, value: object) -> float:
    if not 0 <= _as_float(value) < math.inf:
        raise _wrong(path, value, "a number, 0 or more")
    return _as_float(value)


def whole(least: int, most: int = 2**63) -> Reader:
    def read(path: str, value: object) -> int:
        real = _as_float(value)
        if not real.is_integer() or not least <= real <= most:
            limits = f"{least} or more" if most == 2**63 else f"from {least} to {most}"
            raise _wrong(path, value, f"a whole number, {limits}")
        return int(real)

    return read


size = whole(0)
count = whole(1)
stage = whole(0, 3)


def text(path: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value):
        raise _wrong(path, value, "a string that is not empty")
    return str(os.fspath(value))


def one_of(*choices: str) -> Reader:
    def read(path: str, value: object) -> str:
        if not isinstance(value, str) or value.lower() not in choices:
            raise _wrong(path, value, " or ".join(f'"{each}"' for each in choices))
        return value.lower()

    return read


tier = one_of("none", "cpu", "nvme")
_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "half": "fp16", "float32": "fp32"}


def precision(path: str, value: object) -> str:
    name = str(value).removeprefix("torch.")
    return str(one_of("bf16", "fp16", "fp32")(path, _PRECISIONS.get(name, name)))


def betas(path: str, value: object) -> tuple[float, ...]:
    if not isinstance(value, list | tuple) or len(value) != 2:
        raise _wrong(path, value, "two numbers")
    return tuple(number(path, each) for each in value)


def patterns(path: str, value: object) -> list[str]:
    """As regular expressions, which is what they are but for `*`."""
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        with contextlib.suppress(re.error, RecursionError, OverflowError):
            return [re.compile(each.replace("*", ".*")).pattern for each in value]
    raise _wrong(path, value, "a list of patterns of names")


def _is_one_slip(word: str, real: str) -> bool:
    """A letter added, lost or changed, or letters out of order."""
    same = next((i for i, letter in enumerate(word) if real[i : i + 1] != letter), len(word))
    tails = [(word[same + a :], real[same + b :]) for a, b in ((1, 0), (0, 1), (1, 1))]
    return sorted(word) == sorted(real) or any(a == b for a, b in tails)


def meant(word: str, names: Iterable[str]) -> str | None:
    """The name that `word` looks like a misspelling of."""

    def squeezed(name: str) -> str:
        return "".join(filter(str.isalnum, name[:100].lower()))

    real = {squeezed(name): name for name in names}
    own = squeezed(word)
    close = difflib.get_close_matches(own, real, n=1, cutoff=0.8)
    close = close or [name for name in real if _is_one_slip(own, name)]
    return real[close[0]] if close else None
