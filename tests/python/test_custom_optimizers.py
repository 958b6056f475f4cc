"""An optimizer whose code Aliquot does not know gives plain PyTorch's weights, sharded or whole."""

import copy
import random

import pytest
import torch
import torch.distributed as dist
from optimizer_zoo import (
    CallsClosureLate,
    CallsClosureTwice,
    ChecksWhatItLoads,
    Communicating,
    Counting,
    Elementwise,
    Factorizing,
    Halving,
    KeepsGradients,
    KeepsViews,
    LateCoupling,
    Lookahead,
    Noisy,
    Paired,
    SelfTuning,
    SharpnessAware,
    Swapping,
    Told,
    WholeSwapping,
    ZeroesGradients,
    using_other_objects,
    with_wrapped_step,
)
from reference import (
    Scenario,
    Turn,
    assert_identical,
    assert_same_on_all_ranks,
    assert_same_weights,
    chain,
    linears,
    rank,
    regression,
    size,
)
from staged import Staged, tower

import aliquot


def using(kind, **settings):
    return Scenario(optimizer=lambda model: kind(model.parameters()), **settings)


def state_bytes(model):
    return aliquot.stats(model).memory["host"]["optimizer"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("kind", "stage", "sharded"),
    [
        (Elementwise, 1, True),
        (SelfTuning, 3, True),
        (Counting, 2, True),
        (LateCoupling, 3, True),
        (Factorizing, 3, True),
        (KeepsViews, 3, None),
        (KeepsViews, 0, None),
        (Paired, 1, False),
        (Paired, 3, False),
        (Lookahead, 2, None),
    ],
)
def test_any_data_flow_gives_plain_weights(kind, stage, sharded):
    model, _ = using(kind, steps=6).check(stage=stage, transport="c10d" if stage == 3 else "auto")
    whole = 4 * sum(p.numel() for p in model.parameters())
    if sharded is not None:
        assert state_bytes(model) < 0.7 * whole if sharded else state_bytes(model) == whole


@pytest.mark.ranks(2)
def test_all_ranks_know_which_parameters_have_gradients():
    def loss(model, turn):
        return chain(model, "a" + "bc"[turn.rank == turn.step], turn)

    using(Counting, build=lambda: linears("abcd"), loss=loss).check()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 3])
def test_random_numbers_and_first_state_are_rank_0s(stage):
    def start(seed):
        torch.manual_seed(seed)
        random.seed(seed)
        model = Scenario().build()
        return model, [Noisy(model[0].parameters()), Lookahead(model[3].parameters())]

    scenario = Scenario(clear=lambda model, *_: model.zero_grad(), steps=2)
    expected, _ = scenario.run(*start(0), range(size()), None)
    model, optimizers = aliquot.prepare(*start(rank()), stage=stage)
    before = torch.get_rng_state(), random.getstate()
    scenario.run(model, optimizers, [rank()], None)
    assert_same_weights(model, expected)
    assert_same_on_all_ranks(optimizers[0].state[model[0].bias]["mean"])
    assert_same_on_all_ranks(optimizers[1].slow[model[3].bias])
    if rank() == 1:
        assert torch.equal(before[0], torch.get_rng_state()) and before[1] == random.getstate()


@pytest.mark.ranks(2)
def test_gradients_that_a_step_zeroes_are_zero():
    using(ZeroesGradients, clear=lambda *_: None, steps=3).check()


CLEARINGS = [
    lambda model, optimizer: optimizer.zero_grad(),
    lambda model, optimizer: optimizer.zero_grad(set_to_none=False),
    lambda model, optimizer: model.zero_grad(),
    lambda model, optimizer: model.zero_grad(set_to_none=False),
    lambda model, optimizer: [p.grad.data.zero_() for p in model.parameters()],
    lambda model, optimizer: torch._foreach_zero_([p.grad for p in model.parameters()]),
]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 3])
def test_a_step_may_change_gradients_that_are_then_cleared(stage):
    def train(model, optimizer, ranks):
        for step, clear in enumerate([lambda *_: None, *CLEARINGS, *CLEARINGS]):
            if step <= len(CLEARINGS):
                clear(model, optimizer)
            loss = sum(regression(model, Turn(each, step)) for each in ranks) / len(ranks)
            if step > len(CLEARINGS):
                clear(model, optimizer)
            loss.backward()
            optimizer.step()
            optimizer.decay()
        return model

    expected = train(*using(Halving).fresh(), range(size()))
    assert_same_weights(train(*using(Halving).prepared(stage=stage), [rank()]), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 3])
def test_changed_gradients_are_not_used_again(stage):
    model, optimizer = using(Halving, clear=lambda *_: None, steps=1).sharded(stage=stage)
    regression(model, Turn(rank(), 1)).backward()
    for call in (optimizer.step, optimizer.decay_both):
        with pytest.raises(aliquot.Error, match="has not been cleared since"):
            call()
    optimizer.zero_grad(set_to_none=False)
    regression(model, Turn(rank(), 1)).backward()
    optimizer.decay_both()
    with pytest.raises(aliquot.Error, match="has not been cleared since"):
        optimizer.step()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 3])
def test_a_kept_gradient_must_be_set_to_none(stage):
    using(KeepsGradients, steps=3).check(stage=stage)
    in_place = using(KeepsGradients, clear=lambda m, optimizer, _: optimizer.zero_grad(False))
    with pytest.raises(aliquot.Error, match=r"has kept the \.grad"):
        in_place.sharded(stage=stage)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("stage", "form"), [(0, float), (3, float), (3, torch.tensor)])
def test_what_it_is_told_must_be_the_same_on_all_ranks(stage, form):
    def tell(model, optimizer, step):
        if step == 0 or rank() == 0:
            optimizer.scale = form(0.5)

    model, optimizer = using(Told, before_step=tell, steps=2).check(stage=stage)
    with pytest.raises(aliquot.Error, match=r"an argument is 0\.5 on one rank and 1\.5 on"):
        optimizer.shrink(0.5 + rank())
    regression(model, Turn(rank(), 0)).backward()
    optimizer.scale = form(0.5 + rank())
    with pytest.raises(aliquot.Error, match=r"'scale' is .* on one rank and .* on another"):
        optimizer.step()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [SelfTuning, Paired])
def test_under_a_memory_budget(kind):
    example = (lambda model, _: regression(model, Turn(0, 0)), torch.zeros(1))
    using(kind, steps=2).check(memory="2GiB", example=example)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("kind", "stage"), [(SelfTuning, 0), (Paired, 1), (LateCoupling, 1), (Halving, 1)]
)
def test_a_pipeline_gives_it_all_stages(kind, stage):
    scenario = Staged(lambda: tower(2), optimizer=lambda model: kind(model.parameters()), steps=5)
    scenario.check(pipeline=2, stage=stage)
    with pytest.raises(aliquot.OptionError, match="step at different times"):
        scenario.prepared(pipeline=2, schedule="pipedream")


@pytest.mark.ranks(4)
@pytest.mark.parametrize("kind", [SelfTuning, Paired])
def test_replicas_of_the_shards(kind):
    using(kind, steps=2).check(shard_within=2)
    Staged(lambda: tower(2), optimizer=lambda m: kind(m.parameters()), steps=2).check(pipeline=2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("kind", "stage", "precision"),
    [(Swapping, 3, "bf16"), (Swapping, 1, "fp16"), (WholeSwapping, 2, "bf16")],
)
def test_other_methods_act_on_all_master_weights(kind, stage, precision):
    model, optimizer = using(kind, steps=2).sharded(stage=stage, precision=precision)
    before, state = aliquot.full_state_dict(model), copy.deepcopy(optimizer.state_dict()["state"])
    assert rank() > 0 or optimizer.get_count() > 0
    with torch.inference_mode(precision == "fp16"), optimizer.evaluating():
        during = aliquot.full_state_dict(model)
    for index, (name, value) in enumerate(before.items()):
        assert torch.equal(during[name], value.add(state[index]["mean"], alpha=1e-4))
        assert not torch.equal(during[name], value)
    assert_identical(aliquot.full_state_dict(model), before)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 1, 3])
def test_a_method_between_micro_batches_leaves_the_gradients(stage):
    def another_pass(model, optimizer, step):
        if step > 0:
            optimizer.eval()
            optimizer.train()
        regression(model, Turn(9, step)).backward()

    using(Swapping, before_step=another_pass, steps=3).check(stage=stage)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 3])
def test_a_step_in_two_calls(stage):
    def train(model, optimizer, ranks):
        for step in range(2):
            for call in (optimizer.first_step, optimizer.second_step):
                for each in ranks:
                    (regression(model, Turn(each, step)) / len(ranks)).backward()
                call()
            optimizer.zero_grad()
        return model

    scenario = using(SharpnessAware)
    expected = train(*scenario.fresh(), range(size()))
    model, optimizer = scenario.prepared(stage=stage)
    assert_same_weights(train(model, optimizer, [rank()]), expected)

    regression(model, Turn(rank(), 0)).backward()
    with pytest.raises(aliquot.Error, match=r"halve_gradients\(\) changes the gradient"):
        optimizer.halve_gradients()
    with pytest.raises(aliquot.Error, match=r"first_step\(\) reads the gradients"):
        train(*scenario.prepared(stage=stage, max_grad_norm=1.0), [rank()])


@pytest.mark.ranks(2)
def test_a_closure_gives_the_mean_loss_once():
    def closure():
        regression(model, Turn(rank(), 0)).backward()
        return torch.tensor(1.0 + rank())

    model, optimizer = using(Elementwise).prepared()
    assert (optimizer.step(closure), optimizer.loss) == (1 + rank(), 1.5)
    for kind in (CallsClosureTwice, CallsClosureLate):
        model, optimizer = using(kind).prepared()
        before = aliquot.full_state_dict(model)
        with pytest.raises(aliquot.Error, match="calls its closure again, or after it has changed"):
            optimizer.step(closure)
        assert_identical(aliquot.full_state_dict(model), before)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("scheduled", [False, True])
def test_a_step_that_was_wrapped_before_prepare(scheduled):
    Scenario(optimizer=lambda model: with_wrapped_step(model, scheduled), steps=2).check()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "form", ["model", "generator", "counter", "function", "attribute", "property", "class counter"]
)
def test_prepare_does_not_step_the_objects_that_a_step_uses(form):
    Scenario(optimizer=lambda model: using_other_objects(model, form), steps=2).check()


RESUMED = {
    "checks": ChecksWhatItLoads,
    "sharded": SelfTuning,
    "whole": Paired,
    "own_format": Lookahead,
}


def same_batches(kind, steps):
    return using(RESUMED[kind], loss=lambda m, turn: regression(m, Turn(0, 0)), steps=steps)


def save_after_three_steps(folder):
    for kind in RESUMED:
        aliquot.save(folder / kind, *same_batches(kind, 3).sharded(stage=2))


def resume_for_two_steps(folder):
    for kind in RESUMED:
        model, optimizer = same_batches(kind, 2).prepared()
        aliquot.load(folder / kind, model, optimizer)
        same_batches(kind, 2).run(model, optimizer, [rank()], None)
        assert_same_weights(model, same_batches(kind, 5).plain()[0])


def test_it_resumes_on_other_ranks(on_ranks, tmp_path):
    on_ranks(2, save_after_three_steps, folder=tmp_path)
    on_ranks(3, resume_for_two_steps, folder=tmp_path)
    on_ranks(1, resume_for_two_steps, folder=tmp_path)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [SelfTuning, Paired])
def test_state_dicts_are_plain_and_keep_fp32(kind):
    scenario = using(kind, steps=2)
    expected = scenario.plain()[1].state_dict()
    got = scenario.sharded()[1].state_dict()
    torch.testing.assert_close(got, expected)

    loaded_before = scenario.fresh()
    loaded_before[1].load_state_dict(got)
    aliquot.prepare(*loaded_before, precision="bf16", unit_bytes=400)
    loaded_after = scenario.prepared(precision="bf16")
    loaded_after[1].load_state_dict(got)
    for _, optimizer in (loaded_before, loaded_after):
        torch.testing.assert_close(optimizer.state_dict(), got, atol=0, rtol=0)


@pytest.mark.ranks(2)
def test_traced_state_has_every_key_and_only_the_owners_values():
    model, optimizer = using(Elementwise, steps=1).sharded()
    assert list(map(id, optimizer.state)) == list(map(id, model.parameters()))
    readable = torch.zeros(len(optimizer.state))
    for index, entry in enumerate(optimizer.state.values()):
        try:
            readable[index] = entry["mean"].any()
        except RuntimeError as error:
            assert "values are on another rank" in str(error)
    dist.all_reduce(readable)
    assert readable.eq(1).all()


@pytest.mark.ranks(2)
def test_a_collective_that_the_dry_run_does_not_reach_raises():
    with pytest.raises(aliquot.Error, match="communicates between ranks"):
        using(Communicating).sharded()


@pytest.mark.ranks(2)
def test_a_view_of_a_parameter_from_before_prepare_is_refused():
    model, optimizer = using(Elementwise).fresh()
    optimizer.views = [p.data for p in model.parameters()]
    with pytest.raises(aliquot.OptionError, match="holds a view of a parameter"):
        aliquot.prepare(model, optimizer)
