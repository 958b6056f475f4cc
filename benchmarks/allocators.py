"""Aliquot's arena against glibc's malloc, jemalloc and mimalloc, in a CPU model's steady steps.

Each row is a process of one thread that trains with Aliquot. All but the first run under a limit on
addresses, which turns the arena off, so that their tensors come from the process's malloc."""

from __future__ import annotations

import argparse
import os
import random
import resource
import subprocess
import sys

WARM_UP, STEPS = 4, 8
# Each is told to keep the pages that it frees, and to use huge ones.
GLIBC = "glibc.malloc.mmap_max=0:glibc.malloc.trim_threshold=17179869184:glibc.malloc.hugetlb=1"
JEMALLOC = "narenas:1,oversize_threshold:0,thp:always,dirty_decay_ms:-1"
MIMALLOC = {"MIMALLOC_ALLOW_DECOMMIT": "0", "MIMALLOC_LARGE_OS_PAGES": "1"}


def train(workload: str, name: str) -> None:
    if name != "arena":
        resource.setrlimit(resource.RLIMIT_AS, (2**46, 2**46))
    import torch
    from peers import kibibyte_fields
    from torch import nn

    import aliquot

    torch.set_num_threads(1)
    sizes = random.Random(0)
    if workload == "transformer":
        blocks = [nn.TransformerEncoderLayer(128, 4, 512, 0.0, batch_first=True) for _ in range(3)]
        model = nn.Sequential(*blocks, nn.Linear(128, 8192))
        shapes: list[tuple[int, ...]] = [(8, 160, 128)] * (WARM_UP + STEPS)
    else:
        model = nn.Sequential(nn.Conv2d(3, 16, 3))
        for _ in range(4):
            model.extend([nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 16, 3)])
        sides = [256] + [sizes.randrange(128, 256) for _ in range(WARM_UP + STEPS - 1)]
        shapes = [(4, 3, side, side) for side in sides]
    optimizer = torch.optim.AdamW(model.parameters())
    aliquot.prepare(model, optimizer)
    before = kibibyte_fields("/proc/self/status", "VmRSS")
    usage = []
    for shape in shapes:
        model(torch.randn(shape)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        usage.append(resource.getrusage(resource.RUSAGE_SELF))
    first, last = usage[WARM_UP - 1], usage[-1]
    faults = (last.ru_minflt - first.ru_minflt) / STEPS
    seconds = (last.ru_utime + last.ru_stime - first.ru_utime - first.ru_stime) / STEPS
    peak = (kibibyte_fields("/proc/self/status", "VmHWM") - before) / 2**20
    print(
        f"| {workload} | {name} | {faults:,.0f} | {before / 2**20:.0f} "
        f"| {peak:.0f} | {1000 * seconds:.0f} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jemalloc", help="the path of libjemalloc.so")
    parser.add_argument("--mimalloc", help="the path of a libmimalloc.so 2.0 that replaces malloc")
    parser.add_argument("--row", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.row:
        train(*arguments.row)
        return
    rows = {"arena": {}, "glibc": {}, "glibc, tuned": {"GLIBC_TUNABLES": GLIBC}}
    if arguments.jemalloc:
        rows["jemalloc, tuned"] = {"LD_PRELOAD": arguments.jemalloc, "MALLOC_CONF": JEMALLOC}
    if arguments.mimalloc:
        rows["mimalloc, tuned"] = {"LD_PRELOAD": arguments.mimalloc, **MIMALLOC}
    print(
        "| | | faults a step | MiB before | MiB added | CPU ms a step |\n"
        "|---|---|---:|---:|---:|---:|",
        flush=True,
    )
    for workload in ("transformer", "convolutions"):
        for name, variables in rows.items():
            command = [sys.executable, __file__, "--row", workload, name]
            subprocess.run(command, env={**os.environ, **variables}, check=True)


if __name__ == "__main__":
    main()
