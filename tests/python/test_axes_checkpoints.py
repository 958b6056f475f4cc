"""Checkpoints pass between context or expert parallelism and every other layout."""

import pytest
import torch
from reference import assert_identical, assert_same_weights
from safetensors.torch import load_file
from saved import command, merge, on_rank_0
from test_experts import KINDS, Routed
from test_layout_checkpoints import assert_same_state
from torch import nn
from towers import Climb

LAYOUTS = [
    {},
    {"experts": 4},
    {"experts": 2, "stage": 1},
    {"context": 4, "stage": 0},
    {"context": 2, "experts": 4, "stage": 2},
    {"experts": 2, "pipeline": 2, "cuts": ["second"]},
    {"context": 2, "tensor": 2, "tensor_plan": {"head": "column"}},
]


class Mixture(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.embed = nn.Embedding(37, 9)
        self.first, self.second = Routed(kind()), Routed(kind())
        self.head = nn.Linear(9, 37)

    def forward(self, tokens):
        rows = self.second(self.first(self.embed(tokens).flatten(0, 1)))
        return self.head(rows.unflatten(0, tokens.shape))


@pytest.mark.ranks(4)
@KINDS
@pytest.mark.parametrize("saved", [LAYOUTS[0], LAYOUTS[4], LAYOUTS[5]], ids=str)
def test_any_layout_resumes_on_any_other_and_merges(kind, saved, tmp_path):
    def climb(options, seed=0):
        return Climb("data", seed, build=lambda: Mixture(kind), **options)

    first = climb(saved).train(2).save(tmp_path / "run")
    weights, moments = first.weights(), first.moments()
    expected = Climb(build=lambda: Mixture(kind)).train(3).model
    for options in LAYOUTS:
        run = climb(options, seed=1).load(tmp_path / "run")
        assert_same_state(run, weights, moments)
        assert_same_weights(run.train(3).model, expected, 5e-5)
    assert_identical(climb({"experts": 4, "weights": tmp_path / "run"}, 1).weights(), weights)

    def check_files():
        assert command("verify", tmp_path / "run")[0] == 0
        merged = load_file(merge(tmp_path / "run", tmp_path / "model.safetensors"))
        assert_identical({name: merged[name] for name in weights}, weights)

    on_rank_0(check_files)


@pytest.mark.ranks(4)
@KINDS
@pytest.mark.parametrize(
    "options", [{"experts": 2, "offload": "disk"}, {"experts": 4, "context": 2}], ids=str
)
def test_the_same_layout_goes_on_bit_for_bit(kind, options, tmp_path):
    def climb(seed):
        own = options | {"offload_dir": tmp_path / "swap", "precision": "bf16"}
        return Climb("data", seed, build=lambda: Mixture(kind), **own)

    unbroken = climb(0).train(2).save(tmp_path / "run").train(4)
    resumed = climb(1).load(tmp_path / "run").train(4)
    assert_same_state(resumed, unbroken.weights(), unbroken.moments())
    assert not torch.equal(resumed.weights()["head.weight"], climb(0).weights()["head.weight"])
