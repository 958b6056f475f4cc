"""Local SGD in backward on two ranks. Rank 1's gradient is NaN, and it catches the error."""

import time

import torch
from reference import mlp, sgd

import aliquot

model = mlp()
model, optimizer = aliquot.prepare(
    model, sgd(model), shard_within=1, average_every=1, update_in_backward=True
)
if torch.distributed.get_rank() == 0:
    model(torch.ones(2, 9)).sum().backward()
    optimizer.step()
else:
    model(torch.full((2, 9), torch.nan)).sum().backward()
    try:
        optimizer.step()
    except aliquot.Error:
        time.sleep(600)
