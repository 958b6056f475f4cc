"""Clearing, clipping, reading and skipping gradients; train_step; several models."""

import math

import pytest
import torch
from reference import (
    Scenario,
    Turn,
    adamw,
    assert_identical,
    assert_same_weights,
    chain,
    linears,
    mlp,
    rank,
    regression,
    sgd,
    size,
)
from torch import nn

import aliquot


def set_some_to_none(model, *_):
    model["a"].weight.grad = None
    if model["b"].bias.grad is not None:
        model["b"].bias.grad.zero_()


def discard_a_batch(model, optimizer, step):
    optimizer.zero_grad()
    chain(model, "abc"[rank() :], Turn(rank(), step, 9)).backward()
    optimizer.zero_grad()


CLEARINGS = {
    "by_the_model": lambda model, optimizer, step: model.zero_grad(),
    "to_zeros": lambda model, optimizer, step: optimizer.zero_grad(set_to_none=False),
    "by_the_model_to_zeros": lambda model, optimizer, step: model.zero_grad(set_to_none=False),
    "never": lambda model, optimizer, step: None,
    "every_other_step": lambda model, optimizer, step: step % 2 and optimizer.zero_grad(),
    "some": set_some_to_none,
    "discarding_a_batch": discard_a_batch,
}


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("name", CLEARINGS)
def test_every_way_of_clearing_gradients(name, stage, transport):
    Scenario(
        lambda: linears("abc"),
        lambda m, turn: chain(m, "a" + "bc"[(turn.step + (turn.rank == 2)) % 2], turn),
        passes=lambda rank, step: int(rank != 2 or step == 3),
        clear=CLEARINGS[name],
        clip=0.1,
    ).check(stage=stage, transport=transport)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_clearing_on_one_rank_only_is_refused(stage, transport):
    model, optimizer = Scenario().prepared(stage=stage, transport=transport)
    regression(model, Turn(rank(), 0)).backward()
    if rank() == 1:
        optimizer.zero_grad()
    with pytest.raises(aliquot.Error, match=r"rank 1 cleared the gradient .* rank 0 kept it"):
        optimizer.step()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("norm", [10, 0.1])
def test_clipping_spans_groups_and_reports_both_norms(norm, stage):
    model = nn.ParameterList([torch.zeros(40), torch.zeros(60)])
    optimizer = torch.optim.SGD([{"params": [each]} for each in model], lr=1)
    aliquot.prepare(model, optimizer, stage=stage, max_grad_norm=1)
    (sum(each.sum() for each in model) * norm / 10).backward()
    assert aliquot.grad_norm(model) == pytest.approx(norm)
    optimizer.step()
    moved = torch.cat(list(aliquot.full_state_dict(model).values())).norm()
    assert moved.item() == pytest.approx(min(norm, 1), rel=1e-5)
    assert aliquot.stats(model).grad_norm == pytest.approx(norm)
    assert aliquot.stats(model).clipped_grad_norm == pytest.approx(min(norm, 1), rel=1e-5)


@pytest.mark.ranks(3)
def test_gradients_can_be_read_at_any_point(stage, transport):
    scenario = Scenario(lambda: linears("abc"))
    plain, _ = scenario.fresh()
    model, _ = scenario.prepared(stage=stage, transport=transport)
    for index in range(3):
        for each in range(size()):
            (chain(plain, "ab"[: 1 + each], Turn(each, 0, index)) / size()).backward()
        chain(model, "ab"[: 1 + rank()], Turn(rank(), 0, index)).backward()
        for name, parameter in plain.named_parameters():
            torch.testing.assert_close(aliquot.full_grad(model, name), parameter.grad)
        expected = nn.utils.clip_grad_norm_(plain.parameters(), math.inf).item()
        assert aliquot.grad_norm(model) == pytest.approx(expected, rel=1e-5)
    with pytest.raises(
        aliquot.Error, match=r"no parameter 'a\.wieght'; the nearest is 'a\.weight'"
    ):
        aliquot.full_grad(model, "a.wieght")


@pytest.mark.ranks(2)
def test_each_micro_batch_moves_its_own_rows(stage, transport):
    def loss(model, turn):
        return model(torch.tensor([4 * turn.rank + turn.index])).square().sum()

    scenario = Scenario(lambda: nn.Embedding(9, 9), loss, passes=lambda rank, step: 4)
    scenario.check(stage=stage, transport=transport)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_non_finite_gradient_skips_the_step_on_all_ranks(precision, stage, transport):
    def poison(gradient):
        return gradient.index_fill(0, torch.tensor([30]), math.inf)

    def step(poisoned):
        hook = model[2].bias.register_hook(poison if poisoned else lambda gradient: gradient)
        regression(model, Turn(rank(), 0)).backward()
        hook.remove()
        optimizer.step()
        optimizer.zero_grad()
        state = optimizer.state_dict()["state"][0]
        return aliquot.full_state_dict(model) | state, aliquot.stats(model)

    scenario = Scenario(optimizer=adamw, clip=1.0)
    model, optimizer = scenario.prepared(stage=stage, transport=transport, precision=precision)
    first, first_stats = step(False)
    second, stats = step(rank() == 1)
    assert_identical(first, second)
    assert (stats.steps, stats.skipped_steps) == (2, 1)
    assert stats.loss_scale == (first_stats.loss_scale / 2 if precision == "fp16" else 1)
    third, stats = step(False)
    assert (stats.skipped_steps, third["step"]) == (1, 2)
    assert all(tensor.isfinite().all() for tensor in third.values())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_many_skipped_steps_end_in_an_error_that_names_the_parameter(precision):
    model, optimizer = Scenario().prepared(precision=precision)
    model[3].bias.register_hook(lambda gradient: gradient * (math.nan if rank() else 1))
    with pytest.raises(aliquot.Error, match=r"20 steps in a row .* '3\.bias' is not finite"):
        Scenario(steps=20).run(model, optimizer, [rank()], None)


def summed_loss(model, batch):
    return (model(batch) - 1).float().square().sum(), len(batch)


def batches_of(lengths, each, step):
    return [Turn(each, step, index).numbers(n, 9) for index, n in enumerate(lengths[each])]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("lengths", [([1, 9], [30, 0]), ([4, 4, 4, 4, 1], [4, 4, 4]), ([3], [])])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 5e-6), ("fp16", 5e-3)])
def test_train_step_weighs_every_sample_the_same(lengths, precision, tolerance, stage):
    plain, plain_optimizer = Scenario().fresh()
    model, optimizer = Scenario(clip=3.0).prepared(stage=stage, precision=precision)
    for step in range(3):
        everything = torch.cat(batches_of(lengths, 0, step) + batches_of(lengths, 1, step))
        expected = summed_loss(plain, everything)[0] / len(everything)
        expected.backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 3.0)
        plain_optimizer.step()
        plain_optimizer.zero_grad()
        got = aliquot.train_step(model, optimizer, summed_loss, batches_of(lengths, rank(), step))
        assert got == pytest.approx(expected.item(), rel=tolerance)
    assert_same_weights(model, plain, tolerance)


@pytest.mark.ranks(2)
def test_a_short_last_window_is_a_true_mean(stage):
    plain, plain_optimizer = Scenario().fresh()
    model, optimizer = Scenario().prepared(stage=stage)
    for step, window in enumerate([4, 1, 4, 1]):
        turns = [[Turn(each, step, index) for index in range(window)] for each in range(2)]
        torch.stack([regression(plain, turn) for turn in turns[0] + turns[1]]).mean().backward()
        plain_optimizer.step()
        plain_optimizer.zero_grad()
        aliquot.train_step(model, optimizer, regression, iter(turns[rank()]))
    assert_same_weights(model, plain)


@pytest.mark.ranks(2)
def test_train_step_with_nothing_to_count_or_a_wrong_loss():
    model, optimizer = Scenario().prepared()
    assert math.isnan(aliquot.train_step(model, optimizer, summed_loss, [torch.ones(0, 9)]))
    assert_same_weights(model, Scenario().fresh()[0], 0)
    batch = torch.ones(3, 9)
    for loss_fn, message in [
        (lambda m, x: m(x), r"shape \[3, 2\]"),
        (lambda m, x: {"loss": m(x).sum()}, "returned a dict"),
        (lambda m, x: (m(x).sum(), -1), "count of -1"),
        (lambda m, x: summed_loss(m, x) if rank() else m(x).mean(), "use one form"),
    ]:
        with pytest.raises(aliquot.Error, match=message):
            aliquot.train_step(model, optimizer, loss_fn, [batch])
    with pytest.raises(aliquot.Error, match="list of batches"):
        aliquot.train_step(model, optimizer, summed_loss, batch)


@pytest.mark.ranks(2, 3)
def test_a_gan_with_a_frozen_teacher(stage, transport):
    def train(ranks, prepare):
        torch.manual_seed(0)
        maker, critic, teacher = nn.Sequential(nn.Linear(9, 9), nn.Tanh()), mlp(), mlp()
        maker, maker_optimizer = prepare(maker, adamw(maker))
        critic, critic_optimizer = prepare(critic, sgd(critic))
        teacher, _ = prepare(teacher, None)
        for step in range(4):
            fakes = [maker(Turn(each, step).numbers(6, 9)) for each in ranks]
            critic.zero_grad()
            for each, fake in zip(ranks, fakes, strict=True):
                real = Turn(each, step, 1).numbers(6, 9)
                ((critic(fake.detach()) - critic(real)).mean() / len(ranks)).backward()
            critic_optimizer.step()
            maker_optimizer.zero_grad()
            for fake in fakes:
                ((teacher(fake).square() - critic(fake)).mean() / len(ranks)).backward()
            maker_optimizer.step()
        return maker, critic, teacher

    options = {"stage": stage, "transport": transport, "unit_bytes": 400}
    expected = train(range(size()), lambda *pair: pair)
    got = train([rank()], lambda *pair: aliquot.prepare(*pair, **options))
    for model, plain in zip(got, expected, strict=True):
        assert_same_weights(model, plain)
    (memory,) = aliquot.stats(got[2]).memory.values()
    assert memory["gradients"] == memory["optimizer"] == 0


@pytest.mark.ranks(2)
def test_a_gradient_that_was_put_aside_cannot_be_put_back(stage):
    model, optimizer = Scenario().prepared(stage=stage)
    regression(model, Turn(0, 0)).backward()
    aside = model[0].bias.grad
    optimizer.zero_grad()
    regression(model, Turn(0, 1)).backward()
    model[0].bias.grad = aside
    with pytest.raises(RuntimeError, match=r"cleared since.*clone"):
        optimizer.step()


@pytest.mark.ranks(2)
def test_changing_an_assigned_gradient_afterwards_is_refused(stage):
    model, optimizer = Scenario().prepared(stage=stage)
    model[0].bias.grad = buffer = torch.ones(31)
    optimizer.step()
    buffer.zero_()
    with pytest.raises(aliquot.Error, match=r"gradient of '0\.bias' has changed"):
        optimizer.step()


@pytest.mark.ranks(2)
def test_a_post_accumulate_hook_sees_a_resumed_gradient_and_cannot_come_late(stage, tmp_path):
    def hooked(model, optimizer):
        model[5].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
        return model, optimizer

    seen = []
    model, optimizer = Scenario().prepared(stage=stage)
    regression(model, Turn(0, 0)).backward()
    aliquot.save(tmp_path, model, optimizer)
    hooked(model, optimizer)
    with pytest.raises(RuntimeError, match="register it before the step's first backward pass"):
        regression(model, Turn(0, 1)).backward()
    resumed, optimizer = hooked(*Scenario().prepared(stage=stage))
    aliquot.load(tmp_path, resumed, optimizer)
    regression(resumed, Turn(0, 1)).backward()
    plain, _ = Scenario().fresh()
    for step in range(2):
        regression(plain, Turn(0, step)).backward()
    torch.testing.assert_close(seen, [plain[5].bias.grad])
    torch.testing.assert_close(aliquot.full_grad(resumed, "5.bias"), plain[5].bias.grad)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("look", [False, True])
def test_a_post_accumulate_hook_sees_the_sum_of_the_passes(look, stage):
    def clamp(parameter):
        parameter.grad.clamp_(-0.05, 0.05)

    def train(model, optimizer, between):
        model[5].bias.register_post_accumulate_grad_hook(clamp)
        for step in range(3):
            for index in range(4):
                regression(model, Turn(0, step, index)).backward()
                between(model)
            optimizer.step()
            optimizer.zero_grad(set_to_none=step == 0)
        return model

    model = train(*Scenario().prepared(stage=stage), aliquot.grad_norm if look else id)
    assert_same_weights(model, train(*Scenario().fresh(), id))
