"""A pipeline whose loss function goes wrong in the second step: `stage_fault_program.py FAULT`."""

import os
import random
import sys
import time

import torch

import aliquot

fault = sys.argv[1]
random.seed(os.environ["RANK"])
model = torch.nn.Sequential(*(torch.nn.Linear(9, 9) for _ in range(3)))
model.register_buffer("count", torch.zeros(9))
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
kept = {}
lasting = torch.zeros(9)
generator = torch.Generator().manual_seed(0)


class SlowToFree:
    def __del__(self):
        time.sleep(1)


def fail_before_the_next_stage_reads(second):
    """Stage 1 raises in its second pass, and is still cleaning up when stage 2 reads its first."""
    kept["passes"] = kept.get("passes", 0) + 1
    if os.environ["RANK"] == "2":
        time.sleep(0.5)
    elif kept["passes"] == 1:
        second.untyped_storage().passenger = SlowToFree()
    else:
        raise KeyError("labels")


def loss_fn(model, batch):
    x, wrong = batch
    first = model[0](x)
    unread = first.detach().sin()
    if wrong and fault in ("draws", "drifts"):
        first = first * random.random()  # at fault
    if wrong and fault == "reads":
        first.tolist()  # at fault
    if wrong and fault == "shares_a_buffer":
        first = first + model.count
    if wrong and fault == "shares_state":
        lasting.add_(x)
    if wrong and fault == "shares_a_generator":
        first = first + torch.randn(9, generator=generator)
    second = model[1](first)
    if wrong and fault == "shares_state":
        second = second + lasting  # at fault
    if wrong and fault == "shares_a_generator":
        second = second + torch.randn(9, generator=generator)  # at fault
    if wrong and fault == "hooks_late":
        first.register_hook(torch.sign)
    if wrong and fault == "goes_back":
        second = model[0](second)  # at fault
    if wrong and fault == "remembers":
        second = second + kept["unread"]  # at fault
    if wrong and fault == "raises_midway":
        fail_before_the_next_stage_reads(second)
    kept["unread"] = unread
    out = model[2](second)
    if wrong and fault == "shares_a_buffer":
        model.count += out.detach()
    if wrong and fault == "raises":
        raise KeyError("labels")
    return out.square().mean()


schedule = "pipedream-2bw" if fault == "clears" else "1f1b"
options = {"pipeline": 3, "cuts": ["1", "2"], "schedule": schedule}
if fault == "drifts":
    options = {"tensor": 3, "tensor_plan": {"1": "column", "2": "row"}}
aliquot.prepare(model, optimizer, timeout=600, **options)
aliquot.train_step(model, optimizer, loss_fn, [(torch.ones(9), False)] * 3)
if fault == "hooks_a_module":
    model[1].register_full_backward_hook(lambda *_: None)
if fault == "clears":
    optimizer.zero_grad()
aliquot.train_step(model, optimizer, loss_fn, [(torch.ones(9), True)] * 3)
