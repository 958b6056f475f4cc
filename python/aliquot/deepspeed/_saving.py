"""The engine's checkpoints: Aliquot's, in DeepSpeed's folders of tags."""

import os
import sys
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .._checkpoint import _zero_checkpoint, _zero_resume
from .._checkpoint._save_load import load, load_deepspeeds, save
from .._core._options import read_path
from .._engine import Error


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


def save_tag(
    save_dir: Any,
    tag: str,
    module: nn.Module,
    optimizer: Any,
    extra: dict[str, Any],
    latest: bool,
    exclude_frozen: bool,
) -> None:
    """Collective. With `latest`, the file of that name then holds the tag."""
    folder = _folder("save_dir", save_dir)
    if _zero_checkpoint.is_one(os.fsencode(folder / tag)):
        raise Error(f"{folder / tag} is a checkpoint of DeepSpeed's; choose another tag or folder")
    save(folder / tag, module, optimizer, extra, keep=1, exclude_frozen=exclude_frozen or None)
    if latest and dist.get_rank() == 0:
        _replace(folder / "latest", lambda file: file.write(os.fsencode(tag)))
    dist.barrier()


def find_tag(load_dir: Any, tag: Any, module: nn.Module) -> str | None:
    """The tag's folder, by default the latest's. None if nothing has been saved yet."""
    folder = _folder("load_dir", load_dir)
    if tag is not None:
        return str(folder / str(tag))
    if (folder / "latest").is_file():
        return os.fsdecode(_zero_checkpoint.follow_latest(os.fsencode(folder)))
    # A job that lost only its file `latest` must not start again from step 0.
    if found := next(folder.glob("save-*"), None) or next(folder.glob("*/save-*"), None):
        raise Error(
            f"there is no {folder / 'latest'}, but there is a checkpoint in {found.parent}; call "
            f"load_checkpoint({str(found.parent.parent)!r}, tag={found.parent.name!r}), or give a "
            "new folder to start afresh"
        )
    if _zero_checkpoint.is_one(os.fsencode(folder)):
        raise Error(
            f"{folder} is itself a checkpoint; call "
            f"load_checkpoint({str(folder.parent)!r}, tag={folder.name!r})"
        )
    load(folder, module, missing_ok=True)  # It raises for any other sign of a run.
    if dist.get_rank() == 0:
        print(f"aliquot: nothing is loaded, as there is no {folder}/latest", file=sys.stderr)
    return None


def load_tag(
    path: str, module: nn.Module, optimizer: Any, strict: bool, scheduler: Any
) -> dict[Any, Any]:
    """Collective. Returns what was saved as `extra`, or the same of a checkpoint of DeepSpeed's."""
    if _zero_checkpoint.is_one(os.fsencode(path)):
        fit = _zero_resume.Fit.EXACT if strict else _zero_resume.Fit.ANY
        return load_deepspeeds(os.fsencode(path), module, optimizer, fit, scheduler)
    try:
        return load(path, module, optimizer)
    except Error as error:
        if strict or "another model" not in str(error):
            raise
        raise Error(
            f"{error}. load_module_strict=False is only for checkpoints that DeepSpeed wrote; "
            "use aliquot merge, and module.load_state_dict(..., strict=False)"
        ) from None


def save_state_dict(entries: dict[str, Any], save_dir: Any, name: str) -> None:
    path = _folder("save_dir", save_dir) / name
    path.parent.mkdir(parents=True, exist_ok=True)
    _replace(path, lambda file: torch.save(entries, file))
