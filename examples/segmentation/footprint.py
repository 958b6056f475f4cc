"""The memory that a run took, and what plain PyTorch would take."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from pathlib import Path

import torch
from torch import nn

import aliquot
from segmentation.network import loss_fn
from segmentation.volumes import Volume


def process_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


class Footprint:
    """Counts from now, as a budget does from when the model is built."""

    def __init__(self) -> None:
        # If Linux's record of the peak cannot be reset, the figure can only be too high.
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
        self._before = process_bytes("VmRSS")

    def peak(self, model: nn.Module) -> int:
        if next(model.parameters()).device.type != "cpu":
            return torch.accelerator.max_memory_allocated()
        return process_bytes("VmHWM") - self._before


def plain_bytes(build: Callable[[], nn.Module], volume: Volume) -> int:
    """A step's tensors with every activation kept. The plan runs on shapes, and allocates none."""
    batch = volume.batch()
    plan = aliquot.plan(
        lambda: (build(), (loss_fn, batch)),
        device="h100" if torch.accelerator.is_available() else "cpu",
        ranks=1,
        stage=0,
        precision="fp32",
        activations="keep",
        offload="none",
    )
    return plan.layouts[0].peak.bytes + sum(each.nbytes for each in batch)


def mebibytes(count: int) -> str:
    return f"{count / 2**20:,.0f} MiB"
