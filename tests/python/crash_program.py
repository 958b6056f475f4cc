"""Starts jobs that do little but save, kills them at random moments, and checks what is left.

`crash_program.py FOLDER`. Ranks are forked, as importing torch for each would take far longer.
"""

import multiprocessing
import os
import random
import sys
import time
from pathlib import Path

import torch
from processes import free_port, torchrun_variables

import aliquot

ROUNDS = 24
folder = Path(sys.argv[1])
forking = multiprocessing.get_context("fork")
finished = forking.RawValue("i", 0)
torch.optim.SGD([torch.zeros(1)], lr=1)  # This imports much more of torch.


def train(rank, size, port, background, started, steps):
    """After n steps every weight is n, whatever the number of ranks."""
    os.environ.update(torchrun_variables(rank, size), MASTER_PORT=str(port))
    model = torch.nn.ParameterList(torch.zeros(100_000) for _ in range(8))
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    aliquot.prepare(model, optimizer, timeout=30)
    step = first = (aliquot.load(folder, model, optimizer, missing_ok=True) or {"step": 0})["step"]
    assert step >= finished.value, f"step {finished.value} was lost"
    assert all(value.eq(step).all() for value in aliquot.full_state_dict(model).values())
    started.release()
    if steps is None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # It would report the others' deaths.
    while step - first != steps:
        aliquot.train_step(model, optimizer, lambda m, _: -sum(p.sum() for p in m), [None])
        step += 1
        aliquot.save(folder, model, optimizer, {"step": step}, keep=1, background=background)
        if rank == 0:
            finished.value = max(finished.value, step - background)


def start(size, background, steps=None):
    started, port = forking.Semaphore(0), free_port()
    ranks = [
        forking.Process(
            target=train, args=(rank, size, port, background, started, steps), daemon=True
        )
        for rank in range(size)
    ]
    for process in ranks:
        process.start()
    assert all(started.acquire(timeout=30) for _ in ranks), "the job did not resume"
    return ranks


chance = random.Random(0)
interrupted = 0
for number in range(ROUNDS):
    ranks = start(chance.choice([1, 2, 4]), background=number % 2 == 1)
    time.sleep(chance.uniform(0, 0.15))
    for process in chance.sample(ranks, chance.choice([1, len(ranks)])):
        process.kill()
    for process in ranks:
        process.join(30)
        assert process.exitcode is not None, "a rank hangs"
    interrupted += any(not (path / "manifest.json").exists() for path in folder.iterdir())
assert interrupted >= 3 and finished.value > 0, "the kills did not land in saves"

# A job that ends with a background save still running waits for it.
for process in start(2, background=True, steps=1):
    process.join(30)
    assert process.exitcode == 0
finished.value += 1
for process in start(1, background=False, steps=0):
    process.join(30)
(left,) = folder.iterdir()
assert len(list(left.iterdir())) == 3
print(f"every finished save survived; {interrupted} of {ROUNDS} kills left a save unfinished")
