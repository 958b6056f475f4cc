"""Trains with `train_step` on any layout, and with plain PyTorch in one process, and compares."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from reference import Turn, assert_same_weights, sgd
from torch import nn

import aliquot

SYNCHRONOUS = ["gpipe", "1f1b", "interleaved", "zero-bubble"]


class Residual(nn.Module):
    def __init__(self, width=9):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


def tower(blocks=6, width=9):
    return nn.Sequential(*(Residual(width) for _ in range(blocks)))


def rows(turn):
    return turn.numbers(2 + (turn.step + turn.index) % 3, 9)


def squares(model, x):
    return (model(x) - x.roll(1, -1)).square().sum(), x.numel()


def words(turn):
    return turn.tokens(2, 4 + (turn.step + 3 * turn.index) % 5)


def next_word(model, ids):
    logits = model(input_ids=ids).logits[:, :-1].flatten(0, 1)
    return nn.functional.cross_entropy(logits, ids[:, 1:].flatten(), reduction="sum"), len(logits)


def as_sum(result):
    return result if isinstance(result, tuple) else (result, 1)


@dataclass
class Staged:
    build: Callable = tower
    loss: Callable = squares
    batch: Callable = rows
    optimizer: Callable = sgd
    count: Callable = lambda pipeline, step: 4
    clip: float | None = None
    steps: int = 3
    tolerance: float = 1e-5

    def fresh(self):
        torch.manual_seed(0)
        model = self.build()
        return model, self.optimizer(model)

    def batches(self, pipeline, step):
        return [self.batch(Turn(pipeline, step, i)) for i in range(self.count(pipeline, step))]

    def plain(self, pipelines):
        model, optimizer = self.fresh()
        losses = []
        for step in range(self.steps):
            batches = [batch for each in range(pipelines) for batch in self.batches(each, step)]
            sums, counts = zip(*(as_sum(self.loss(model, b)) for b in batches), strict=True)
            loss = sum(sums) / sum(counts)
            loss.backward()
            if self.clip:
                nn.utils.clip_grad_norm_(model.parameters(), self.clip)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
        return model, losses

    def prepared(self, **options):
        example = (self.loss, self.batch(Turn(0, 0)))
        defaults = {
            "unit_bytes": 400,
            "timeout": 30,
            "max_grad_norm": self.clip,
            "example": example,
        }
        return aliquot.prepare(*self.fresh(), **(defaults | options))

    def train(self, model, optimizer):
        pipeline = aliquot.layout(model).data_rank
        return [
            aliquot.train_step(model, optimizer, self.loss, self.batches(pipeline, step))
            for step in range(self.steps)
        ]

    def weights(self, **options):
        model, optimizer = self.prepared(**options)
        self.train(model, optimizer)
        return aliquot.full_state_dict(model)

    def check(self, **options):
        model, optimizer = self.prepared(**options)
        losses = self.train(model, optimizer)
        expected, expected_losses = self.plain(aliquot.layout(model).data_size)
        assert_same_weights(model, expected, self.tolerance)
        torch.testing.assert_close(losses, expected_losses, atol=0, rtol=10 * self.tolerance)
        start = dict(self.fresh()[0].named_parameters())
        moves = [(p - start[name]).abs().max() for name, p in expected.named_parameters()]
        assert max(moves) > 5 * self.tolerance, "the scenario could not show a fault"
        return model, optimizer, expected
