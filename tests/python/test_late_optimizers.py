"""Optimizers that are made after `prepare`, and parameters that go from one to another."""

import gc
import tempfile

import pytest
import torch
import torch.distributed as dist
from reference import Scenario, Turn, adamw, assert_identical, mlp, rank, regression, sgd, size
from test_late_parameters import OPTIMIZERS, Signed
from torch import nn

import aliquot

SECOND = {
    "fused": lambda model: torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, fused=True),
    "owned": OPTIMIZERS["owned"],
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("second", SECOND)
def test_an_optimizer_that_is_made_later_is_sharded_and_clipped(second, stage):
    scenario = Scenario(clip=0.01, steps=2)

    def go_on(model, ranks, clip):
        torch.manual_seed(1)
        optimizer = SECOND[second](model.append(nn.Linear(2, 2)))
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)
        Scenario(after_step=lambda *_: schedule.step(), steps=3).run(model, optimizer, ranks, clip)

    plain, _ = scenario.plain()
    go_on(plain, range(size()), scenario.clip)
    model, first = scenario.sharded(stage=stage)
    go_on(model, [rank()], None)
    torch.testing.assert_close(aliquot.full_state_dict(model), plain.state_dict())
    assert aliquot.stats(model).steps == 5
    with pytest.raises(aliquot.Error, match="a later optimizer has taken"):
        first.step()
    with pytest.raises(aliquot.Error, match=r"Signed .* was not given to aliquot\.prepare"):
        Signed(model.parameters()).step()


def assert_like_plain(go_on, scenario=None, **options):
    """`go_on(model, optimizer, train)` follows the scenario; `train(optimizer)` runs it again."""
    scenario = scenario or Scenario(optimizer=adamw, steps=2)
    plain, sharded = scenario.plain(), scenario.sharded(**options)
    go_on(*plain, lambda each: scenario.run(plain[0], each, range(size()), None))
    go_on(*sharded, lambda each: scenario.run(sharded[0], each, [rank()], None))
    torch.testing.assert_close(aliquot.full_state_dict(sharded[0]), plain[0].state_dict())
    return sharded[0]


@pytest.mark.ranks(2)
def test_it_starts_with_no_moments_for_what_it_is_given_later():
    def go_on(model, first, train):
        train(second := type(first)(model[5].parameters(), eps=1e-3))
        model.zero_grad()
        second.add_param_group({"params": model[:5].parameters()})
        train(second)

    assert_like_plain(go_on)


@pytest.mark.ranks(2)
def test_the_first_ones_moments_are_freed():
    def state_bytes(first):
        model, _ = Scenario(optimizer=first, steps=1).sharded()
        Scenario(steps=1).run(model, torch.optim.SGD(model.parameters()), [rank()], None)
        return aliquot.stats(model).memory["host"]["optimizer"]

    stateless = state_bytes(lambda model: torch.optim.SGD(model.parameters()))
    assert state_bytes(adamw) == state_bytes(OPTIMIZERS["owned"]) == stateless


def two_optimizers(**more):
    return Scenario(
        optimizer=lambda model: [adamw(model[:5]), adamw(model[5])],
        clear=lambda model, *_: model.zero_grad(),
        steps=2,
        **more,
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize("keeps_moments", [False, True])
def test_a_parameter_goes_from_one_optimizer_to_another(keeps_moments):
    def go_on(_model, both, train):
        moved = both[0].param_groups[0]["params"].pop()
        both[1].add_param_group({"params": [moved]})
        entry = both[0].state.pop(moved)
        if keeps_moments:
            both[1].state[moved] = entry
        train(both)
        assert [len(each.state) for each in both] == [5, 3]

    assert_like_plain(go_on, two_optimizers())


@pytest.mark.ranks(2)
def test_one_optimizer_does_not_take_anothers_moments():
    _model, (first, second) = two_optimizers().sharded()
    second.add_param_group({"params": [first.param_groups[0]["params"].pop()]})
    with pytest.raises(aliquot.Error, match=r"another optimizer has moments for '3\.bias'"):
        second.step()


@pytest.mark.ranks(2)
def test_a_tensor_outside_the_model_waits_for_the_second_of_two():
    def train(prepare, ranks):
        torch.manual_seed(0)
        model, heat = mlp(), nn.Parameter(torch.tensor(0.3))
        prepare(model, first := torch.optim.SGD([*model.parameters(), heat]))
        scenario = Scenario(
            loss=lambda *given: regression(*given) * heat.exp(), clear=lambda *_: None, steps=2
        )
        scenario.run(model, [first], ranks, None)
        scenario.run(model, [sgd(model), torch.optim.SGD([heat], 0.1)], ranks, None)
        return heat.detach().clone()

    torch.testing.assert_close(train(aliquot.prepare, [rank()]), train(lambda *_: 0, range(size())))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["Adafactor", "Muon"])
def test_all_of_torchs_classes_may_come_later(kind):
    def go_on(model, _first, train):
        train(getattr(torch.optim, kind)([model[0].weight]))

    assert_like_plain(go_on, two_optimizers(), stage=0)


@pytest.mark.ranks(2)
def test_its_step_may_be_compiled():
    def go_on(model, _first, _train):
        second = adamw(model)
        step = torch.compile(lambda: second.step(), backend="eager")
        for each in range(2):
            regression(model, Turn(0, each)).backward()
            step()
            second.zero_grad()

    assert aliquot.stats(assert_like_plain(go_on)).steps == 4


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["Adagrad", "AdamW"])
def test_a_grad_scaler_unscales_its_first_step_once(kind):
    def go_on(model, _first, _train):
        second = getattr(torch.optim, kind)(model.parameters(), eps=1e-2, fused=True)
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(regression(model, Turn(0, 0))).backward()
        scaler.step(second)

    assert_like_plain(go_on)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", ["load_state_dict", "aliquot.load"])
def test_it_resumes_without_rounding(way):
    scenario = Scenario(optimizer=adamw, steps=2, options={"precision": "bf16"})
    model, optimizer = scenario.sharded()
    again, _ = scenario.sharded()
    second = adamw(again)
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own])
        if way == "load_state_dict":
            second.load_state_dict(optimizer.state_dict())
        else:
            aliquot.load(aliquot.save(folder[0], model, optimizer), again, second)
    for each in ((model, optimizer), (again, second)):
        scenario.run(*each, [rank()], None)
    assert_identical(aliquot.full_state_dict(again), aliquot.full_state_dict(model))


@pytest.mark.ranks(2)
def test_train_step_takes_it():
    weights = []
    for first in (adamw, sgd):
        model, optimizer = Scenario(optimizer=first).prepared()
        optimizer = optimizer if first is sgd else sgd(model)
        aliquot.train_step(model, optimizer, regression, [Turn(rank(), 0)])
        weights.append(aliquot.full_state_dict(model))
    assert_identical(*weights)


@pytest.mark.ranks(2)
def test_steps_that_would_go_round_the_engine_are_refused():
    model, _ = Scenario().prepared(stage=0)
    regression(model, Turn(0, 0)).backward()
    wrapped, kept = adamw(model), OPTIMIZERS["owned"](model)
    inner, step = wrapped.step, kept.step
    wrapped.step = lambda: inner()
    with pytest.raises(aliquot.Error, match="with its own step, can come later"):
        wrapped.step()
    step()
    with pytest.raises(aliquot.Error, match="was taken before the optimizer was prepared"):
        step()
    model, _first = Scenario(steps=1).sharded(update_in_backward=True)
    with pytest.raises(aliquot.Error, match="with update_in_backward= the first one"):
        adamw(model).step()


@pytest.mark.ranks(2)
def test_a_tensor_outside_the_model_outlives_one_that_is_freed_in_anothers_pass():
    other, its_optimizer = Scenario().prepared()
    model, prompt = mlp(), nn.Parameter(torch.ones(500))
    held = [*aliquot.prepare(model, torch.optim.SGD([*model.parameters(), prompt]))]
    del model

    def free(_gradient):
        held.clear()
        gc.collect()

    def loss(model, turn):
        (value := regression(model, turn)).register_hook(free)
        return value

    aliquot.train_step(other, its_optimizer, loss, [Turn(0, 0)])
    assert prompt.tolist() == [1] * 500
    Scenario().prepared()
    assert prompt.tolist() == [1] * 500
