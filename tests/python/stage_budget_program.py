"""Two stages under a budget: `stage_budget_program.py SCHEDULE MIB`. Prints what a rank took."""

import json
import sys
from pathlib import Path

import torch
from footprint import _status
from staged import squares, tower

import aliquot

schedule, budget = sys.argv[1], int(sys.argv[2]) << 20
torch.optim.SGD(tower(1).parameters())  # This imports much more of torch.
torch.manual_seed(0)
batches = torch.randn(4, 4096, 64).unbind()
Path("/proc/self/clear_refs").write_text("5")
before = _status("self")["VmRSS"]
model = tower(32, 64)
optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
example = (squares, batches[0])
aliquot.prepare(model, optimizer, pipeline=2, schedule=schedule, memory=budget, example=example)
losses = [aliquot.train_step(model, optimizer, squares, batches) for _ in range(2)]
print(json.dumps([_status("self")["VmHWM"] - before, losses, aliquot.stats(model).plan]))
