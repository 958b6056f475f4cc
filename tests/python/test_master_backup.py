"""Half-precision weights that are swapped out and put back keep their master weights."""

import pytest
import torch
from reference import Scenario, assert_identical, mlp, rank

import aliquot


def put_back_by_copy(model, kept):
    model.load_state_dict(kept)


def put_back_by_assignment(model, kept):
    for name, parameter in model.named_parameters():
        parameter.data = kept[name]


def put_back_on_one_rank(model, kept):
    with aliquot.gathered(model):
        if rank() == 0:
            model.load_state_dict(kept)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("offload", [None, "disk"])
@pytest.mark.parametrize(
    "put_back", [put_back_by_copy, put_back_by_assignment, put_back_on_one_rank]
)
def test_roundings_that_are_put_back_after_a_collective_call_keep_their_masters(
    precision, offload, put_back, stage, tmp_path
):
    def swap(model, _optimizer, _step):
        held = aliquot.stats(model).memory
        kept = {name: value.clone() for name, value in model.state_dict().items()}
        for value in (0.5, 0.3):
            for parameter in model.parameters():
                parameter.data.fill_(value)
            assert (aliquot.full_state_dict(model)["0.weight"] == value).all()
        put_back(model, kept)
        masters.append(sum(kinds.get("master", 0) for kinds in held.values()))

    masters = []
    options = {"stage": stage, "precision": precision, "offload": offload, "offload_dir": tmp_path}
    model, _ = Scenario(after_step=swap).sharded(**options)
    undisturbed, _ = Scenario().sharded(**options)
    assert_identical(aliquot.full_state_dict(model), aliquot.full_state_dict(undisturbed))
    assert len(set(masters)) == 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("saved", [False, True])
def test_so_they_do_after_an_average_that_rounds_as_they_do(saved, stage):
    def swap(model, _optimizer, _step):
        near = {name: value * 1.001 for name, value in aliquot.full_state_dict(model).items()}
        kept = {name: value.clone() for name, value in model.state_dict().items()}
        model.load_state_dict(near)
        if saved:
            assert_identical(aliquot.full_state_dict(model), near)
        model.load_state_dict(kept)

    model, _ = Scenario(after_step=swap).sharded(stage=stage, precision="bf16")
    undisturbed, _ = Scenario().sharded(stage=stage, precision="bf16")
    assert_identical(aliquot.full_state_dict(model), aliquot.full_state_dict(undisturbed))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("saved", [False, True])
def test_so_they_do_through_an_exchange_with_an_fp32_average(precision, saved, stage):
    def swap(model, _optimizer, _step):
        average = mlp()
        for _ in range(2):
            for own, other in zip(model.parameters(), average.parameters(), strict=True):
                kept = other.data.clone()
                other.data.copy_(own.data)
                own.data.copy_(kept)
            if saved:
                aliquot.full_state_dict(model)

    model, _ = Scenario(after_step=swap).sharded(stage=stage, precision=precision)
    undisturbed, _ = Scenario().sharded(stage=stage, precision=precision)
    assert_identical(aliquot.full_state_dict(model), aliquot.full_state_dict(undisturbed))


@pytest.mark.ranks(2)
def test_an_exact_value_is_not_taken_for_a_rounding_that_is_put_back():
    model = mlp()
    model[0].weight.data.fill_(1.001)
    aliquot.prepare(model, torch.optim.SGD(model.parameters()), precision="bf16")
    for value in (0.5, 1.0):
        model[0].weight.data.fill_(value)
        assert (aliquot.full_state_dict(model)["0.weight"] == value).all()
    model[0].weight.data.copy_(torch.ones(model[0].weight.shape))
    assert (aliquot.full_state_dict(model)["0.weight"] == 1).all()


@pytest.mark.ranks(1)
def test_a_foreach_edit_reaches_masters_beside_weights_that_have_none():
    def build():
        model = mlp()
        model[0].requires_grad_(False)
        return model

    model, _ = Scenario(build).prepared(precision="bf16", keep_fp32=["2"])
    expected = {name: weight * 0.9 for name, weight in aliquot.full_state_dict(model).items()}
    frozen = {f"0.{name}": weight.clone() for name, weight in model[0].named_parameters()}
    torch._foreach_mul_(list(frozen.values()), 0.9)
    expected |= {name: weight.float() for name, weight in frozen.items()}
    with torch.no_grad():
        torch._foreach_mul_(list(model.parameters()), 0.9)
    assert_identical(aliquot.full_state_dict(model), expected)


@pytest.mark.ranks(1)
def test_adding_a_16_bit_tensor_that_changes_no_rounding_moves_the_master():
    model, _ = Scenario().prepared(precision="bf16")
    weight = model[2].weight
    with torch.no_grad():
        weight.add_(torch.full_like(weight, 2**-12))
        torch._foreach_addcmul_(
            [weight] * 2, [weight * 1] * 2, [weight * 1] * 2, torch.tensor([2**-12, 2**-11])
        )
    assert (aliquot.full_state_dict(model)["2.weight"] == 1 + 2**-10).all()
