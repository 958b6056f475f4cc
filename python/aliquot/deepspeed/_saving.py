"""The engine's checkpoints: Aliquot's, in DeepSpeed's folders of tags."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from .._checkpoint import _zero_checkpoint
from .._checkpoint._save_load import load, save
from .._core import _model
from .._core._options import read_path
from .._engine import Error
from .._training._adapting import copy_to_cpu

if TYPE_CHECKING:
    from .engine import DeepSpeedEngine

_COUNTS = ("global_steps", "global_samples")


def _folder(name: str, value: object) -> Path:
    return Path(os.fsdecode(read_path(name, value)))


def _replace(path: Path, write: Any) -> None:
    """So that a job that is killed leaves the old file or the new."""
    partial = path.with_name(path.name + ".partial")
    try:
        with partial.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def save_checkpoint(
    engine: DeepSpeedEngine, save_dir: Any, tag: str, client_state: Mapping[Any, Any], latest: bool
) -> None:
    folder, scheduler = _folder("save_dir", save_dir), engine.lr_scheduler
    if _zero_checkpoint.is_one(os.fsencode(folder / tag)):
        raise Error(f"{folder / tag} is a checkpoint of DeepSpeed's; choose another tag or folder")
    extra = {name: getattr(engine, name) for name in _COUNTS} | {
        "step_so_far": engine._step_so_far(),
        "client_state": dict(client_state),
        "lr_scheduler": None if scheduler is None else scheduler.state_dict(),
    }
    save(folder / tag, engine.module, engine.optimizer, extra, keep=1)
    if latest and dist.get_rank() == 0:
        _replace(folder / "latest", lambda file: file.write(os.fsencode(tag)))
    dist.barrier()


def _load_deepspeeds(engine: DeepSpeedEngine, path: bytes, strict: bool, optimizer: bool) -> None:
    if optimizer:
        raise Error(
            f"DeepSpeed wrote {os.fsdecode(path)}, and Aliquot reads only its weights; pass "
            "load_module_only=True to start from those with a new optimizer state"
        )
    files = _zero_checkpoint.read(path).files
    engine.module.load_state_dict({name: files.read(name) for name in files.names()}, strict)


def _require_fresh(engine: DeepSpeedEngine, folder: Path) -> None:
    """A job that lost only its file `latest` must not start again from step 0."""
    if (found := next(folder.glob("save-*"), None) or next(folder.glob("*/save-*"), None)) is None:
        load(folder, engine.module, missing_ok=True)  # It raises for any other sign of a run.
        return
    raise Error(
        f"there is no {folder / 'latest'}, but there is a checkpoint in {found.parent}; call "
        f"load_checkpoint({str(found.parent.parent)!r}, tag={found.parent.name!r}), or give a "
        "new folder to start afresh"
    )


def load_checkpoint(
    engine: DeepSpeedEngine, load_dir: Any, tag: Any, strict: bool, parts: Mapping[str, bool]
) -> tuple[str, dict[Any, Any]] | tuple[None, None]:
    """`parts` says whether to load the "optimizer", the "scheduler" and the "counts"."""
    folder = _folder("load_dir", load_dir)
    if tag is None and not (folder / "latest").is_file():
        _require_fresh(engine, folder)
        if dist.get_rank() == 0:
            print(f"aliquot: nothing is loaded, as there is no {folder}/latest", file=sys.stderr)
        return None, None
    path = os.fsencode(folder if tag is None else folder / str(tag))
    path = _zero_checkpoint.follow_latest(path) if tag is None else path
    optimizer = engine.optimizer if parts["optimizer"] else None
    if _zero_checkpoint.is_one(path):
        _load_deepspeeds(engine, path, strict, optimizer is not None)
        return os.fsdecode(path), {}
    try:
        extra = load(os.fsdecode(path), engine.module, optimizer)
    except Error as error:
        if strict or "another model" not in str(error):
            raise
        raise Error(
            f"{error}. load_module_strict=False is only for checkpoints that DeepSpeed wrote; "
            "use aliquot merge, and module.load_state_dict(..., strict=False)"
        ) from None
    if parts["scheduler"] and engine.lr_scheduler is not None and extra.get("lr_scheduler"):
        engine.lr_scheduler.load_state_dict(extra["lr_scheduler"])
    counts = {name: extra.get(name, 0) for name in _COUNTS}
    if parts["counts"]:
        done, of = extra.get("step_so_far", (0, 1))
        if optimizer is None:  # The gradients come with its state.
            done = 0
            engine.zero_grad()
        engine._resume_at(counts["global_steps"], counts["global_samples"], done, of)
    return os.fsdecode(path), counts | extra.get("client_state", {})


def _whole_entry(engine: DeepSpeedEngine, name: str, value: torch.Tensor) -> torch.Tensor | None:
    """A copy on rank 0's CPU, and None on other ranks."""
    if engine._reads_together():
        (copy,) = _model.find(engine.module).runtime.full_state_dict([(name, value)])
        return copy.to(value.dtype) if dist.get_rank() == 0 else None
    return copy_to_cpu(value) if dist.get_rank() == 0 else None


def save_16bit_model(engine: DeepSpeedEngine, save_dir: Any, name: str, frozen_too: bool) -> None:
    """The device holds one whole tensor at a time."""
    path = _folder("save_dir", save_dir) / name
    _model.find(engine.module).drain("save_16bit_model()")
    copies: dict[int, Any] = {}
    entries = {}
    for key, value in engine.module.state_dict(keep_vars=True).items():
        if not torch.is_tensor(value):
            entries[key] = value
        elif frozen_too or value.requires_grad or not isinstance(value, torch.nn.Parameter):
            if id(value) not in copies:
                copies[id(value)] = _whole_entry(engine, key, value)
            entries[key] = copies[id(value)]
    if dist.get_rank() == 0:
        path.parent.mkdir(parents=True, exist_ok=True)
        _replace(path, lambda file: torch.save(entries, file))
