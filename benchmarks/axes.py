"""What context and expert parallelism gain.

`sequence` and `volume`: the largest sample that 1 rank and 4 train on, under one cap a rank and
with no disk. The models are those of inputs.py. A trial trains for one step with the cap as its
`memory` and the sample as its `example`. It passes if, on every rank, the kernel's high-water mark
of resident memory, above what the process held before, is within the cap. The search on 4 ranks
stops at 4 times one rank's size. Ranks use c10d, as that mark would count memory that they share
once for each.

`experts`: the bytes that a rank sends in a step of a Mixtral with 64 experts and 512 tokens a rank.
"""

from __future__ import annotations

import argparse
import ctypes
import gc
import multiprocessing
import os
import re
import socket
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import inputs
import torch
from largest import MIB, Trial, reset_peak, search, status

import aliquot

RANKS = 4
CAPS = {"sequence": 160, "volume": 128}


def on_ranks(ranks: int, function: Callable[[], Any]) -> list[Any]:
    """Each rank's result, from processes that are forked from this one."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    context = multiprocessing.get_context("fork")
    results = context.SimpleQueue()

    def run(rank: int) -> None:
        os.environ.update(place, RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks))
        results.put(function())

    processes = [context.Process(target=run, args=(rank,)) for rank in range(ranks)]
    for each in processes:
        each.start()
    for each in processes:
        each.join()
    if any(each.exitcode for each in processes):
        raise SystemExit("a rank failed")
    return [results.get() for _ in processes]


def build(workload: str) -> tuple[torch.nn.Module, inputs.Loss]:
    torch.manual_seed(0)
    return (inputs.language_model if workload == "sequence" else inputs.unet)("aliquot")


def train(workload: str, ranks: int, cap: int, size: int) -> Trial | None:
    model, loss_fn = build(workload)
    loss_fn(model, inputs.batch_of(workload, 2)).backward()  # This loads the libraries.
    batch = inputs.batch_of(workload, size)
    del model
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    before = reset_peak()
    model, loss_fn = build(workload)
    optimizer = torch.optim.SGD(model.parameters())
    try:
        options = {"memory": cap, "context": ranks, "transport": "c10d"}
        aliquot.prepare(model, optimizer, example=(loss_fn, batch), **options)
        aliquot.train_step(model, optimizer, loss_fn, [batch])
    except RuntimeError as error:
        if not re.search("not fit|would do|out of memory", str(error)):
            raise
        return None
    return Trial(size, 0, status("VmHWM") - before, 0)


def trial(workload: str, ranks: int, cap: int, size: int) -> Trial | None:
    trials = on_ranks(ranks, partial(train, workload, ranks, cap, size))
    fits = all(each is not None and each.peak <= cap for each in trials)
    return max(trials, key=lambda each: each.peak) if fits else None


def compare_samples(workload: str, cap: int) -> None:
    print("| input | ranks | tokens or voxels | x one rank | peak, MiB |")
    unit = 1 if workload == "sequence" else torch.Size(inputs.SLAB).numel()
    first = None
    for ranks in (1, RANKS):
        start = ranks * first.blocks if first else 8192 if workload == "sequence" else 16
        best = search(partial(trial, workload, ranks, cap), start, start if first else 2**30)
        if best is None:
            raise SystemExit(f"no {workload} fits the cap on {ranks} ranks")
        first = first or best
        print(
            f"| {workload} | {ranks} | {best.blocks * unit:,} | {best.blocks / first.blocks:.2f}"
            f"{' or more' if best.blocks == RANKS * first.blocks else ''} "
            f"| {best.peak / MIB:.0f} |",
            flush=True,
        )


def step_of_mixture(experts: int | None) -> tuple[int, float]:
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"vocab_size": 2048, "hidden_size": 256, "intermediate_size": 256}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"num_local_experts": 64, "num_experts_per_tok": 2, "use_cache": False}
    model = MixtralForCausalLM(MixtralConfig.from_dict(sizes))
    optimizer = torch.optim.AdamW(model.parameters())
    aliquot.prepare(model, optimizer, stage=3, experts=experts, transport="c10d")
    torch.manual_seed(aliquot.layout(model).data_rank)
    for _ in range(3):
        tokens = torch.randint(sizes["vocab_size"], (1, 512))
        sent, start = aliquot.stats(model).bytes_sent, time.perf_counter()
        aliquot.train_step(model, optimizer, lambda own, x: own(x, labels=x).loss, [tokens])
    return aliquot.stats(model).bytes_sent - sent, time.perf_counter() - start


def compare_experts() -> None:
    print("| experts | MiB sent a rank | x stage 3 | s/step |")
    first = None
    for experts in (None, 2, RANKS):
        sent, seconds = zip(*on_ranks(RANKS, partial(step_of_mixture, experts)), strict=True)
        first = first or sum(sent)
        print(
            f"| {experts} | {sum(sent) / RANKS / MIB:.1f} | {sum(sent) / first:.3f} "
            f"| {max(seconds):.2f} |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["sequence", "volume", "experts"])
    parser.add_argument("--cap", type=int, help="in MiB")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    torch.optim.SGD(torch.nn.Linear(1, 1).parameters())  # This imports much more of torch.
    for name in [arguments.only] if arguments.only else ["experts", "sequence", "volume"]:
        if name == "experts":
            compare_experts()
        else:
            build(name)  # Every rank would import its library again.
            compare_samples(name, (arguments.cap or CAPS[name]) * MIB)


if __name__ == "__main__":
    main()
