"""Trains a scenario with Aliquot and with plain PyTorch in one process, and compares."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import nn

import aliquot

# Where scenarios put their models and data; devices.py changes it.
DEVICE = torch.device("cpu")


def to_device(tensor):
    return tensor if DEVICE.type == "cpu" else tensor.pin_memory().to(DEVICE, non_blocking=True)


def rank():
    return dist.get_rank()


def size():
    return dist.get_world_size()


@dataclass(frozen=True)
class Turn:
    """One rank's backward pass in one step, with data of its own."""

    rank: int
    step: int
    index: int = 0

    def generator(self, salt=0):
        return torch.Generator().manual_seed(hash((self.rank, self.step, self.index, salt)) % 2**31)

    def numbers(self, *shape, salt=0):
        return to_device(torch.randn(shape, generator=self.generator(salt)))

    def tokens(self, *shape, salt=0):
        return to_device(torch.randint(3, 37, shape, generator=self.generator(salt)))


def sgd(model):
    """Shows a wrong gradient scale, which Adam would hide."""
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3, weight_decay=0.1)


def mlp():
    return nn.Sequential(
        nn.Linear(9, 31),
        nn.SiLU(),
        nn.LayerNorm(31),
        nn.Linear(31, 11),
        nn.Tanh(),
        nn.Linear(11, 2),
    )


def linears(names):
    return nn.ModuleDict({name: nn.Linear(9, 9) for name in names})


def regression(model, turn):
    return nn.functional.mse_loss(model(turn.numbers(6, 9)), turn.numbers(6, 2, salt=1))


def chain(model, names, turn):
    x = turn.numbers(6, 9)
    for name in names:
        x = model[name](x).tanh()
    return x.square().mean()


def backward(loss, _model, _turn):
    loss.backward()


@dataclass
class Scenario:
    build: Callable = mlp
    loss: Callable = regression
    optimizer: Callable = sgd
    passes: Callable = lambda rank, step: 1
    backward: Callable = backward
    before_step: Callable = lambda model, optimizer, step: None
    clear: Callable = lambda model, optimizer, step: optimizer.zero_grad()
    after_step: Callable = lambda model, optimizer, step: None
    clip: float | None = None
    steps: int = 5
    tolerance: float = 5e-6
    options: dict = field(default_factory=dict)

    def fresh(self):
        torch.manual_seed(0)
        model = self.build()
        if DEVICE.type != "cpu":
            model.to(DEVICE)
        return model, self.optimizer(model)

    def run(self, model, optimizer, ranks, clip):
        for step in range(self.steps):
            for each in ranks:
                for index in range(self.passes(each, step)):
                    turn = Turn(each, step, index)
                    self.backward(self.loss(model, turn) / len(ranks), model, turn)
            self.before_step(model, optimizer, step)
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            for each in optimizer if isinstance(optimizer, list) else [optimizer]:
                each.step()
            self.clear(model, optimizer, step)
            self.after_step(model, optimizer, step)
        return model, optimizer

    def plain(self):
        return self.run(*self.fresh(), range(size()), self.clip)

    def prepared(self, **options):
        defaults = {"unit_bytes": 400, "timeout": 60, "max_grad_norm": self.clip}
        return aliquot.prepare(*self.fresh(), **(defaults | self.options | options))

    def sharded(self, **options):
        return self.run(*self.prepared(**options), [rank()], None)

    def check(self, **options):
        expected, _ = self.plain()
        model, optimizer = self.sharded(**options)
        assert_same_weights(model, expected, self.tolerance)
        if self.steps > 0:
            start = dict(self.fresh()[0].named_parameters())
            moves = [(p - start[name]).abs() for name, p in expected.named_parameters()]
            assert any((move > 20 * self.tolerance).any() for move in moves), (
                "the scenario could not show a fault"
            )
        return model, optimizer


def assert_same_weights(model, expected, tolerance=5e-6):
    weights = aliquot.full_state_dict(model)
    assert list(weights) == list(expected.state_dict())
    for name, parameter in expected.named_parameters(remove_duplicate=False):
        torch.testing.assert_close(
            weights[name],
            parameter.detach().cpu(),
            atol=tolerance,
            rtol=tolerance,
            msg=_naming(name),
        )


def _naming(name):
    return lambda message: f"{name}: {message}"


def assert_identical(first, second):
    assert list(first) == list(second)
    for name in first:
        assert first[name].dtype == second[name].dtype, name
        assert torch.equal(first[name], second[name]), name


def assert_same_on_all_ranks(tensor):
    theirs = tensor.detach().clone()
    dist.broadcast(theirs, 0)
    assert torch.equal(theirs, tensor)
