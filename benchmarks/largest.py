"""The largest network that trains on one rank under one memory cap.

The network is a stack of separable convolutions. On the whole batch its activations take about six
times its state, as AmoebaNet's do in the GPipe paper. Each trial is a new process that builds a
network of some depth and trains it for two steps. It passes if the kernel's high-water mark of its
resident memory, above what it held before, is within the cap.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from peers import kibibyte_fields
from torch import nn

import aliquot

MIB = 2**20
WIDTH, SIDE, BATCH, MICRO_BATCHES = 256, 8, 32, 4
# How many micro-batches each takes.
ENGINES = {
    "plain": 1,
    "plain-micro": MICRO_BATCHES,
    "recompute": MICRO_BATCHES,
    "disk": MICRO_BATCHES,
}


class Trial(NamedTuple):
    blocks: int
    parameters: int
    peak: int
    seconds: float


class Block(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(
            nn.Conv2d(WIDTH, WIDTH, 3, padding=1, groups=WIDTH),
            nn.Conv2d(WIDTH, WIDTH, 1),
            nn.GroupNorm(8, WIDTH),
            nn.ReLU(inplace=True),
        )


def loss_fn(model: nn.Module, images: torch.Tensor) -> torch.Tensor:
    return nn.functional.mse_loss(model(images), images)


def status(field: str) -> int:
    return kibibyte_fields("/proc/self/status", field)


def reset_peak() -> int:
    """Gives what the process holds now, which its high-water mark then starts from."""
    Path("/proc/self/clear_refs").write_text("5")
    return status("VmRSS")


def train(engine: str, blocks: int, cap: int, folder: str) -> Trial | None:
    torch.optim.AdamW(Block().parameters())  # This imports much more of torch.
    before = reset_peak()
    with aliquot.empty_weights() if engine == "disk" else contextlib.nullcontext():
        model = nn.Sequential(*(Block() for _ in range(blocks)))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    batches = torch.randn(BATCH, WIDTH, SIDE, SIDE).chunk(ENGINES[engine])
    if not engine.startswith("plain"):
        options: dict[str, Any] = {"offload_dir": folder} if engine == "disk" else {}
        try:
            aliquot.prepare(model, optimizer, memory=cap, example=(loss_fn, batches[0]), **options)
        except aliquot.OptionError:
            return None
    for _ in range(2):
        start = time.perf_counter()
        for batch in batches:
            (loss_fn(model, batch) / len(batches)).backward()
        optimizer.step()
        optimizer.zero_grad()
    seconds, peak = time.perf_counter() - start, status("VmHWM") - before
    count = sum(parameter.numel() for parameter in model.parameters())
    return Trial(blocks, count, peak, seconds) if peak <= cap else None


def train_apart(engine: str, cap: int, folder: str, blocks: int) -> Trial | None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(train, engine, blocks, cap, folder).result()


def search(attempt: Callable[[int], Trial | None], start: int, most: int) -> Trial | None:
    """To within about 6%: by doubling the depth from `start`, and then halving the gap."""
    best, too_many, blocks = None, None, start
    while blocks > (best.blocks * 1.03 if best else 0):
        trial = attempt(blocks)
        best, too_many = trial or best, too_many if trial else blocks
        fitting = best.blocks if best else 0
        blocks = min(2 * fitting, most) if too_many is None else (fitting + too_many) // 2
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cap", type=int, default=256, help="in MiB")
    parser.add_argument("--most", type=int, default=24, help="times plain's depth to stop at")
    parser.add_argument("--folder", default=".", help="on the disk to offload to")
    arguments = parser.parse_args()
    print("| engine | parameters | x plain | peak, MiB | s/step |\n|---|---:|---:|---:|---:|")
    plain, start = None, 16
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        for engine in ENGINES:
            most = arguments.most * plain.blocks if plain else 2**30
            best = search(partial(train_apart, engine, arguments.cap * MIB, folder), start, most)
            if best is None:
                raise SystemExit(f"{engine}: not even one block fits in {arguments.cap} MiB")
            plain, start = plain or best, min(2 * best.blocks, most)
            print(
                f"| {engine} | {best.parameters / 1e6:.1f}M | {best.blocks / plain.blocks:.1f}"
                f"{' or more' if best.blocks == most else ''} | {best.peak / MIB:.0f} "
                f"| {best.seconds:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
