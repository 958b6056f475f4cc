"""Finds the files that a model has its frozen parameters from, so a checkpoint can omit them."""

import contextlib
import os
import sys
from pathlib import Path
from typing import Any

from torch import nn

from .. import _engine
from .._core._model import Prepared, plain_name
from . import _hub
from ._entries import Entries


def _source_of(inner: Any) -> Path | None:
    """The folder that `from_pretrained` read. Nothing is downloaded."""
    if os.path.isdir(name := inner.name_or_path):
        return Path(name)
    revision = getattr(inner.config, "_commit_hash", None)
    with contextlib.suppress(ValueError):  # It is no name of the hub's.
        hub = sys.modules["huggingface_hub"]
        config = hub.try_to_load_from_cache(name, "config.json", revision=revision)
        return Path(config).parent if isinstance(config, str) else None
    return None


def _find(model: nn.Module, entries: Entries, path: bytes) -> _engine.BaseHints:
    files, hints = _engine.WeightFiles(path), _engine.BaseHints(path.decode(errors="replace"))
    flat = {plain_name(name): value for name, value in entries.flat.items()}
    at = _hub.locate(model, entries.quantised | flat, _engine.WeightSources(path, files))
    keys = set(files.names())
    found = {name: at.renamed.get(name, name) for name in entries.quantised | flat}
    found = {name: key for name, key in found.items() if key in keys}
    weights = ((name, each) for name, each in entries.quantised.items() if name in found | at.made)
    parts = {part for name, each in weights for part, _ in each.parts(name)}
    for name in found.keys() - parts:
        hints.find(name, files, found[name])
    hints.made = {name: each.read for name, each in at.made.items() if name not in parts}
    hints.rebuilt = parts
    return hints


def hints_for(
    model: nn.Module, prepared: Prepared, entries: Entries, exclude_frozen: bool | None
) -> _engine.BaseHints | None:
    """None if the checkpoint is to hold all the parameters."""
    if not (getattr(model, "peft_config", None) if exclude_frozen is None else exclude_frozen):
        return None
    inner, hints = _hub.only_pretrained(model), _engine.BaseHints("")
    if not prepared.weights_path and not getattr(inner, "name_or_path", None):
        hints.rebuilt = set(map(plain_name, entries.flat)) if exclude_frozen else set()
    elif source := prepared.weights_path or _source_of(inner):
        # Whatever keeps this rank from the files, the parameters can be saved instead.
        with contextlib.suppress(Exception):
            return _find(model, entries, os.fsencode(os.path.abspath(source)))
    return hints
