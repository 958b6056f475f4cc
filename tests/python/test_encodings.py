"""Under a budget, saved tensors of which backward needs only a part are kept as that part."""

import pytest
import torch
import torch.nn.functional as F
from reference import Scenario, Turn, assert_identical
from torch import nn

import aliquot

ENCODED = {
    "relu and max pool": lambda x: F.max_pool2d(x.relu(), 3, 2, 1, (1, 2), ceil_mode=True),
    "max pool3d": lambda x: F.max_pool3d(x.unsqueeze(0), 2),
    "leaky relu and average pool": lambda x: F.avg_pool2d(F.leaky_relu(x), 2),
    "dropout": lambda x: F.dropout(x, 0.3).mT,
    "mask": lambda x: x.masked_fill(x > 1, 0),
    "written unseen": lambda x: (y := x.relu(), y.data.sub_(0.5))[0] + 1,
}


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", ENCODED)
def test_signs_masks_and_pooling_indices_are_kept_small_and_without_loss(name):
    def loss(model, turn):
        torch.manual_seed(turn.step)
        y = ENCODED[name](model.weight.sum() + turn.numbers(1, 4, 99, 101))
        return (y.mean(-1).sin() * 9).mean()

    scenario = Scenario(lambda: nn.Linear(1, 1), loss, steps=2)
    expected = aliquot.full_state_dict(scenario.sharded()[0])
    model, _optimizer = scenario.sharded(memory="1GiB")
    assert_identical(aliquot.full_state_dict(model), expected)
    kept = loss(model, Turn(0, 0))
    assert kept.requires_grad
    assert 0 < aliquot.stats(model).memory["host"]["activations"] < 4 * 99 * 101 * 0.55
