"""A step that is skipped leaves no trace, and counts once."""

import contextlib

import pytest
import torch
from devices import accelerator, on_accelerators
from reference import Scenario, Turn, adamw, assert_identical, mlp, rank, regression, sgd, size
from torch import nn

import aliquot


class Averaging(nn.Module):
    """Replaces its buffer in each pass."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(9))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        return x


def with_statistics():
    return nn.Sequential(nn.BatchNorm1d(9), Averaging(), *mlp())


def clamp_bias(layer, _inputs):
    layer.bias.data.clamp_(-9, 9)


def skip_a_step(model, optimizer, forward):
    for poison in (1, torch.nan if rank() == 0 else 1):
        forward(poison * Turn(rank(), 9).numbers(6, 9)).float().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("steps", [0, 2])
def test_buffers_are_as_they_were(steps, stage):
    model, optimizer = Scenario(with_statistics, steps=steps).sharded(stage=stage)
    model[0].running_mean.fill_(3)
    before = aliquot.full_state_dict(model)
    skip_a_step(model, optimizer, model)
    assert_identical(aliquot.full_state_dict(model), before)


@pytest.mark.ranks(2)
def test_so_they_are_under_a_synchronous_server():
    model, optimizer = Scenario(with_statistics, steps=2).sharded(staleness=0)
    before = aliquot.full_state_dict(model)
    skip_a_step(model, optimizer, model)
    assert_identical(aliquot.full_state_dict(model), before)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("way", ["call", "forward", "clamping"])
def test_no_nan_stays_and_the_programs_own_write_does(way):
    model, optimizer = Scenario(lambda: nn.Sequential(nn.BatchNorm1d(9), *mlp()), steps=1).sharded()
    model[1].weight.norm()
    model[0].num_batches_tracked.fill_(100)
    if way == "clamping":
        model[1].register_forward_pre_hook(clamp_bias)
    skip_a_step(model, optimizer, model.forward if way == "forward" else model)
    assert model[0].num_batches_tracked >= 100
    assert model[0].running_var.isfinite().all()


@on_accelerators(2)
def test_so_they_are_when_the_device_decides(simulator):
    with accelerator(simulator):
        model, optimizer = Scenario(with_statistics, steps=2).sharded()
        before = aliquot.full_state_dict(model)
        assert before["0.num_batches_tracked"] == 2
        skip_a_step(model, optimizer, model)
        assert_identical(aliquot.full_state_dict(model), before)


@pytest.mark.ranks(2)
def test_a_state_dict_loaded_after_a_trial_pass_is_not_undone():
    model, optimizer = Scenario(lambda: nn.Sequential(*mlp(), nn.BatchNorm1d(2))).prepared()
    loaded = {name: value + 1 for name, value in aliquot.full_state_dict(model).items()}
    regression(model, Turn(0, 0))
    model.load_state_dict(loaded)
    skip_a_step(model, optimizer, model)
    assert_identical(aliquot.full_state_dict(model), loaded)


@pytest.mark.ranks(2)
def test_several_optimizers_share_one_norm_and_one_skip():
    scenario = Scenario(optimizer=lambda model: [sgd(model[:3]), adamw(model[3:])], clip=0.01)
    model, optimizers = scenario.prepared(precision="fp16")
    scale = aliquot.stats(model).loss_scale
    for step, factor in enumerate((1, 1e9)):
        before = aliquot.full_state_dict(model)
        (factor * regression(model, Turn(rank(), 0))).backward()
        norm = aliquot.grad_norm(model)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        stats = aliquot.stats(model)
        assert (stats.steps, stats.skipped_steps) == (step + 1, step)
        assert step == 1 or stats.grad_norm == norm > 0.1
    assert stats.loss_scale == scale / 2
    assert_identical(aliquot.full_state_dict(model), before)


def of_rows(model, rows):
    return model(torch.ones(rows, 9)).square().mean()


# With tiles, no batch would be too large.
UNTILED_BUDGET = {"memory": "96MiB", "example": (of_rows, 8), "tile_bytes": 0}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("passes_before", [0, 1])
def test_all_ranks_skip_a_step_that_one_gave_up_for_want_of_memory(passes_before, stage):
    model, optimizer = Scenario().prepared(stage=stage, **UNTILED_BUDGET)
    before = aliquot.full_state_dict(model)
    try:
        for rows in [8] * passes_before + [10**6 if rank() == size() - 1 else 8]:
            of_rows(model, rows).backward()
    except RuntimeError:
        optimizer.zero_grad()
    optimizer.step()
    optimizer.zero_grad()
    assert_identical(aliquot.full_state_dict(model), before)
    of_rows(model, 8).backward()
    optimizer.step()
    stats = aliquot.stats(model)
    assert (stats.steps, stats.skipped_steps) == (2, 1)
    assert not torch.equal(aliquot.full_state_dict(model)["5.bias"], before["5.bias"])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("passes_before", [0, 1])
def test_train_step_raises_on_that_rank_and_the_job_goes_on(precision, passes_before):
    model, optimizer = Scenario().prepared(precision=precision, **UNTILED_BUDGET)
    before = aliquot.full_state_dict(model)
    batches = [8] * passes_before + [2 * 10**6 if rank() == 1 else 8]
    with pytest.raises(RuntimeError, match="memory") if rank() == 1 else contextlib.nullcontext():
        aliquot.train_step(model, optimizer, of_rows, batches)
    assert_identical(aliquot.full_state_dict(model), before)
    aliquot.train_step(model, optimizer, of_rows, [8])
    stats = aliquot.stats(model)
    assert (stats.steps, stats.skipped_steps) == (2, 1)


@pytest.mark.ranks(2)
def test_a_smaller_batch_in_place_of_one_that_did_not_fit_is_trained_on():
    model, optimizer = Scenario().prepared(**UNTILED_BUDGET)
    with pytest.raises(RuntimeError, match="memory"):
        of_rows(model, 10**6)
    optimizer.zero_grad()
    of_rows(model, 8).backward()
    optimizer.step()
    assert aliquot.stats(model).skipped_steps == 0


def give_up_on_the_last_rank(model, optimizer):
    try:
        of_rows(model, 10**6 if rank() == size() - 1 else 8).backward()
    except RuntimeError:
        optimizer.zero_grad()
    optimizer.step()
    optimizer.zero_grad()


@pytest.mark.ranks(2)
def test_a_server_skips_the_update_that_a_rank_gave_up():
    model, optimizer = Scenario().prepared(staleness=0, **UNTILED_BUDGET)
    before = aliquot.full_state_dict(model)
    give_up_on_the_last_rank(model, optimizer)
    with pytest.raises(RuntimeError, match="memory") if rank() == 1 else contextlib.nullcontext():
        aliquot.train_step(model, optimizer, of_rows, [2 * 10**6 if rank() == 1 else 8])
    assert_identical(aliquot.full_state_dict(model), before)
    aliquot.train_step(model, optimizer, of_rows, [8])
    assert not torch.equal(aliquot.full_state_dict(model)["5.bias"], before["5.bias"])
    stats = aliquot.stats(model)
    assert (stats.steps, stats.skipped_steps) == (3, 2)


@pytest.mark.ranks(2)
def test_an_update_in_backward_does_not_go_on_without_a_ranks_batch():
    options = {"update_in_backward": True, **UNTILED_BUDGET}
    with pytest.raises(aliquot.Error, match="rank 1 ran out of memory, and update_in_backward"):
        give_up_on_the_last_rank(*Scenario().prepared(**options))
