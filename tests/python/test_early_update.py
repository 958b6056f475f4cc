"""update_in_backward: the same bits with no gradients kept, or an error."""

import dataclasses
import io
import time

import pytest
import torch
import torch.distributed as dist
from reference import (
    Scenario,
    Turn,
    adamw,
    assert_identical,
    assert_same_weights,
    chain,
    linears,
    rank,
    regression,
    sgd,
)
from test_memory import held, stack
from test_tensor import PAIR, between, pair
from torch import nn
from torch.utils.checkpoint import checkpoint

import aliquot

EARLY = {"update_in_backward": True}


def same_bits_as_at_the_step(scenario, **options):
    early, late = (scenario.sharded(**options, **extra)[0] for extra in (EARLY, {}))
    assert_identical(aliquot.full_state_dict(early), aliquot.full_state_dict(late))
    assert aliquot.stats(early).grad_norm == aliquot.stats(late).grad_norm > 0
    return early


@pytest.mark.ranks(1, 2, 3)
def test_it_changes_no_bit_and_keeps_no_gradient(stage, transport):
    Scenario(optimizer=sgd).check(stage=stage, transport=transport, **EARLY)
    model = same_bits_as_at_the_step(
        Scenario(optimizer=adamw), stage=stage, transport=transport, precision="bf16"
    )
    assert held(model)["gradients"] == 0


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "options", [{"offload": "disk"}, {"activations": "recompute"}, {"moments": "8bit"}], ids=str
)
def test_it_combines_with(options, tmp_path):
    same_bits_as_at_the_step(Scenario(optimizer=adamw), offload_dir=tmp_path, **options)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [0, 3])
def test_the_prediction_holds(stage):
    stats = aliquot.stats(stack(101, 8).sharded(stage=stage, precision="bf16", **EARLY)[0])
    assert stats.predicted["gradients"] == 0
    assert 0.85 * stats.predicted_peak_bytes < stats.peak_bytes <= stats.predicted_peak_bytes


def resumes_exactly(scenario, folder, **options):
    first = scenario.sharded(**options, **EARLY)
    resumed = scenario.prepared(**options, **EARLY)
    aliquot.load(aliquot.save(folder, *first), *resumed)
    for run in (first, resumed):
        scenario.run(*run, [aliquot.layout(run[0]).data_rank], None)
    assert_identical(aliquot.full_state_dict(resumed[0]), aliquot.full_state_dict(first[0]))


@pytest.mark.named_hosts("abcab")
def test_stage_0_updates_whole_weights_of_several_buckets(tmp_path):
    scenario = dataclasses.replace(stack(200, 2), options={"unit_bytes": 400})
    model, _ = scenario.check(stage=0, **EARLY)
    assert held(model)["gradients"] == 0
    assert held(model)["optimizer"] >= 8 * 2 * 200 * 200
    for loop in ("different paths", "edits after the step", "zeros for cleared gradients"):
        LOOPS[loop].check(stage=0, **EARLY)
    resumes_exactly(Scenario(optimizer=adamw, steps=2), tmp_path, stage=0, precision="bf16")


@pytest.mark.ranks(4)
@pytest.mark.parametrize(("tensor", "stage"), [(2, 0), (2, 3), (4, 3)])
def test_split_weights_are_updated_in_backward(tensor, stage, tmp_path):
    def loss(model, turn):
        skips = (turn.rank + turn.step) % 2
        hidden = model.before(turn.numbers(6, 9))
        return (hidden if skips else model[2:](hidden)).square().mean()

    pair(tensor=tensor).check(stage=stage, **EARLY)
    pair(tensor=tensor, loss=loss).check(stage=stage, **EARLY)
    scenario = pair(tensor=tensor, optimizer=adamw, steps=2)
    same_bits_as_at_the_step(scenario, stage=stage, precision="bf16")
    resumes_exactly(scenario, tmp_path, stage=stage)


@pytest.mark.ranks(2)
def test_only_the_gradients_of_weights_that_are_not_split_are_kept():
    def build():
        layers = {"before": nn.Linear(9, 64), "norm": nn.LayerNorm(64)}
        return nn.ModuleDict(layers | {"up": nn.Linear(64, 512), "down": nn.Linear(512, 64)})

    scenario = pair(build=build, loss=between(lambda _, hidden: hidden.tanh()))
    model, _ = scenario.check(unit_bytes=4096, **EARLY)
    whole = [p for name, p in model.named_parameters() if name.split(".")[0] not in PAIR]
    assert held(model)["gradients"] == 4 * (sum(p.numel() for p in whole) + 64)
    stats = aliquot.stats(model)
    assert stats.peak_bytes <= stats.predicted_peak_bytes


def halve_the_rate(_model, optimizer, _step):
    optimizer.param_groups[0]["lr"] /= 2


@torch.no_grad()
def clamp(model, _optimizer, _step):
    model[0].weight.clamp_(-0.2, 0.2)
    model[3].bias.data = model[3].bias.data * 0.5


def different_paths(model, turn):
    return chain(model, ["abc", "cb", "aab"][(turn.rank + turn.step) % 3], turn)


def checkpointed(model, turn):
    hidden = checkpoint(model[:3], turn.numbers(6, 9), use_reentrant=False)
    return checkpoint(model[3:], hidden, use_reentrant=False).square().mean()


def assign_gradients(loss, model, _turn):
    for weight, gradient in zip(
        model.parameters(), torch.autograd.grad(loss, list(model.parameters())), strict=True
    ):
        weight.grad = gradient if weight.grad is None else weight.grad + gradient


LOOPS = {
    "assigned gradients": Scenario(backward=assign_gradients),
    "a schedule": Scenario(after_step=halve_the_rate),
    "edits after the step": Scenario(after_step=clamp),
    "different paths": Scenario(lambda: linears("abcd"), different_paths, adamw),
    "zeros for cleared gradients": Scenario(
        lambda: linears("abcd"),
        different_paths,
        clear=lambda _, optimizer, __: optimizer.zero_grad(set_to_none=False),
    ),
    "a rank without a pass": Scenario(passes=lambda rank, step: int(rank != step % 3)),
    "a layer that is not optimized": Scenario(optimizer=lambda model: sgd(model[2:])),
    "checkpoints": Scenario(loss=checkpointed),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("loop", LOOPS)
def test_plain_pytorchs_weights_with(loop, transport):
    LOOPS[loop].check(transport=transport, **EARLY)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("schedule", ["1f1b", "pipedream"])
def test_train_step_takes_one_micro_batch(schedule):
    scenario = Scenario()
    model, optimizer = scenario.prepared(schedule=schedule, **EARLY)
    with pytest.raises(aliquot.Error, match="given 2 micro-batches"):
        aliquot.train_step(model, optimizer, regression, [Turn(0, 0)] * 2)
    for step in range(scenario.steps):
        aliquot.train_step(model, optimizer, regression, [Turn(rank(), step)])
    assert_same_weights(model, scenario.plain()[0])
    assert aliquot.stats(model).steps == scenario.steps
    with pytest.raises(aliquot.Error, match="a loss_fn that returns a mean"):
        aliquot.train_step(model, optimizer, lambda *given: (regression(*given), 3), [Turn(0, 0)])


BETWEEN = {
    "a forward pass": (lambda model, _: regression(model, Turn(0, 0)), "use it after the step"),
    "an edit": (lambda model, _: model[0].bias.data.zero_(), "use it after the step"),
    "gathering": (lambda model, _: aliquot.gathered(model).__enter__(), "use it after the step"),
    "clearing": (lambda _, optimizer: optimizer.zero_grad(), "take the step first"),
    "zeroing": (lambda _, optimizer: optimizer.zero_grad(False), "take the step first"),
    "weights": (lambda model, _: aliquot.full_state_dict(model), "take the step first"),
    "state": (lambda _, optimizer: optimizer.state_dict(), "take the step first"),
    "the norm": (lambda model, _: aliquot.grad_norm(model), "does not keep"),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("what", BETWEEN)
def test_refused_before_the_step_and_nothing_is_lost(what):
    act, message = BETWEEN[what]

    def try_it(model, optimizer, _step):
        with pytest.raises(RuntimeError, match=message):
            act(model, optimizer)

    scenario = Scenario(steps=2)
    model, _ = dataclasses.replace(scenario, before_step=try_it).sharded(**EARLY)
    assert_same_weights(model, scenario.plain()[0])


@pytest.mark.ranks(2)
def test_whole_weights_cannot_be_saved_half_updated():
    def save(model, _optimizer, _step):
        with pytest.raises(RuntimeError, match="use it after the step"):
            torch.save(model.state_dict(), io.BytesIO())

    model, _ = Scenario(before_step=save).sharded(stage=2, **EARLY)
    torch.save(model.state_dict(), io.BytesIO())


def fail_halfway_back(model):
    hidden = model[:3](Turn(0, 0).numbers(6, 9))
    hidden.register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model[3:](hidden).sum().backward()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(("steps", "precision"), [(0, "fp32"), (0, "bf16"), (2, "bf16")])
def test_a_checkpoint_mends_a_backward_pass_that_raised(stage, steps, precision, tmp_path):
    scenario = Scenario(optimizer=adamw)
    before = dataclasses.replace(scenario, steps=steps)
    model, optimizer = before.sharded(stage=stage, precision=precision, **EARLY)
    aliquot.save(tmp_path, model, optimizer)
    fail_halfway_back(model)
    with pytest.raises(aliquot.Error, match="load a checkpoint"):
        optimizer.zero_grad()
    with pytest.raises(aliquot.Error, match="without the optimizer"):
        aliquot.load(tmp_path, model)
    aliquot.load(tmp_path, model, optimizer)
    scenario.run(model, optimizer, [rank()], None)
    unbroken, _ = scenario.run(*before.sharded(stage=stage, precision=precision), [rank()], None)
    assert_identical(aliquot.full_state_dict(model), aliquot.full_state_dict(unbroken))


def step_on_nan(model, optimizer):
    (regression(model, Turn(rank(), 0)) * (torch.nan if rank() else 1)).backward()
    with pytest.raises(aliquot.Error, match="weights are spoilt"):
        optimizer.step()


def step_on_conflicting_edits(model, optimizer):
    model[0].bias.data.fill_(rank())
    regression(model, Turn(rank(), 0)).backward()
    with pytest.raises(aliquot.Error, match="different values"):
        optimizer.step()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("fail", [step_on_nan, step_on_conflicting_edits])
def test_a_step_that_failed_is_guarded_until_a_checkpoint_mends_it(stage, fail, tmp_path):
    scenario = Scenario(optimizer=adamw, steps=2)
    model, optimizer = scenario.prepared(stage=stage, timeout=20, **EARLY)
    aliquot.save(tmp_path, model, optimizer)
    fail(model, optimizer)
    optimizer.zero_grad()
    assert aliquot.load(tmp_path / "none", model, optimizer, missing_ok=True) is None
    for refused in (
        lambda: aliquot.save(tmp_path, model, optimizer, keep=1),
        lambda: aliquot.load(tmp_path, model),
        lambda: aliquot.full_state_dict(model),
        lambda: regression(model, Turn(rank(), 0)).backward(),
        optimizer.step,
        optimizer.state_dict,
    ):
        with pytest.raises(RuntimeError, match="after a step that failed"):
            refused()
    aliquot.load(tmp_path, model, optimizer)
    scenario.run(model, optimizer, [rank()], None)
    assert_same_weights(model, scenario.plain()[0])


@pytest.mark.ranks(2)
def test_loading_weights_alone_clears_no_gradient(tmp_path):
    scenario = Scenario(steps=1, clear=lambda *_: None)
    model, optimizer = scenario.sharded(**EARLY)
    aliquot.save(tmp_path, model, optimizer)
    aliquot.load(tmp_path, model)
    with pytest.raises(RuntimeError, match="cannot add to one"):
        scenario.run(model, optimizer, [rank()], None)


def edit_the_last_bias(model):
    model[3].bias.data.add_(1)


def replace_the_last_bias(model):
    model[3].bias.data = torch.zeros(11)


def give_each_rank_its_own_bias(model):
    model[0].bias.data.fill_(rank())


AROUND_THE_FAULT = {
    "all edit differently": (None, give_each_rank_its_own_bias, {0, 1}),
    "all clear": (None, nn.Module.zero_grad, {0, 1}),
    "one clears": (None, nn.Module.zero_grad, {1}),
    "all replace": (None, replace_the_last_bias, {0, 1}),
    "one had edited": (edit_the_last_bias, None, {0}),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("case", AROUND_THE_FAULT)
def test_so_it_does_whatever_else_the_program_did(stage, case, tmp_path):
    before, after, doers = AROUND_THE_FAULT[case]
    scenario = Scenario(optimizer=adamw, steps=2)
    model, optimizer = scenario.prepared(stage=stage, timeout=20, **EARLY)
    aliquot.save(tmp_path, model, optimizer)
    if before and rank() in doers:
        before(model)
    fail_halfway_back(model)
    if after and rank() in doers:
        after(model)
    assert aliquot.load(tmp_path / "none", model, optimizer, missing_ok=True) is None
    with pytest.raises(aliquot.Error, match="load a checkpoint"):
        aliquot.full_state_dict(model)
    aliquot.load(tmp_path, model, optimizer)
    scenario.run(model, optimizer, [rank()], None)
    assert_same_weights(model, scenario.plain()[0])


@pytest.mark.ranks(2)
def test_a_load_that_is_refused_leaves_half_updated_weights_guarded(tmp_path):
    model, optimizer = Scenario(optimizer=adamw).prepared(stage=2, timeout=20, **EARLY)
    aliquot.save(tmp_path, model, optimizer)
    fail_halfway_back(model)
    own = model[0].bias.data
    if rank() == 1:
        model[0].bias.data = torch.zeros(31, dtype=torch.float64)
    with pytest.raises(aliquot.Error, match="is now Double"):
        aliquot.load(tmp_path, model, optimizer)
    model[0].bias.data = own
    with pytest.raises(aliquot.Error, match="load a checkpoint"):
        aliquot.full_state_dict(model)


@pytest.mark.ranks(2)
def test_all_ranks_refuse_to_load_weights_alone_into_one_ranks_step(tmp_path):
    model, optimizer = Scenario(optimizer=adamw).prepared(timeout=20, **EARLY)
    aliquot.save(tmp_path, model, optimizer)
    if rank() == 1:
        fail_halfway_back(model)
    with pytest.raises(aliquot.Error, match="without the optimizer"):
        aliquot.load(tmp_path, model)


@pytest.mark.ranks(2)
def test_a_load_that_finds_nothing_merges_edits(tmp_path):
    model, optimizer = Scenario().prepared(stage=2, **EARLY)
    if rank() == 0:
        model[0].bias.data.fill_(3)
    assert aliquot.load(tmp_path, model, optimizer, missing_ok=True) is None
    assert model[0].bias.tolist() == [3] * 31


@pytest.mark.ranks(2)
def test_a_passing_look_through_numpy_keeps_no_gradient():
    def look(model, *_):
        torch.save(model.state_dict(), io.BytesIO())
        assert all(p.detach().numpy().any() for p in model.parameters())

    model, _ = Scenario(after_step=look).sharded(stage=2, **EARLY)
    assert held(model)["gradients"] == 0


@pytest.mark.ranks(2)
def test_a_numpy_view_changes_only_at_the_step():
    scenario = Scenario(optimizer=adamw, steps=1)
    model, optimizer = scenario.prepared(stage=2, **EARLY)
    view = model[3].weight.detach().numpy()
    old = view.copy()
    regression(model, Turn(rank(), 0)).backward()
    dist.barrier()
    time.sleep(0.2)  # For the worker.
    assert (view == old).all()
    dist.barrier()
    optimizer.step()
    assert (view != old).all()
    assert_same_weights(model, scenario.plain()[0])


def replace_a_weight(model, _optimizer, _step):
    model[0].bias.data = torch.zeros(31)


def two_passes(loss, _model, _turn):
    loss.backward(retain_graph=True)
    loss.backward()


FAULTS = {
    "settings": (Scenario(before_step=halve_the_rate), "set them before backward"),
    "replacing": (Scenario(before_step=replace_a_weight), "change it after the step"),
    "no clearing": (Scenario(clear=lambda *_: None), "cannot add to one"),
    "two passes": (Scenario(backward=two_passes), "update_in_backward"),
    "two steps": (Scenario(clear=lambda _, optimizer, __: optimizer.step()), "the step before"),
    "fresh state": (
        Scenario(after_step=lambda _, optimizer, __: optimizer.state.clear()),
        "would see too late",
    ),
    "nan": (Scenario(loss=lambda *given: regression(*given) * torch.nan), "weights are spoilt"),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_loop_that_would_differ_raises(fault):
    scenario, message = FAULTS[fault]
    with pytest.raises(RuntimeError, match=message):
        scenario.sharded(**EARLY)


@pytest.mark.ranks(1)
def test_options_that_need_all_gradients_are_refused():
    for options, reason in (
        ({"max_grad_norm": 1}, "needs all of them first"),
        ({"precision": "fp16"}, "needs all of them first"),
        ({"shard_within": 1, "tensor": 2}, "with tensor= as well"),
        ({"staleness": 1}, "takes the step in its own way"),
        ({"schedule": "pipedream-2bw"}, "takes the step in its own way"),
    ):
        with pytest.raises(aliquot.OptionError, match=reason):
            Scenario().prepared(**options, **EARLY)
    with pytest.raises(aliquot.OptionError, match="needs whole tensors"):
        Scenario(optimizer=lambda model: aliquot.Lamb(model.parameters())).prepared(**EARLY)
    with pytest.raises(aliquot.OptionError, match="needs one optimizer"):
        Scenario(optimizer=lambda model: [sgd(model[0]), sgd(model[3])]).prepared(**EARLY)
