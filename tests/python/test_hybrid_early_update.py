"""update_in_backward under `shard_within`: the groups all-reduce and update during backward."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
from reference import Scenario, Turn, adamw, assert_same_weights, linears, rank, regression, sgd
from test_budget import prepare_at_the_smallest
from test_early_update import (
    EARLY,
    LOOPS,
    different_paths,
    fail_halfway_back,
    resumes_exactly,
    same_bits_as_at_the_step,
)
from test_memory import held, stack

import aliquot

HSDP = {"shard_within": "host"}


@pytest.mark.named_hosts("abcab")
@pytest.mark.parametrize("loop", LOOPS)
def test_shard_groups_give_plain_pytorchs_weights_with(loop, stage):
    LOOPS[loop].check(stage=stage, **HSDP, **EARLY)


@pytest.mark.named_hosts("abcab")
@pytest.mark.parametrize(
    "options", [{}, {"precision": "bf16"}, {"offload": "disk"}, {"unit_bytes": None}], ids=str
)
def test_shard_groups_change_no_bit_and_keep_no_gradient(options, stage, tmp_path):
    options = options | HSDP | {"stage": stage, "offload_dir": tmp_path}
    model = same_bits_as_at_the_step(Scenario(optimizer=adamw, steps=3), **options)
    assert held(model)["gradients"] == 0
    resumes_exactly(Scenario(optimizer=adamw, steps=1), tmp_path / "run", **options)


@pytest.mark.named_hosts("abcab")
@pytest.mark.parametrize("stage", [0, 3])
def test_shard_groups_of_unequal_size_hold_few_gradients_at_once(stage):
    scenario = stack(200, 24, steps=2)
    early, late = (
        aliquot.stats(scenario.sharded(stage=stage, unit_bytes=None, **HSDP, **extra)[0])
        for extra in (EARLY, {})
    )
    assert early.peak_bytes <= early.predicted_peak_bytes
    assert early.peak_bytes < late.peak_bytes - late.predicted["gradients"] / 2


@pytest.mark.named_hosts("abcab")
def test_shard_groups_give_way_to_a_subgroups_collective_in_backward():
    members = [0, 2]
    subgroup = dist.new_group(members)

    def loss(model, turn):
        hidden = turn.numbers(6, 9)
        for name in "abcd"[: 4 - turn.rank % 3]:
            hidden = model[name](hidden).tanh()
            if name == "a" and turn.rank == rank() in members:
                hidden.register_hook(lambda _: dist.barrier(subgroup))
        return hidden.square().mean()

    Scenario(lambda: linears("abcd"), loss).check(timeout=20, **HSDP, **EARLY)


@pytest.mark.named_hosts("abcab")
def test_shard_groups_give_way_to_sends_around_backward():
    def send(source, target):
        if rank() == source:
            dist.send(torch.ones(1), target)
        if rank() == target:
            dist.recv(torch.ones(1), source)

    def backward(loss, *_):
        send(0, 3)
        loss.backward()
        send(0, 2)

    model, _ = Scenario(backward=backward).sharded(timeout=20, **HSDP, **EARLY)
    assert_same_weights(model, Scenario().plain()[0])


@pytest.mark.named_hosts("abcab")
def test_shard_groups_apply_a_sum_with_its_low_bits():
    scenario = Scenario(lambda: linears("abc"), different_paths, sgd, steps=1)
    early, late = (scenario.sharded(precision="bf16", **HSDP, **extra)[0] for extra in (EARLY, {}))
    torch.testing.assert_close(
        aliquot.full_state_dict(early), aliquot.full_state_dict(late), atol=1e-7, rtol=0
    )


@pytest.mark.named_hosts("abcab")
def test_shard_groups_give_way_to_another_models_step():
    other, optimizer = Scenario().prepared(timeout=20)

    def step_the_other(*_):
        regression(other, Turn(rank(), 0)).backward()
        optimizer.step()
        optimizer.zero_grad()

    scenario = LOOPS["a rank without a pass"]
    model, _ = dataclasses.replace(scenario, before_step=step_the_other).sharded(
        timeout=20, **HSDP, **EARLY
    )
    assert_same_weights(model, scenario.plain()[0])


@pytest.mark.named_hosts("abab")
def test_shard_groups_train_in_the_smallest_budget():
    scenario = stack(200, 24, steps=2)
    example = (scenario.loss, Turn(0, 0))
    model, optimizer = prepare_at_the_smallest(scenario, example, **HSDP, **EARLY)
    scenario.run(model, optimizer, [rank()], None)
    assert_same_weights(model, scenario.plain()[0], scenario.tolerance)
    stats = aliquot.stats(model)
    assert stats.peak_bytes <= stats.predicted_peak_bytes


@pytest.mark.named_hosts("abcab")
def test_a_checkpoint_mends_shard_groups_whose_backward_raised(tmp_path):
    scenario = Scenario(optimizer=adamw)
    model, optimizer = scenario.prepared(**HSDP, **EARLY)
    aliquot.save(tmp_path, model, optimizer)
    if rank() == 2:
        fail_halfway_back(model)
    else:
        regression(model, Turn(rank(), 0)).backward()
    aliquot.load(tmp_path, model, optimizer)
    scenario.run(model, optimizer, [rank()], None)
    assert_same_weights(model, scenario.plain()[0])
