"""NumPy arrays of weights, which cannot follow a weight when it moves."""

import gc

import pytest
import torch
from reference import Scenario, assert_same_weights, rank
from test_memory import held
from towers import Climb

import aliquot

LOST = "has not reached parameter '0.weight'"


def array_of(model):
    return model[0].weight.detach().numpy()


@pytest.mark.ranks(2)
def test_arrays_from_every_step_share_one_copy(stage, transport):
    def look(model, optimizer, _step):
        if rank() == 1 and type(optimizer) is not torch.optim.SGD:
            with aliquot.gathered(model):
                seen.append((array_of(model), model[0].weight.tolist()))

    seen = []
    Scenario(after_step=look).check(stage=stage, transport=transport)
    gc.collect()
    assert len(seen) == 5 * rank()
    assert len({array.ctypes.data for array, _ in seen}) == rank()
    for array, _ in seen:
        assert array.tolist() == seen[-1][1]


@pytest.mark.ranks(2)
def test_that_copy_is_counted_until_the_array_is_gone(stage):
    model, _ = Scenario().prepared(stage=stage)
    before = held(model)["buffers"]
    with aliquot.gathered(model):
        array = array_of(model)
    assert held(model)["buffers"] == before + array.nbytes
    del array
    aliquot.full_state_dict(model)
    assert held(model)["buffers"] == before


@pytest.mark.ranks(2)
def test_an_array_from_an_earlier_block_writes_in_a_later_one(stage, transport):
    model, _ = Scenario().prepared(stage=stage, transport=transport)
    with aliquot.gathered(model):
        array = array_of(model)
    with aliquot.gathered(model):
        array[:] = 0.5
    assert (aliquot.full_state_dict(model)["0.weight"] == 0.5).all()


def after_its_block(model):
    with aliquot.gathered(model):
        array = array_of(model)
    array[:] = 0.5


def between_blocks(model):
    after_its_block(model)
    with aliquot.gathered(model):
        pass


def in_a_later_block(model):
    array = array_of(model)
    with aliquot.gathered(model):
        array[:] = 0.5


def after_an_edit(model):
    array = array_of(model)
    model[0].weight.data.mul_(1)
    array[:] = 0.5


def after_an_edit_was_merged(model):
    model[0].weight.data.mul_(1)
    array = array_of(model)
    aliquot.full_state_dict(model)
    array[:] = 0.5


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("write", "stage"),
    [
        (after_its_block, 3),
        (between_blocks, 3),
        (in_a_later_block, 2),
        (after_an_edit, 0),
        (after_an_edit_was_merged, 2),
    ],
)
def test_a_write_that_misses_the_weight_raises_and_changes_nothing(write, stage):
    scenario = Scenario(steps=2)
    model, optimizer = scenario.prepared(stage=stage, timeout=20)

    def write_and_meet():
        write(model)
        aliquot.full_state_dict(model)

    with pytest.raises(aliquot.Error, match=LOST):
        write_and_meet()
    aliquot.full_state_dict(model)
    scenario.run(model, optimizer, [rank()], None)
    assert_same_weights(model, scenario.plain()[0])


@pytest.mark.ranks(2)
def test_a_mask_that_is_applied_again_after_a_step_is_noticed(stage, transport):
    scenario = Scenario(steps=1)
    model, optimizer = scenario.prepared(stage=stage, transport=transport)
    with aliquot.gathered(model):
        array = array_of(model)
        array[0] = 0
    scenario.run(model, optimizer, [rank()], None)
    assert array.tolist() == aliquot.full_state_dict(model)["0.weight"].tolist()
    array[0] = 0
    with pytest.raises(aliquot.Error, match=LOST):
        aliquot.full_state_dict(model)


@pytest.mark.ranks(2)
def test_a_merge_that_fails_halfway_is_no_write_to_an_array():
    model, _ = Scenario().prepared(stage=2, timeout=20)
    array = array_of(model)
    doubled = array * 2
    model[0].weight.data.mul_(2)
    model[3].bias.data.fill_(rank())
    with pytest.raises(aliquot.Error, match="different values"):
        aliquot.full_state_dict(model)
    model[3].bias.data.fill_(1)
    assert aliquot.full_state_dict(model)["0.weight"].tolist() == doubled.tolist()


@pytest.mark.ranks(2)
def test_a_lost_write_costs_the_block_none_of_its_other_edits():
    run = Climb("tensor", stage=1)
    array = run.model.first.norm.weight.detach().numpy()

    def edit():
        with aliquot.gathered(run.model):
            run.model.first.up.weight.data.fill_(0.25)
            array[:] = 3

    with pytest.raises(aliquot.Error, match="has not reached"):
        edit()
    assert (run.weights()["first.up.weight"] == 0.25).all()


@pytest.mark.ranks(2)
def test_steps_inside_a_block_are_no_writes_to_an_earlier_array():
    scenario = Scenario()
    model, optimizer = scenario.prepared(stage=2)
    array = array_of(model)
    with aliquot.gathered(model):
        scenario.run(model, optimizer, [rank()], None)
    assert_same_weights(model, scenario.plain()[0])
    assert array.tolist() == model[0].weight.tolist()


@pytest.mark.ranks(2)
def test_an_array_of_a_replaced_weight_is_the_programs_own(stage):
    model, _ = Scenario().prepared(stage=stage)
    with aliquot.gathered(model):
        array = array_of(model)
    model[0].weight.data = torch.zeros(array.shape)
    array[:] = 0.5
    assert not aliquot.full_state_dict(model)["0.weight"].any()
    assert (array == 0.5).all()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("inside", [False, True])
def test_an_array_outlives_the_replacing_of_its_weight(stage, inside):
    scenario = Scenario(steps=1)
    model, optimizer = scenario.prepared(stage=stage)
    weight = model[0].weight
    with aliquot.gathered(model):
        array, values = weight.detach().numpy(), weight.tolist()
        if inside:
            weight.data = torch.zeros(weight.shape)
    if not inside:
        weight.data = torch.zeros(weight.shape)
    scenario.run(model, optimizer, [rank()], None)
    reusing_freed_memory = [torch.full(weight.shape, 7.0) for _ in range(200)]
    assert array.tolist() == values
    del reusing_freed_memory


@pytest.mark.ranks(2)
def test_an_array_outlives_its_model_when_the_old_weight_is_prepared_again():
    model, optimizer = Scenario().prepared(stage=2)
    with aliquot.gathered(model):
        array, values = array_of(model), model[0].weight.tolist()
    old = model[0].weight.data
    model[0].weight.data = torch.zeros(old.shape)
    aliquot.full_state_dict(model)
    second, _ = Scenario().fresh()
    second[0].weight.data = old
    aliquot.prepare(second, stage=2)
    del model, optimizer
    gc.collect()
    reusing_freed_memory = [torch.full(old.shape, 7.0) for _ in range(200)]
    assert array.tolist() == values
    del reusing_freed_memory
