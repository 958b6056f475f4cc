"""`memory=` for inputs that are too large for it, measured from outside."""

import functools
import re
import tempfile

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from footprint import mark_baseline, measure
from reference import Scenario, Turn, assert_identical
from torch import nn
from workloads import MIB, language_model, next_word, smallest_in

import aliquot


def smoother(width=16):
    middle = nn.Conv2d(width, 4, 3, padding=1)
    return nn.Sequential(
        nn.Conv2d(1, width, 3, padding=1),
        nn.InstanceNorm2d(width),
        nn.ReLU(),
        middle,
        nn.Conv2d(4, 2, 1),
    )


def energy(model, x):
    return model(x).square().mean()


def image(rows):
    return torch.randn(1, 1, rows, 1024, generator=torch.Generator().manual_seed(0))


def words(rows):
    return torch.randint(256, (rows, 16), generator=torch.Generator().manual_seed(0))


def spectrum(model, x):
    return torch.fft.rfft(model[:3](x)).abs().mean()


def distances(model, x):
    points = model(x).view(-1, 8)
    return torch.cdist(points, points, p=1).mean()


def row_by_row(model, ids):
    """As TRL's losses are."""
    return torch.stack([row.logsumexp(-1) for row in model(ids)]).mean()


def layers():
    return nn.ModuleList(nn.Linear(32, 32) for _ in range(120))


def cached(model, x):
    """It holds many small results to its end, as a key-value cache does."""
    cache, y = [], x
    for layer in model:
        y = layer(y).tanh() * 2 + x
        cache.append(y.detach())
    return y.square().mean() + sum(each.mean() for each in cache)


def scaled(model, x):
    return F.conv2d(x, model[0].weight * 2).square().mean()


def noisy(model, x):
    torch.manual_seed(0)
    y = F.dropout(model[0](x))
    return (y * torch.randn_like(y)).square().mean()


def ranked(model, x):
    """`kthvalue` takes three times its operand as scratch space."""
    y = model[0](x)
    return y.square().mean() * y.detach().sum(1).flatten().kthvalue(9)[0]


def unfolding():
    return nn.Sequential(nn.Conv3d(1, 16, 1), nn.ReLU(), nn.Conv3d(16, 4, 3, padding=1))


# Each: the model, its loss, and a batch of a given size.
WORKLOADS = {
    "image": (smoother, energy, image),
    "logits": (lambda: language_model(16, 1, 20_000).eval(), next_word, words),
    "spectrum": (smoother, spectrum, image),
    "distances": (smoother, distances, image),
    "rows": (lambda: language_model(16, 1, 14_000).eval(), row_by_row, words),
    "cache": (layers, cached, lambda rows: image(rows).view(1, -1, 32)),
    "noise": (smoother, noisy, image),
    "ranked": (smoother, ranked, image),
    "scaled": (smoother, scaled, image),
    "autocast": (
        smoother,
        torch.autocast("cpu")(lambda model, x: energy(model[0], x).float()),
        image,
    ),
    "volume": (unfolding, energy, lambda depth: torch.ones(1, 1, depth, 40, 64)),
}


def run(name, size, memory=None, example=None, disk=True, training=True):
    """The stats and the loss after one step, or the refusal. `example` is the example's size."""
    build, loss_fn, make_batch = WORKLOADS[name]
    batch, shown = make_batch(size), example and (loss_fn, make_batch(example))
    torch.manual_seed(0)
    loss_fn(build(), make_batch(8)).backward()  # A forked process has none of the libraries' pages.
    torch.optim.SGD([torch.zeros(1)])
    mark_baseline()
    model = build()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with tempfile.TemporaryDirectory() as folder:
        try:
            options = {"offload_dir": folder if disk else None, "example": shown}
            aliquot.prepare(model, optimizer, memory=memory, **options)
            if training:
                loss_fn(model, batch).backward()
                optimizer.step()
            with torch.no_grad():
                return aliquot.stats(model), loss_fn(model, batch).item()
        except RuntimeError as error:
            return str(error)


@functools.cache
def whole(name, size, training=True):
    (_, loss), peak = measure(run, name=name, size=size, training=training)
    return loss, peak


BUDGET = 72 * MIB


@pytest.mark.parametrize(
    ("name", "size", "example", "disk"),
    [
        ("image", 1024, 1024, True),
        ("image", 1024, None, True),
        ("image", 1024, 32, True),
        pytest.param("image", 1024, 1024, False, marks=pytest.mark.slow),
        ("logits", 64, 64, False),
        ("rows", 128, None, True),
        ("scaled", 1024, None, True),
        pytest.param("noise", 1024, None, False, marks=pytest.mark.slow),
        ("autocast", 2048, 2048, True),
        pytest.param("rows", 128, 2, False, marks=pytest.mark.slow),
        ("cache", 240, None, True),
        pytest.param("logits", 64, 2, True, marks=pytest.mark.slow),
    ],
)
def test_an_input_of_several_budgets_trains_within_it(name, size, example, disk):
    expected, top = whole(name, size)
    (stats, loss), peak = measure(
        run, name=name, size=size, memory=BUDGET, example=example, disk=disk
    )
    assert loss == pytest.approx(expected, rel=1e-4)
    assert peak <= BUDGET < top / 3
    assert stats.divided_operators > 0
    assert ("are divided" in stats.plan) == (example == size)


@pytest.mark.parametrize(
    ("name", "size", "example"),
    [
        ("image", 1024, None),
        ("image", 1024, 32),
        ("cache", 240, None),
        ("scaled", 1024, None),
        ("autocast", 2048, None),
    ],
)
def test_evaluating_a_larger_input_keeps_to_the_budget(name, size, example):
    expected, top = whole(name, size, training=False)
    (_, loss), peak = measure(
        run, name=name, size=size, memory=BUDGET, example=example, training=False
    )
    assert loss == pytest.approx(expected, rel=1e-4)
    assert peak <= BUDGET < top


def test_a_smaller_volume_trains_though_torch_would_unfold_it():
    (_, loss), peak = measure(run, name="volume", size=32, memory=BUDGET, example=40)
    assert loss == pytest.approx(whole("volume", 32)[0], rel=1e-4)
    assert peak <= BUDGET < whole("volume", 32)[1]


def test_the_smallest_budget_holds_and_hardly_grows_with_the_input():
    small, large = (
        smallest_in(measure(run, name="image", size=size, memory=MIB, example=size).result)
        for size in (64, 640)
    )
    assert large <= 1.5 * small
    (stats, _), peak = measure(run, name="image", size=640, memory=large, example=640)
    assert stats.divided_operators > 0
    assert peak <= large


@pytest.mark.parametrize("example", [512, None])
def test_an_operator_that_cannot_be_divided_is_named_with_a_budget_that_does(example):
    options = {"name": "spectrum", "size": 512, "example": example}
    refusal, peak = measure(run, memory=BUDGET, **options)
    assert re.search(r"aten::_fft_\w+ at module '0' cannot be divided", refusal)
    assert "[1, 16, 512, 1024]" in refusal
    assert "more ranks" not in refusal
    assert peak <= BUDGET
    (_stats, _), peak = measure(run, memory=smallest_in(refusal), **options)
    assert peak <= smallest_in(refusal)


def test_so_is_one_that_makes_a_large_result_of_small_tensors():
    refusal, peak = measure(run, name="distances", size=16, memory=BUDGET)
    assert re.search(r"_cdist_forward at module '4' cannot be divided.*\[4096, 8\]", refusal)
    assert peak <= BUDGET
    (_stats, _), peak = measure(run, name="distances", size=16, memory=smallest_in(refusal))
    assert peak <= smallest_in(refusal)


@pytest.mark.slow
def test_prepare_counts_such_an_operators_scratch_space():
    refusal, _ = measure(run, name="ranked", size=2560, example=2560, memory=60 * MIB)
    assert re.search(r"smallest that would do.*activations \(in aten::kthvalue", refusal)


def load_an_array_after_a_step():
    batch = image(512)
    energy(smoother(), image(8)).backward()
    torch.optim.SGD([torch.zeros(1)])
    mark_baseline()
    model = smoother()
    with tempfile.TemporaryDirectory() as folder:
        options = {"memory": BUDGET, "offload_dir": folder}
        aliquot.prepare(model, torch.optim.SGD(model.parameters()), **options)
        energy(model, batch).backward()
        return np.ones(BUDGET // 3, np.uint8).nbytes


def test_the_memory_of_tiles_is_free_for_the_next_batch():
    assert measure(load_an_array_after_a_step).peak_bytes <= BUDGET


@pytest.mark.ranks(2)
@pytest.mark.parametrize("example", [True, False])
def test_a_budget_that_needs_no_tiles_changes_no_bit(example):
    scenario = Scenario(
        smoother, lambda model, turn: energy(model, turn.numbers(1, 1, 64, 64)), steps=2
    )
    model, _ = scenario.sharded(
        memory="1GiB", example=(scenario.loss, Turn(0, 0)) if example else None
    )
    assert aliquot.stats(model).divided_operators == 0
    assert_identical(aliquot.full_state_dict(model), aliquot.full_state_dict(scenario.sharded()[0]))


@pytest.mark.ranks(1)
def test_what_the_program_keeps_of_earlier_passes_makes_nothing_tiled():
    x, old = torch.ones(256, 512), torch.empty(60, 256, 512)
    with tempfile.TemporaryDirectory() as folder:
        model, _optimizer = Scenario(lambda: nn.Linear(512, 512)).prepared(
            memory="96MiB", offload_dir=folder, unit_bytes=None
        )
        kept = []
        for _ in range(48):
            kept.append(model(x))
            kept[-1].sum().backward()
        kept.clear()
        with torch.no_grad():
            for row in old:
                kept.append(model(x))
                row.copy_(model(x))
            scale = model.weight.abs().max()
            (torch.ones(20_000, 512) * scale) @ x[:9].T
        assert aliquot.stats(model).divided_operators == 0


@pytest.mark.ranks(1)
def test_compiled_code_runs_eagerly_while_a_model_may_be_tiled():
    graphs = []

    def backend(graph, _inputs):
        graphs.append(graph)
        return graph

    model = torch.compile(smoother(), backend=backend)
    aliquot.prepare(model, tile_bytes="64KiB")
    model(image(16))
    assert aliquot.stats(model).divided_operators > 0
    assert not graphs


@pytest.mark.ranks(1)
def test_outputs_that_are_held_over_a_step_do_not_copy_a_large_weight_with_no_disk():
    model, optimizer = Scenario(lambda: nn.Linear(64, 60000)).prepared(
        memory="128MiB", unit_bytes=None
    )
    outputs = model(torch.ones(512, 64))[:, :8]
    outputs.sum().backward()
    optimizer.step()
    with pytest.raises(RuntimeError, match="no room for a copy"):
        outputs.sum()
