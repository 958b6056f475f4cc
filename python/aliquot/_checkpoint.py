"""`save` and `load`: hands the engine what only Python objects know, and gives it back to them."""

from __future__ import annotations

import numbers
import os
import random
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, overload

from torch import nn
from torch.optim import Optimizer

from . import _document, _engine, _hub, _model, _module_state, _optimizer, _optimizer_state
from ._engine import Error, OptionError
from ._options import read_path
from ._prepare import as_list

_Folder = str | os.PathLike[str]
_Optimizers = Optimizer | Sequence[Optimizer] | None


def _find_whole(model: nn.Module) -> _model.Prepared:
    prepared = _model.find(model)
    if not prepared.names.keys() <= set(map(id, model.parameters())):
        raise Error(
            f"this {type(model).__name__} lacks some of the parameters that it was prepared with; "
            "save and load the whole model, as it was given to aliquot.prepare"
        )
    return prepared


def _random_state() -> dict[str, Any]:
    state: dict[str, Any] = {"python": random.getstate()}
    if numpy := sys.modules.get("numpy"):
        state["numpy"] = numpy.random.get_state(legacy=False)
    return state


def _decode_random_state(document: _engine.Document) -> dict[str, Any]:
    # Torch imports NumPy wherever it is installed.
    return _document.decode(document, arrays=sys.modules.get("numpy") is not None)


def _set_random_state(state: dict[str, Any]) -> None:
    if "python" in state:
        random.setstate(state["python"])
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(state["numpy"])


def save(
    folder: _Folder,
    model: nn.Module,
    optimizer: _Optimizers = None,
    extra: Mapping[Any, Any] | None = None,
    *,
    keep: int | None = None,
    background: bool = False,
) -> Path:
    """Add a checkpoint to `folder`, and return its path. All ranks call it.

    If it raises, or the job is killed, the earlier checkpoints are whole.

    Args:
        folder: The same for all ranks, on a file system that they share. One for each model.
        model: A prepared model.
        optimizer: Its optimizer, a list of them, or None to save the model alone.
        extra: Plain data and tensors, such as a scheduler's `state_dict()`; `load` returns it.
        keep: How many of the folder's checkpoints to keep, this one included. None keeps all.
        background: Return once the state is copied; see `wait_for_save`.
    """
    path = read_path("folder", folder)
    if keep is not None and (isinstance(keep, bool) or not isinstance(keep, numbers.Integral)):
        raise OptionError(f"keep={keep!r} is a {type(keep).__name__}; it must be a whole number")
    if extra is not None and not isinstance(extra, Mapping):
        raise Error(f"extra is a {type(extra).__name__}; it must be a dict")
    prepared = _find_whole(model)
    prepared.drain("aliquot.save()")
    entries = model.state_dict(keep_vars=True)
    state = _engine.TrainingState(_module_state.dense(entries))
    optimizers = _optimizer.of(prepared, as_list(optimizer))
    for each in optimizers:
        each._take_changed_state()
    try:
        state.modules = _module_state.export(entries)
        state.hub = _document.encode(_hub.describe(model, entries), "the model's config")
        state.optimizers = [_optimizer_state.export(each) for each in optimizers]
        state.extra = _document.encode(extra or {}, "extra")
        state.random = _document.encode(_random_state(), "the random state")
    except Error as error:  # Perhaps on this rank alone.
        state.problem = str(error)
    keep = None if keep is None else max(-1 << 62, min(int(keep), 1 << 62))
    return Path(os.fsdecode(prepared.runtime.save(path, state, keep, bool(background))))


def wait_for_save(model: nn.Module) -> None:
    """Return once a background save is on the disk, or raise why it is not. All ranks call it.

    `save` and `load` do this first.
    """
    _model.find(model).runtime.wait_for_save()


@overload
def load(
    folder: _Folder,
    model: nn.Module,
    optimizer: _Optimizers = None,
    *,
    missing_ok: Literal[False] = False,
) -> dict[Any, Any]: ...
@overload
def load(
    folder: _Folder, model: nn.Module, optimizer: _Optimizers = None, *, missing_ok: bool
) -> dict[Any, Any] | None: ...
def load(
    folder: _Folder, model: nn.Module, optimizer: _Optimizers = None, *, missing_ok: bool = False
) -> dict[Any, Any] | None:
    """Resume from the newest finished checkpoint in `folder`, and return its `extra`.

    All ranks call it, on any number of ranks, stage and precision. A checkpoint that is damaged or
    does not fit raises and changes nothing.

    Args:
        folder: One that `save` was given, or a single checkpoint that it returned.
        model: A prepared model.
        optimizer: As it was saved. None loads the weights and buffers alone.
        missing_ok: If there is no checkpoint, return None instead of raising.
    """
    path = read_path("folder", folder)
    prepared = _find_whole(model)
    prepared.drain("aliquot.load()")
    optimizers = _optimizer.of(prepared, as_list(optimizer))
    modules = _module_state.Restoration(model)
    state = _engine.TrainingState(modules.entries)
    state.open = modules.open
    state.optimizers = [_engine.OptimizerState(each._describe()) for each in optimizers]
    read: dict[str, Any] = {}

    def objection(loaded: _engine.TrainingState) -> str:
        try:
            modules.take(loaded)
            read["optimizers"] = list(map(_optimizer_state.decode, loaded.optimizers))
            read["random"] = _decode_random_state(loaded.random)
            read["extra"] = _document.decode(loaded.extra)
        except Error as error:
            return f"cannot load {folder}: {error}"
        return ""

    if not prepared.runtime.load(path, state, bool(missing_ok), objection):
        return None
    try:
        modules.finish()
        for each, saved in zip(optimizers, read["optimizers"], strict=True):
            _optimizer_state.restore(each, *saved)
            each.zero_grad()
    except Exception as error:
        raise Error(f"the model is now partly loaded, and must be loaded again: {error}") from error
    _set_random_state(read["random"])
    return dict(read["extra"])
