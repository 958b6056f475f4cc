"""Reads a DeepSpeed config into a dict, from wherever DeepSpeed would."""

import base64
import contextlib
import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from .._core import _text
from .._engine import OptionError
from ._keys import KEYS, OLD_NAMES, SECTIONS
from ._values import meant

MOST_KIB = 256
MOST_DEPTH = 32
_TOO_DEEP = f"it is nested more than {MOST_DEPTH} deep"
_UNNAMED = "the DeepSpeed config"

_TOP_KEYS = sorted({path.partition(".")[0] for path in (*KEYS, *SECTIONS, *OLD_NAMES)})
# Other programs' files share keys such as fp16 and gradient_accumulation_steps, but not these.
_TELLING_KEYS = {"zero_optimization", "train_batch_size", "train_micro_batch_size_per_gpu"}
_ACCELERATE = (
    "a config of accelerate's",
    "give the file that its deepspeed_config_file names, or write one with its settings, like "
    '{"zero_optimization": {"stage": 3}, "bf16": {"enabled": true}}',
)
_ARGUMENTS = ("a trainer's arguments", "give the file that their deepspeed argument names")
_WANTED = "give a file like ds_config.json"
# By a key that gives it away: what a file is, and the remedy.
_OTHER_FILES = {
    "compute_environment": _ACCELERATE,
    "distributed_type": _ACCELERATE,
    "deepspeed_config": _ACCELERATE,
    "fsdp_config": _ACCELERATE,
    "deepspeed": _ARGUMENTS,
    "output_dir": _ARGUMENTS,
    "per_device_train_batch_size": _ARGUMENTS,
    "model_name_or_path": _ARGUMENTS,
    "model_type": ("a Transformers model's config", _WANTED),
    "peft_type": ("a PEFT adapter's config", _WANTED),
    "log_history": ("a Trainer's state", _WANTED),
    "aliquot_format": ("a checkpoint's manifest", _WANTED),
}


def _refuse_other_file(keys: Collection[str]) -> None:
    """DeepSpeed ignores unknown keys, so any file at all would stand for stage 0 in fp32."""
    # A trainer's arguments may have a train_batch_size too.
    telling = _TELLING_KEYS - ({"train_batch_size"} if "output_dir" in keys else set())
    for key, (kind, remedy) in _OTHER_FILES.items():
        if key in keys and telling.isdisjoint(keys):
            raise OptionError(f"it is {kind} (it has {key}), not a DeepSpeed config; {remedy}")


def _require_config(entries: dict[str, Any]) -> None:
    _refuse_other_file(entries)
    if "zero_optimization" in entries:
        return
    for key, value in entries.items():
        if key not in _TOP_KEYS and isinstance(value, dict) and "zero_optimization" in value:
            raise OptionError(
                f"the DeepSpeed config lies under its key {key!r:.80}; give that alone"
            )
    # A key that is misspelt or misplaced gets an error of its own.
    inner = {path.rpartition(".")[2] for path in KEYS} | {*KEYS, *_TOP_KEYS}
    if inner.isdisjoint(entries) and not any(meant(key, _TOP_KEYS) for key in list(entries)[:100]):
        raise OptionError(
            f"it is not a DeepSpeed config: it has none of DeepSpeed's keys, only such as "
            f"{next(iter(entries))!r:.80}; {_WANTED}"
        )


def _copy(value: Any, depth: int = 0) -> Any:
    if not isinstance(value, Mapping | list | tuple):
        return value
    if depth == MOST_DEPTH:
        raise OptionError(_TOO_DEEP)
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


def _parse(text: str) -> dict[str, Any]:
    import hjson  # Here, so that a dict needs only torch, as on the machines of `make test-gpu`.

    if not text.lstrip().startswith("{"):
        # Hjson needs no outer braces, and so takes much YAML, but loses its nesting.
        _refuse_other_file(set(re.findall(r"^[\"']?(\w+)[\"']?[ \t]*[:=]", text, re.MULTILINE)))
        if nested := re.search(r"^(\w+):[ \t]*(?:#.*)?\n+[ \t]+\w+:", text, re.MULTILINE):
            raise OptionError(
                f"it is YAML, with keys indented under {nested[1]!r:.80}; a DeepSpeed config is "
                "JSON, in braces"
            )
    try:
        parsed = hjson.loads(text, object_pairs_hook=_without_duplicates)
    except OptionError:
        raise
    except RecursionError:
        raise OptionError(_TOO_DEEP) from None
    except (ValueError, IndexError, OverflowError) as error:
        raise OptionError(f"it is not JSON: {error}") from None
    if not isinstance(parsed, dict):
        raise OptionError("it must hold one JSON object, in braces")
    return parsed


def fetch(source: object) -> tuple[str, Mapping[Any, Any] | str]:
    """What messages call the config, and the config as a dict or as text."""
    if isinstance(source, Mapping):
        return _UNNAMED, source
    if not isinstance(source, str | bytes | os.PathLike):
        raise OptionError(f"{_UNNAMED} is a {type(source).__name__}; it must be a dict or a path")
    if isinstance(source, str) and not os.path.exists(source):
        # Some launchers pass the config itself, in URL-safe base64.
        with contextlib.suppress(ValueError):
            text = base64.urlsafe_b64decode(source).decode()
            if text.lstrip().startswith("{") and ":" in text:
                return _UNNAMED, text
    name = os.fsdecode(source)
    return name, _text.read(os.path.expanduser(name), MOST_KIB)


def parse(fetched: Mapping[Any, Any] | str) -> dict[str, Any]:
    """Returns a copy of its own. Errors do not name the config."""
    parsed = _parse(fetched) if isinstance(fetched, str) else fetched
    if not parsed:
        raise OptionError("it is empty")
    entries = dict(_copy(parsed))
    _require_config(entries)
    return entries
