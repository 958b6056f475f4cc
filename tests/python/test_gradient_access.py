"""`p.grad` reads and writes as under DistributedDataParallel."""

import copy
import io
import math
import time

import pytest
import torch
import torch.distributed as dist
from reference import (
    Scenario,
    Turn,
    assert_same_weights,
    chain,
    linears,
    rank,
    regression,
    sgd,
    size,
)
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from towers import Climb

import aliquot
from aliquot._core._model import is_prepared


def gradients(model):
    return [each.grad for each in model.parameters() if each.grad is not None]


def by_hand(model):
    total = sum(each.data.norm(2).item() ** 2 for each in gradients(model)) ** 0.5
    for each in gradients(model):
        each.data.mul_(0.1 / total)


def masked(model):
    model[0].weight.grad[:3] = 0
    model[0].weight.grad[:, 1].mul_(5)
    model[3].weight.grad.masked_fill_(model[3].weight.abs() < 0.05, 0)
    model[3].weight.grad.t().mul_(torch.arange(11.0))
    model[3].bias.grad[torch.tensor([1, 4])] = 1.0
    model[0].bias.grad[:7].zero_()


def centred(model):
    for each in gradients(model):
        if each.dim() > 1:
            each.sub_(each.mean(1, keepdim=True))
            torch.tanh(each * 3, out=each)


def assigned(model):
    for each in model.parameters():
        each.grad = each.grad / (each.grad.norm() + 1)
    clip_grad_norm_(model.parameters(), 0.5)


def with_weights(model):
    weights = list(model.parameters())
    with torch.no_grad():
        torch._foreach_add_(gradients(model), weights, alpha=0.1)
        torch._foreach_add_(weights, gradients(model), alpha=-0.01)
    model[2].bias.grad.addcmul_(model[2].weight.grad, model[2].bias.grad)


def averaged_again(model):
    for each in gradients(model):
        if is_prepared(model):
            dist.all_reduce(each)
            each /= size()


EDITS = {
    "norm": lambda model: clip_grad_norm_(model.parameters(), 0.1),
    "1-norm": lambda model: clip_grad_norm_(model.parameters(), 1, 1, foreach=False),
    "max-norm": lambda model: clip_grad_norm_(model[3].parameters(), 0.01, norm_type="inf"),
    "value": lambda model: clip_grad_value_(model.parameters(), 0.01),
    "negated": lambda model: torch._foreach_mul_(gradients(model), [-0.5, 2] * 4),
    **{each.__name__: each for each in (by_hand, masked, centred, assigned)},
    **{each.__name__: each for each in (with_weights, averaged_again)},
}


def editing(edit, **more):
    return Scenario(before_step=lambda model, *_: edit(model), steps=3, **more)


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("edit", EDITS)
def test_edits(edit, stage, transport):
    editing(EDITS[edit]).check(stage=stage, transport=transport)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("edit", ["norm", "value", "masked"])
def test_edits_of_offloaded_gradients(edit, stage, tmp_path):
    editing(EDITS[edit]).check(stage=stage, offload="disk", offload_dir=tmp_path)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("edit", ["norm", "masked"])
def test_edits_under_hsdp(edit, stage):
    editing(EDITS[edit]).check(stage=stage, shard_within=2)


@pytest.mark.ranks(2)
def test_edits_of_gradients_that_are_never_cleared(stage):
    editing(EDITS["value"], clear=lambda *_: None).check(stage=stage)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("edit", ["norm", "1-norm", "value", "by_hand"])
def test_clipping_gathers_nothing(edit):
    model, _ = Scenario().prepared(transport="c10d")
    regression(model, Turn(rank(), 0)).backward()
    aliquot.grad_norm(model)
    before = aliquot.stats(model).bytes_received
    EDITS[edit](model)
    assert aliquot.stats(model).bytes_received == before


@pytest.mark.ranks(3)
@pytest.mark.parametrize("edit", ["norm", "value"])
def test_clipping_when_ranks_use_other_parameters_in_other_numbers_of_passes(edit, stage):
    editing(
        EDITS[edit],
        build=lambda: linears("abcd"),
        loss=lambda model, turn: chain(model, "abc"[turn.rank :], turn),
        passes=lambda rank, step: (rank + step) % 3,
    ).check(stage=stage)


def readings(model):
    file = io.BytesIO()
    torch.save(model[0].bias.grad, file)
    return [
        torch.stack([each.norm() for each in gradients(model)]),
        torch.stack([each.norm(math.inf) for each in gradients(model)]),
        clip_grad_norm_(model.parameters(), math.inf),
        torch.cat([each.view(-1) for each in gradients(model)]),
        model[0].weight.grad.t()[1:].std(),
        torch.tensor(model[3].weight.grad.tolist()),
        torch.tensor(model[3].bias.grad.numpy()),
        copy.deepcopy(model[3].bias.grad),
        torch.load(io.BytesIO(file.getvalue())),
    ]


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("then", ["step", "barrier", "clip"])
def test_one_rank_reads_alone(then, stage, transport):
    seen = {}

    def look(model, _optimizer, step):
        prepared = is_prepared(model)
        if rank() == step % size():
            seen[prepared, step] = readings(model)
            assert "tensor(" in str(model[0].weight.grad)
        if then == "barrier" and prepared:
            dist.barrier()
        if then == "clip":
            clip_grad_norm_(model.parameters(), 0.1)

    Scenario(before_step=look, passes=lambda *_: 2, steps=3).check(stage=stage, transport=transport)
    for (_, step), values in seen.items():
        torch.testing.assert_close(values, seen[False, step])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("clears", [True, False])
def test_one_rank_reads_after_the_step_while_the_other_goes_on(clears, stage):
    seen = {}

    def look(model, optimizer, step):
        if rank() == 0:
            time.sleep(0.05)
            values = [each.clone() for each in gradients(model)], model[0].weight.grad.norm()
            torch.testing.assert_close(values, seen.setdefault(step, values))
        if clears:
            optimizer.zero_grad()

    Scenario(clear=look, steps=3, clip=0.1).check(stage=stage)


@pytest.mark.ranks(2)
def test_all_ranks_read_between_passes(stage):
    plain, _ = Scenario().fresh()
    model, _ = Scenario().prepared(stage=stage)
    for index in range(3):
        for each in range(size()):
            (regression(plain, Turn(each, 0, index)) / size()).backward()
        regression(model, Turn(rank(), 0, index)).backward()
        torch.testing.assert_close(readings(model), readings(plain))


@pytest.mark.ranks(2)
def test_one_rank_that_has_read_the_others_later_passes_is_told(stage):
    model, _ = Scenario().prepared(stage=stage)
    regression(model, Turn(rank(), 0)).backward()
    if rank() == 0:
        model[0].weight.grad.norm()
        with pytest.raises(RuntimeError, match="between two backward passes, when rank 1"):
            regression(model, Turn(0, 0, 1)).backward()
    else:
        regression(model, Turn(1, 0, 1)).backward()
    dist.barrier()


@pytest.mark.ranks(2)
def test_sharpness_aware_steps(stage):
    def ascend(model, optimizer, step):
        ranks = [rank()] if is_prepared(model) else range(size())
        norm = torch.stack([each.norm() for each in gradients(model)]).norm()
        moves = [each * (0.05 / norm) for each in gradients(model)]
        with torch.no_grad():
            torch._foreach_add_(list(model.parameters()), moves)
        optimizer.zero_grad()
        for each in ranks:
            (regression(model, Turn(each, step)) / len(ranks)).backward()
        with torch.no_grad():
            torch._foreach_sub_(list(model.parameters()), moves)

    Scenario(before_step=ascend).check(stage=stage)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_grad_scaler(precision, stage):
    def train(model, optimizer, ranks):
        scaler = torch.GradScaler("cpu", init_scale=4, growth_interval=2)
        for step in range(5):
            for each in ranks:
                overflow = math.inf if (step, each) == (1, 1) else 1
                scaler.scale(regression(model, Turn(each, step)) * overflow / len(ranks)).backward()
            if step % 2 == 0:
                scaler.unscale_(optimizer)
                clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        return scaler.get_scale()

    plain, optimizer = Scenario().fresh()
    model, prepared = Scenario().prepared(stage=stage, precision=precision)
    assert train(model, prepared, [rank()]) == train(plain, optimizer, range(size()))
    assert_same_weights(model, plain, 5e-6 if precision == "fp32" else 5e-4)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_clipping_in_half_precision_is_that_of_the_option(precision, stage):
    expected, _ = Scenario(clip=0.1, steps=3).sharded(stage=stage, precision=precision)
    model, _ = editing(EDITS["norm"]).sharded(stage=stage, precision=precision)
    torch.testing.assert_close(*map(aliquot.full_state_dict, (model, expected)), atol=2e-5, rtol=0)


@pytest.mark.ranks(2)
def test_clipping_by_value_does_not_hide_an_fp16_overflow(stage):
    model, optimizer = Scenario().prepared(stage=stage, precision="fp16")
    (regression(model, Turn(rank(), 0)) * 1e4).backward()
    clip_grad_value_(model.parameters(), 0.01)
    optimizer.step()
    assert aliquot.stats(model).skipped_steps == 1


def tower_edits(model):
    yield clip_grad_norm_(model.parameters(), 0.05)
    clip_grad_value_(model.parameters(), 0.003)
    model.first.up.weight.grad[3:25] = 0
    model.second.down.weight.grad.mul_(torch.arange(20.0))
    yield model.embed.weight.grad.clone()
    if rank() == 0 or not is_prepared(model):
        model.second.up.weight.grad.sum()
    yield clip_grad_norm_(model.parameters(), 1, 1)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("layout", ["pipeline", "tensor", "both", "tensor4"])
def test_edits_under_pipelines_and_tensor_parallelism(layout, stage):
    runs, seen = [Climb(), Climb(layout, stage=stage)], [[], []]
    for run, values in zip(runs, seen, strict=True):
        run.optimizer.register_step_pre_hook(
            lambda *_, run=run, values=values: values.extend(tower_edits(run.model))
        )
        run.train(3)
    torch.testing.assert_close(*seen)
    assert_same_weights(runs[1].model, runs[0].model, 2e-5)


UNLIKE = {
    "factor": lambda gradient: gradient.mul_(rank() + 2),
    "noise": lambda gradient: gradient.add_(Turn(rank(), 0).numbers(31)),
    "part": lambda gradient: gradient[rank()].fill_(1),
    "alone": lambda gradient: gradient.clamp_(max=0) if rank() == 0 else dist.barrier(),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("edit", UNLIKE)
def test_ranks_that_edit_differently_are_refused(edit):
    model, _ = Scenario().prepared()
    regression(model, Turn(rank(), 0)).backward()
    with pytest.raises(RuntimeError, match=r"must edit \.grad alike.*'0\.bias'"):
        UNLIKE[edit](model[0].bias.grad)


@pytest.mark.ranks(2)
def test_what_cannot_be_served_says_why():
    model, optimizer = Scenario().prepared()
    regression(model, Turn(rank(), 0)).backward()
    kept = model[0].bias.grad
    with pytest.raises(ValueError, match="read-only"):
        kept.numpy()[0] = 1
    with pytest.raises(RuntimeError, match=r"'0\.bias'.*clone"):
        kept.data_ptr()
    hook = model[0].weight.register_hook(lambda _: kept.sum())
    with pytest.raises(RuntimeError, match="during backward"):
        regression(model, Turn(rank(), 0)).backward()
    hook.remove()
    optimizer.zero_grad()
    with pytest.raises(RuntimeError, match=r"cleared since.*clone"):
        kept.sum()

    model, _ = Scenario().prepared(update_in_backward=True)
    regression(model, Turn(rank(), 0)).backward()
    with pytest.raises(RuntimeError, match="update_in_backward does not keep"):
        clip_grad_norm_(model.parameters(), 1)


@pytest.mark.ranks(2)
def test_one_rank_logs_a_gans_gradients_before_they_are_cleared(stage):
    def train(prepare, ranks):
        torch.manual_seed(0)
        maker, judge, log = nn.Linear(9, 9), nn.Linear(9, 1), []
        (_, making), (_, judging) = (prepare(each, sgd(each)) for each in (maker, judge))
        for step in range(3):
            rows = torch.cat([Turn(each, step).numbers(4, 9) for each in ranks])
            making.zero_grad()
            judging.zero_grad()
            judge(rows).square().mean().backward()
            judging.step()
            judge(maker(rows)).tanh().mean().backward()
            making.step()
            if rank() == 0:
                log += [each.norm() for each in gradients(judge) + gradients(maker)]
        dist.barrier()
        return log

    expected = train(lambda *both: both, range(size()))
    got = train(lambda *both: aliquot.prepare(*both, stage=stage), [rank()])
    torch.testing.assert_close(got, expected)


@pytest.mark.ranks(2)
def test_a_read_between_passes_sees_what_only_another_rank_added(stage):
    scenario = Scenario(lambda: linears("ab"))
    plain, _ = scenario.fresh()
    model, _ = scenario.prepared(stage=stage)
    for index, names in enumerate((["ab", "ab"], ["a", "b"])):
        for each in range(size()):
            (chain(plain, names[each], Turn(each, 0, index)) / size()).backward()
        chain(model, names[rank()], Turn(rank(), 0, index)).backward()
        torch.testing.assert_close(model.b.weight.grad.clone(), plain.b.weight.grad)


@pytest.mark.ranks(2)
def test_an_asynchronous_collective_does_not_wait():
    model, _ = Scenario().prepared()
    regression(model, Turn(rank(), 0)).backward()
    total, note = torch.ones(1), torch.ones(1)
    if rank() == 1:
        dist.recv(note, 0)
    work = dist.all_reduce(total, async_op=True)
    if rank() == 0:
        dist.send(note, 1)
    work.wait()
    assert total == size()


@pytest.mark.ranks(1)
@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_gradient_that_would_have_had_a_graph_is_not_taken_for_a_constant():
    model, optimizer = Scenario().prepared()
    regression(model, Turn(0, 0)).backward(create_graph=True)
    with pytest.raises(RuntimeError, match=r"create_graph.*autograd\.grad"):
        model[0].weight.grad.view(-1).square()
    assert model[0].weight.grad.detach().norm() > 0
    model[2].weight.grad = model[2].bias.grad
    with pytest.raises(RuntimeError, match="another parameter's"):
        optimizer.step()


class Clipping(torch.optim.SGD):
    def step(self):
        clip_grad_norm_(self.param_groups[0]["params"], 0.1)
        super().step()


@pytest.mark.ranks(2)
def test_clipping_inside_the_step_of_an_optimizer_that_has_frozen_parameters(stage):
    def optimizer(model):
        model[2].requires_grad_(False)
        return Clipping(model.parameters(), 0.1)

    Scenario(optimizer=optimizer).check(stage=stage)
