"""Time to save and load beside torch.distributed.checkpoint, and the memory that merging takes.

Start it with torchrun. docs/performance.md gives the method.
"""

from __future__ import annotations

import argparse
import collections
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import engines
import torch
import torch.distributed as dist
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.checkpoint.state_dict_loader import load as dcp_load
from torch.distributed.checkpoint.state_dict_saver import async_save as dcp_async_save
from torch.distributed.checkpoint.state_dict_saver import save as dcp_save

import aliquot

COLUMNS = ("save", "load, from disk", "load, from cache", "background pause")
MIB = 2**20
# The peak that the system reports for a child includes its parent's, so the child reports its own.
MERGE = """
import re, sys
from aliquot.__main__ import main
def read(field): return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
before = read("VmRSS")
assert main(sys.argv[1:]) == 0
print((read("VmHWM") - before) * 1024)
"""


class Aliquot:
    name = "aliquot"

    def __init__(self) -> None:
        with aliquot.empty_weights():
            model = engines.build("llama").model
        self.model, self.optimizer = aliquot.prepare(model, engines.adamw(model), precision="bf16")

    def save(self, folder: Path) -> None:
        aliquot.save(folder, self.model, self.optimizer)

    def start_saving(self, folder: Path) -> Callable[[], object]:
        aliquot.save(folder, self.model, self.optimizer, background=True)
        return lambda: aliquot.wait_for_save(self.model)

    def load(self, folder: Path) -> None:
        aliquot.load(folder, self.model, self.optimizer)


class Torch:
    name = "torch"

    def __init__(self) -> None:
        self.model = engines.shard_with_fsdp2(engines.build("llama"))
        self.optimizer = engines.adamw(self.model)
        self.group: Any = dist.new_group()  # for its background thread

    def _state(self) -> dict[str, Any]:
        model, optimizer = get_state_dict(self.model, self.optimizer)
        return {"model": model, "optimizer": optimizer}

    def save(self, folder: Path) -> None:
        dcp_save(self._state(), checkpoint_id=folder)

    def start_saving(self, folder: Path) -> Callable[[], object]:
        future: Any = dcp_async_save(self._state(), checkpoint_id=folder, process_group=self.group)
        return lambda: future.result()

    def load(self, folder: Path) -> None:
        state = self._state()
        dcp_load(state, checkpoint_id=folder)
        set_state_dict(
            self.model,
            self.optimizer,
            model_state_dict=state["model"],
            optim_state_dict=state["optimizer"],
        )


def on_rank_0(action: Callable[..., object], *arguments: object) -> None:
    dist.barrier()
    if dist.get_rank() == 0:
        action(*arguments)
    dist.barrier()


def drop_from_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def remove(folder: Path) -> None:
    shutil.rmtree(folder)
    os.sync()


def one_round(engine: Aliquot | Torch, folder: Path) -> list[float]:
    """Seconds for each of the columns."""
    seconds = []

    def timed(action: Callable[[Path], Any]) -> Any:
        start = time.perf_counter()
        result = action(folder)
        dist.barrier()
        seconds.append(time.perf_counter() - start)
        return result

    timed(engine.save)
    on_rank_0(drop_from_cache, folder)
    timed(engine.load)
    timed(engine.load)
    on_rank_0(remove, folder)
    timed(engine.start_saving)()
    on_rank_0(remove, folder)
    return seconds


def compare(folder: Path, rounds: int) -> None:
    contenders: list[Aliquot | Torch] = [Torch(), Aliquot()]
    tokens = torch.randint(4096, (1, 8))
    for engine in contenders:
        engine.model(tokens, labels=tokens).loss.backward()
        engine.optimizer.step()
        engine.optimizer.zero_grad()
    results = collections.defaultdict(list)
    for _ in range(rounds):
        for engine in contenders:
            results[engine.name].append(one_round(engine, folder))
    if dist.get_rank() == 0:
        print("| seconds | " + " | ".join(COLUMNS) + " |\n|---|" + "---:|" * len(COLUMNS))
        for name, rows in results.items():
            medians = (f"{statistics.median(column):.2f}" for column in zip(*rows, strict=True))
            print(f"| {name} | " + " | ".join(medians) + " |", flush=True)


def report_merge(folder: Path) -> None:
    out, start = folder / "merged.safetensors", time.perf_counter()
    command = [sys.executable, "-c", MERGE, "merge", str(folder), str(out)]
    added = int(subprocess.run(command, capture_output=True, check=True).stdout.split()[-1])
    print(
        f"\nMerging {out.stat().st_size / 1e9:.1f} GB of weights added {added / MIB:.0f} MiB, and "
        f"took {time.perf_counter() - start:.1f} s with its imports."
    )


def merge_a_large_model(folder: Path) -> None:
    with aliquot.empty_weights():
        layers = (torch.nn.Linear(4096, 4096) for _ in range(32))
        model = torch.nn.Sequential(torch.nn.Embedding(2**17, 4096), *layers)
    aliquot.save(folder, aliquot.prepare(model)[0])
    on_rank_0(report_merge, folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default="build", help="on the disk to measure; needs 9 GB")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as own:
        folders = [Path(own) / "checkpoints"]
        dist.broadcast_object_list(folders)
        compare(folders[0], arguments.rounds)
        merge_a_large_model(folders[0])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
