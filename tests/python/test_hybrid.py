"""`shard_within`: several copies of the state, each sharded by some of the ranks."""

import pytest
import test_transparency
import torch
from reference import (
    Scenario,
    Turn,
    adamw,
    assert_identical,
    assert_same_on_all_ranks,
    assert_same_weights,
    rank,
    regression,
    size,
)
from saved import Run, command
from staged import Staged, next_word, words
from test_memory import STATE, count, held, stack
from test_optimizers import lamb_is_exact
from test_two_levels import MIXED, PLAN, PROGRAMS
from torch import nn

import aliquot


@pytest.mark.named_hosts(MIXED)
@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize("name", PROGRAMS)
def test_weights_are_plain_pytorchs(name, stage):
    PROGRAMS[name].check(stage=stage, shard_within="host")


@pytest.mark.ranks(4)
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_groups_of_a_given_size_hold_their_share(ranks):
    model, _ = stack(101, 4).check(shard_within=ranks)
    state = sum(held(model)[kind] for kind in STATE)
    assert state / count(model) == pytest.approx(16 / ranks, rel=0.02)


@pytest.mark.named_hosts(MIXED)
@pytest.mark.parametrize(
    "options",
    [
        {"shard_within": "host"},
        {"shard_within": "host", "compress": "gradients"},
        {"average_every": 2},
        {"average_every": 2, "moments": "8bit", "compress": "gradients"},
        {"average_every": 2, "update_in_backward": True},
    ],
    ids=str,
)
def test_the_buffers_between_replicas_are_predicted(options):
    stats = aliquot.stats(stack(300, 4).sharded(unit_bytes="16KiB", **options)[0])
    assert 0.7 * stats.predicted_peak_bytes < stats.peak_bytes <= stats.predicted_peak_bytes


@pytest.mark.named_hosts("abba")
def test_the_buffers_of_groups_that_span_hosts_are_predicted():
    options = {"shard_within": 2, "host_copy": True, "compress": "both", "unit_bytes": "16KiB"}
    stats = aliquot.stats(stack(300, 4).sharded(**options)[0])
    assert 0.7 * stats.predicted_peak_bytes < stats.peak_bytes <= stats.predicted_peak_bytes


@pytest.mark.named_hosts("abab")
@pytest.mark.parametrize("name", ["reversed", "other_experts", "uneven_passes", "tied"])
def test_groups_that_span_hosts_keep_exact_host_copies(name):
    PROGRAMS[name].check(shard_within=2, host_copy=True)


@pytest.mark.named_hosts("abab")
def test_weights_cross_once_a_step_with_a_host_copy():
    scenario = stack(300, 2)
    model, _ = scenario.prepared(shard_within=2, host_copy=True)
    crossed = []
    for step in range(2):
        with torch.no_grad():
            scenario.loss(model, Turn(rank(), step))
        torch.distributed.barrier()
        crossed.append(aliquot.stats(model).bytes_between_hosts)
        torch.distributed.barrier()
    assert crossed[0] == crossed[1] >= 0.99 * 4 * count(model) / 2


@pytest.mark.named_hosts("abab")
def test_weights_that_stay_on_their_host_are_not_rounded():
    Scenario().check(shard_within="host", host_copy=True, compress="weights")


@pytest.mark.named_hosts("abab")
def test_norms_count_every_element_once(stage):
    expected, _ = Scenario().fresh()
    model, _ = Scenario().prepared(stage=stage, shard_within="host")
    for step in range(2):
        for each in range(size()):
            (regression(expected, Turn(each, step)) / size()).backward()
        regression(model, Turn(rank(), step)).backward()
        norm = nn.utils.get_total_norm([p.grad for p in expected.parameters()])
        assert aliquot.grad_norm(model) == pytest.approx(norm.item(), rel=1e-5)
        torch.testing.assert_close(aliquot.full_grad(model, "0.weight"), expected[0].weight.grad)
    Scenario(optimizer=adamw, clip=0.1).check(stage=stage, shard_within="host")
    lamb_is_exact(stage=stage, shard_within="host")


@pytest.mark.named_hosts(MIXED)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_copies_stay_equal_in_half_precision(precision):
    # Unequal counts, from which fp16 takes its divisor.
    scenario = Staged(batch=lambda turn: turn.numbers(1 + 9 * turn.rank, 9), steps=4)
    model, optimizer = scenario.prepared(precision=precision, shard_within="host")
    scenario.train(model, optimizer)
    for value in aliquot.full_state_dict(model).values():
        assert_same_on_all_ranks(value)
    assert_same_weights(model, scenario.plain(size())[0], 5e-3)


@pytest.mark.named_hosts("abab")
def test_buffers_are_rank_0s():
    def build():
        return nn.Sequential(nn.Linear(9, 5), nn.BatchNorm1d(5), nn.Linear(5, 2))

    model, _ = Scenario(build).sharded(shard_within="host")
    assert_same_on_all_ranks(model[1].running_mean)
    model(Turn(rank(), 9).numbers(4, 9))
    assert_same_on_all_ranks(model.eval()(torch.ones(2, 9)))


@pytest.mark.named_hosts("abab")
def test_edits_reach_every_copy(stage):
    model, _ = Scenario().prepared(stage=stage, shard_within="host")
    if rank() == 1:
        with aliquot.gathered(model):
            model[0].weight.detach().numpy()
    torch.distributed.barrier()
    with aliquot.gathered(model), torch.no_grad():
        if rank() == 3:
            model[0].bias.fill_(7)
    assert model[0].bias.sum().item() == 7 * 31


@pytest.mark.named_hosts(MIXED)
def test_checkpoints_hold_one_copy(tmp_path):
    first = Run(shard_within="host").train(2)
    first.save(tmp_path / "run")
    assert rank() != 0 or command("verify", tmp_path / "run")[0] == 0
    assert_identical(Run(seed=1).load(tmp_path / "run").weights(), first.weights())
    resumed = Run(seed=1, shard_within="host").load(tmp_path / "run")
    assert_identical(resumed.train(4).weights(), first.train(4).weights())


@pytest.mark.named_hosts("ab", "abab", MIXED)
@pytest.mark.parametrize("passes", [1, 3])
def test_the_groups_sum_during_the_last_backward_pass(passes):
    sent = []

    def backward(loss, model, _turn):
        loss.backward()
        sent.append(aliquot.stats(model).bytes_between_hosts)

    scenario = stack(40, 24, steps=3)
    scenario.passes = lambda rank, step: passes
    expected, _ = scenario.plain()
    scenario.backward = backward
    scenario.after_step = lambda model, *_: sent.append(aliquot.stats(model).bytes_between_hosts)
    model, _ = scenario.sharded(shard_within="host")
    assert_same_weights(model, expected, 1e-4)
    before, *earlier_passes, last_pass, step = sent[-passes - 2 :]
    assert set(earlier_passes) <= {before}
    assert step - before == sent[passes], "as much as in the first step, which sums at its end"
    assert last_pass - before > 0.7 * (step - before)


@pytest.mark.named_hosts("abab")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_step_may_have_more_passes_than_any_before(precision):
    scenario = Scenario(passes=lambda rank, step: 1 + step * (rank == 3), clip=0.3)
    model, _ = scenario.sharded(shard_within="host", precision=precision)
    assert_same_weights(model, scenario.plain()[0], 5e-6 if precision == "fp32" else 2e-2)
    for value in aliquot.full_state_dict(model).values():
        assert_same_on_all_ranks(value)


@pytest.mark.ranks(2)
def test_one_group_cannot_clear_what_is_summed_already():
    model, optimizer = Scenario(steps=1).sharded(shard_within=1)
    regression(model, Turn(rank(), 1)).backward()
    if rank() == 1:
        model.zero_grad()
    for _ in range(2):
        with pytest.raises(aliquot.Error, match=r"rank 1 cleared the gradient of .* rank 0 kept"):
            optimizer.step()
    optimizer.zero_grad()
    Scenario(steps=2).run(model, optimizer, [rank()], None)


@pytest.mark.named_hosts("ab")
@pytest.mark.parametrize("options", [{"shard_within": 1}, {"stage": 1}], ids=str)
def test_resuming_is_exact_though_steps_get_more_passes(options, tmp_path):
    first = Scenario(steps=2).sharded(**options)
    aliquot.save(tmp_path, *first)
    second = Scenario().prepared(**options)
    aliquot.load(tmp_path, *second)
    for pair in (first, second):
        Scenario(steps=2, passes=lambda *_: 2).run(*pair, [rank()], None)
    assert_identical(aliquot.full_state_dict(first[0]), aliquot.full_state_dict(second[0]))


def tied_words():
    class Tied(test_transparency.Decoder):
        def forward(self, input_ids):
            return type("Output", (), {"logits": super().forward(input_ids)})

    return Staged(Tied, next_word, words)


@pytest.mark.named_hosts("abab")
@pytest.mark.parametrize(
    "options",
    [{"pipeline": 2}, {"tensor": 2, "tensor_plan": PLAN}],
    ids=["pipeline", "tensor"],
)
def test_with_another_axis(options):
    Staged(clip=0.5).check(shard_within=1, **options)
    if "pipeline" in options:
        tied_words().check(shard_within=1, **options)
