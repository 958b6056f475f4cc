"""A checkpoint leaves out the frozen parameters that are in a base's files, and checks them."""

import json

import pytest
import safetensors.torch
import torch
from processes import HERE
from reference import assert_identical, rank
from saved import command, merge, on_rank_0
from torch import nn

import aliquot

X = torch.arange(16.0).view(2, 8).sin()


def network(shift=0.0):
    """Only its last layer is trained. Its values have the same bits with any torch."""
    model = nn.Sequential(nn.Linear(8, 12), nn.Linear(12, 8), nn.Linear(8, 2))
    for number, parameter in enumerate(model.parameters()):
        values = ((torch.arange(parameter.numel()) * 7 + number + shift) % 13 - 6) / 19
        parameter.data.copy_(values.view(parameter.shape))
    model[:2].requires_grad_(False)
    return model


def start(model, steps=0, **options):
    optimizer = torch.optim.AdamW(model[2].parameters(), 0.05)
    aliquot.prepare(model, optimizer, **options)
    for _ in range(steps):
        model(X).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return model, optimizer


def write_base(path, shift=0.0):
    on_rank_0(lambda: safetensors.torch.save_file(network(shift).state_dict(), path))
    return path


def stored(checkpoint):
    keys = json.loads((checkpoint / "manifest.json").read_text())["tensors"]
    return {key.removeprefix("model/") for key in keys if key.startswith("model/")}


SPLIT = {"tensor": 2, "tensor_plan": {"0": "column", "1": "row"}}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("saving", [{}, {"transport": "c10d", "precision": "bf16"}, SPLIT])
def test_what_the_base_has_is_left_out_and_comes_back(saving, tmp_path):
    base = write_base(tmp_path / "base.safetensors")
    model, optimizer = start(network(9), 1, weights=base, **saving)
    with torch.no_grad():
        model[1].bias.mul_(2)
    path = aliquot.save(tmp_path / "run", model, optimizer, exclude_frozen=True)
    assert stored(path) == {"1.bias", "2.weight", "2.bias"}
    expected = aliquot.full_state_dict(model)
    precision = {"precision": saving.get("precision")}

    other = start(network(5), **precision, **{} if saving == SPLIT else SPLIT)
    aliquot.load(path, *other)
    assert_identical(aliquot.full_state_dict(other[0]), expected)
    assert_identical(
        aliquot.full_state_dict(start(network(5), weights=path, **precision)[0]), expected
    )
    merged = safetensors.torch.load_file(merge(path, tmp_path / f"{rank()}.safetensors"))
    torch.testing.assert_close(merged, expected, rtol=0, atol=0, check_dtype=False)

    write_base(base, 1.0)
    wrong = start(network(5), **precision)
    before = aliquot.full_state_dict(wrong[0])
    with pytest.raises(aliquot.Error, match=r"leaves out the frozen '0\.weight'.*has changed"):
        aliquot.load(path, *wrong)
    assert_identical(aliquot.full_state_dict(wrong[0]), before)
    right = start(network(), **precision)
    aliquot.load(path, *right)
    assert_identical(aliquot.full_state_dict(right[0]), expected)


def write_sample(folder):
    aliquot.save(folder, *start(network(), 2), exclude_frozen=True)


@pytest.mark.ranks(1, 2)
def test_format_2_opens_in_a_model_that_is_built_as_it_was(tmp_path):
    """`data/format-2` was written by `write_sample`, and must never be written again."""
    sample, model = HERE / "data" / "format-2", start(network())
    aliquot.load(sample, *model)
    expected = aliquot.full_state_dict(start(network(), 2)[0])
    torch.testing.assert_close(aliquot.full_state_dict(model[0]), expected)
    with pytest.raises(aliquot.Error, match="as it was built then"):
        aliquot.load(sample, *start(network(1)))
    assert "4 frozen tensors are left out" in command("verify", sample)[1]
    trained = merge(sample, tmp_path / f"{rank()}.safetensors", "--trainable-only")
    assert set(safetensors.torch.load_file(trained)) == {"2.weight", "2.bias"}


@pytest.mark.ranks(2)
def test_what_the_program_could_not_build_again_is_saved(tmp_path):
    model, optimizer = start(network(), 1)
    with torch.no_grad():
        model[0].bias.add_(1)
    path = aliquot.save(tmp_path / "edited", model, optimizer, exclude_frozen=True)
    assert stored(path) == {"0.bias", "2.weight", "2.bias"}
    in_bf16 = start(network(), precision="bf16")
    aliquot.load(path, *in_bf16)
    assert stored(aliquot.save(tmp_path / "edited", *in_bf16, exclude_frozen=True)) == stored(path)

    resumed = start(network(3))
    aliquot.load(aliquot.save(tmp_path / "whole", model, optimizer), *resumed)
    assert len(stored(aliquot.save(tmp_path / "whole", *resumed, exclude_frozen=True))) == 6

    base = write_base(tmp_path / "base.safetensors")
    from_file = start(network(), weights=base)
    on_rank_0(base.unlink)
    assert len(stored(aliquot.save(tmp_path / "gone", *from_file, exclude_frozen=True))) == 6
