"""Weights that are read or changed outside the optimizer."""

import copy

import pytest
import torch
import torch.distributed as dist
from reference import (
    Scenario,
    Turn,
    assert_identical,
    assert_same_weights,
    chain,
    linears,
    mlp,
    rank,
    regression,
)
from torch import nn

import aliquot


@torch.no_grad()
def shrink(model, *_):
    for parameter in model.parameters():
        parameter.mul_(0.9).add_(0.01)


def clamp_data(model, *_):
    model[0].weight.data.clamp_(-0.2, 0.2)


@torch.no_grad()
def normalise_and_prune(model, *_):
    model[3].weight /= model[3].weight.norm(dim=1, keepdim=True)
    model[3].weight[2:4, ::3] = 0
    model[0].weight[model[0].weight.abs() < 0.05] = 0
    torch.mul(model[0].bias, 0.5, out=model[2].bias)
    torch._foreach_mul_([model[5].weight, model[5].bias], 1.1)


def assign_data(model, *_):
    model[0].weight.data = model[0].weight.data * 0.8


def reinitialise(model, _optimizer, step):
    torch.manual_seed(step)
    model[3].reset_parameters()


def reload(model, _optimizer, step):
    if step == 2:
        torch.manual_seed(7)
        model.load_state_dict(mlp().state_dict())


def through_state_dict(model, *_):
    model.state_dict()["0.bias"].mul_(2)


def through_a_vector(model, *_):
    vector = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(vector * 0.95, model.parameters())


def average_over_ranks(model, optimizer, _step):
    for parameter in model.parameters() if type(optimizer) is not torch.optim.SGD else ():
        dist.all_reduce(parameter.data)
        parameter.data /= dist.get_world_size()


def edit_and_broadcast(model, optimizer, _step):
    plain = type(optimizer) is torch.optim.SGD
    if plain or rank() == 0:
        clamp_data(model)
    if not plain:
        dist.broadcast(model[0].weight.data, 0)


EDITS = {
    edit.__name__: edit
    for edit in (
        shrink,
        clamp_data,
        normalise_and_prune,
        assign_data,
        reinitialise,
        reload,
        through_state_dict,
        through_a_vector,
        average_over_ranks,
        edit_and_broadcast,
    )
}


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("name", EDITS)
def test_an_edit_that_every_rank_makes_takes_effect_once(name, stage, transport):
    Scenario(after_step=EDITS[name]).check(stage=stage, transport=transport)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_edits_reach_the_master_weights_exactly(precision, stage, transport):
    model, optimizer = Scenario().prepared(stage=stage, transport=transport, precision=precision)
    plain = mlp()
    model.load_state_dict(plain.state_dict())
    optimizer.param_groups[0]["lr"] = 0
    regression(model, Turn(0, 0)).backward()
    optimizer.step()
    assert_identical(aliquot.full_state_dict(model), plain.state_dict())
    with torch.no_grad():
        for each in (model, plain):
            each[0].weight[1:].mul_(0.9999)
    assert_identical(aliquot.full_state_dict(model), plain.state_dict())


@pytest.mark.ranks(2)
def test_editing_every_weight_does_not_gather_the_model(stage, transport):
    def build():
        return nn.Sequential(*(nn.Linear(256, 256) for _ in range(40)))

    scenario = Scenario(build, steps=0)
    model, _ = scenario.prepared(stage=stage, transport=transport, unit_bytes="256KiB")
    before = aliquot.stats(model).peak_bytes
    plain, _ = scenario.fresh()
    shrink(model)
    shrink(plain)
    assert aliquot.stats(model).peak_bytes - before < 40 * 256 * 256 * 4 / 3
    assert_same_weights(model, plain, 0)


@pytest.mark.ranks(2)
def test_ranks_may_edit_in_different_orders(transport):
    scenario = Scenario(lambda: nn.Sequential(*(nn.Linear(256, 256) for _ in range(12))))
    model, _ = scenario.prepared(transport=transport, unit_bytes="256KiB")
    plain, _ = scenario.fresh()
    for layer in list(model)[:: 1 if rank() else -1]:
        shrink(layer)
    shrink(plain)
    assert_same_weights(model, plain, 0)


@pytest.mark.ranks(3)
def test_max_norm_changes_the_rows_that_any_rank_used(stage, transport):
    def loss(model, turn):
        return (model(turn.tokens(4)) - 1).square().mean()

    Scenario(lambda: nn.Embedding(37, 9, max_norm=1.0), loss).check(
        stage=stage, transport=transport
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("writer", [None, 0, 1])
def test_raw_writes_inside_gathered_are_kept(writer, stage, transport):
    def edit(model, *_):
        if type(optimizers[-1]) is torch.optim.SGD:
            model[0].weight.detach().numpy()[1] *= 0.5
            return
        with aliquot.gathered(model):
            if writer in (None, rank()):
                model[0].weight.detach().numpy()[1] *= 0.5

    def remembered(model):
        optimizers.append(torch.optim.SGD(model.parameters(), 0.1))
        return optimizers[-1]

    optimizers = []
    Scenario(optimizer=remembered, after_step=edit).check(stage=stage, transport=transport)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_gathered_keeps_the_master_bits_of_what_it_does_not_change(precision, stage, transport):
    model, _ = Scenario().prepared(stage=stage, transport=transport, precision=precision)
    expected = Scenario().fresh()[0].state_dict()
    with aliquot.gathered(model):
        model[0].weight.detach().view(torch.int16).numpy()[0] = 0
    expected["0.weight"][0] = 0
    assert_identical(aliquot.full_state_dict(model), expected)


@pytest.mark.ranks(2)
def test_one_rank_may_enter_gathered(stage, transport):
    def look(model, optimizer, step):
        if rank() == 1 and type(optimizer) is not torch.optim.SGD:
            with aliquot.gathered(model):
                arrays.append(model[0].weight.detach().numpy().copy())
                assert arrays[-1].tolist() == model[0].weight.tolist()

    arrays = []
    Scenario(after_step=look).check(stage=stage, transport=transport)
    assert len(arrays) == 5 * rank()


@pytest.mark.ranks(2)
def test_a_weight_may_be_replaced_after_share_memory():
    def replace(model, *_):
        model.share_memory()
        model[0].weight.data = model[0].weight.data * 0.5

    Scenario(after_step=replace).check(stage=2)


@pytest.mark.ranks(2)
def test_training_inside_gathered(stage, transport):
    scenario = Scenario(after_step=shrink)
    model, optimizer = scenario.prepared(stage=stage, transport=transport)
    with aliquot.gathered(model), aliquot.gathered(model):
        scenario.run(model, optimizer, [rank()], None)
    assert_same_weights(model, scenario.plain()[0])


@pytest.mark.ranks(2)
def test_an_edit_on_one_rank_that_another_trains_past_is_refused(stage, transport):
    model, optimizer = Scenario().prepared(stage=stage, transport=transport)
    if rank() == 0:
        clamp_data(model)
    regression(model, Turn(rank(), 0)).backward()
    with pytest.raises(aliquot.Error, match=r"rank 0 changed parameter '0\.weight'.*rank 1"):
        optimizer.step()


@pytest.mark.ranks(2)
def test_conflicting_edits_are_refused(stage, transport):
    model, _ = Scenario().prepared(stage=stage, transport=transport)
    model[3].bias.data.fill_(rank())
    with pytest.raises(aliquot.Error, match=r"different values to parameter '3\.bias'"):
        aliquot.full_state_dict(model)


@pytest.mark.ranks(2)
def test_swapping_weights_in_and_back_loses_nothing(stage, transport):
    def swap(model, optimizer, step):
        kept = [parameter.data for parameter in model.parameters()]
        for parameter in model.parameters():
            parameter.data = torch.zeros_like(parameter)
        if step % 2 and type(optimizer) is not torch.optim.SGD:
            assert not aliquot.full_state_dict(model)["0.weight"].any()
        for parameter, data in zip(model.parameters(), kept, strict=True):
            parameter.data = data

    Scenario(after_step=swap).check(stage=stage, transport=transport)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_one_rank_may_evaluate_other_weights_and_put_its_own_back(precision, stage, transport):
    def try_others(model, *_):
        if rank() == 1:
            own = {name: value.clone() for name, value in model.state_dict().items()}
            model.load_state_dict(mlp().state_dict())
            regression(model, Turn(5, 5))
            model.load_state_dict(own)

    options = {"stage": stage, "transport": transport, "precision": precision}
    model, _ = Scenario(after_step=try_others).sharded(**options)
    undisturbed, _ = Scenario().sharded(**options)
    assert_identical(aliquot.full_state_dict(model), aliquot.full_state_dict(undisturbed))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("change", ["cast", "tie"])
def test_a_change_of_type_or_a_late_tie_is_refused(change):
    model, optimizer = Scenario(lambda: linears("ab")).prepared()
    if change == "cast":
        model.double()
    else:
        model["b"].weight.data = model["a"].weight.data
    with pytest.raises(aliquot.Error, match=r"parameter '.\.weight'.*before aliquot\.prepare"):
        optimizer.step()


@pytest.mark.ranks(2)
def test_a_moving_average_of_the_weights(stage, transport):
    def averaging(averages):
        def update(model, _optimizer, step):
            if step == 0:
                average = torch.optim.swa_utils.get_ema_multi_avg_fn(0.8)
                averages.append(torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=average))
            averages[0].update_parameters(model)

        return Scenario(after_step=update)

    expected, got = [], []
    averaging(expected).plain()
    averaging(got).sharded(stage=stage, transport=transport)
    torch.testing.assert_close(got[0].state_dict(), expected[0].state_dict())


@pytest.mark.ranks(2)
def test_a_moving_average_that_is_itself_sharded(stage, transport):
    def averaging(teacher):
        @torch.no_grad()
        def update(model, *_):
            for average, parameter in zip(teacher.parameters(), model.parameters(), strict=True):
                average.lerp_(parameter, 0.3)

        return Scenario(
            lambda: linears("ab"),
            lambda m, turn: chain(m, "ab", turn) * chain(teacher, "ab", turn),
            after_step=update,
        )

    plain = linears("ab").requires_grad_(False)
    torch.distributed.broadcast_object_list(holder := [plain])
    plain = holder[0]
    teacher, _ = aliquot.prepare(copy.deepcopy(plain), stage=stage, transport=transport)
    averaging(plain).plain()
    averaging(teacher).sharded(stage=stage, transport=transport)
    assert_same_weights(teacher, plain)


@pytest.mark.ranks(2)
def test_an_extension_that_reads_a_sharded_weight_by_itself_is_told_the_remedy(transport):
    model, _ = Scenario().sharded(stage=3, transport=transport)
    with pytest.raises(RuntimeError, match=r"'0\.weight'.*autograd\.Function.*gathered"):
        torch._C.TensorBase.data_ptr(model[0].weight)
    with aliquot.gathered(model):
        assert torch._C.TensorBase.data_ptr(model[0].weight) != 0


@pytest.mark.ranks(2)
def test_the_ordinary_state_dict_holds_the_whole_weights(stage, transport):
    model, _ = Scenario().sharded(stage=stage, transport=transport)
    expected = aliquot.full_state_dict(model)
    if rank() == 0:
        assert_identical({k: v.clone() for k, v in model.state_dict().items()}, expected)
        assert_identical(copy.deepcopy(model).state_dict(), expected)


@pytest.mark.ranks(2)
def test_a_weight_that_outlives_its_model_says_so(transport):
    weight = Scenario().prepared(transport=transport)[0][0].weight
    with pytest.raises(RuntimeError, match="has been freed"):
        weight.sum()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_weight_that_is_given_its_own_rounding_keeps_its_master(precision, stage, transport):
    @torch.no_grad()
    def rewrite(model, *_):
        model.load_state_dict(model.state_dict())
        for parameter in model.parameters():
            own = parameter.clamp(-5, 5)
            parameter.copy_(torch.zeros_like(own)).copy_(own)

    options = {"stage": stage, "transport": transport, "precision": precision}
    model, _ = Scenario(after_step=rewrite).sharded(**options)
    undisturbed, _ = Scenario().sharded(**options)
    assert_identical(aliquot.full_state_dict(model), aliquot.full_state_dict(undisturbed))


@pytest.mark.ranks(2)
def test_statistics_that_are_parameters_are_written_once(stage, transport):
    def build():
        model = nn.BatchNorm1d(9)
        model.running_mean = nn.Parameter(torch.zeros(9), requires_grad=False)
        return model

    def loss(model, turn):
        return model(Turn(0, turn.step).numbers(6, 9)).sin().mean()

    model, _ = Scenario(build, loss).sharded(stage=stage, transport=transport)
    alone = Scenario(build, loss)
    assert_same_weights(model, alone.run(*alone.fresh(), [0], None)[0])


@pytest.mark.ranks(2)
def test_a_stale_weight_is_noticed_under_no_grad_too():
    model, optimizer = Scenario().prepared()
    if rank() == 0:
        clamp_data(model)
    with torch.no_grad():
        features = model[0](torch.ones(9))
    model[1:](features).sum().backward()
    with pytest.raises(aliquot.Error, match="trained on the old value"):
        optimizer.step()


@pytest.mark.ranks(2)
def test_a_parameter_that_was_added_later_is_saved_with_the_first_ranks_value():
    model, _ = Scenario().prepared()
    model[5].weight = nn.Parameter(torch.full((3, 11), 1.0 + rank()))
    assert aliquot.full_state_dict(model)["5.weight"].equal(torch.ones(3, 11))
