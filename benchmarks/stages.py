"""The largest model that trains as a pipeline of 1, 2, 4 and 8 stages, under one cap a rank.

The model is a stack of residual MLP blocks under AdamW, built with `empty_weights`. A trial trains
it for two steps, with the cap as its `memory` and no disk.
It passes if, on every rank, the kernel's high-water mark of resident memory,
above what the process held before, is within the cap. All ranks are forked from this process.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import socket
from functools import partial
from multiprocessing.connection import Connection

import torch
from largest import MIB, Trial, reset_peak, search, status
from torch import nn

import aliquot

WIDTH, ROWS, MICRO_BATCHES = 256, 16, 8


class Block(nn.Sequential):
    def __init__(self, width: int = WIDTH) -> None:
        super().__init__(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + torch.as_tensor(super().forward(x))


def loss_fn(model: nn.Module, rows: torch.Tensor) -> torch.Tensor:
    return nn.functional.mse_loss(model(rows), rows)


def run_rank(rank: int, stages: int, port: int, cap: int, blocks: int, results: Connection) -> None:
    os.environ.update(
        RANK=str(rank), WORLD_SIZE=str(stages), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port)
    )
    torch.manual_seed(0)
    batches = torch.randn(MICRO_BATCHES, ROWS, WIDTH).unbind()
    before = reset_peak()
    with aliquot.empty_weights():
        model = nn.Sequential(*(Block() for _ in range(blocks)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    try:
        aliquot.prepare(
            model, optimizer, pipeline=stages, memory=cap, example=(loss_fn, batches[0])
        )
    except aliquot.OptionError:
        results.send(cap + 1)
        return
    for _ in range(2):
        aliquot.train_step(model, optimizer, loss_fn, batches)
    results.send(status("VmHWM") - before)


def trial(stages: int, cap: int, blocks: int) -> Trial | None:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    ranks = [
        context.Process(target=run_rank, args=(rank, stages, port, cap, blocks, theirs))
        for rank in range(stages)
    ]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join()
    if any(each.exitcode for each in ranks):
        raise SystemExit(f"a rank failed, with {blocks} blocks on {stages} stages")
    peak = max(ours.recv() for _ in ranks)
    count = blocks * sum(parameter.numel() for parameter in Block().parameters())
    return Trial(blocks, count, peak, 0) if peak <= cap else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cap", type=int, default=320, help="in MiB")
    cap = parser.parse_args().cap * MIB
    torch.set_num_threads(1)
    torch.optim.AdamW(Block().parameters())  # This imports much more of torch.
    print("| stages | parameters | x one stage | peak, MiB |\n|---:|---:|---:|---:|", flush=True)
    first = None
    for stages in (1, 2, 4, 8):
        start = stages * first.blocks if first else 16
        best = search(partial(trial, stages, cap), start, 2**30)
        if best is None:
            raise SystemExit(f"not even one block fits on {stages} stages")
        first = first or best
        print(
            f"| {stages} | {best.parameters / 1e6:.1f}M | {best.blocks / first.blocks:.1f} "
            f"| {best.peak / MIB:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
