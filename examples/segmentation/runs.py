"""What a run's checkpoints mean: the network, its classes, and the cases that it has not seen."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import NamedTuple


class Setup(NamedTuple):
    network: str
    width: int
    channels: int
    label_ids: list[int]
    held_out: list[str]


def saves(checkpoints: Path) -> Path:
    return checkpoints / "saves"


def read_setup(checkpoints: Path) -> Setup | None:
    """None until the run has saved."""
    if not any(saves(checkpoints).glob("save-*")):
        return None
    try:
        return Setup(**json.loads((checkpoints / "setup.json").read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        sys.exit(f"cannot read {checkpoints / 'setup.json'}: {error}")


def record_setup(checkpoints: Path, setup: Setup) -> None:
    """Refuses to resume a run that had another."""
    if saved := read_setup(checkpoints):
        for field, theirs, ours in zip(Setup._fields, saved, setup, strict=True):
            if theirs != ours:
                sys.exit(
                    f"the run in {checkpoints} has {field} {theirs}, and this one {ours}; "
                    "give the same data and flags, or another folder as --checkpoints"
                )
        return
    try:
        checkpoints.mkdir(parents=True, exist_ok=True)
        (checkpoints / "setup.json").write_text(json.dumps(setup._asdict()))
    except OSError as error:
        sys.exit(f"cannot write in {checkpoints}: {error.strerror}")
