"""`save` and `load`: hands the engine what only Python objects know, and gives it back to them."""

import functools
import multiprocessing.util
import numbers
import os
import signal
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, overload

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from .. import _engine
from .._core import _model, _preemption, _quantised, _random_state, _signal_handlers
from .._core._ddp import unwrap
from .._core._options import PathLike, read_path
from .._engine import Error, OptionError
from .._optim import _optimizer
from . import (
    _base,
    _document,
    _hub,
    _module_state,
    _optimizer_state,
    _zero_checkpoint,
    _zero_resume,
)
from ._entries import Entries

_Optimizers = Optimizer | Sequence[Optimizer] | None


def _drain_whole(model: nn.Module, call: str) -> _model.Prepared:
    prepared = _model.find(model)
    prepared.follow_changes(_model.always)
    prepared.restore_parts()
    present = {id(each) for _, each in _quantised.parameters_of(model)}
    absent = (name for key, name in prepared.names.items() if key not in present)
    if missing := [name for name in absent if _model.is_in_model(name)]:
        raise Error(
            f"this {type(model).__name__} lacks parameters that it was prepared with, such as "
            f"'{missing[-1]}'; save and load the whole model, as it was given to aliquot.prepare. "
            "If they were removed, as by merge_and_unload(), save aliquot.full_state_dict(model)"
        )
    prepared.drain(call)
    return prepared


def _read_arguments(folder: object, keep: object, extra: object) -> tuple[bytes, int | None]:
    path = read_path("folder", folder)
    if isinstance(keep, bool) or not isinstance(keep, numbers.Integral | None):
        raise OptionError(f"keep={keep!r} is a {type(keep).__name__}; it must be a whole number")
    if keep is not None and int(keep) < 1:
        raise OptionError(f"keep={keep} is not at least 1; leave it unset to keep all")
    if extra is not None and not isinstance(extra, Mapping):
        raise Error(f"extra is a {type(extra).__name__}; it must be a dict")
    return path, None if keep is None else min(int(keep), 1 << 62)


def _exit_if_a_save_failed() -> None:
    _engine.wait_for_all_saves()
    sys.stdout.flush()
    _engine.exit_if_a_save_failed()


@functools.cache
def _watch_exit(_process: int) -> None:
    """A process that multiprocessing has forked ends without the exit handlers of C."""
    if multiprocessing.parent_process() is not None:
        multiprocessing.util.Finalize(None, _exit_if_a_save_failed, exitpriority=-100)


def save(
    folder: PathLike,
    model: nn.Module,
    optimizer: _Optimizers = None,
    extra: Mapping[Any, Any] | None = None,
    *,
    keep: int | None = None,
    background: bool = False,
    exclude_frozen: bool | None = None,
) -> Path:
    """Add a checkpoint to `folder`, and return its path. All ranks call it.

    If it raises, or the job is killed, the earlier checkpoints are whole.

    Args:
        folder: The same for all ranks, on a file system that they share. One for each model.
        model: A prepared model.
        optimizer: Its optimizer, a list of them, or None to save the model alone.
        extra: Plain data and tensors, such as a scheduler's `state_dict()`; `load` returns it.
        keep: How many of this run's checkpoints to keep, this one included. None keeps all.
        background: Return once the state is copied; see `wait_for_save`.
        exclude_frozen: Whether to leave out frozen parameters; by default, a PEFT model's base.
    """
    _signal_handlers.refuse_inside("aliquot.save()")
    path, keep = _read_arguments(folder, keep, extra)
    model = unwrap(model)
    prepared = _drain_whole(model, "aliquot.save()")
    entries = Entries(model)
    state = _engine.TrainingState(_module_state.dense(entries.flat))
    drivers = _optimizer.drivers_of(prepared, optimizer)
    for each in drivers:
        each.take_changed_state()
    state.base = _base.hints_for(model, prepared, entries, exclude_frozen)
    try:
        state.modules = _module_state.export(entries.flat)
        state.hub = _document.encode(_hub.describe(model, entries), "the model's config")
        state.optimizers = [_optimizer_state.export(each) for each in drivers]
        state.extra = _document.encode(extra or {}, "extra")
        state.random = _document.encode(_random_state.get(), "the random state")
    except Error as error:  # Perhaps on this rank alone.
        state.problem = str(error)
    if background:
        _watch_exit(os.getpid())
    return Path(os.fsdecode(prepared.runtime.save(path, state, keep, bool(background))))


def save_if_preempted(
    folder: PathLike,
    model: nn.Module,
    optimizer: _Optimizers = None,
    extra: Mapping[Any, Any] | Callable[[], Mapping[Any, Any]] | None = None,
    *,
    keep: int | None = None,
    signals: Iterable[int] = (signal.SIGTERM, signal.SIGUSR1),
) -> Path | None:
    """`save` if one of `signals` has reached any rank, or else return None.

    All ranks call it after every step, and all get the same answer. From the first call on, those
    signals no longer end the process; the program should, once it is given a path.

    Args:
        folder: As for `save`, as are `model`, `optimizer` and `keep`.
        extra: As for `save`, or a function that gives it and is called only to save.
        signals: Those that announce the end of the job.
    """
    # A mistake must not wait for the signal to show.
    _read_arguments(folder, keep, None if callable(extra) else extra)
    prepared = _model.find(model)
    _optimizer.drivers_of(prepared, optimizer)
    watched = list(signals) if isinstance(signals, Iterable) else [signals]
    if not all(isinstance(each, int) and 0 < each < signal.NSIG for each in watched):
        raise OptionError(f"signals={signals!r:.80} must be a list like [signal.SIGTERM]")
    _preemption.outlive_workers(watched)
    if not (arrived := prepared.runtime.agree_on_signals(watched)):
        return None
    path = save(folder, model, optimizer, extra() if callable(extra) else extra, keep=keep)
    _engine.forget_signals(arrived)
    if dist.is_initialized() and dist.get_rank() == 0:
        _engine.notice(f"saved {str(path)!r} after signal {arrived[0]}")
    return path


def wait_for_save(model: nn.Module) -> None:
    """Return once a background save is on the disk, or raise why it is not. All ranks call it.

    `load` does this first. After a failure that nothing has raised, the process exits with 1.
    """
    _model.find(model).runtime.wait_for_save()


def load_deepspeeds(
    path: bytes,
    model: nn.Module,
    optimizer: _Optimizers,
    fit: _zero_resume.Fit,
    scheduler: Any = None,
) -> dict[Any, Any]:
    """`load`, for a checkpoint that DeepSpeed wrote. `scheduler` is only checked against it."""
    model = unwrap(model)
    prepared = _drain_whole(model, "aliquot.load()")
    drivers = _optimizer.adopted_drivers(prepared, optimizer)
    return _zero_resume.load(path, model, prepared, drivers, fit, scheduler)


@overload
def load(
    folder: PathLike,
    model: nn.Module,
    optimizer: _Optimizers = None,
    *,
    missing_ok: Literal[False] = False,
) -> dict[Any, Any]: ...
@overload
def load(
    folder: PathLike, model: nn.Module, optimizer: _Optimizers = None, *, missing_ok: bool
) -> dict[Any, Any] | None: ...
def load(
    folder: PathLike, model: nn.Module, optimizer: _Optimizers = None, *, missing_ok: bool = False
) -> dict[Any, Any] | None:
    """Resume from the newest finished checkpoint in `folder`, and return its `extra`.

    All ranks call it, on any number of ranks, stage and precision. A checkpoint that is damaged or
    does not fit raises and changes nothing.

    Args:
        folder: One that `save` was given, a single checkpoint that it returned, or DeepSpeed's.
        model: A prepared model.
        optimizer: As it was saved. None loads the weights and buffers alone.
        missing_ok: If the folder is fresh, return None instead of raising.
    """
    _signal_handlers.refuse_inside("aliquot.load()")
    path = read_path("folder", folder)
    if theirs := _zero_checkpoint.to_resume(path):
        return load_deepspeeds(theirs, model, optimizer, _zero_resume.Fit.TRAINABLE)
    model = unwrap(model)
    prepared = _drain_whole(model, "aliquot.load()")
    drivers = _optimizer.adopted_drivers(prepared, optimizer)
    modules = _module_state.Restoration(model)
    state = _engine.TrainingState(modules.entries)
    state.open = modules.open
    state.optimizers = [_engine.OptimizerState(each.describe()) for each in drivers]
    read: dict[str, Any] = {}

    def objection(loaded: _engine.TrainingState) -> str:
        try:
            modules.take(loaded)
            read["optimizers"] = [
                _optimizer_state.read(*each)
                for each in zip(drivers, loaded.optimizers, strict=True)
            ]
            read["random"] = _document.decode(loaded.random, arrays=bool(sys.modules.get("numpy")))
            read["extra"] = _document.decode(loaded.extra)
        except Error as error:
            return f"cannot load {folder}: {error}"
        return ""

    if not prepared.runtime.load(path, state, bool(missing_ok), objection):
        return None
    try:
        modules.finish()
        for each, saved in zip(drivers, read["optimizers"], strict=True):
            _optimizer_state.restore(each, *saved)
            prepared.zero_grad_calls += 1
    except Exception as error:
        raise Error(f"the model is now partly loaded, and must be loaded again: {error}") from error
    _random_state.restore(read["random"])
    return dict(read["extra"])
