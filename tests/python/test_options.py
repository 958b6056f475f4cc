"""What prepare refuses, and how it says so."""

import copy
import math
import runpy

import pytest
import torch
from processes import ROOT
from reference import assert_identical, linears, mlp, rank, sgd
from torch import nn

import aliquot


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stgae": 3}, "no option 'stgae'; the nearest is 'stage'"),
        ({"max_norm": 1}, "the nearest is 'max_grad_norm'"),
        ({"stage": 4}, "stage=4 .* the nearest is 3"),
        ({"stage": -1}, "stage=-1 .* the nearest is 0"),
        ({"stage": "3"}, "stage='3' is a str"),
        ({"stage": True}, "stage=True is a bool"),
        ({"stage": 2.5}, r"stage=2\.5 is not a whole number"),
        ({"precision": "bfloat16"}, 'the nearest is "bf16"'),
        ({"precision": "float16"}, 'the nearest is "fp16"'),
        ({"precision": "FP32"}, 'the nearest is "fp32"'),
        ({"precision": 16}, "precision=16 is a int"),
        ({"transport": "c10"}, 'transport="c10" .* the nearest is "c10d"'),
        ({"max_grad_norm": 0}, "max_grad_norm=0 is not above 0"),
        ({"max_grad_norm": math.nan}, "max_grad_norm=nan"),
        ({"unit_bytes": 0}, "unit_bytes=0"),
        ({"unit_bytes": "lots"}, 'unit_bytes="lots" is not a size'),
        ({"timeout": -1}, "timeout=-1"),
        ({"pipeline": 2}, "pipeline=2 needs example"),
        ({"offload": "disk"}, 'offload="disk" needs offload_dir'),
        ({"offload_optimizer": "disc"}, 'offload_optimizer="disc" is not one of'),
        ({"activations": "swap"}, 'activations="swap" needs offload_dir: a CPU'),
        ({"activations": "recomputed"}, 'the nearest is "recompute"'),
        ({"memory": 0}, "memory=0 is not above 0"),
        ({"shard_within": "node"}, 'shard_within="node" is not .*"host"'),
        ({"shard_within": 0}, "shard_within=0 is not"),
        ({"shard_within": True}, "shard_within=True is a bool"),
        ({"compress": True}, 'compress=True is a bool; it must be "weights"'),
        ({"compress": "gradient"}, 'the nearest is "gradients"'),
        ({"compress": "both", "stage": 2}, 'with stage=2: .*; use compress="gradients"'),
        ({"host_copy": True, "stage": 1}, "stage=1: every rank has all the weights"),
        ({"average_every": 0}, "average_every=0 is not"),
        ({"staleness": 2, "tensor": 2}, "staleness=2 cannot be used with tensor=2"),
        ({"staleness": -1}, "staleness=-1 is not"),
        ({"staleness": 1, "stage": 1}, "stage=1: .*; leave stage unset"),
        ({"staleness": 1, "precision": "fp16"}, 'staleness=1 cannot be used with precision="fp16"'),
    ],
)
def test_a_bad_option_is_named_with_the_nearest_good_one(options, message):
    with pytest.raises(ValueError, match=message):
        aliquot.prepare(mlp(), **options)


def test_the_docs_matrix_and_the_stub_are_up_to_date():
    for path, text in runpy.run_path(str(ROOT / "tools" / "generate.py"))["generated"]().items():
        assert path.read_text() == text, f"{path.name} is stale; run `make generate`"


@pytest.mark.ranks(1)
def test_options_in_other_spellings_and_at_their_defaults():
    model, _ = aliquot.prepare(
        mlp(), precision=torch.bfloat16, keep_fp32="2", unit_bytes=5e3, offload=None, pipeline=1
    )
    assert (model[0].bias.dtype, model[2].bias.dtype) == (torch.bfloat16, torch.float32)


def aliased():
    model = linears("ab")
    model["b"].weight = nn.Parameter(model["a"].weight.t())
    return model, None


def twice_optimized():
    model = mlp()
    return model, [sgd(model), sgd(model)]


def already_prepared():
    model, _ = aliquot.prepare(mlp())
    return nn.Sequential(model), None


REFUSED = {
    "must be a torch.nn.Module": lambda: ("model", None),
    "must be a torch.optim.Optimizer": lambda: (mlp(), "adam"),
    "no tensor that is a parameter of the model": lambda: (mlp(), sgd(mlp())),
    "on the meta device": lambda: (mlp().to("meta"), None),
    "is lazy": lambda: (nn.LazyLinear(3), None),
    "inference_mode": lambda: (torch.inference_mode()(mlp)(), None),
    "'a.weight' and 'b.weight' are two objects that share memory": aliased,
    "more than once": twice_optimized,
    "already belongs to a prepared model": already_prepared,
    "wrapped in DataParallel": lambda: (
        nn.DataParallel(mlp()),
        None,
    ),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("message", REFUSED)
def test_a_model_that_cannot_be_sharded_is_refused(message):
    with pytest.raises(aliquot.OptionError, match=message):
        aliquot.prepare(*REFUSED[message]())


@pytest.mark.ranks(1)
def test_keep_fp32_must_name_something():
    with pytest.raises(aliquot.OptionError, match=r'"haed", .* the nearest is "head"'):
        aliquot.prepare(linears(["body", "head"]), keep_fp32=["haed"])


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("difference", "message"),
    [
        ("stage", "on rank 0 stage=3, but on rank 2 stage=1"),
        ("shape", r"'1\.weight' is Float\[3, 2\] on cpu, but on rank 2 .* Float\[4, 2\]"),
        ("frozen", r"but on rank 2 frozen parameter '0\.bias'"),
        ("optimizer", "the optimizer is SGD, but on rank 2 the optimizer is Adam"),
    ],
)
def test_ranks_that_differ_are_told_the_first_difference(difference, message):
    def differs(what):
        return rank() == 2 and difference == what

    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3 + differs("shape")))
    model[0].bias.requires_grad_(not differs("frozen"))
    optimizer = (torch.optim.Adam if differs("optimizer") else torch.optim.SGD)(model.parameters())
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(aliquot.Error, match=message):
        aliquot.prepare(model, optimizer, stage=1 if differs("stage") else 3, precision="bf16")
    assert_identical(model.state_dict(), before)


def test_calls_on_a_model_that_was_not_prepared():
    with pytest.raises(aliquot.Error, match=r"has not been through aliquot\.prepare"):
        aliquot.full_state_dict(mlp())
    with pytest.raises(aliquot.Error, match=r"passed to aliquot\.prepare"):
        aliquot.Lamb(mlp().parameters()).step()


@pytest.mark.ranks(2)
def test_a_model_without_parameters():
    model, _ = aliquot.prepare(nn.BatchNorm1d(3, affine=False))
    assert_identical(aliquot.full_state_dict(model), model.state_dict())
