"""A pipeline adds large linear layers' gradients to their sums inside the matmul."""

import pytest
import torch
from reference import assert_identical
from staged import Staged, tower
from torch import nn

import aliquot

WIDTH = 128


class Bare(nn.Module):
    """A weight that is not transposed, and a layer that is used twice."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH)
        self.twice = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return x + self.twice(self.twice(x @ self.weight).tanh())


def wide(build=lambda: tower(2, WIDTH).extend([Bare(), Bare()])):
    # From one row to more than a BLAS takes in one block.
    rows = [1, 7, 64, 400]
    return Staged(build, batch=lambda turn: turn.numbers(rows[turn.index], WIDTH))


def watched():
    model = wide().build()
    for parameter in model.parameters():
        parameter.register_hook(lambda gradient: gradient)
    return model


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble"])
@pytest.mark.parametrize("stage", [1, 3])
def test_it_changes_no_bit(schedule, stage):
    options = {"pipeline": 2, "schedule": schedule, "stage": stage, "unit_bytes": 100_000}
    model, _, _ = wide().check(**options)
    assert_identical(aliquot.full_state_dict(model), wide(watched).weights(**options))


@pytest.mark.ranks(2)
def test_it_needs_no_gradient_tensors():
    options = {"pipeline": 2, "schedule": "zero-bubble", "unit_bytes": 100_000}
    products = []
    for scenario in (wide(), wide(watched)):
        model, optimizer = scenario.prepared(**options)
        scenario.train(model, optimizer)
        with torch.profiler.profile() as profile:
            scenario.train(model, optimizer)
        products.append(sum(event.name == "aten::addmm_" for event in profile.events()))
    assert products[0] > 0
    assert products[1] == 0


@pytest.mark.ranks(2)
def test_hooks_still_get_the_gradient():
    def build():
        model = tower(4, WIDTH)
        for block in model:
            block.up.weight.register_hook(lambda gradient: 3 * gradient)
            block.down.weight.register_post_accumulate_grad_hook(calls.append)
        return model

    calls = []
    scenario = wide(build)
    scenario.check(pipeline=2, cuts=["2"], example=None)
    calls.clear()
    scenario.weights(pipeline=2, cuts=["2"], example=None)
    assert len(calls) == 2 * 4 * scenario.steps
