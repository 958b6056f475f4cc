"""Writes through tensors and arrays that plain PyTorch would count as the weight."""

import pytest
import torch
from reference import Scenario, assert_same_weights, mlp, rank, sgd
from torch import nn
from towers import Climb

import aliquot

STALE = "not reach(ed)? parameter '0.weight'"


@pytest.mark.ranks(2)
def test_a_view_from_before_a_cast_refuses_writes(stage):
    torch.manual_seed(0)
    model = mlp()
    view = model[0].weight.data[1]
    aliquot.prepare(model, sgd(model), stage=stage, precision="bf16")
    for write in (
        view.zero_,
        lambda: torch.add(view, 1, out=view),
        lambda: torch._foreach_mul_([view], 2),
    ):
        with pytest.raises(RuntimeError, match=STALE):
            write()
    assert torch.equal(view, aliquot.full_state_dict(model)["0.weight"][1])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("when", ["before", "after"])
def test_an_array_of_the_old_memory_is_watched(when, stage):
    model = mlp()
    view = model[0].weight.detach()
    array = view.numpy() if when == "before" else None
    aliquot.prepare(model, sgd(model), stage=stage, precision=None if when == "before" else "bf16")
    aliquot.full_state_dict(model)
    (view.numpy() if array is None else array)[0] = 0
    with pytest.raises(aliquot.Error, match=STALE):
        aliquot.full_state_dict(model)
    aliquot.full_state_dict(model)


@pytest.mark.ranks(2)
def test_an_assigned_vector_is_the_weights_until_they_move_and_then_refuses_writes(stage):
    model, _ = Scenario().prepared(stage=stage)
    vector = torch.zeros(sum(p.numel() for p in model.parameters()) + 5)
    nn.utils.vector_to_parameters(vector, model.parameters())
    vector += 2
    assert all((value == 2).all() for value in aliquot.full_state_dict(model).values())
    with pytest.raises(RuntimeError, match=STALE):
        vector.zero_()
    vector[-5:] = 1
    for parameter in model.parameters():
        parameter.data = torch.ones(parameter.shape)
    vector.zero_()
    assert all((value == 1).all() for value in aliquot.full_state_dict(model).values())
    vector.zero_()


@pytest.mark.ranks(2)
def test_a_view_kept_from_a_block_of_a_split_model_refuses_writes():
    run = Climb("tensor", stage=1)
    with aliquot.gathered(run.model):
        view = run.model.first.up.weight.detach()
    with pytest.raises(RuntimeError, match=r"not reach parameter 'first\.up\.weight'"):
        view.zero_()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 1, 2])
def test_an_array_written_on_one_rank_raises_until_the_others_follow(stage, transport):
    model, optimizer = Scenario().prepared(stage=stage, transport=transport)
    for writer in (0, 1):
        if rank() == writer:
            model[0].weight.detach().numpy()[:] = 0
        for _ in range(2 if writer == 0 else 0):
            with pytest.raises(aliquot.Error, match=r"different values of parameter '0\.weight'"):
                optimizer.step()
    assert not aliquot.full_state_dict(model)["0.weight"].any()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("stage", [0, 2])
def test_an_array_written_on_all_ranks_takes_effect(precision, stage):
    def mask(model, _optimizer, _step):
        model[0].weight.detach().numpy()[:4] = 0

    scenario = Scenario(after_step=mask, tolerance=5e-6 if precision == "fp32" else 1e-3)
    model, _ = scenario.sharded(stage=stage, precision=precision)
    assert_same_weights(model, scenario.plain()[0], scenario.tolerance)
