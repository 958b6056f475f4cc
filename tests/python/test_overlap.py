"""`overlap_param_gather`: a step returns while the new weights are on their way."""

import pytest
import test_divergence
import test_early_update
import test_optimizers
import test_transparency
import torch
from reference import Scenario, adamw, assert_identical
from saved import Run
from staged import Staged
from test_two_levels import PLAN
from test_weight_access import read_in_cpp

import aliquot

OVERLAP = {"stage": 2, "overlap_param_gather": True, "transport": "c10d"}
PROGRAMS = {
    "clipped": Scenario(optimizer=adamw, clip=0.2),
    "tied": test_transparency.SCENARIOS["tied"],
    "other_experts": test_divergence.SCENARIOS["other_experts"],
    "a_rank_without_data": test_divergence.SCENARIOS["a_rank_without_data"],
    "edits": test_early_update.LOOPS["edits after the step"],
    "whole_tensors": test_optimizers.FOREIGN["own"],
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stage", [1, 2])
@pytest.mark.parametrize("name", PROGRAMS)
def test_weights_are_plain_pytorchs(name, stage):
    PROGRAMS[name].check(**OVERLAP | {"stage": stage})


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "options",
    [{"pipeline": 2}, {"tensor": 2, "tensor_plan": PLAN}, {"shard_within": 2}],
    ids=["pipeline", "tensor", "hybrid"],
)
def test_with_another_axis(options):
    Staged(clip=0.5).check(**OVERLAP | options)


@pytest.mark.ranks(2)
def test_whatever_follows_a_step_sees_its_weights(tmp_path):
    def seen(**options):
        copies = []
        scenario = Scenario(after_step=lambda model, *_: copies.append(model[-1].weight.clone()))
        scenario.sharded(**options)
        return torch.stack(copies)

    assert torch.equal(seen(**OVERLAP), seen(stage=2))
    first = Run(**OVERLAP).train(2)
    first.save(tmp_path)
    resumed = Run(seed=1, **OVERLAP).load(tmp_path)
    assert_identical(resumed.train(4).weights(), first.train(4).weights())


@pytest.mark.ranks(2)
def test_an_extension_that_reads_them_is_refused_with_a_remedy():
    model, _ = Scenario(steps=1).sharded(**OVERLAP)
    with pytest.raises(RuntimeError, match=r"in the background.*leave out overlap_param_gather"):
        read_in_cpp(model[0].weight)
    with aliquot.gathered(model):
        assert torch.equal(read_in_cpp(model[0].weight), model[0].weight)
