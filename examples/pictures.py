"""Records one step of a two-layer MLP at each stage, for docs/how-it-works.md.

torchrun --standalone --nproc-per-node 2 examples/pictures.py FOLDER
"""

from __future__ import annotations

import argparse
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch
from torch import nn

import aliquot

WIDTH, ROWS = 1024, 256


def loss_fn(model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    return nn.functional.mse_loss(model(rows), rows)


def draw(path: Path, micro_batches: int = 1, **options: Any) -> None:
    first, second = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2))
    model = nn.Sequential(OrderedDict(first=first, tanh=nn.Tanh(), second=second))
    optimizer = torch.optim.AdamW(model.parameters())
    # With shared memory there would be nothing to all-gather, and with larger units both layers
    # would be unsharded at once.
    aliquot.prepare(model, optimizer, transport="c10d", unit_bytes="1MiB", **options)
    batches = [torch.ones(ROWS, WIDTH)] * micro_batches

    def step() -> None:
        if "pipeline" in options:
            aliquot.train_step(model, optimizer, loss_fn, batches)
        else:
            loss_fn(model, batches[0]).backward()
            optimizer.step()
            optimizer.zero_grad()

    for _ in range(3):
        step()
    with aliquot.record(model, report=path) as peaks:
        step()
    if torch.distributed.get_rank() == 0:
        print(f"{path}: rank 0 peaks at {peaks[0].bytes / 2**20:.1f} MiB, in {peaks[0].cause}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for stage in range(4):
        draw(folder / f"stage-{stage}.svg", stage=stage)
    draw(folder / "pipeline.svg", 4, stage=0, pipeline=2, cuts=["second"])


if __name__ == "__main__":
    main()
