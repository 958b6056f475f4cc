"""moments="8bit": close to Adam, and exactly repeatable under any layout."""

import os

import pytest
import torch
from reference import Scenario, Turn, adamw, assert_identical, regression
from saved import Run
from test_memory import count, held, stack

import aliquot

BYTES = {"moments": "8bit"}


def moves(model, scenario):
    start = scenario.fresh()[0].state_dict()
    weights = model if isinstance(model, dict) else model.state_dict()
    return torch.cat([(weights[name] - start[name]).flatten() for name in start])


@pytest.mark.ranks(2)
def test_the_first_step_is_adams_and_later_ones_stay_near(stage):
    Scenario(optimizer=adamw, steps=1).check(stage=stage, **BYTES)
    scenario = Scenario(optimizer=adamw, steps=30)
    model, _ = scenario.sharded(stage=stage, **BYTES)
    expected = moves(scenario.plain()[0], scenario)
    error = (moves(aliquot.full_state_dict(model), scenario) - expected).norm() / expected.norm()
    assert 1e-3 < error < 0.2


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_layout_and_the_tier_change_no_bit(precision, tmp_path):
    scenario = Scenario(optimizer=adamw, options={"precision": precision} | BYTES)
    first = aliquot.full_state_dict(scenario.sharded()[0])
    for options in (
        {"stage": 0},
        {"unit_bytes": 5000},
        {"offload": "disk", "offload_dir": tmp_path},
    ):
        assert_identical(aliquot.full_state_dict(scenario.sharded(**options)[0]), first)


@pytest.mark.ranks(1, ALIQUOT_KERNELS="aten")
def test_it_works_without_kernels():
    Scenario(optimizer=adamw, steps=1).check(**BYTES)
    scenario = Scenario(optimizer=adamw, steps=3, tolerance=2e-2)
    model, optimizer = scenario.sharded(**BYTES)
    expected = scenario.plain()[1].state_dict()["state"][0]["exp_avg_sq"]
    got = optimizer.state_dict()["state"][0]["exp_avg_sq"]
    assert (got - expected).norm() < 0.2 * expected.norm()
    assert aliquot.stats(model).steps == 3


@pytest.mark.ranks(2)
def test_each_moment_takes_a_byte():
    model, _ = stack(101, 8).sharded(precision="bf16", **BYTES)
    assert held(model)["optimizer"] == aliquot.stats(model).predicted["optimizer"]
    assert held(model)["optimizer"] / count(model) == pytest.approx(1, rel=0.015)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("through", ["checkpoint", "state_dict"])
def test_resuming_is_exact(through, tmp_path):
    whole, resumed = Run(**BYTES), Run(seed=0, stage=1, **BYTES)
    whole.train(3)
    if through == "checkpoint":
        aliquot.save(tmp_path, whole.model, whole.optimizer)
        aliquot.load(tmp_path, resumed.model, resumed.optimizer)
    else:
        resumed.model.load_state_dict(aliquot.full_state_dict(whole.model))
        resumed.optimizer.load_state_dict(whole.optimizer.state_dict())
    for run in (whole, resumed):
        for step in range(2):
            run.model(Turn(0, step).numbers(4, 9)).sum().backward()
            run.optimizer.step()
            run.optimizer.zero_grad()
    assert_identical(aliquot.full_state_dict(resumed.model), aliquot.full_state_dict(whole.model))


@pytest.mark.ranks(2)
def test_a_checkpoint_goes_between_both_kinds(tmp_path):
    exact, short, back = Run(), Run(**BYTES), Run()
    exact.train(3)
    for source, target in ((exact, short), (short, back)):
        aliquot.save(tmp_path, source.model, source.optimizer)
        aliquot.load(tmp_path, target.model, target.optimizer)
    states = [run.optimizer.state_dict()["state"] for run in (exact, short, back)]
    torch.testing.assert_close(states[1], states[0], rtol=0.125, atol=2**-28)
    torch.testing.assert_close(states[2], states[1], rtol=0, atol=0)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("kind", ["SGD", "RMSprop", "amsgrad", "Lamb"])
def test_other_optimizers_are_refused(kind):
    def optimizer(model):
        if kind == "amsgrad":
            return torch.optim.Adam(model.parameters(), amsgrad=True)
        return getattr(aliquot if kind == "Lamb" else torch.optim, kind)(model.parameters())

    with pytest.raises(aliquot.OptionError, match="takes torch's Adam or AdamW"):
        Scenario(optimizer=optimizer).prepared(**BYTES)


@pytest.mark.ranks(1)
@pytest.mark.parametrize(("clip", "lines"), [(None, 1), (1.0, 0)])
def test_gradients_past_the_range_are_pointed_out_once(clip, lines):
    def steep(model, turn):
        return 1e4 * regression(model, turn)

    start = os.fstat(2).st_size  # A pool's ranks write to a file.
    Scenario(optimizer=adamw, loss=steep, clip=clip).sharded(**BYTES)
    assert os.pread(2, 9999, start).count(b"caps an element's moments") == lines
