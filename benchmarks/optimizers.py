"""Trains with every optimizer of some packages, beside plain PyTorch, and says how each was run.

Run it on two ranks or more. Every rank has the same batch, so that the mean gradient is exactly one
process's, and an optimizer that amplifies rounding can still be compared.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import importlib
import inspect
import io
import os
import random
import sys
import tempfile
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

import aliquot

PACKAGES = ["pytorch_optimizer", "prodigyopt", "schedulefree"]
TOLERANCE = 1e-5


def optimizer_classes(packages: list[str]) -> Iterator[type[Optimizer]]:
    for package in packages:
        for kind in dict.fromkeys(
            filter(inspect.isclass, vars(importlib.import_module(package)).values())
        ):
            own = kind.__module__.startswith(package.partition(".")[0])
            if own and issubclass(kind, Optimizer) and not inspect.isabstract(kind):
                yield kind


def build(kind: Any) -> tuple[nn.Module, Any]:
    """With the optimizer's defaults, and with whatever else its constructor needs."""
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    model = nn.Sequential(nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8), nn.Tanh(), nn.Linear(8, 2))
    names = list(inspect.signature(kind).parameters)
    if names[0] == "optimizer":
        return model, kind(torch.optim.AdamW(model.parameters()))
    more = {"num_iterations": 1000, "num_data": 1000, "base_optimizer": torch.optim.AdamW}
    given = {name: value for name, value in more.items() if name in names}
    if names[0] == "model":
        given |= {"params": model.parameters()} if "params" in names else {}
        return model, kind(model, **given)
    matrices = [each for each in model.parameters() if each.dim() == 2]
    vectors = [each for each in model.parameters() if each.dim() == 1]
    if "use_muon" in inspect.getsource(kind):
        return model, kind(
            [{"params": matrices, "use_muon": True}, {"params": vectors, "use_muon": False}]
        )
    only_matrices = "only supports 2D" in inspect.getsource(kind)
    return model, kind(matrices if only_matrices else model.parameters(), **given)


def train(model: nn.Module, optimizer: Any, steps: int) -> None:
    rows = torch.randn(16, 8, generator=torch.Generator().manual_seed(1))

    @torch.enable_grad()
    def backward() -> float:
        loss = (model(rows) - rows[:, :2].sin()).square().mean()
        loss.backward()
        return float(loss.detach())

    getattr(optimizer, "train", lambda: None)()
    for _ in range(steps):
        if hasattr(optimizer, "second_step"):
            backward()
            optimizer.first_step()
            optimizer.zero_grad()
            backward()
            optimizer.second_step()
        elif "closure" in inspect.signature(optimizer.step).parameters:
            optimizer.step(backward)
        else:
            backward()
            optimizer.step()
        model.zero_grad()
    getattr(optimizer, "eval", lambda: None)()


@contextlib.contextmanager
def notices() -> Iterator[list[str]]:
    """Takes the lines that the engine writes to the standard error."""
    lines: list[str] = []
    with tempfile.TemporaryFile("w+") as file:
        saved = os.dup(2)
        os.dup2(file.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(saved, 2)
            os.close(saved)
            file.seek(0)
            lines += file.read().splitlines()


def outcome(kind: type[Optimizer], steps: int, stage: int) -> tuple[str, str]:
    try:
        expected, plain = build(kind)
        train(expected, plain, steps)
    except Exception as error:
        return "plain PyTorch fails", f"{type(error).__name__}: {error}"
    try:
        with notices() as lines:
            model, optimizer = aliquot.prepare(
                *build(kind), stage=stage, unit_bytes=200, timeout=30
            )
    except aliquot.OptionError as error:
        return "refused", str(error)
    try:
        train(model, optimizer, steps)
    except Exception as error:
        return "raises", f"{type(error).__name__}: {error}"
    weights, start = aliquot.full_state_dict(model), build(kind)[0].state_dict()
    gap, moved = (
        torch.cat(
            [(other[name] - value).flatten() for name, value in expected.state_dict().items()]
        )
        .abs()
        .max()
        .item()
        for other in (weights, start)
    )
    whole = next(
        (line.partition(", as ")[2].partition(":")[0] for line in lines if "whole" in line), ""
    )
    result = "WRONG" if not gap <= TOLERANCE * moved else "whole" if whole else "sharded"
    return result, f"off by {gap:.1e} after moving {moved:.1e}; {whole}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", nargs="*", default=PACKAGES)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--stage", type=int, default=3)
    parser.add_argument("--only", nargs="*", help="names of classes")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo")
    counts: collections.Counter[str] = collections.Counter()
    for kind in optimizer_classes(arguments.packages):
        if arguments.only and kind.__name__ not in arguments.only:
            continue
        with contextlib.redirect_stdout(io.StringIO()):
            result, detail = outcome(kind, arguments.steps, arguments.stage)
        counts[result] += 1
        if dist.get_rank() == 0:
            name = f"{kind.__module__.partition('.')[0]}.{kind.__name__}"
            print(f"{name:45} {result:20} {detail[:130]}", flush=True)
    if dist.get_rank() == 0:
        print(dict(counts))
    sys.exit(counts["WRONG"] > 0)


if __name__ == "__main__":
    main()
