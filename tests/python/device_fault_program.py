"""Rank 1 of two tensor-parallel ranks stops before a collective that rank 0 has launched.

`device_fault_program.py SIMULATOR FAULT`, where it "dies" or "sleeps".
"""

import os
import signal
import sys
import time

import late_device
import torch
from staged import tower

import aliquot

late_device.load(sys.argv[1])
rank = int(os.environ["RANK"])
device = torch.device(late_device.NAME, rank)
torch.accelerator.set_device_index(device)
model = tower().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
plan = {"*.up": "column", "*.down": "row"}
aliquot.prepare(model, optimizer, tensor=2, tensor_plan=plan, timeout=4)
for step in range(3):
    x = model[:3](torch.ones(2, 9, device=device))
    if step == 2 and rank == 1:
        os.kill(os.getpid(), signal.SIGKILL) if sys.argv[2] == "dies" else time.sleep(600)
    loss = model[3:](x).square().mean()
    print(loss.item())
    loss.backward()
    optimizer.step()
