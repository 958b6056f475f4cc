"""`average_every`: local SGD."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
from optimizer_zoo import Paired, SelfTuning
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
from test_compression import distance
from test_divergence import routed
from test_hybrid import tied_words
from test_memory import count, held, stack
from test_tensor import pair
from test_two_levels import MIXED, PLAN
from torch import nn

import aliquot


def simulated(scenario, every, hosts=None):
    """A plain model for each host, or other group of data ranks, and their mean by ranks."""
    hosts = hosts or [[each for each in range(size()) if MIXED[each] == name] for name in "abc"]
    total = sum(map(len, hosts))
    runs = [scenario.fresh() for _ in hosts]
    for step in range(scenario.steps):
        for ranks, (model, optimizer) in zip(hosts, runs, strict=True):
            for each in ranks:
                (scenario.loss(model, Turn(each, step)) / len(ranks)).backward()
            if scenario.clip:
                nn.utils.clip_grad_norm_(model.parameters(), scenario.clip)
            optimizer.step()
            optimizer.zero_grad()
        if (step + 1) % every and step + 1 < scenario.steps:
            continue
        for copies in zip(*(model.parameters() for model, _ in runs), strict=True):
            mean = sum(p * len(ranks) / total for p, ranks in zip(copies, hosts, strict=True))
            for copy in copies:
                copy.data.copy_(mean)
    return runs[0][0]


@pytest.mark.named_hosts(MIXED)
def test_every_step_with_sgd_is_synchronous_training(stage):
    Scenario().check(stage=stage, average_every=1)
    Staged().check(stage=stage, average_every=1)


@pytest.mark.named_hosts(MIXED)
@pytest.mark.parametrize("name", ["clipped_adam", "other_layers"])
def test_it_equals_a_simulation(name, stage):
    scenario = {
        "clipped_adam": Scenario(optimizer=adamw, clip=0.1, steps=7),
        "other_layers": routed(lambda turn: "abc"[turn.rank % 3] + "d", steps=7),
    }[name]
    model, _ = scenario.sharded(stage=stage, average_every=3)
    assert_same_weights(model, simulated(scenario, 3))
    with pytest.raises(AssertionError):
        assert_same_weights(model, simulated(scenario, 2))


@pytest.mark.named_hosts(MIXED)
@pytest.mark.parametrize("name", ["adam", "other_layers"])
@pytest.mark.parametrize("stage", [1, 3])
def test_groups_may_update_in_backward(name, stage):
    scenario = {
        "adam": Scenario(optimizer=adamw, steps=7),
        "other_layers": routed(lambda turn: "abc"[turn.rank % 3] + "d", steps=7),
    }[name]
    model, _ = scenario.sharded(stage=stage, average_every=3, update_in_backward=True)
    assert_same_weights(model, simulated(scenario, 3))
    assert name != "adam" or held(model)["gradients"] == 0


def equals_a_simulation(staged, groups, **options):
    def loss(model, turn):
        results = [staged.loss(model, each) for each in staged.batches(turn.rank, turn.step)]
        return sum(total for total, _ in results) / sum(count for _, count in results)

    model, optimizer = staged.prepared(average_every=2, **options)
    staged.train(model, optimizer)
    plain = Scenario(staged.build, loss, staged.optimizer, clip=staged.clip, steps=staged.steps)
    assert_same_weights(model, simulated(plain, 2, groups), 1e-5)
    with pytest.raises(AssertionError):
        assert_same_weights(model, simulated(plain, 3, groups), 1e-5)
    return model, optimizer


def two_batches(**fields):
    return Staged(lambda: tower(2), count=lambda *_: 2, **fields)


AXES = {"pipeline": {"pipeline": 2}, "tensor": {"tensor": 2, "tensor_plan": PLAN}}


@pytest.mark.named_hosts("abab")
@pytest.mark.parametrize(("axis", "stage"), [("pipeline", 0), ("pipeline", 3), ("tensor", 3)])
def test_a_group_is_a_whole_model_of_several_ranks(axis, stage, tmp_path):
    options = AXES[axis] | {"stage": stage}
    staged = tied_words() if axis == "pipeline" else two_batches()
    equals_a_simulation(dataclasses.replace(staged, clip=0.5), [[0], [1]], **options)

    staged = dataclasses.replace(staged, optimizer=adamw, count=lambda *_: 1, steps=1)
    options |= {"average_every": 3, "precision": "bf16"}
    first, resumed = staged.prepared(**options), staged.prepared(**options)
    crossed = aliquot.stats(first[0]).bytes_between_hosts
    staged.train(*first)
    assert aliquot.stats(first[0]).bytes_between_hosts == crossed
    aliquot.load(aliquot.save(tmp_path, *first), *resumed)
    for run in (first, resumed):
        dataclasses.replace(staged, steps=3).train(*run)
    assert_identical(aliquot.full_state_dict(resumed[0]), aliquot.full_state_dict(first[0]))


@pytest.mark.ranks(8)
def test_groups_with_two_axes():
    staged = two_batches(clip=0.5)
    equals_a_simulation(staged, [[0], [1]], shard_within=1, **AXES["pipeline"], **AXES["tensor"])
    equals_a_simulation(staged, [[0, 1], [2, 3]], shard_within=2, **AXES["pipeline"])
    equals_a_simulation(staged, [[0], [1]], shard_within=1, pipeline=2, replicas=[3, 1])


@pytest.mark.named_hosts("abab")
@pytest.mark.parametrize(("kind", "lr"), [(SelfTuning, 1), (Paired, 0.05)])
def test_a_pipelines_own_optimizer_sees_only_its_group(kind, lr):
    def optimizer(model):
        made = kind(model.parameters())
        made.group["lr"] = lr
        return made

    equals_a_simulation(two_batches(optimizer=optimizer), [[0], [1]], pipeline=2)


@pytest.mark.named_hosts("abab")
def test_a_tensor_group_sees_and_edits_its_own_model():
    scenario = pair(tensor=2, steps=1)
    model, optimizer = scenario.sharded(average_every=4, update_in_backward=True)
    data_rank = aliquot.layout(model).data_rank
    own, own_optimizer = scenario.run(*scenario.fresh(), [data_rank], None)
    with aliquot.gathered(model), torch.no_grad():
        torch.testing.assert_close(model.state_dict(), own.state_dict())
        model.up.weight.mul_(0.5)
        if rank() == 3:
            model.down.weight.fill_(7)
    torch.testing.assert_close(optimizer.state_dict()["state"], own_optimizer.state_dict()["state"])
    if aliquot.layout(model).tensor_rank == 1:
        model.norm.bias.data.fill_(data_rank)
    weights = aliquot.full_state_dict(model)
    mean = own.up.weight.detach() / size()
    dist.all_reduce(mean)
    torch.testing.assert_close(weights["up.weight"], mean / 2)
    assert (weights["down.weight"] == 7).all()
    assert (weights["norm.bias"] == 0.5).all()

    model, _ = scenario.prepared(average_every=4)
    own, _ = scenario.fresh()
    for each in (model, own):
        scenario.loss(each, Turn(data_rank, 0)).backward()
    torch.testing.assert_close(aliquot.full_grad(model, "up.weight"), own.up.weight.grad)


WAYS_TO_SCALE = {
    "operator": lambda weight, factor: weight.mul_(factor),
    "data": lambda weight, factor: weight.data.mul_(factor),
    "assignment": lambda weight, factor: setattr(weight, "data", weight * factor),
    "numpy": lambda weight, factor: weight.detach().numpy().__imul__(factor),
}


@pytest.mark.named_hosts("abab")
@pytest.mark.parametrize("tensor", [1, 2])
@pytest.mark.parametrize("way", WAYS_TO_SCALE)
def test_an_edit_that_changes_nothing_in_one_group_leaves_it_its_weights(way, tensor):
    scenario = pair(tensor=2, steps=1) if tensor > 1 else Scenario(steps=1)
    model, _ = scenario.sharded(average_every=4)
    factor = 1 + (aliquot.layout(model).data_rank if tensor > 1 else rank() % 2)
    with aliquot.gathered(model), torch.no_grad():
        expected = [weight * factor for weight in model.parameters()]
        for weight in model.parameters():
            WAYS_TO_SCALE[way](weight, factor)
    with aliquot.gathered(model):
        assert all(map(torch.equal, model.parameters(), expected))


@pytest.mark.named_hosts("abab")
def test_an_array_from_before_the_block_does_not_keep_an_edit_from_spreading():
    model, _ = Scenario(steps=1).sharded(average_every=4, stage=2)
    assert model[0].weight.detach().numpy().any()
    with aliquot.gathered(model), torch.no_grad():
        if rank() == 0:
            model[0].weight.zero_()
    assert not model[0].weight.any()


@pytest.mark.named_hosts("abab")
def test_edits_that_conflict_in_one_group_raise_in_all():
    model, _ = pair(tensor=2, steps=1).sharded(average_every=4)
    with pytest.raises(aliquot.Error, match=r"up\.weight"), aliquot.gathered(model):
        if aliquot.layout(model).data_rank == 1:
            nn.init.constant_(model.up.weight, rank())


@pytest.mark.named_hosts("abab")
def test_an_unfused_optimizer_shows_its_own_groups_state():
    scenario = Scenario(optimizer=lambda model: torch.optim.RMSprop(model.parameters()), steps=1)
    _, optimizer = scenario.sharded(average_every=4)
    _, own = scenario.run(*scenario.fresh(), [rank() % 2, rank() % 2 + 2], None)
    torch.testing.assert_close(optimizer.state_dict()["state"], own.state_dict()["state"])


@pytest.mark.named_hosts("abba")
def test_host_copy_and_compress_act_inside_groups_that_span_hosts():
    scenario = Scenario(steps=7, options={"average_every": 3, "shard_within": 2})
    expected, _ = scenario.fresh()
    expected.load_state_dict(aliquot.full_state_dict(scenario.sharded()[0]))
    assert distance(scenario.sharded(host_copy=True)[0], expected) == 0
    moved = distance(scenario.prepared()[0], expected)
    model, _ = scenario.sharded(host_copy=True, compress="both")
    assert 1e-5 * moved < distance(model, expected) < 0.02 * moved
    for value in aliquot.full_state_dict(model).values():
        assert_same_on_all_ranks(value)


@pytest.mark.named_hosts("abab")
def test_the_averaging_is_not_compressed():
    Scenario().check(average_every=1, compress="both", host_copy=True)


@pytest.mark.named_hosts("abab")
def test_saving_averages_8_bit_moments(stage, tmp_path):
    scenario = Scenario(optimizer=adamw, steps=2)
    model, optimizer = scenario.sharded(stage=stage, average_every=3, moments="8bit")

    def moments():
        state = optimizer.state_dict()["state"].values()
        return torch.cat([s[key].flatten() for s in state for key in ("exp_avg", "exp_avg_sq")])

    own, mean = moments(), moments() / size()
    dist.all_reduce(mean)
    aliquot.save(tmp_path, model, optimizer)
    assert_same_on_all_ranks(moments())
    torch.testing.assert_close(moments(), mean, rtol=0.15, atol=1e-7)
    assert not torch.allclose(own, mean, rtol=0.15, atol=1e-7)


@pytest.mark.named_hosts("abab")
def test_nothing_crosses_between_averages():
    model, optimizer = stack(64, 4, steps=0).sharded(average_every=3)
    sent = [aliquot.stats(model).bytes_between_hosts]
    for step in range(3):
        stack(64, 4).loss(model, Turn(rank(), step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        sent.append(aliquot.stats(model).bytes_between_hosts)
    assert sent[0] == sent[2]
    assert sent[3] - sent[2] == pytest.approx(4 * count(model) / 2, rel=0.02)
    assert_same_on_all_ranks(model(torch.ones(64)))


@pytest.mark.named_hosts(MIXED)
@pytest.mark.parametrize(
    "more",
    [{}, {"precision": "bf16"}, {"moments": "8bit"}, {"update_in_backward": True, "stage": 3}],
    ids=str,
)
def test_a_resumed_run_goes_on_as_the_saved_one_does(more, stage, tmp_path):
    options = {"stage": stage, "average_every": 3} | more
    first = Run(**options).train(2)
    first.save(tmp_path / "run")
    resumed = Run(seed=1, **options).load(tmp_path / "run")
    weights = resumed.train(7).weights()
    assert_identical(weights, first.train(7).weights())
    for value in weights.values():
        assert_same_on_all_ranks(value)


@pytest.mark.named_hosts(MIXED)
def test_a_resumed_run_with_two_optimizers_averages_at_the_same_steps(tmp_path):
    def build():
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1))
        return aliquot.prepare(model, [adamw(layer) for layer in model], average_every=3)

    def train(model, optimizers, steps):
        for step in steps:
            model(Turn(rank(), step).numbers(2, 3)).square().mean().backward()
            for optimizer in optimizers:
                optimizer.step()
            model.zero_grad()
        return aliquot.full_state_dict(model)

    first, resumed = build(), build()
    train(*first, range(2))
    aliquot.load(aliquot.save(tmp_path, *first), *resumed)
    assert_identical(train(*resumed, range(2, 7)), train(*first, range(2, 7)))


@pytest.mark.ranks(2)
def test_saving_gives_all_groups_the_lowest_loss_scale(tmp_path):
    def spoil(loss, _model, turn):
        (loss * (float("nan") if (turn.rank, turn.step) == (1, 1) else 1)).backward()

    options = {"precision": "fp16", "average_every": 2, "shard_within": 1}
    model, optimizer = Scenario(backward=spoil).sharded(**options)
    assert aliquot.stats(model).loss_scale == (4096, 2048)[rank()]
    aliquot.save(tmp_path / "run", model, optimizer)
    assert aliquot.stats(model).loss_scale == 2048


@pytest.mark.ranks(2)
def test_groups_at_different_steps_cannot_save(tmp_path):
    model, optimizer = Scenario(steps=1 + rank()).sharded(average_every=4, shard_within=1)
    with pytest.raises(aliquot.Error, match="steps have been taken"):
        aliquot.save(tmp_path / "run", model, optimizer)


@pytest.mark.ranks(2)
def test_a_group_evaluates_with_its_own_buffers():
    def build():
        return nn.Sequential(nn.BatchNorm1d(9, momentum=1), nn.Linear(9, 2))

    model, _ = Scenario(build, steps=1).sharded(average_every=2, shard_within=1)
    model.eval()(torch.ones(1, 9))
    torch.testing.assert_close(model[0].running_mean, Turn(rank(), 0).numbers(6, 9).mean(0))


@pytest.mark.ranks(2)
def test_each_rank_may_be_a_group_and_edit_its_own_weights():
    @torch.no_grad()
    def decay(model, _optimizer, _step):
        model[0].weight.mul_(0.9)

    Scenario(after_step=decay).check(average_every=1, shard_within=1)
    model, _ = Scenario(after_step=decay).sharded(average_every=4, shard_within=1)
    assert_same_on_all_ranks(aliquot.full_state_dict(model)["0.weight"])
