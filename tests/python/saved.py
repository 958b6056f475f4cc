"""What the tests of checkpoints share."""

import contextlib
import ctypes
import gc
import io
import re
import types
from pathlib import Path

import torch
import torch.distributed as dist
from reference import Turn, rank, size
from torch import nn

import aliquot
from aliquot.__main__ import main


class Varied(nn.Module):
    """Two tied pairs, a frozen layer, sizes that divide by nothing, and buffers of three types."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.nothing = nn.Parameter(torch.zeros(0, 3))
        self.frozen = nn.Linear(9, 7).requires_grad_(False)
        self.first, self.second, self.third, self.fourth = (nn.Linear(7, 7) for _ in range(4))
        self.third.weight, self.fourth.weight = self.first.weight, self.second.weight
        self.wide = nn.Linear(7, 131)
        self.head = nn.Linear(131, 1)
        self.unused = nn.Linear(2, 2)
        self.register_buffer("frequency", torch.tensor([257.0]) + torch.rand(()).round())
        self.register_buffer("calls", torch.tensor(2**40))
        self.register_buffer("mask", torch.rand(3) > 0.5)

    def forward(self, x):
        self.calls += self.training
        x = self.frozen(x)
        for layer in (self.first, self.second, self.third, self.fourth, self.wide):
            x = layer(x).tanh()
        return self.head(x) * self.gain


def two_groups(model, kind=torch.optim.AdamW, **settings):
    matrices = [p for p in model.parameters() if p.dim() > 1 and p.numel() > 0]
    others = [p for p in model.parameters() if p.dim() < 2]
    return kind([{"params": matrices}, {"params": others, "lr": 0.02}], lr=0.01, **settings)


def adam(model):
    return two_groups(model, eps=1e-3)


class Run:
    """A model, its optimizer and a schedule, trained on 6 samples a step whatever the ranks."""

    def __init__(self, seed=0, optimizer=adam, build=Varied, plain=False, **options):
        torch.manual_seed(seed)
        self.model = build()
        self.optimizer = optimizer(self.model)
        self.rows = slice(None) if plain else slice(rank(), None, size())
        if not plain:
            aliquot.prepare(
                self.model, self.optimizer, **{"unit_bytes": 400, "timeout": 60} | options
            )
        self.schedule = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [1, 4], 0.5)
        self.step = 0

    def train(self, until, noise=0):
        while self.step < until:
            x = Turn(0, self.step).numbers(6, 9)[self.rows]
            x = x + noise * torch.randn_like(x)
            (self.model(x).float() - x[:, :1]).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.schedule.step()
            self.step += 1
        return self

    def save(self, folder, **options):
        extra = {"step": self.step, "schedule": self.schedule.state_dict()}
        return aliquot.save(folder, self.model, self.optimizer, extra, **options)

    def load(self, folder):
        extra = aliquot.load(folder, self.model, self.optimizer)
        self.step = extra["step"]
        self.schedule.load_state_dict(extra["schedule"])
        return self

    def weights(self):
        return aliquot.full_state_dict(self.model)


def on_rank_0(action):
    """The other ranks wait for it."""
    dist.barrier()
    if rank() == 0:
        action()
    dist.barrier()


def command(*arguments):
    """The exit code, output and error output of `aliquot *arguments`."""
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main(list(map(str, arguments)))
    return code, out.getvalue(), err.getvalue()


def merge(folder, out, *flags):
    code, _, err = command("merge", folder, out, *flags)
    assert code == 0, err
    return out


def flip_a_byte(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def names_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@contextlib.contextmanager
def peak_growth():
    """Afterwards `.bytes` is how far this process's resident memory rose, at most."""

    def read(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    growth, before = types.SimpleNamespace(), read("VmRSS")
    yield growth
    growth.bytes = read("VmHWM") - before
