"""Reads counts and rates as people write them: "7.5B", "312 TFLOP/s", "100Gbit/s"."""

import contextlib
import math
import numbers
import re

from .. import _engine
from .._engine import OptionError

_NUMBER = r"(?P<number>(?:\d{1,3}(?:[,_]\d{3})+|\d+)(?:\.\d*)?(?:e[+-]?\d+)?|\.\d+)\s*"
_COUNT = re.compile(_NUMBER + r"(?P<prefix>[kmbgt]?)", re.IGNORECASE)
_FLOPS = re.compile(_NUMBER + r"(?P<prefix>[kmgtp]?)(?:flops?(?:/s)?)?", re.IGNORECASE)
_BITS = re.compile(_NUMBER + r"(?P<prefix>[kKMGT]?)(?:b/s|bps|[bB]its?(?:/s)?)")
_BITS_OR_BYTES = re.compile(r"[kKMGT]b\s*$|(?i:[kmgt]i?(/s|ps)?)\s*$")
_PREFIXES = {"": 1, "k": 1e3, "m": 1e6, "b": 1e9, "g": 1e9, "t": 1e12, "p": 1e15}
_LONGEST = 64


def _match(pattern: re.Pattern[str], text: str) -> float | None:
    if len(text) > _LONGEST or not (found := pattern.fullmatch(text.strip())):
        return None
    return float(re.sub("[,_]", "", found["number"])) * _PREFIXES[found["prefix"].lower()]


def _positive(name: str, value: object, number: object, example: str) -> float:
    real = isinstance(number, numbers.Real) and not isinstance(number, bool)
    if not (real and 0 < number < 2**70):  # type: ignore[operator]
        raise OptionError(f"{name}={value!r} is not a figure above 0; write it like {example}")
    return float(number)  # type: ignore[arg-type]


def is_count(text: str) -> bool:
    return _match(_COUNT, text) is not None


def count(name: str, value: object) -> int:
    number = _match(_COUNT, value) if isinstance(value, str) else value
    exact = _positive(name, value, number, '"7.5B" or 7.5e9')
    if not math.isclose(exact, round(exact), rel_tol=1e-12) or exact >= 2**62:
        raise OptionError(f'{name}={value!r} is not a count; write it like "7.5B" or 7.5e9')
    return round(exact)


def flops(name: str, value: object) -> float:
    number = _match(_FLOPS, value) if isinstance(value, str) else value
    return _positive(name, value, number, '"200T" or 2e14')


def size(name: str, value: object) -> int:
    number = _engine.parse_bytes(name, value) if isinstance(value, str) else value
    return round(min(_positive(name, value, number, '"80GiB"'), 2**62))


def rate(name: str, value: object) -> float:
    """In bytes a second. A small b is a bit."""
    number = None if isinstance(value, str) else value
    if isinstance(value, str) and (bits := _match(_BITS, value)) is not None:
        number = bits / 8
    elif isinstance(value, str) and not _BITS_OR_BYTES.search(value):
        with contextlib.suppress(OptionError):
            number = _engine.parse_bytes(name, re.sub(r"(/s|ps)\s*$", "", value))
    return _positive(name, value, number, '"25GB/s" or "200Gbit/s"')
