"""Exchanges that go inside each host first, on hosts of any sizes and with ranks in any order."""

import time

import pytest
import test_divergence
import test_optimizers
import test_transparency
import torch
import torch.distributed as dist
from reference import (
    Scenario,
    Turn,
    adamw,
    assert_identical,
    assert_same_on_all_ranks,
    assert_same_weights,
    rank,
    size,
)
from saved import Run
from staged import Staged, tower
from test_memory import STATE, held, stack
from torch import nn

import aliquot

# Three hosts of unequal sizes, whose ranks are not neighbours.
MIXED = "abcab"
PLAN = {"*.up": "column", "*.down": "row"}
SETTINGS = {
    "0": {"stage": 0},
    "1": {"stage": 1, "transport": "c10d"},
    "2": {"stage": 2},
    "3": {"stage": 3},
    "3-copy": {"stage": 3, "host_copy": True, "transport": "c10d"},
}
PROGRAMS = {
    **{
        name: test_divergence.SCENARIOS[name]
        for name in ("reversed", "other_experts", "uneven_passes", "a_rank_without_data")
    },
    "tied": Scenario(test_transparency.Decoder, test_transparency.next_token, adamw, steps=3),
    "whole_tensors": test_optimizers.FOREIGN["own"],
    "sparse": test_optimizers.FOREIGN["SparseAdam"],
    "more_passes_each_step": Scenario(passes=lambda rank, step: 1 + step // 2),
    "never_cleared": Scenario(clear=lambda *_: None),
    "zeroed": Scenario(clear=lambda _model, optimizer, _step: optimizer.zero_grad(False)),
}


@pytest.mark.named_hosts(MIXED)
@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("name", PROGRAMS)
def test_weights_are_plain_pytorchs(name, setting):
    PROGRAMS[name].check(**SETTINGS[setting])


@pytest.mark.named_hosts(MIXED)
@pytest.mark.parametrize("setting", ["0", "3", "3-copy"])
def test_buckets_offloading_and_resuming(setting, tmp_path):
    options = SETTINGS[setting] | {"unit_bytes": "64KiB", "offload_dir": tmp_path / "disk"}
    stack(200, 2, steps=3).check(offload="disk", **options)
    Run(**options).train(2).save(tmp_path / "run")
    resumed = Run(seed=1, **options).train(1).load(tmp_path / "run").train(4)
    assert_identical(resumed.weights(), Run(**options).train(4).weights())


@pytest.mark.named_hosts("abab")
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_timing_and_transport_change_no_bit(precision, stage):
    def trained(slow_rank, **options):
        scenario = Scenario(backward=lambda loss, _, turn: slowly(loss, turn.rank == slow_rank))
        return aliquot.full_state_dict(
            scenario.sharded(stage=stage, precision=precision, **options)[0]
        )

    def slowly(loss, slow):
        time.sleep(0.02 * slow)
        loss.backward()

    weights = trained(0)
    assert_identical(weights, trained(3, transport="c10d"))
    torch.testing.assert_close(weights, Scenario().plain()[0].state_dict(), atol=5e-3, rtol=0)


@pytest.mark.named_hosts("abab")
def test_a_discarded_pass_that_was_already_sent(stage):
    def discard(model, optimizer, step):
        model(Turn(0, step).numbers(2, 9)).sum().backward()
        optimizer.zero_grad()

    Scenario(after_step=discard).check(stage=stage)


@pytest.mark.named_hosts("abab")
@pytest.mark.parametrize("shard_within", [None, 2])
def test_the_hosts_copies_follow_edits(shard_within):
    @torch.no_grad()
    def shrink(model, _optimizer, _step):
        model(torch.ones(9))
        model[0].weight.mul_(0.9)
        if model is not expected:
            aliquot.full_state_dict(model)

    expected, optimizer = Scenario().fresh()
    scenario = Scenario(after_step=shrink)
    scenario.run(expected, optimizer, range(size()), None)
    assert_same_weights(scenario.sharded(host_copy=True, shard_within=shard_within)[0], expected)


@pytest.mark.named_hosts("abab")
def test_a_rank_reads_while_the_others_do_nothing_that_the_engine_sees(tmp_path):
    plain, _ = Scenario().fresh()
    model, _ = Scenario().prepared()
    if rank() == 1:
        assert torch.equal(model(torch.ones(9)), plain(torch.ones(9)))
        (tmp_path / "done").touch()
    while not (tmp_path / "done").exists():
        time.sleep(0.02)


@pytest.mark.named_hosts("abab")
@pytest.mark.parametrize("stage", [0, 1])
def test_whole_gradients_leave_while_backward_runs(stage):
    scenario = stack(64, 4, steps=1)
    model, optimizer = scenario.sharded(stage=stage)
    before = aliquot.stats(model).bytes_between_hosts
    scenario.loss(model, Turn(rank(), 1)).backward()
    deadline = time.monotonic() + 30
    while aliquot.stats(model).bytes_between_hosts == before:
        assert time.monotonic() < deadline
        time.sleep(0.01)
    optimizer.step()


@pytest.mark.named_hosts(MIXED)
@pytest.mark.parametrize(
    "options",
    [{"stage": 1}, {"stage": 2}, {"host_copy": True}, {"compress": "both"}, {"staleness": 1}],
    ids=str,
)
def test_memory_is_predicted(options):
    model, _ = stack(101, 8).sharded(precision="bf16", **options)
    aliquot.full_state_dict(model)
    stats = aliquot.stats(model)
    if "staleness" not in options:  # whose sums widen only if pushes arrive apart
        assert [held(model)[kind] for kind in STATE] == [stats.predicted[kind] for kind in STATE]
    assert stats.peak_bytes <= stats.predicted_peak_bytes
    assert stats.peak_bytes == pytest.approx(stats.predicted_peak_bytes, rel=0.15)
    assert stats.hosts == 3
    assert stats.transport == ("c10d" if rank() == 2 else "shared memory and c10d")
    assert stats.bytes_within_host + stats.bytes_between_hosts == stats.bytes_sent
    assert (stats.bytes_within_host > 0) == (rank() != 2)


@pytest.mark.named_hosts("abab")
@pytest.mark.parametrize(
    ("options", "mate_differs_in"),
    [({"tensor": 2}, "tensor_rank"), ({"pipeline": 2}, "data_rank")],
    ids=str,
)
def test_the_busiest_groups_are_seated_on_one_host(options, mate_differs_in):
    plan = {"tensor_plan": PLAN} if "tensor" in options else {}
    model, _, _ = Staged().check(**options, **plan)
    layouts = [None] * size()
    dist.all_gather_object(layouts, vars(aliquot.layout(model)))
    own, mate = layouts[rank()], layouts[(rank() + 2) % 4]
    assert [name for name in own if own[name] != mate[name]] == [mate_differs_in]


@pytest.mark.named_hosts("abba")
def test_a_tensor_group_has_one_pipelines_buffers_whatever_its_ranks_numbers():
    def build():
        return tower(2).append(nn.BatchNorm1d(9))

    scenario = Staged(build)
    model, optimizer = scenario.prepared(tensor=2, tensor_plan=PLAN)
    scenario.train(model, optimizer)
    assert_same_on_all_ranks(model[2].running_mean)
