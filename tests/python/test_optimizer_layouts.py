"""An optimizer that runs its own step may be offloaded, and used with tensor parallelism."""

import copy

import pytest
import torch
from optimizer_zoo import (
    CallsClosureTwice,
    Elementwise,
    Halving,
    KeepsGradients,
    KeepsViews,
    LateCoupling,
    Lookahead,
    Paired,
    Projecting,
    SelfTuning,
    SharpnessAware,
    Shifting,
    Swapping,
    WholeSwapping,
)
from reference import (
    Scenario,
    Turn,
    assert_identical,
    assert_same_weights,
    chain,
    linears,
    rank,
    regression,
)
from saved import peak_growth
from staged import Staged, tower
from test_budget import prepare_at_the_smallest
from test_offload import host_tier
from test_optimizers import FOREIGN, clear_all, muon_and_adamw
from test_tensor import pair
from torch import nn, optim

import aliquot


def rmsprop(parameters):
    return optim.RMSprop(parameters, eps=1e-2, momentum=0.5, foreach=True)


def adagrad(parameters):
    return optim.Adagrad(parameters, 0.05, initial_accumulator_value=0.1)


class OnlyOnAccelerators(Elementwise):
    """Its dry run fails, and it reads memory with no operator and no method."""

    def directions(self, parameters):
        assert len(parameters[0]) > 4
        return [torch.from_dlpack(torch.utils.dlpack.to_dlpack(p.grad)) for p in parameters]


def making(kind):
    return lambda model: kind(model.parameters())


def swap_and_back(_model, optimizer, _step):
    if hasattr(optimizer, "eval"):
        optimizer.eval()
        optimizer.train()


def copies(model, optimizer):
    """The weights, and the tensors of the state."""
    leaves = torch.utils._pytree.tree_leaves(optimizer.state_dict())
    tensors = {i: each.clone() for i, each in enumerate(leaves) if type(each) is torch.Tensor}
    return aliquot.full_state_dict(model) | tensors


OWNED_TRACED_WHOLE = [rmsprop, SelfTuning, Paired]
OTHERS = [adagrad, LateCoupling, KeepsViews, KeepsGradients, Halving, Swapping, WholeSwapping]
OTHERS += [Lookahead, Projecting, Shifting, OnlyOnAccelerators]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("kind", "stage", "tier"),
    [
        (kind, place % 4, {("offload", "offload_optimizer")[place % 3 % 2]: where})
        for place, kind in enumerate(OWNED_TRACED_WHOLE * 2 + OTHERS)
        for where in [("disk", "host")[place // 3 % 2]]
    ],
)
def test_offloading_changes_no_bit(kind, stage, tier, tmp_path):
    steps = 6 if kind is LateCoupling else 3
    scenario = Scenario(optimizer=making(kind), after_step=swap_and_back, steps=steps)
    options = {"stage": stage, "precision": "bf16" if stage == 2 else "fp32"}
    expected = copies(*scenario.sharded(**options))
    with host_tier():
        model, optimizer = scenario.sharded(offload_dir=tmp_path, **tier, **options)
    assert_identical(copies(model, optimizer), expected)
    if kind is LateCoupling:
        return  # What NumPy has seen stays on the device.
    memory = aliquot.stats(model).memory
    assert memory[tier.get("offload") or tier["offload_optimizer"]]["optimizer"] > 100
    assert memory["device"]["optimizer"] < 100


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["Muon", "SparseAdam"])
def test_offloading_gives_plain_weights(name, tmp_path):
    FOREIGN[name].check(offload="disk", offload_dir=tmp_path, unit_bytes=64)


@pytest.mark.ranks(2)
def test_an_offloaded_step_in_two_calls_or_that_raises(tmp_path):
    def train(**options):
        model, optimizer = Scenario(optimizer=making(SharpnessAware)).prepared(**options)
        for call in (optimizer.first_step, optimizer.second_step) * 2:
            regression(model, Turn(rank(), 0)).backward()
            with torch.inference_mode(call == optimizer.first_step):
                call()
            optimizer.zero_grad()
        return copies(model, optimizer)

    disk = {"offload": "disk", "offload_dir": tmp_path}
    assert_identical(train(**disk), train())
    model, optimizer = Scenario(optimizer=making(CallsClosureTwice)).prepared(**disk)
    before = aliquot.full_state_dict(model)
    with pytest.raises(aliquot.Error, match="calls its closure again"):
        optimizer.step(lambda: regression(model, Turn(rank(), 0)).backward())
    assert_identical(aliquot.full_state_dict(model), before)


def wide(kind):
    names = [f"layer{number}" for number in range(40)]
    return Scenario(
        lambda: nn.ModuleDict({name: nn.Linear(256, 256, bias=False) for name in names}),
        lambda model, turn: sum(model[name](turn.numbers(256)).square().mean() for name in names),
        making(kind),
        steps=1,
    )


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("kind", [rmsprop, Elementwise])
def test_an_offloaded_step_holds_a_few_parameters_at_a_time(kind, tmp_path):
    layer = 4 * 256 * 256
    model, optimizer = wide(kind).sharded(offload="disk", offload_dir=tmp_path, unit_bytes=layer)
    stats = aliquot.stats(model)
    share = stats.memory["disk"]["weights"]
    assert stats.memory["disk"]["optimizer"] >= share
    assert stats.memory["host"]["optimizer"] < 1000
    assert stats.peak_bytes <= stats.predicted_peak_bytes
    assert stats.peak_bytes - sum(stats.memory["host"].values()) <= 8 * layer
    wide(kind).loss(model, Turn(rank(), 1)).backward()
    with peak_growth() as growth:
        optimizer.step()
    assert growth.bytes < share


@pytest.mark.ranks(1)
def test_a_budget_may_choose_to_offload_it(tmp_path):
    scenario = wide(rmsprop)
    example = (scenario.loss, Turn(0, 0))
    options = {"offload_dir": tmp_path, "unit_bytes": 1 << 18, "tile_bytes": 0}
    model, optimizer = prepare_at_the_smallest(scenario, example, **options)
    scenario.run(model, optimizer, [0], None)
    assert aliquot.stats(model).memory["disk"]["optimizer"] == 2 * 40 << 18
    assert_same_weights(model, scenario.plain()[0])


@pytest.mark.ranks(1)
def test_offloaded_state_is_not_read_or_lost_by_the_program(tmp_path):
    scenario = Scenario(optimizer=making(Elementwise), steps=1)
    given = scenario.plain()[1].state_dict()
    expected = copy.deepcopy(given)
    model, optimizer = scenario.prepared(offload_optimizer="disk", offload_dir=tmp_path)
    optimizer.load_state_dict(given)
    with pytest.raises(RuntimeError, match="whose state is offloaded"):
        optimizer.state[model[0].weight]["mean"].zero_()
    for state in (given, optimizer.state_dict()):
        torch.testing.assert_close(state, expected, atol=0, rtol=0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "kind", [*OWNED_TRACED_WHOLE, adagrad, KeepsViews, Swapping, WholeSwapping, Lookahead]
)
def test_tensor_parallelism(kind):
    pair(optimizer=making(kind), after_step=swap_and_back, clip=None).check()


@pytest.mark.ranks(2)
def test_muon_beside_a_fused_optimizer_under_tensor_parallelism():
    pair(optimizer=muon_and_adamw, clear=clear_all, clip=0.5, tolerance=1.5e-3).check(stage=0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [rmsprop, Elementwise])
def test_a_split_parameter_has_one_owner(kind):
    plan = {"a": "column", "b": "row", "c": "column", "d": "row"}
    scenario = pair(
        build=lambda: linears("abcd"),
        loss=lambda model, turn: chain(model, "abcd", turn),
        optimizer=lambda model: kind([model[name].weight for name in "abcd"]),
        clear=lambda model, *_: model.zero_grad(),
        plan=plan,
    )
    model, _ = scenario.check(stage=0)
    moments = 2 if kind is rmsprop else 1
    held = aliquot.stats(model).memory["host"]["optimizer"]
    assert held <= 3 * moments * 4 * 81 + 12


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "kind", [rmsprop, SelfTuning, pytest.param(Paired, marks=pytest.mark.slow)]
)
def test_with_other_axes_and_offloading(kind, tmp_path):
    scenario = pair(optimizer=making(kind), tensor=2, steps=2)
    scenario.check(offload="disk", offload_dir=tmp_path, stage=1 if kind is Paired else 3)
    scenario.check(stage=0)
    staged = Staged(lambda: tower(2), optimizer=making(kind), steps=2)
    staged.check(pipeline=2, offload_optimizer="disk", offload_dir=tmp_path)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", OWNED_TRACED_WHOLE)
def test_state_goes_from_one_layout_to_another(kind, tmp_path):
    def same_batches(steps):
        return pair(
            optimizer=making(kind), loss=lambda m, _: regression(m, Turn(0, 0)), steps=steps
        )

    disk = {"offload": "disk", "offload_dir": tmp_path / "swap"}
    flat = {"tensor": 1, "tensor_plan": None}
    model, optimizer = same_batches(1).sharded()
    for number, options in enumerate([flat | disk, disk, flat, {}]):
        before = copies(model, optimizer)
        fresh = same_batches(1).prepared(**options)
        if number >= 2:
            fresh[0].load_state_dict(aliquot.full_state_dict(model))
            fresh[1].load_state_dict(optimizer.state_dict())
        else:
            aliquot.load(aliquot.save(tmp_path / "run", model, optimizer), *fresh)
        torch.testing.assert_close(copies(*fresh), before, atol=0, rtol=0)
        model, optimizer = same_batches(1).run(*fresh, [0], None)
    assert_same_weights(model, same_batches(5).plain()[0])
