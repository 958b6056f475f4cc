"""A checkpoint from any layout resumes on any other, and merges to the original model."""

import functools

import pytest
import torch
from reference import assert_identical, assert_same_weights
from safetensors import safe_open
from safetensors.torch import load_file
from saved import command, merge, on_rank_0
from towers import LAYOUTS, Climb, Tower, token_loss

import aliquot

STAGES = dict(zip(LAYOUTS, [3, 0, 1, 2, 3, 3, 1], strict=True))


def assert_same_state(run, weights, moments):
    assert_identical(run.weights(), weights)
    torch.testing.assert_close(run.moments(), moments, rtol=0, atol=0)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("saved", LAYOUTS)
def test_any_layout_resumes_on_any_other_and_merges(saved, tmp_path):
    first = Climb(saved, stage=STAGES[saved]).train(2).save(tmp_path / "run")
    weights, moments = first.weights(), first.moments()
    for layout in LAYOUTS:
        run = Climb(layout, seed=1, stage=3 - STAGES[layout]).load(tmp_path / "run")
        assert_same_state(run, weights, moments)
    assert_same_weights(run.train(3).model, Climb().train(3).model, 2e-5)
    assert_identical(Climb("both", seed=1, weights=tmp_path / "run").weights(), weights)

    def check_files():
        # It refuses a checkpoint in which an element is missing, or is there twice.
        assert command("verify", tmp_path / "run")[0] == 0
        merged = load_file(merge(tmp_path / "run", tmp_path / "model.safetensors"))
        assert_identical({name: merged[name] for name in weights}, weights)
        trained = load_file(merge(tmp_path / "run", tmp_path / "t.safetensors", "--trainable-only"))
        assert weights.keys() - trained.keys() == {"gain", "frozen.weight", "frozen.bias"}

    on_rank_0(check_files)


def noisy_loss(model, tokens):
    return token_loss(model, tokens.masked_fill(torch.rand(tokens.shape) < 0.3, 0))


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("layout", "options", "background"),
    [
        ("both", {"precision": "bf16"}, True),
        ("tensor", {"precision": "fp16", "transport": "c10d"}, False),
        ("tensor", {"precision": "bf16", "offload": "disk"}, True),
        ("uneven", {"stage": 1}, False),
    ],
)
def test_the_same_layout_goes_on_bit_for_bit(layout, options, background, tmp_path):
    options = options | {"offload_dir": tmp_path / "swap"}
    unbroken = Climb(layout, **options).train(2, noisy_loss)
    unbroken.save(tmp_path / "run", background=background).train(4, noisy_loss)
    aliquot.wait_for_save(unbroken.model)
    resumed = Climb(layout, seed=1, **options).load(tmp_path / "run").train(4, noisy_loss)
    assert_same_state(resumed, unbroken.weights(), unbroken.moments())


def adagrad(model):
    return torch.optim.Adagrad(model.parameters(), eps=1e-2)


def save_foreign_state(folder):
    Climb("uneven", optimizer=adagrad).train(2).save(folder)


def resume_foreign_state(folder):
    expected = Climb(optimizer=adagrad).train(4).model
    for layout in ("data", "pipeline"):
        run = Climb(layout, seed=1, optimizer=adagrad).load(folder).train(4)
        assert_same_weights(run.model, expected, 2e-5)


def test_a_foreign_optimizer_resumes_on_other_ranks(on_ranks, tmp_path):
    on_ranks(4, save_foreign_state, folder=tmp_path)
    on_ranks(2, resume_foreign_state, folder=tmp_path)


@pytest.mark.ranks(4)
def test_a_split_of_every_row_is_saved_in_few_slices(tmp_path):
    # Each tensor rank's part is a little more than one slice holds.
    build = functools.partial(Tower, 1100)
    options = {"build": build, "optimizer": lambda model: None, "unit_bytes": None}
    run = Climb("tensor", **options).save(tmp_path)
    slices = []
    for path in tmp_path.glob("*/*.safetensors"):
        with safe_open(path, "pt") as file:
            slices += [name for name in file.keys() if "first.down.weight" in name]  # noqa: SIM118
    assert len(slices) == 4
    weights = run.weights()
    for layout in ("data", "tensor4"):
        assert_identical(Climb(layout, seed=1, **options).load(tmp_path).weights(), weights)
