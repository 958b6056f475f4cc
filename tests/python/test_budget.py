"""`memory=`: the peak, measured from outside; what is chosen; and what is refused."""

import copy
import functools
import random
import tempfile
import threading

import numpy as np
import pytest
import torch
from footprint import measure
from reference import Scenario, Turn, adamw, assert_identical, rank
from test_activations import UNet, denoise
from torch import nn
from torch.utils.checkpoint import checkpoint
from workloads import MIB, language_model, next_word, smallest_in, train

import aliquot

PLENTY = 4096 * MIB


@functools.cache
def with_plenty(name, **arguments):
    (stats, loss), peak = measure(train, name=name, memory=PLENTY, disk=False, **arguments)
    assert "all are kept" in stats.plan
    return loss, peak


@functools.cache
def smallest(name, disk):
    return smallest_in(measure(train, name=name, memory=MIB, disk=disk).result)


@pytest.mark.parametrize(
    ("disk", "share"), [(False, 0), (True, 0), pytest.param(True, 0.5, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", ["unet", "long", "wide"])
def test_the_peak_is_within_the_budget_and_near_the_prediction(name, disk, share):
    expected, top = with_plenty(name)
    least = smallest(name, disk)
    budget = int(least + share * (top - least))
    (stats, loss), peak = measure(train, name=name, memory=budget, disk=disk)
    assert loss == expected
    assert peak <= budget
    assert stats.predicted_peak_bytes == pytest.approx(peak, rel=0.1)
    assert stats.peak_bytes == pytest.approx(peak, rel=0.1)
    if disk or name != "wide":
        assert peak < 0.95 * top


def test_the_smallest_budget_is_not_much_more_than_is_needed():
    refusal, _ = measure(train, name="long", memory=int(0.8 * smallest("long", False)), disk=False)
    assert "do not fit the budget" in refusal


def test_there_is_room_for_half_precision_gradients_to_accumulate():
    budget = smallest("wide", False)
    (stats, _), peak = measure(train, name="wide", memory=budget, disk=False, passes=2)
    assert stats.predicted_peak_bytes < peak <= budget


@pytest.mark.parametrize("disk", [False, True])
def test_a_larger_batch_is_planned_again(disk):
    expected, top = with_plenty("long", scale=2)
    # The plan's own margin, and some for the measured peak, which moves by a MiB or two.
    budget = with_plenty("long")[1] + 24 * MIB
    (stats, loss), peak = measure(train, name="long", memory=budget, disk=disk, scale=2)
    assert "all are kept" in stats.plan
    assert loss == expected
    assert peak <= budget < top


def test_a_batch_that_cannot_fit_is_refused_within_the_budget():
    budget = smallest("long", False)
    refusal, peak = measure(train, name="long", memory=budget, disk=False, scale=3)
    assert "this batch does not fit memory=" in refusal
    assert peak <= budget


def test_the_smallest_budget_has_room_for_a_loop_that_holds_the_outputs():
    budget = smallest("wordy", True)
    (stats, _), peak = measure(train, name="wordy", memory=budget, disk=True, hold_outputs=True)
    assert stats.predicted_peak_bytes + 10 * MIB < peak <= budget


def test_work_before_the_model_is_within_the_budget():
    budget = smallest("augmented", False)
    (stats, _), peak = measure(train, name="augmented", memory=budget, disk=False)
    assert 0.85 * stats.predicted_peak_bytes < peak <= budget


def test_a_long_run_of_small_tensors_is_refused_within_the_budget():
    budget = smallest("recurrent", False)
    refusal, peak = measure(train, name="recurrent", memory=budget, disk=False, scale=8)
    assert "this batch does not fit memory=" in refusal
    assert peak <= budget


def words(turn, count=32):
    return turn.tokens(count, 48)


def deep():
    return language_model(32, 4)


def prepare_at_the_smallest(scenario, example, **options):
    """The same model is refused, and then taken, with no tiles."""
    options["tile_bytes"] = 0
    model, optimizer = scenario.fresh()
    with pytest.raises(aliquot.OptionError, match="do not fit the budget") as refusal:
        aliquot.prepare(model, optimizer, memory=1, example=example, **options)
    budget = smallest_in(refusal.value)
    return aliquot.prepare(model, optimizer, memory=budget, example=example, **options)


TEXT = Scenario(deep, lambda model, turn: next_word(model, words(turn)), adamw, steps=2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("stage", "transport", "precision"),
    [(0, "auto", "fp32"), (2, "c10d", "fp16"), (3, "auto", "bf16"), (3, "c10d", "fp32")],
)
def test_ranks_with_unequal_examples_get_the_weights_of_no_budget(stage, transport, precision):
    options = {"stage": stage, "transport": transport, "precision": precision, "unit_bytes": 16384}
    expected = aliquot.full_state_dict(TEXT.sharded(**options)[0])
    with tempfile.TemporaryDirectory() as folder:
        example = (next_word, words(Turn(0, 9), 32 + 16 * rank()))
        model, optimizer = prepare_at_the_smallest(TEXT, example, offload_dir=folder, **options)
        TEXT.run(model, optimizer, [rank()], None)
        assert_identical(aliquot.full_state_dict(model), expected)
        assert rank() == 0 or "keeping all would take" in aliquot.stats(model).plan


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("activations", "said", "unsaid"),
    [
        ("recompute", "recomputed", "swapped"),
        ("swap", "swapped", "recomputed"),
        ("keep", "kept", "so"),
    ],
)
def test_options_that_are_set_are_respected(activations, said, unsaid):
    with tempfile.TemporaryDirectory() as folder:
        model, _ = prepare_at_the_smallest(
            TEXT,
            (next_word, words(Turn(0, 0))),
            activations=activations,
            offload_optimizer="disk",
            offload_dir=folder,
        )
        _, choice, state, *_ = aliquot.stats(model).plan.splitlines()
        assert said in choice.split()
        assert unsaid not in choice.split()
        assert state.endswith("more is optimizer state on the disk, as asked")


@pytest.mark.ranks(1)
def test_a_refusal_names_activations_where_they_dominate():
    volume = torch.randn(1, 1, 64, 64, 64)
    denoise(UNet(), Turn(0, 0), 32).backward()  # so that the libraries are in
    with pytest.raises(aliquot.OptionError, match=r"main cost is activations \(in .*convolution"):
        Scenario(UNet).prepared(
            memory="8MiB", tile_bytes=0, example=(lambda m, x: m(x).mean(), volume)
        )


class Restless(nn.Module):
    """Changes all that a forward pass can."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 8, max_norm=0.5)
        self.norm = nn.BatchNorm1d(8)
        self.register_buffer("replaced", torch.zeros(()))
        self.register_buffer("unsaved", torch.zeros(()), persistent=False)
        self.register_buffer("average", torch.zeros(2))
        self.register_buffer("grown", torch.zeros(0))
        self.cache = {"seen": []}
        self.calls, self.tally, self.generator = 0, torch.zeros(()), torch.Generator()

    def forward(self, x):
        self.calls += 1
        self.replaced = self.replaced + 1
        self.unsaved += 1
        self.average.data = self.average + 1
        self.grown.resize_(3).fill_(1)
        self.cache["seen"].append(1)
        self.tally.add_(
            random.random() + np.random.rand() + torch.rand((), generator=self.generator)
        )
        return self.norm(self.table(torch.arange(9)) * x.mul_(2)) * torch.rand(())


@pytest.mark.ranks(2)
def test_looking_leaves_everything_as_it_was(stage):
    def state(model, batch):
        plain = {"unsaved": model.unsaved, "tally": model.tally, "batch": batch}
        plain["generators"] = torch.cat([model.generator.get_state(), torch.get_rng_state()])
        plain["others"] = torch.tensor([model.calls, model.training, len(model.cache["seen"])])
        return copy.deepcopy(plain), random.getstate(), np.random.get_state()[2]

    torch.manual_seed(0)
    model, batch, scale = Restless().eval(), torch.ones(9, 8), torch.ones((), requires_grad=True)
    teacher, _ = aliquot.prepare(nn.Linear(2, 2), stage=stage)
    weights, before = copy.deepcopy(model.state_dict()), state(model, batch)
    teachers = aliquot.full_state_dict(teacher)
    model.norm.weight.register_post_accumulate_grad_hook(lambda weight: weight.grad.mul_(2))

    def loss_fn(model, x):
        teacher.weight.data.mul_(2)
        return checkpoint(lambda out: out * scale, model.train()(x), use_reentrant=True).sum()

    aliquot.prepare(model, adamw(model), stage=stage, memory=PLENTY, example=(loss_fn, batch))
    assert_identical(aliquot.full_state_dict(teacher), teachers)

    after = state(model, batch)
    assert_identical(after[0], before[0])
    assert after[1:] == before[1:]
    assert_identical(aliquot.full_state_dict(model), weights)
    assert scale.grad is None
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.ranks(2)
def test_an_example_that_fails_on_one_rank_loses_nothing(stage):
    model, optimizer = TEXT.fresh()
    weights = copy.deepcopy(model.state_dict())
    example = (lambda model, ids: next_word(model, ids) * (1 / rank()), words(Turn(0, 0), 2))
    expected = (aliquot.Error, "example= failed") if rank() else (ZeroDivisionError, "by zero")
    with pytest.raises(expected[0], match=expected[1]):
        aliquot.prepare(
            model, optimizer, stage=stage, precision="bf16", memory=PLENTY, example=example
        )
    assert_identical(model.state_dict(), weights)
    next_word(model, words(Turn(0, 0), 2)).backward()
    optimizer.step()
    assert not torch.equal(model[0].weight, weights["0.weight"])


def solved(model, ids):
    hidden = model(ids)[:, :, :48]
    return torch.linalg.solve(hidden + 9 * torch.eye(48), hidden).square().mean()


def validated(model, ids):
    def log_prob(scale):
        return torch.distributions.Normal(0, scale).log_prob(scale).mean()

    return checkpoint(log_prob, model(ids).exp(), use_reentrant=False)


def penalised(model, ids):
    x = model[0](ids)
    for block in model[1:-1]:
        x = x + block.mix(x)
    (slope,) = torch.autograd.grad(x.square().mean(), model[1].mix[1].bias, create_graph=True)
    return slope.square().sum()


@pytest.mark.ranks(1)
@pytest.mark.parametrize("loss_fn", [solved, validated, penalised])
def test_backward_passes_that_need_real_numbers_or_build_graphs_fit(loss_fn):
    scenario = Scenario(deep, lambda model, turn: loss_fn(model, words(turn, 96)), steps=2)
    expected = aliquot.full_state_dict(scenario.sharded(unit_bytes=MIB)[0])
    example = (loss_fn, words(Turn(0, 0), 96))
    with tempfile.TemporaryDirectory() as folder:
        for offload_dir in (None, folder):
            model, optimizer = prepare_at_the_smallest(
                scenario, example, offload_dir=offload_dir, unit_bytes=MIB
            )
            scenario.run(model, optimizer, [0], None)
            assert_identical(aliquot.full_state_dict(model), expected)


@pytest.mark.ranks(1)
def test_a_look_at_a_weight_puts_no_ceiling_on_the_rest_of_the_program():
    model, _ = prepare_at_the_smallest(TEXT, (next_word, words(Turn(0, 0))))
    model[0].weight.mean().item()
    assert torch.ones(32 * MIB).sum() == 32 * MIB


@pytest.mark.ranks(1)
def test_training_goes_on_after_a_batch_was_refused():
    expected = aliquot.full_state_dict(TEXT.sharded(unit_bytes=4096)[0])
    example = (next_word, words(Turn(0, 0)))
    model, optimizer = prepare_at_the_smallest(TEXT, example, unit_bytes=4096)
    state = torch.get_rng_state()
    with pytest.raises(RuntimeError, match="this batch does not fit"):
        next_word(model, words(Turn(0, 0), 512)).backward()
    optimizer.zero_grad()
    torch.set_rng_state(state)
    TEXT.run(model, optimizer, [0], None)
    assert_identical(aliquot.full_state_dict(model), expected)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("count", [32, 36])
def test_another_threads_tensors_are_not_the_passes(count):
    model, optimizer = prepare_at_the_smallest(TEXT, (next_word, words(Turn(0, 0))))
    volumes = []

    def load(*_):
        thread = threading.Thread(target=lambda: volumes.append(torch.ones(16 * MIB)))
        thread.start()
        thread.join()

    model[3].register_forward_hook(load)
    loss = next_word(model, words(Turn(0, 0), count))
    load()
    loss.backward()
    optimizer.step()
    assert len(volumes) == 2


def detached(model, rows):
    return predict(model, rows).sum().detach()


def predict(model, rows):
    return model(torch.zeros(rows, 9))


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("example", "message"),
    [
        ("batch", "must be a pair"),
        ((1, 2), "must be a pair"),
        ((len, 1, 2), "has 3 items"),
        ((detached, 2), "has no gradient"),
        ((predict, 2), r"a tensor of shape \[2, 2\]"),
    ],
)
def test_a_wrong_example_is_refused(example, message):
    with pytest.raises(aliquot.Error, match=message):
        Scenario().prepared(memory=PLENTY, example=example)
