"""A two-stage pipeline's step beside one rank's, and beside torch.distributed.pipelining's.

For two ranks of one thread. The engines take turns in one job, so that they meet the same noise.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from stages import Block, loss_fn
from torch import nn
from torch.distributed import pipelining

import aliquot

WIDTH, BLOCKS, MICRO_BATCHES, ROWS, ROUNDS = 512, 16, 8, 128, 7
Step = Callable[[], object]


def build(blocks: int = BLOCKS) -> tuple[nn.Module, torch.optim.Optimizer]:
    model = nn.Sequential(*(Block(WIDTH) for _ in range(blocks)))
    return model, torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def on_one_rank(batch: torch.Tensor) -> Step:
    model, optimizer = build()

    def step() -> None:
        for part in batch.chunk(MICRO_BATCHES):
            (loss_fn(model, part) / MICRO_BATCHES).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step if dist.get_rank() == 0 else lambda: None


def with_torch(batch: torch.Tensor) -> Step:
    model, optimizer = build(BLOCKS // 2)
    stage = pipelining.PipelineStage(model, dist.get_rank(), 2, batch.device)
    schedule = pipelining.Schedule1F1B(stage, MICRO_BATCHES, loss_fn=nn.functional.mse_loss)

    def step() -> None:
        schedule.step(target=batch) if stage.is_last else schedule.step(batch)
        optimizer.step()
        optimizer.zero_grad()

    return step


def with_aliquot(batch: torch.Tensor, schedule: str) -> Step:
    parts = batch.chunk(MICRO_BATCHES)
    model, optimizer = build()
    aliquot.prepare(model, optimizer, pipeline=2, schedule=schedule, example=(loss_fn, parts[0]))
    return lambda: aliquot.train_step(model, optimizer, loss_fn, parts)


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    batch = torch.randn(MICRO_BATCHES * ROWS, WIDTH)
    steps = {"one rank": on_one_rank(batch), "torch 1f1b": with_torch(batch)}
    for schedule in ("gpipe", "1f1b", "interleaved", "zero-bubble"):
        steps[f"aliquot {schedule}"] = with_aliquot(batch, schedule)
    seconds: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, step in steps.items():
            start = time.perf_counter()
            step()
            dist.barrier()
            seconds[name].append(time.perf_counter() - start)
    if dist.get_rank() == 0:
        medians = {name: statistics.median(each[2:]) for name, each in seconds.items()}
        print("| | s/step | x one rank |\n|---|---:|---:|")
        for name, median in medians.items():
            print(f"| {name} | {median:.2f} | {medians['one rank'] / median:.2f} |")


if __name__ == "__main__":
    main()
