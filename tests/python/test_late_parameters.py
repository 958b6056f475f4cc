"""A model that gains parameters, or reshapes them, after `prepare` is sharded again."""

import tempfile

import pytest
import torch
import torch.distributed as dist
from reference import Scenario, Turn, adamw, assert_identical, mlp, rank, regression, sgd, size
from torch import nn
from towers import Climb
from workloads import MIB

import aliquot


def new_head(model, optimizer):
    model.append(nn.Linear(2, 2))
    optimizer.add_param_group({"params": model[-1].parameters(), "lr": 0.02})


def replaced_head(model, optimizer):
    model[5] = nn.Linear(11, 2)
    optimizer.param_groups[0]["params"][-2:] = model[5].parameters()


def head_without_optimizer(model, _optimizer):
    model.append(nn.Linear(2, 2))


def widened(model, optimizer):
    """As `resize_token_embeddings` does it."""
    for each, dim in ((model[3].weight, 0), (model[3].bias, 0), (model[5].weight, 1)):
        each.data = torch.cat([each.data, 0.5 * each.data], dim)
        each.grad = None
        optimizer.state.pop(each, None)


CHANGES = {
    each.__name__: each for each in (new_head, replaced_head, head_without_optimizer, widened)
}


def changing(change, at=1, **more):
    def after_step(model, optimizer, step):
        if step == at:
            torch.manual_seed(step)
            change(model, optimizer)

    return Scenario(**{"optimizer": adamw, "after_step": after_step, "steps": 4} | more)


def check(scenario, **options):
    expected, _ = scenario.plain()
    model, optimizer = scenario.sharded(**options)
    torch.testing.assert_close(aliquot.full_state_dict(model), expected.state_dict())
    return model, optimizer


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("change", CHANGES)
def test_moments_and_counts_are_carried_over(change, stage, transport):
    model, _ = check(changing(CHANGES[change], clip=0.1), stage=stage, transport=transport)
    assert aliquot.stats(model).steps == 4


@pytest.mark.ranks(2)
@pytest.mark.parametrize("change", CHANGES)
def test_a_loop_that_calls_only_parts_and_clips(change):
    def loss(model, turn):
        return regression(nn.Sequential(*model), turn)

    def clip(model, *_):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    check(changing(CHANGES[change], loss=loss, before_step=clip, passes=lambda *_: 2))


@pytest.mark.ranks(2)
def test_gradients_that_are_not_cleared_are_carried_over(stage):
    check(changing(new_head, clear=lambda *_: None), stage=stage)


OPTIMIZERS = {
    "owned": lambda model: torch.optim.RMSprop(model.parameters(), eps=1e-3),
    "traced": lambda model: Signed(model.parameters()),
}


class Signed(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for each in (each for each in group["params"] if each.grad is not None):
                mean = self.state[each].setdefault("mean", torch.zeros_like(each))
                each.sub_(mean.lerp_(each.grad, 0.5).tanh(), alpha=group["lr"])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("change", ["new_head", "widened"])
@pytest.mark.parametrize("options", [{"stage": 0}, {}, {"offload": "disk"}], ids=str)
def test_optimizers_that_run_their_own_step(optimizer, change, options, tmp_path):
    scenario = changing(CHANGES[change], optimizer=OPTIMIZERS[optimizer])
    check(scenario, offload_dir=tmp_path, **options)


OPTIONS = {
    "offloaded": {"offload": "disk"},
    "budget": {"memory": 300 * MIB, "example": (regression, Turn(0, 0))},
    "in backward": {"update_in_backward": True},
    "hsdp": {"shard_within": 1},
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("options", OPTIONS)
def test_the_options_still_hold(options, tmp_path):
    model, _ = check(changing(new_head), offload_dir=tmp_path, **OPTIONS[options])
    assert ("memory=" in aliquot.stats(model).plan) == (options == "budget")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_master_weights_and_the_loss_scale_lose_no_bit(precision, stage):
    def unused(model, optimizer):
        model.register_parameter("spare", nn.Parameter(torch.ones(3)))
        optimizer.add_param_group({"params": [model.spare]})

    runs = [changing(each).sharded(stage=stage, precision=precision) for each in (unused, id_of)]
    changed, same = (aliquot.full_state_dict(model) for model, _ in runs)
    del changed["spare"]
    assert_identical(changed, same)


def id_of(model, _optimizer):
    return id(model)


@pytest.mark.ranks(2)
def test_a_new_head_is_rank_0s_unless_ranks_have_trained_their_own():
    model, optimizer = Scenario().prepared()
    torch.manual_seed(rank())
    new_head(model, optimizer)
    torch.manual_seed(0)
    torch.testing.assert_close(model[-1].weight.clone(), nn.Linear(2, 2).weight)
    torch.manual_seed(rank())
    model.append(nn.Linear(2, 2))
    regression(model, Turn(0, 0)).backward()
    with pytest.raises(aliquot.Error, match=r"'7\.weight' is new.*add_param_group"):
        optimizer.step()


@pytest.mark.ranks(2)
def test_a_head_with_a_plain_optimizer_of_its_own():
    own = {}

    def change(model, _optimizer):
        own[id(model)] = adamw(model.append(nn.Linear(2, 2))[-1])

    def step_own(model, *_):
        if id(model) in own:
            own[id(model)].step()

    check(changing(change, before_step=step_own, clear=lambda model, *_: model.zero_grad()))


@pytest.mark.ranks(2)
def test_a_head_that_is_prepared_by_itself_trains_together():
    model, optimizer = Scenario().prepared()
    model.append(nn.Linear(2, 2))
    regression(model, Turn(0, 0))
    head, its_optimizer = aliquot.prepare(model[6], sgd(model[6]))
    before = aliquot.full_state_dict(head)
    regression(model, Turn(rank(), 0)).backward()
    optimizer.step()
    its_optimizer.step()
    assert not torch.equal(aliquot.full_state_dict(head)["bias"], before["bias"])


@pytest.mark.ranks(2)
def test_a_tensor_that_only_the_optimizer_has_is_trained_and_resumed(stage):
    def start(prepare):
        torch.manual_seed(0)
        model, heat = mlp(), nn.Parameter(torch.tensor(0.3))
        optimizer = torch.optim.AdamW([*model.parameters(), heat], 0.01, eps=1e-3)
        if prepare:
            aliquot.prepare(model, optimizer, stage=stage)
        return model, optimizer, heat

    def train(model, optimizer, heat, ranks, steps):
        for step in steps:
            for each in ranks:
                (regression(model, Turn(each, step)) * heat.exp() / len(ranks)).backward()
            optimizer.step()
            optimizer.zero_grad()

    plain, first, second = start(False), start(True), start(True)
    train(*plain, range(size()), range(4))
    train(*first, [rank()], range(2))
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own])
        aliquot.save(folder[0], *first[:2])
        aliquot.load(folder[0], *second[:2])
    train(*second, [rank()], range(2, 4))
    torch.testing.assert_close(aliquot.full_state_dict(second[0]), plain[0].state_dict())
    torch.testing.assert_close(second[2].clone(), plain[2])


@pytest.mark.ranks(2)
def test_checkpoints_before_and_after_a_change_are_one_line():
    model, optimizer = Scenario(steps=1).sharded()
    with tempfile.TemporaryDirectory() as own:
        dist.broadcast_object_list(folder := [own])
        first = aliquot.save(folder[0], model, optimizer, keep=1)
        new_head(model, optimizer)
        aliquot.save(folder[0], model, optimizer, keep=1)
        assert not first.exists()
        again, its_optimizer = Scenario().fresh()
        new_head(again, its_optimizer)
        aliquot.load(folder[0], *aliquot.prepare(again, its_optimizer))
    assert_identical(aliquot.full_state_dict(again), aliquot.full_state_dict(model))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("layout", ["pipeline", "tensor"])
def test_a_split_model_is_refused(layout):
    run = Climb(layout)
    with pytest.raises(aliquot.Error, match=f"with {layout}= a model cannot be sharded again"):
        run.optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2))]})
