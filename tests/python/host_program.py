"""A job that resumes from its checkpoints: `host_program.py FOLDER OPTIONS`, the latter in JSON.

A step has the same data on any number of ranks. Before a step N for which FOLDER has a file
`hold-N`, the ranks wait until that is removed.
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from reference import Turn, adamw, mlp, regression

import aliquot

STEPS, SAVE_EVERY, BATCHES = 12, 3, 12


def fresh():
    torch.manual_seed(0)
    model = mlp()
    return model, adamw(model)


def batches(step):
    return [Turn(index, step) for index in range(BATCHES)]


def unbroken():
    model, optimizer = fresh()
    for step in range(1, STEPS + 1):
        (sum(regression(model, turn) for turn in batches(step)) / BATCHES).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def main(folder, options):
    # However unevenly the ranks start, the timeout must be what a fault runs into.
    aliquot.prepare(torch.nn.Linear(1, 1), timeout=60)
    example = (regression, Turn(0, 0))
    model, optimizer = aliquot.prepare(*fresh(), unit_bytes=400, example=example, **options)
    done = (aliquot.load(folder / "run", model, optimizer, missing_ok=True) or {}).get("step", 0)
    place, size = aliquot.layout(model), dist.get_world_size()
    print(f"{size} ranks begin after step {done}")
    for step in range(done + 1, STEPS + 1):
        if (hold := folder / f"hold-{step}").exists():
            print(f"{size} ranks held at step {step}")
            while hold.exists():
                time.sleep(0.02)
        started = time.monotonic()
        try:
            ours = batches(step)[place.data_rank :: place.data_size]
            aliquot.train_step(model, optimizer, regression, ours)
        except RuntimeError:
            print(f"waited {time.monotonic() - started:.2f}")
            raise
        if step % SAVE_EVERY == 0:
            aliquot.save(folder / "run", model, optimizer, {"step": step}, keep=2)
    weights = aliquot.full_state_dict(model)
    if dist.get_rank() == 0:
        torch.save(weights, folder / "weights.pt")
    print(f"{size} ranks finished on {os.uname().nodename}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), json.loads(sys.argv[2]))
