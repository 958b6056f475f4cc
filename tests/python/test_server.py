"""`staleness`: a parameter server."""

import dataclasses
import time

import pytest
import torch
import torch.distributed as dist
from reference import (
    Scenario,
    Turn,
    adamw,
    assert_identical,
    assert_same_on_all_ranks,
    rank,
    regression,
    sgd,
    size,
)
from saved import Run
from staged import Staged
from test_budget import TEXT, next_word, prepare_at_the_smallest, words
from test_memory import STATE, count, stack
from test_optimizers import lamb_is_exact
from test_two_levels import MIXED, PROGRAMS
from torch import nn

import aliquot

SYNCHRONOUS = {name: PROGRAMS[name] for name in PROGRAMS.keys() - {"whole_tensors", "sparse"}} | {
    "clipped_adam": Scenario(optimizer=adamw, clip=0.1)
}


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("name", sorted(SYNCHRONOUS))
def test_a_bound_of_0_is_synchronous_training(name):
    SYNCHRONOUS[name].check(staleness=0)


@pytest.mark.named_hosts(MIXED)
def test_a_bound_of_0_across_hosts():
    lamb_is_exact(staleness=0)
    scenario = Staged(count=lambda rank, step: (rank + step) % 3)
    model, optimizer = scenario.prepared(staleness=0)
    scenario.train(model, optimizer)
    expected = scenario.plain(size())[0].state_dict()
    torch.testing.assert_close(aliquot.full_state_dict(model), expected)


def counter(staleness, **options):
    """Every gradient is -1, so a weight is the number of updates that it has had."""
    model = nn.Sequential(*(nn.Linear(40, 1, bias=False) for _ in range(3)))
    for layer in model:
        nn.init.zeros_(layer.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    aliquot.prepare(model, optimizer, staleness=staleness, unit_bytes=160, timeout=60, **options)

    def step():
        seen = [layer.weight.sum() for layer in model]
        (-sum(seen)).backward()
        optimizer.step()
        optimizer.zero_grad()
        return [round(each.item() / 40, 3) for each in seen]

    return model, step


def await_file(path):
    deadline = time.monotonic() + 30
    while not path.exists():
        assert time.monotonic() < deadline, f"{path.name} never came"
        time.sleep(0.01)


@pytest.mark.ranks(3)
def test_the_others_go_on_without_a_slow_rank_up_to_the_bound(tmp_path):
    model, step = counter(staleness=3)
    if rank() == 0:
        for other in (1, 2):
            await_file(tmp_path / f"{other}-2")
        time.sleep(0.3)
        assert not list(tmp_path.glob("*-3"))
        # Their six gradients have made two updates.
    for index in range(8):
        seen = step()
        assert all(index - 3 <= updates == int(updates) for updates in seen), seen
        assert (rank(), index) != (0, 0) or min(seen) >= 2
        (tmp_path / f"{rank()}-{index}").touch()
    for weight in aliquot.full_state_dict(model).values():
        torch.testing.assert_close(weight, torch.full_like(weight, 8))
    assert aliquot.stats(model).steps == 8


@pytest.mark.named_hosts(MIXED)
def test_a_host_copy_is_never_out_of_date(tmp_path):
    Scenario().check(staleness=0, host_copy=True)
    model, step = counter(staleness=2, host_copy=True)
    for index in range(8):
        time.sleep(0.02 * (index % size() == rank()))
        assert all(index - 2 <= updates == int(updates) for updates in step())
    with aliquot.gathered(model), torch.no_grad():
        model[0].weight.fill_(100)
    assert step()[0] >= 100

    first = Run(staleness=0, host_copy=True).train(2)
    first.save(tmp_path)
    weights = first.train(4).weights()
    torch.testing.assert_close(first.load(tmp_path).train(4).weights(), weights)


@pytest.mark.named_hosts("abab")
def test_with_a_host_copy_an_update_crosses_once_for_each_host():
    scenario = stack(300, 2, steps=1)
    model, _ = scenario.sharded(staleness=1, host_copy=True)
    aliquot.full_state_dict(model)
    before = aliquot.stats(model).bytes_between_hosts
    for reader in range(size()):
        dist.barrier()
        if rank() == reader:
            model(torch.ones(300))
    dist.barrier()
    sent = aliquot.stats(model).bytes_between_hosts - before
    assert sent == pytest.approx(4 * count(model) / size(), rel=0.05)


OFFLOADS = pytest.mark.parametrize(
    "offload",
    [{"offload": "disk"}, {"offload": "host"}, {"offload_optimizer": "disk"}],
    ids=str,
)


@pytest.mark.ranks(1, 3, ALIQUOT_HOST_TIER="delayed")
@OFFLOADS
def test_offloading_is_exact_and_predicted(offload, tmp_path):
    options = {"staleness": 0, "offload_dir": tmp_path} | offload
    SYNCHRONOUS["clipped_adam"].check(**options)
    stats = aliquot.stats(stack(300, 12).sharded(unit_bytes="64KiB", **options)[0])
    assert 0.7 * stats.predicted_peak_bytes < stats.peak_bytes <= stats.predicted_peak_bytes
    assert all(stats.memory["device"][kind] == stats.predicted[kind] for kind in STATE)
    assert stats.memory["device"]["optimizer"] == 0


@pytest.mark.ranks(3, ALIQUOT_HOST_TIER="delayed")
@OFFLOADS
def test_offloading_loses_no_update_while_ranks_drift(offload, tmp_path):
    model, step = counter(staleness=2, offload_dir=tmp_path, **offload)
    for index in range(12):
        time.sleep(0.03 * (index % 3 == rank()))
        assert all(index - 2 <= updates == int(updates) for updates in step())
    for weight in aliquot.full_state_dict(model).values():
        torch.testing.assert_close(weight, torch.full_like(weight, 12))

    first = Run(staleness=2, precision="bf16", offload_dir=tmp_path, **offload).train(3)
    first.save(tmp_path / "run")
    resumed = Run(seed=1, staleness=0, offload_dir=tmp_path, **offload).load(tmp_path / "run")
    assert_identical(resumed.weights(), first.weights())
    expected = Run().load(tmp_path / "run").train(5).weights()
    torch.testing.assert_close(resumed.train(5).weights(), expected)


@pytest.mark.ranks(2, ALIQUOT_HOST_TIER="delayed")
def test_the_prediction_holds_while_backward_and_the_server_both_offload():
    scenario = stack(1400, 2, steps=6)
    scenario.passes = lambda rank, step: 1 + 4 * ((rank + step) % 2)
    options = {"precision": "bf16", "offload": "host", "unit_bytes": "1MiB"}
    model, _ = scenario.sharded(staleness=2, **options)
    aliquot.full_state_dict(model)
    stats = aliquot.stats(model)
    assert stats.peak_bytes <= stats.predicted_peak_bytes


@pytest.mark.ranks(2)
def test_a_tight_budget_changes_no_weight(tmp_path):
    options = {"precision": "bf16", "unit_bytes": 16384, "offload_dir": tmp_path}
    example = (next_word, words(Turn(0, 9)))
    text = dataclasses.replace(TEXT, optimizer=sgd)
    expected = aliquot.full_state_dict(text.sharded(staleness=0, **options)[0])
    model, optimizer = prepare_at_the_smallest(text, example, staleness=0, **options)
    assert "all are kept" not in aliquot.stats(model).plan
    text.run(model, optimizer, [rank()], None)
    torch.testing.assert_close(aliquot.full_state_dict(model), expected, atol=1e-3, rtol=0)
    Scenario().check(staleness=0, memory="1GiB", example=(regression, Turn(0, 0)))


@pytest.mark.ranks(2)
def test_backward_has_the_weights_that_forward_had(tmp_path):
    # Nor do the ranks wait for each other because another model has gradients.
    other = nn.Linear(9, 9)
    aliquot.prepare(other, torch.optim.SGD(other.parameters()))
    other(torch.ones(9)).sum().backward()
    model = nn.Linear(9, 9)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    aliquot.prepare(model, optimizer, staleness=4, timeout=60)
    x = torch.eye(9, requires_grad=True)
    if rank() == 1:
        first = model(x) - model.bias
        (tmp_path / "forward").touch()
        await_file(tmp_path / "updated")
        first.sum().backward()
        torch.testing.assert_close(x.grad[0], first.sum(1))
    await_file(tmp_path / "forward")
    for _ in range(4):
        model(x).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    (tmp_path / "updated").touch()
    dist.barrier()


@pytest.mark.ranks(2)
def test_a_look_or_an_edit_undoes_no_update():
    model, step = counter(staleness=1)
    time.sleep(0.2 * rank())
    step()
    with aliquot.gathered(model), torch.no_grad():
        time.sleep(0.4 * (1 - rank()))
        if rank() == 0:
            model[0].weight[0, 0] = 7
    time.sleep(0.2 * rank())
    step()
    if rank() == 0:
        model[1].weight.data[0, 0] = 7
    with pytest.raises(aliquot.Error, match=r"'1\.weight' was changed in place .* inside `with"):
        aliquot.full_state_dict(model)
    weights = torch.cat(list(aliquot.full_state_dict(model).values())).flatten()
    assert weights.tolist() == [8] + [2] * 119


@pytest.mark.ranks(3)
def test_checkpoints_and_edits(tmp_path):
    run = Run(staleness=2, precision="bf16")
    with torch.no_grad():
        run.model.head.bias.fill_(50)
    run.train(5).save(tmp_path / "run")
    weights = run.weights()
    assert 49 < weights["head.bias"] < 50
    for value in weights.values():
        assert_same_on_all_ranks(value)
    assert_identical(Run(seed=1, stage=1).load(tmp_path / "run").weights(), weights)
    resumed = Run(seed=1, staleness=0).load(tmp_path / "run").train(7)
    torch.testing.assert_close(resumed.weights(), Run().load(tmp_path / "run").train(7).weights())


@pytest.mark.ranks(2)
def test_a_gradient_that_is_not_finite_skips_one_update():
    def spoil(loss, _model, turn):
        (loss * (float("nan") if (turn.rank, turn.step) == (1, 1) else 1)).backward()

    def all_but_a_bias(model):
        return torch.optim.SGD(list(model.parameters())[:-1], lr=0.1)

    model, _ = Scenario(backward=spoil, optimizer=all_but_a_bias).sharded(staleness=0)
    assert all(value.isfinite().all() for value in aliquot.full_state_dict(model).values())
    assert (aliquot.stats(model).steps, aliquot.stats(model).skipped_steps) == (5, 1)
    with pytest.raises(aliquot.Error, match=r"stats\(model\)\.grad_norm is that of the last"):
        aliquot.grad_norm(model)


@pytest.mark.ranks(1)
def test_an_optimizer_with_its_own_step_is_refused():
    with pytest.raises(aliquot.OptionError, match="staleness=1 cannot be used with RMSprop"):
        Scenario(optimizer=lambda model: torch.optim.RMSprop(model.parameters())).prepared(
            staleness=1
        )


@pytest.mark.ranks(1)
@pytest.mark.parametrize("staleness", [None, 0])
def test_a_copy_from_before_an_update_does_not_make_an_exact_value_a_rounding(staleness):
    model = nn.Linear(4, 4, bias=False)
    model.weight.data.fill_(1.001)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    aliquot.prepare(model, optimizer, precision="bf16", staleness=staleness)
    model.weight.detach().clone()
    model(torch.ones(1, 4)).sum().backward()
    optimizer.step()
    model.weight.data.fill_(0.5)
    assert (aliquot.full_state_dict(model)["weight"] == 0.5).all()
    model.weight.data.copy_(torch.ones(4, 4))
    assert (aliquot.full_state_dict(model)["weight"] == 1).all()
