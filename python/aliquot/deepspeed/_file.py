"""Reads a DeepSpeed config into a dict, from wherever DeepSpeed would."""

from __future__ import annotations

import base64
import contextlib
import json
import os
from collections.abc import Mapping
from typing import Any

from .._engine import OptionError

MOST_BYTES = 256 * 1024
MOST_DEPTH = 32


def _too_deep() -> OptionError:
    return OptionError(f"it is nested more than {MOST_DEPTH} deep")


def _copy(value: Any, depth: int = 0) -> Any:
    if not isinstance(value, Mapping | list | tuple):
        return value
    if depth == MOST_DEPTH:
        raise _too_deep()
    if isinstance(value, Mapping):
        return {str(key): _copy(item, depth + 1) for key, item in value.items()}
    return [_copy(item, depth + 1) for item in value]


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    for key, value in pairs:
        if key in entries:
            raise OptionError(f"the key {key!r} is a duplicate; keep one of the two")
        entries[key] = value
    return entries


def _decode(data: bytes) -> str:
    if len(data) > MOST_BYTES:
        raise OptionError(f"it is larger than the limit of {MOST_BYTES // 1024} KiB")
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        if encoding == "utf-8":
            with contextlib.suppress(UnicodeDecodeError):
                return data.decode("cp1252")  # What Windows calls ANSI.
        raise OptionError(f"it is not text: {error}") from None


def _parse(data: bytes) -> dict[str, Any]:
    import hjson

    text = _decode(data).replace("\r\n", "\n").replace("\r", "\n")
    try:
        parsed = hjson.loads(text, object_pairs_hook=_without_duplicates)
    except OptionError:
        raise
    except RecursionError:
        raise _too_deep() from None
    except (ValueError, IndexError, OverflowError) as error:
        raise OptionError(f"it is not JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise OptionError("it must hold one JSON object, in braces")
    return parsed


def _encoded(source: object) -> bytes | None:
    """Some launchers pass the config itself, in URL-safe base64."""
    with contextlib.suppress(ValueError):
        if isinstance(source, str) and not os.path.exists(source):
            data = base64.urlsafe_b64decode(source)
            return data if data.lstrip().startswith(b"{") and b":" in data else None
    return None


def name_of(source: object) -> str:
    is_path = isinstance(source, str | bytes | os.PathLike) and _encoded(source) is None
    return os.fsdecode(source) if is_path else "the DeepSpeed config"  # type: ignore[arg-type]


def read(source: object) -> dict[str, Any]:
    """A copy of its own. Errors do not name the source."""
    if isinstance(source, Mapping):
        parsed = source
    elif (data := _encoded(source)) is not None:
        parsed = _parse(data)
    elif isinstance(source, str | bytes | os.PathLike):
        try:
            with open(os.path.expanduser(source), "rb") as file:
                data = file.read(MOST_BYTES + 1)
        except OSError as error:
            raise OptionError(f"cannot read it: {error.strerror}") from None
        parsed = _parse(data)
    else:
        raise OptionError(f"it is a {type(source).__name__}; it must be a dict or a path")
    if not parsed:
        raise OptionError("it is empty")
    return dict(_copy(parsed))
