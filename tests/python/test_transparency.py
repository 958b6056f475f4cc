"""The main table: ordinary models end with plain PyTorch's weights."""

from dataclasses import dataclass

import pytest
import torch
from reference import Scenario, adamw, assert_identical, linears, mlp, rank, size
from torch import nn
from torch.nn import functional as F

import aliquot


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(12)
        self.embed = nn.Embedding(37, 12)
        self.layer = nn.TransformerEncoderLayer(12, 3, 20, dropout=0, batch_first=True)
        self.head = nn.Linear(12, 37, bias=False)
        self.head.weight = self.embed.weight

    def hidden(self, tokens):
        return self.norm(self.layer(self.embed(tokens)))

    def forward(self, tokens):
        return self.head(self.hidden(tokens))


def next_token(model, turn):
    tokens = turn.tokens(2, 7)
    return F.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:])


def fused_head(model, turn):
    tokens = turn.tokens(2, 7)
    logits = torch.einsum("btd,vd->bvt", model.hidden(tokens), model.head.weight)
    return F.cross_entropy(logits, tokens)


class Volumes(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv3d(2, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.PReLU())
        self.down = nn.Conv3d(4, 6, 2, stride=2)
        self.up = nn.ConvTranspose3d(6, 4, 2, stride=2)
        self.last = nn.Conv3d(8, 1, 1)

    def forward(self, x):
        skip = self.first(x)
        return self.last(torch.cat([skip, self.up(self.down(skip).relu())], 1))


def segmentation(model, turn):
    return model(turn.numbers(1, 2, 4, 4, 4)).square().mean()


class Odd(nn.Module):
    """A scalar, an empty tensor, a transposed one, a strided one, and two views of one storage."""

    def __init__(self):
        super().__init__()
        flat = torch.randn(18)
        self.scalar = nn.Parameter(torch.tensor(0.7))
        self.empty = nn.Parameter(torch.empty(0, 9))
        self.turned = nn.Parameter(torch.randn(9, 9).t() / 3)
        self.strided = nn.Parameter(torch.randn(9, 4)[:, ::2])
        self.left, self.right = nn.Parameter(flat[:9]), nn.Parameter(flat[9:])
        self.codes = nn.Parameter(torch.arange(9), requires_grad=False)

    def forward(self, x):
        x = torch.cat([x, self.empty]) @ self.turned * self.left + self.right + self.codes / 9
        return x.tanh() @ self.strided * self.scalar


def computed():
    parametrize = nn.utils.parametrizations
    return nn.Sequential(
        parametrize.weight_norm(nn.Linear(9, 9)), nn.Tanh(), parametrize.orthogonal(nn.Linear(9, 2))
    )


class Hidden:
    __slots__ = ("value",)


@dataclass
class Wrapped:
    hidden: Hidden


class Secretive(nn.Linear):
    def forward(self, x):
        result = Hidden()
        result.value = {"none": None, "inner": [super().forward(x)]}
        return Wrapped(result)


class Stash(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.x, context.turned = x, weight.t()
        return x @ context.turned

    @staticmethod
    def backward(context, gradient):
        return gradient @ context.turned.t(), gradient.t() @ context.x


def stashing(model, turn):
    return Stash.apply(model["a"](turn.numbers(6, 9)), model["b"].weight).square().mean()


def in_double(model, turn):
    return model(turn.numbers(6, 9).double()).square().mean()


def spectral(model, turn):
    return model(turn.numbers(6, 9).to(torch.complex64)).abs().square().mean()


SCENARIOS = {
    "sgd": Scenario(),
    "adamw": Scenario(optimizer=adamw),
    "accumulate_and_clip": Scenario(passes=lambda rank, step: 3, clip=0.2),
    "tied": Scenario(Decoder, next_token, adamw, passes=lambda rank, step: 2, clip=0.5),
    "fused_head": Scenario(Decoder, fused_head),
    "volumes": Scenario(Volumes, segmentation),
    "channels_last": Scenario(
        lambda: Volumes().to(memory_format=torch.channels_last_3d), segmentation
    ),
    "odd_parameters": Scenario(Odd),
    "computed_weights": Scenario(computed),
    "recurrent": Scenario(
        lambda: nn.LSTM(9, 5, 2), lambda m, turn: m(turn.numbers(4, 2, 9))[0].square().sum()
    ),
    "opaque_output": Scenario(
        lambda: Secretive(9, 3),
        lambda m, turn: m(turn.numbers(6, 9)).hidden.value["inner"][0].std(),
    ),
    "stashed_view": Scenario(lambda: linears("ab"), stashing),
    "many_buckets": Scenario(
        lambda: nn.Sequential(nn.Linear(9, 211), nn.Tanh(), nn.Linear(211, 307), nn.Linear(307, 2)),
        passes=lambda rank, step: 2,
        clip=1.0,
    ),
    "default_units": Scenario(Decoder, next_token, options={"unit_bytes": None}),
    "one_unit": Scenario(Decoder, next_token, options={"unit_bytes": "1GiB"}),
    "double": Scenario(lambda: mlp().double(), in_double, adamw, clip=0.2, tolerance=1e-12),
    "complex": Scenario(lambda: nn.Linear(9, 3, dtype=torch.complex64), spectral, adamw, clip=0.2),
}


@pytest.mark.ranks(1, 2, 3)
@pytest.mark.parametrize("name", SCENARIOS)
def test_weights_are_plain_pytorchs(name, stage, transport):
    SCENARIOS[name].check(stage=stage, transport=transport)


@pytest.mark.ranks(2, ALIQUOT_KERNELS="aten")
@pytest.mark.parametrize("name", ["sgd", "tied", "many_buckets"])
def test_the_path_for_devices_without_kernels(name, stage):
    SCENARIOS[name].check(stage=stage, transport="c10d")


@pytest.mark.ranks(3)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_reruns_and_transports_are_bit_identical(stage, precision):
    scenario = SCENARIOS["tied"]
    first, *others = (
        aliquot.full_state_dict(
            scenario.sharded(stage=stage, precision=precision, transport=transport)[0]
        )
        for transport in ("auto", "auto", "c10d", "c10d")
    )
    for other in others:
        assert_identical(first, other)


@pytest.mark.ranks(2)
def test_the_thread_count_does_not_change_the_update():
    def trained(threads):
        def loss(model, turn):
            return (model.weight * turn.numbers(700, 500)).sum()

        torch.set_num_threads(threads)
        try:
            scenario = Scenario(lambda: nn.Linear(500, 700), loss, adamw, clip=1.0)
            return aliquot.full_state_dict(scenario.sharded(unit_bytes="4MiB")[0])
        finally:
            torch.set_num_threads(1)

    assert_identical(trained(1), trained(3))


@pytest.mark.ranks(3)
def test_every_rank_starts_from_rank_0(stage, transport):
    def build(seed):
        torch.manual_seed(seed)
        model = Decoder()
        model.register_buffer("noise", torch.randn(5))
        return model

    model, _ = aliquot.prepare(build(rank()), stage=stage, transport=transport, unit_bytes=400)
    assert torch.equal(model.noise, build(0).noise)
    assert_identical(aliquot.full_state_dict(model), build(0).state_dict())


@pytest.mark.ranks(2)
def test_the_model_and_optimizer_stay_what_they_were(stage):
    model = Decoder()
    optimizer = adamw(model)
    before = [(name, id(p), p.shape) for name, p in model.named_parameters()]
    assert aliquot.prepare(model, optimizer, stage=stage) == (model, optimizer)
    assert type(model) is Decoder
    assert isinstance(optimizer, torch.optim.AdamW)
    assert [(name, id(p), p.shape) for name, p in model.named_parameters()] == before
    assert aliquot.layout(model) == aliquot.Layout(rank(), size(), 0, 1, 0, 1)
    weights = aliquot.full_state_dict(model)
    assert weights["head.weight"] is weights["embed.weight"]
    Decoder().load_state_dict(weights)
