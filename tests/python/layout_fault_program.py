"""A job of pipeline=2 and tensor=2 in which a rank goes wrong: `PROGRAM FAULT RANK TRANSPORT`."""

import os
import signal
import sys
import time

import torch
from towers import Climb

import aliquot

fault, culprit, transport = sys.argv[1], int(sys.argv[2]), sys.argv[3]

# However unevenly the ranks start, the timeout must be what the fault runs into.
Climb("both", transport=transport).train(1)
run = Climb("both", transport=transport, timeout=5 if fault == "sleeps" else 600).train(1)


def misbehave(*_):
    if fault == "dies":
        os.kill(os.getpid(), signal.SIGKILL)
    elif fault == "sleeps":
        time.sleep(600)


if torch.distributed.get_rank() == culprit:
    (run.model.first if culprit < 2 else run.model.second).down.register_forward_pre_hook(misbehave)
    if fault == "exits":
        sys.exit(0)
    elif fault == "saves_alone":
        aliquot.full_state_dict(run.model)
run.train(2)
print("finished")
