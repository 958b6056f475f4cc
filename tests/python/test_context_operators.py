"""Each rule that divides an operator, on tensors that context-parallel ranks share."""

import zlib
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from reference import size
from test_tile_operators import CASES, HEADS, KV, ROWS, UNDIVIDED, VOLUME, numbers
from tiling import AppliesToShared, check

DIMS = {
    "longest": lambda x: max(range(x.dim()), key=x.size),
    "first": lambda x: 0,
    "second": lambda x: min(1, x.dim() - 1),
    "last": lambda x: -1,
}


def check_shared(function, shapes, dim="longest", zigzag=False, tile_bytes=None, **options):
    kind = partial(AppliesToShared, dim=DIMS[dim], zigzag=zigzag)
    return check(function, shapes, tile_bytes, whole=None, kind=kind, context=size(), **options)


WAYS = [(dim, zigzag, tiles) for dim in DIMS for zigzag in (False, True) for tiles in (None, 4096)]


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", CASES)
def test_an_operator_gives_what_plain_pytorch_does(name):
    function, *shapes = CASES[name]
    check_shared(function, shapes, *WAYS[zlib.crc32(name.encode()) % len(WAYS)])


@pytest.mark.slow
@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", CASES)
def test_so_it_does_however_its_operands_are_split(name):
    function, *shapes = CASES[name]
    for way in WAYS:
        check_shared(function, shapes, *way)


def gathering(stats):
    """The test's own weights have gradients that are split, and those are gathered."""
    return [name for name in stats.gathering_operators if name.startswith("aten::")]


def attention(**options):
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)


def within(window, documents):
    places = torch.arange(HEADS[2])
    behind = places[:, None] - places
    return (behind >= 0) & (behind < window) & (places[:, None] // documents == places // documents)


ATTENTION = {
    "causal": (attention(is_causal=True), HEADS, KV, KV),
    "one head": (attention(is_causal=True), *[(1, 1, 37, 8)] * 3),
    "sliding window": (attention(attn_mask=within(5, 99)), HEADS, KV, KV),
    "packed": (attention(attn_mask=within(99, 11)), HEADS, KV, KV),
    "fewer queries": (attention(is_causal=True), (2, 4, 11, 8), KV, KV),
    "fewer keys": (attention(is_causal=True), HEADS, (2, 2, 11, 8), (2, 2, 11, 8)),
    "two queries": (attention(), (1, 2, 2, 1), (1, 2, 37, 1), (1, 2, 37, 1)),
    "fewer tokens than ranks": (attention(is_causal=True), *[(1, 1, 2, 1)] * 3),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ATTENTION)
@pytest.mark.parametrize("tile_bytes", [None, 2048])
def test_attention_passes_keys_round_and_gathers_nothing(name, tile_bytes):
    function, *shapes = ATTENTION[name]
    stats = check_shared(
        function, shapes, "longest", True, tile_bytes, dtype=torch.float32, tolerance=2e-5
    )
    assert gathering(stats) == []


LOCAL = {
    "norm and pooling": (lambda x: F.max_pool3d(F.instance_norm(x), 2), VOLUME),
    "softmax along the split": (lambda x: x.softmax(1), ROWS),
    "shifted loss": (lambda x: F.cross_entropy(x[:, :-1].flatten(0, 1), numbers(24, 72)), ROWS),
    "masked rows": (lambda x: x[numbers(3, 2, 37) > 0].sin(), ROWS),
    "argmax": (lambda x: x.round().argmax(1), ROWS),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", LOCAL)
def test_common_layers_gather_nothing(name):
    function, *shapes = LOCAL[name]
    assert gathering(check_shared(function, shapes, zigzag=True)) == []


@pytest.mark.ranks(3)
def test_an_operator_without_a_rule_gathers_and_is_named():
    stats = check_shared(UNDIVIDED["no rule"][0], [ROWS])
    assert any("cummax" in name for name in stats.gathering_operators)
    stats = check_shared(lambda x: x.cumsum(1).sum(0), [ROWS])
    assert "aten::cumsum" in stats.gathering_operators
