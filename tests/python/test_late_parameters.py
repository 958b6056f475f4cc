"""A model that gains parameters, or reshapes them, after `prepare` is sharded again."""

import contextlib
import gc
import tempfile

import pytest
import torch
import torch.distributed as dist
from reference import Scenario, Turn, adamw, assert_identical, mlp, rank, regression, sgd, size
from torch import nn
from towers import Climb
from workloads import MIB

import aliquot
from aliquot._core._model import is_prepared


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
        aliquot.load(folder[0], aliquot.prepare(mlp())[0])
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


def grown(model, optimizer):
    def pad_weight(each, dim):
        each.data = torch.cat([each.data, 0.5 * each.data], dim)

    def pad_moments(each, dim):
        entry = optimizer.state[each]
        for name in [name for name, value in entry.items() if value.dim() > 0]:
            entry[name] = torch.cat([entry[name], torch.zeros_like(entry[name])], dim)

    for each in ((model[3].weight, 0), (model[3].bias, 0), (model[5].weight, 1)):
        for pad in (pad_weight, pad_moments):
            pad(*each)


def state_moved(model, optimizer):
    """As Gaussian splatting does it."""
    for layer, name, dim in (
        (model[3], "weight", 0),
        (model[3], "bias", 0),
        (model[5], "weight", 1),
    ):
        old, members = getattr(layer, name), optimizer.param_groups[0]["params"]
        entry = optimizer.state.get(old)
        for key in [key for key, value in entry.items() if value.dim() > 0]:
            entry[key] = torch.cat([entry[key], torch.zeros_like(entry[key])], dim)
        del optimizer.state[old]
        setattr(layer, name, new := nn.Parameter(torch.cat([old.data, 0.5 * old.data], dim)))
        members[[each is old for each in members].index(True)] = new
        optimizer.state[new] = entry


@pytest.mark.ranks(2)
@pytest.mark.parametrize("optimizer", ["fused", "owned"])
@pytest.mark.parametrize("change", [grown, state_moved], ids=lambda each: each.__name__)
def test_moments_that_the_program_pads_are_kept(optimizer, change, stage):
    check(changing(change, optimizer=OPTIMIZERS.get(optimizer, adamw)), stage=stage)


@pytest.mark.ranks(2)
def test_state_keeps_its_dtype_and_follows_its_entry_to_a_new_parameter(stage):
    class Counting(Signed):
        def step(self):
            for each in self.param_groups[0]["params"]:
                self.state[each].setdefault(
                    "wraps", torch.zeros_like(each, dtype=torch.uint8)
                ).add_(99)
                each.data.add_(self.state[each]["wraps"], alpha=1e-4)
            super().step()

    def replace(model, optimizer):
        old, model[5].bias = model[5].bias, nn.Parameter(torch.zeros(2))
        optimizer.param_groups[0]["params"][-1] = model[5].bias
        optimizer.state[model[5].bias] = optimizer.state.pop(old)

    check(changing(replace, optimizer=lambda model: Counting(model.parameters())), stage=stage)


def narrowed(model, optimizer):
    for each, kept in ((model[3].weight, ...), (model[3].bias, ...), (model[5].weight, None)):
        each.data = each.data[:5] if kept else each.data[:, :5]
        optimizer.state.pop(each)


def weight_norm(model, optimizer):
    nn.utils.parametrizations.weight_norm(model[5])
    optimizer.add_param_group({"params": [model[5].parametrizations.weight.original0]})


def head_comes_back(model, optimizer):
    old, members = model[5], optimizer.param_groups[0]["params"]
    del members[-2:], optimizer.state[old.weight], optimizer.state[old.bias]
    for model[5] in (nn.Linear(11, 2), old):
        optimizer.add_param_group({"params": model[5].parameters()})


def inside_gathered(model, optimizer):
    with aliquot.gathered(model) if is_prepared(model) else contextlib.nullcontext():
        widened(model, optimizer)
        new_head(model, optimizer)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "change", [narrowed, weight_norm, head_comes_back, inside_gathered], ids=lambda f: f.__name__
)
def test_changes_that_use_the_sharded_weights(change, transport):
    check(changing(change), transport=transport)


@pytest.mark.ranks(2)
def test_a_tensor_that_only_the_optimizer_has_outlives_the_model(stage, transport):
    model, prompt = mlp(), nn.Parameter(torch.zeros(500))
    optimizer = torch.optim.SGD([*model.parameters(), prompt], 1.0)
    aliquot.prepare(model, optimizer, stage=stage, transport=transport)
    (prompt * rank()).sum().backward()
    optimizer.step()
    view = prompt.detach().mul_(2)[1:]
    del model, optimizer
    if rank() == 0:
        gc.collect()
    dist.barrier()
    gc.collect()
    assert view.tolist() == [-1] * 499


@pytest.mark.ranks(2)
def test_a_module_that_is_attached_and_never_trained_changes_nothing():
    model, optimizer = Scenario(steps=1).sharded(average_every=2)
    if rank() == 0:
        model[0].probe = nn.Linear(2, 2)
    Scenario().run(model, optimizer, [rank()], None)
    assert aliquot.stats(model).steps == 6
