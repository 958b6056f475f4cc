"""`compress`: 8 bits between hosts."""

import pytest
import torch
from reference import Scenario, Turn, assert_identical, assert_same_on_all_ranks, rank, size
from staged import Staged
from test_memory import stack
from test_optimizers import FOREIGN
from test_two_levels import MIXED, PLAN
from torch import nn

import aliquot


def distance(model, expected):
    weights = aliquot.full_state_dict(model)
    return max((weights[name] - p).abs().max().item() for name, p in expected.named_parameters())


@pytest.mark.named_hosts(MIXED)
@pytest.mark.parametrize(
    "options",
    [
        {"compress": "weights"},
        {"compress": "weights", "host_copy": True},
        {"compress": "gradients", "stage": 0},
        {"compress": "gradients", "stage": 2, "transport": "c10d"},
        {"compress": "both", "unit_bytes": "1MiB"},
    ],
    ids=str,
)
def test_training_is_close_to_exact_and_not_the_same(options):
    expected, _ = Scenario().plain()
    moved = distance(Scenario().prepared()[0], expected)
    assert 1e-5 * moved < distance(Scenario().sharded(**options)[0], expected) < 0.02 * moved


@pytest.mark.named_hosts("abba")
@pytest.mark.parametrize(
    "options",
    [
        {"shard_within": "host", "compress": "gradients", "stage": 1},
        {"shard_within": 1, "compress": "gradients"},
        {"shard_within": 2, "compress": "weights"},
        {"shard_within": 2, "compress": "both", "host_copy": True},
    ],
    ids=str,
)
def test_replicas_are_close_to_exact_and_equal_to_each_other(options):
    expected, _ = Scenario().plain()
    moved = distance(Scenario().prepared()[0], expected)
    model, _ = Scenario().sharded(**options)
    assert 1e-5 * moved < distance(model, expected) < 0.02 * moved
    for value in aliquot.full_state_dict(model).values():
        assert_same_on_all_ranks(value)


@pytest.mark.named_hosts("abba")
@pytest.mark.parametrize(("shard_within", "compress"), [("host", "gradients"), (2, "both")])
def test_a_quarter_of_the_bytes_cross_with_replicas(shard_within, compress):
    def crossing(**options):
        scenario = stack(300, 2, steps=2)
        model, optimizer = scenario.prepared(shard_within=shard_within, host_copy=True, **options)
        before = aliquot.stats(model).bytes_between_hosts
        scenario.run(model, optimizer, [rank()], None)
        return aliquot.stats(model).bytes_between_hosts - before

    assert 0.25 < crossing(compress=compress) / crossing() < 0.28


@pytest.mark.named_hosts("abab")
def test_replicas_of_tensor_groups_are_close_to_exact():
    scenario = Staged()
    options = {"tensor": 2, "tensor_plan": PLAN, "shard_within": 1, "compress": "gradients"}
    model, optimizer = scenario.prepared(**options)
    expected, _ = scenario.plain(2)
    moved = distance(model, expected)
    scenario.train(model, optimizer)
    assert 1e-5 * moved < distance(model, expected) < 0.02 * moved


@pytest.mark.named_hosts("abab")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_gathered_weight_is_within_half_a_step_and_the_state_is_exact(precision):
    plain, _ = stack(300, 1).fresh()
    model, _ = stack(300, 1).prepared(compress="weights", precision=precision, unit_bytes="64KiB")
    exact = plain[0].weight.detach()
    with torch.no_grad():
        error = ((model[0].weight * 1).float() - exact).abs().max() / exact.abs().max()
    assert 0.4 / 127 < error < 0.5 / 127 + (2**-7 if precision == "bf16" else 1e-6)
    assert_identical(aliquot.full_state_dict(model), plain.state_dict())


@pytest.mark.named_hosts("abab")
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("shard_within", [None, "host", 1])
def test_what_rounding_leaves_out_is_sent_later(precision, shard_within):
    # Beside a gradient of 1 in its block, 0.001 rounds to 0.
    slope = torch.tensor([1.0, 0.001]).repeat(64, 16) / 64
    model = nn.Linear(32, 64, bias=False)
    nn.init.zeros_(model.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=64)
    aliquot.prepare(
        model, optimizer, compress="gradients", precision=precision, shard_within=shard_within
    )
    for _ in range(40):
        (model.weight.float() * slope).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert aliquot.stats(model).skipped_steps == 0
    small = aliquot.full_state_dict(model)["weight"][:, 1::2]
    torch.testing.assert_close(small, torch.full_like(small, -0.04), atol=0.0025, rtol=0)


@pytest.mark.named_hosts("abab")
@pytest.mark.parametrize("shard_within", [None, "host", 1])
def test_a_gradient_that_is_not_finite_skips_its_step_alone(shard_within):
    def spoil(loss, _model, turn):
        (loss * (float("inf") if (turn.rank, turn.step) == (size() - 1, 1) else 1)).backward()

    model, _ = Scenario(backward=spoil).sharded(compress="gradients", shard_within=shard_within)
    assert aliquot.stats(model).skipped_steps == 1
    assert all(value.isfinite().all() for value in aliquot.full_state_dict(model).values())


@pytest.mark.named_hosts("abab")
@pytest.mark.parametrize("end", ["skipped", "cleared", "clipped", "rolled back"])
@pytest.mark.parametrize(
    "options",
    [{}, {"stage": 1}, {"shard_within": "host"}, {"shard_within": 1}, {"staleness": 0}],
    ids=str,
)
def test_a_spike_leaves_nothing_for_later_steps(end, options, tmp_path):
    model = nn.Linear(32, 64)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    clip = 1 if end == "clipped" else None
    aliquot.prepare(model, optimizer, compress="gradients", max_grad_norm=clip, **options)
    aliquot.save(tmp_path, model, optimizer)

    bad = torch.inf if end == "skipped" else 0
    (model.weight * Turn(rank(), 0).numbers(64, 32) * 1e12).sum().backward()
    (model.bias * bad).sum().backward()
    if end != "cleared":
        optimizer.step()
    elif "staleness" not in options:
        assert aliquot.grad_norm(model) > 1e12
    optimizer.zero_grad()
    if end == "rolled back":
        aliquot.load(tmp_path, model, optimizer)

    before = aliquot.full_state_dict(model)["weight"]
    (model.weight * 0.01).sum().backward()
    optimizer.step()
    torch.testing.assert_close(aliquot.full_state_dict(model)["weight"], before - 0.01)
    assert aliquot.stats(model).skipped_steps == (end == "skipped")


@pytest.mark.named_hosts("abab")
@pytest.mark.parametrize("shard_within", [None, "host"])
def test_sparse_gradients_stay_exact(shard_within):
    FOREIGN["SparseAdam"].check(compress="gradients", shard_within=shard_within)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shard_within", [None, 1])
def test_one_host_stays_exact(shard_within):
    model, _ = Scenario().check(
        compress="both", host_copy=True, transport="c10d", shard_within=shard_within
    )
    assert aliquot.stats(model).bytes_between_hosts == 0 < aliquot.stats(model).bytes_sent
