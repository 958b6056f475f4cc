"""How the cost of a step grows with the model's size and its number of tensors, and memory with
the number of steps. Stage 3 in fp32 with AdamW and clipping, on stacks of linear layers."""

from __future__ import annotations

import argparse
import functools
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from peers import kibibyte_fields
from torch import nn

import aliquot

# Width and layers, each of which has two tensors.
MODELS = {
    "8M parameters": (400, 50),
    "80M parameters": (1265, 50),
    "1,000 tensors": (16, 500),
    "10,000 tensors": (16, 5000),
}


def say(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def seconds(work: Callable[[], object]) -> float:
    dist.barrier()
    start = time.perf_counter()
    work()
    dist.barrier()
    return time.perf_counter() - start


def build(width: int, layers: int) -> tuple[nn.ModuleList, torch.optim.Optimizer]:
    model = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
    return model, torch.optim.AdamW(model.parameters(), lr=1e-5)


def step(model: nn.ModuleList, optimizer: torch.optim.Optimizer | None, rows: int = 8) -> None:
    x = torch.randn(rows, next(model.parameters()).shape[1])
    for layer in model:
        x = torch.lerp(x, layer(x), 1 / len(model))
    x.square().mean().backward()
    if optimizer is not None:
        optimizer.step()
    (optimizer or model).zero_grad()


def typical_step(model: nn.ModuleList, optimizer: torch.optim.Optimizer | None) -> float:
    times = [seconds(functools.partial(step, model, optimizer)) for _ in range(9)]
    return statistics.median(times[2:])


def growth(transport: str) -> None:
    say("| | prepare, s | step, s | bare, s | counted peak, MiB |\n|---|---:|---:|---:|---:|")
    for name, shape in MODELS.items():
        model, optimizer = build(*shape)
        bare = typical_step(model, None)
        options = {"max_grad_norm": 1.0, "transport": transport}
        preparing = seconds(functools.partial(aliquot.prepare, model, optimizer, **options))
        stepping = typical_step(model, optimizer)
        peak = aliquot.stats(model).peak_bytes / 2**20
        say(f"| {name} | {preparing:.2f} | {stepping:.3f} | {bare:.3f} | {peak:.0f} |")


def long_run(steps: int, transport: str) -> None:
    model, optimizer = build(256, 8)
    aliquot.prepare(model, optimizer, max_grad_norm=1.0, transport=transport)
    say("\n| after step | resident, MiB | ms/step |\n|---:|---:|---:|")
    for part in range(1, 5):
        # Batches differ in size, so that freed memory does not simply fit again.
        sizes = torch.randint(1, 256, (steps // 4,)).tolist()
        start = time.perf_counter()
        for rows in sizes:
            step(model, optimizer, rows)
        each = (time.perf_counter() - start) / len(sizes)
        resident = kibibyte_fields("/proc/self/status", "VmRSS") / 2**20
        say(f"| {part * len(sizes)} | {resident:.1f} | {1000 * each:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000, help="of the long run")
    parser.add_argument("--transport", choices=["auto", "c10d"], default="auto")
    arguments = parser.parse_args()
    if arguments.steps < 4:
        parser.error("--steps must be at least 4")
    dist.init_process_group("gloo")
    # The first optimizer and the first `prepare` import and connect.
    aliquot.prepare(*build(1, 1), transport=arguments.transport)
    growth(arguments.transport)
    long_run(arguments.steps, arguments.transport)


if __name__ == "__main__":
    main()
