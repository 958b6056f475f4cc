"""Whole models on tiles: drawn networks, the libraries' own, and with other options."""

import copy
import itertools
import random
import tempfile

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from reference import Scenario, Turn, assert_identical, rank
from torch import nn
from workloads import language_model

import aliquot


class DrawnNet(nn.Module):
    """An encoder and a decoder with skips and deep supervision, of drawn layers and sizes."""

    def __init__(self, draw):
        super().__init__()
        self.rank = draw.randint(1, 3)
        self.size = [draw.randint(*[(90, 200), (17, 28), (11, 13)][self.rank - 1])]
        self.size += [self.size[0] + draw.randint(-2, 3) for _ in range(self.rank - 1)]
        self.mode = draw.choice(["nearest", ["linear", "bilinear", "trilinear"][self.rank - 1]])
        widths = [2, *(draw.choice([2, 4]) for _ in range(2))]
        self.blocks = nn.ModuleList(self.block(draw, a, b) for a, b in itertools.pairwise(widths))
        width = widths[1]
        self.down = draw.choice(
            [
                self.layer("MaxPool", 2, ceil_mode=True),
                self.layer("AvgPool", 3, 2, 1),
                self.layer("Conv", width, width, 3, 2, 1),
            ]
        )
        self.up = self.layer("ConvTranspose", widths[2], 2, draw.randint(2, 3), 2)
        self.joined = self.block(draw, width + 2, 4)
        self.heads = nn.ModuleList(self.layer("Conv", each, 3, 1) for each in (4, widths[2]))

    def layer(self, kind, *arguments, **options):
        return getattr(nn, f"{kind}{self.rank}d")(*arguments, **options)

    def block(self, draw, inputs, outputs):
        dilation = draw.randint(1, 2)
        options = {"dilation": dilation, "padding": dilation, "groups": draw.randint(1, 2)}
        options["padding_mode"] = draw.choice(["zeros", "zeros", "reflect", "replicate"])
        norms = [self.layer(f"{kind}Norm", outputs, affine=True) for kind in ("Batch", "Instance")]
        return nn.Sequential(
            self.layer("Conv", inputs, outputs, 3, **options),
            draw.choice([*norms, nn.GroupNorm(2, outputs), nn.Identity()]),
            draw.choice([nn.ReLU(inplace=True), nn.LeakyReLU(inplace=True), nn.PReLU(), nn.GELU()]),
            draw.choice([nn.Identity(), nn.Dropout(0.2)]),
        )

    def forward(self, x):
        skip = self.blocks[0](x)
        low = self.blocks[1](self.down(skip))
        up = F.interpolate(self.up(low), self.size, mode=self.mode)
        fine = self.heads[0](self.joined(torch.cat([skip, up], 1)))
        return fine, F.interpolate(self.heads[1](low), self.size, mode=self.mode)


def dice_and_entropy(logits, labels):
    truth = F.one_hot(labels, logits.size(1)).movedim(-1, 1)
    chances, space = logits.softmax(1), tuple(range(2, logits.dim()))
    dice = 2 * (chances * truth).sum(space) / (chances + truth).sum(space)
    return F.cross_entropy(logits, labels, ignore_index=2) - dice.mean()


def segment(model, turn, samples=2):
    x = turn.numbers(samples, 2, *model.size).to(model.up.weight.dtype)
    labels = turn.tokens(samples, *model.size) % 3
    return sum(dice_and_entropy(logits, labels) for logits in model(x))


def gradients(scenario, **options):
    model, _ = scenario.prepared(**options) if options else scenario.fresh()
    scenario.loss(model, Turn(0, 0)).backward()
    names = dict(model.named_parameters())
    found = {
        name: aliquot.full_grad(model, name) if options else names[name].grad for name in names
    }
    assert not options or aliquot.stats(model).undivided_operators == 0
    assert not options or aliquot.stats(model).divided_operators > 0
    return found | dict(model.named_buffers())


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    "seed", [*range(1, 5), *(pytest.param(n, marks=pytest.mark.slow) for n in range(5, 60))]
)
def test_a_drawn_network_has_plain_pytorchs_gradients_and_the_same_bits_again(seed):
    draw = random.Random(seed)
    share, samples = draw.uniform(0.4, 1.4), draw.randint(1, 2)
    scenario = Scenario(
        lambda: DrawnNet(random.Random(seed)).double(),
        lambda model, turn: segment(model, turn, samples),
    )
    tile_bytes = int(share * 16 * samples * np.prod(scenario.fresh()[0].size))
    tiled = gradients(scenario, tile_bytes=tile_bytes)
    torch.testing.assert_close(tiled, gradients(scenario), atol=1e-10, rtol=1e-8)
    with tempfile.TemporaryDirectory() as folder:
        assert_identical(
            gradients(scenario, tile_bytes=tile_bytes, offload_dir=folder),
            gradients(scenario, tile_bytes=tile_bytes, offload_dir=folder),
        )


def monai_network(name):
    from monai.networks import nets

    return {
        "DynUNet": lambda: nets.DynUNet(
            3, 1, 3, [3] * 3, [1, 2, 2], [2, 2], filters=[2, 4, 4], deep_supervision=True
        ),
        "UNet": lambda: nets.UNet(3, 1, 3, (2, 4, 4), (2, 2), num_res_units=1),
        "SegResNet": lambda: nets.SegResNet(3, 8, 1, 3, blocks_down=(1, 1), blocks_up=(1,)),
    }[name]()


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    "name",
    ["DynUNet", *(pytest.param(each, marks=pytest.mark.slow) for each in ("UNet", "SegResNet"))],
)
def test_monais_networks_and_losses_are_divided_throughout(name):
    losses = pytest.importorskip("monai.losses")

    def loss(model, turn):
        labels, logits = turn.tokens(1, 1, 12, 16, 8) % 3, model(turn.numbers(1, 1, 12, 16, 8))
        return sum(
            kind(to_onehot_y=True, softmax=True)(each, labels)
            for each in (logits.unbind(1) if logits.dim() == 6 else [logits])
            for kind in (losses.DiceCELoss, losses.GeneralizedDiceLoss)
        )

    scenario = Scenario(lambda: monai_network(name), loss)
    tiled = gradients(scenario, tile_bytes=10_000)
    torch.testing.assert_close(tiled, gradients(scenario), atol=1e-4, rtol=1e-3)


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("Llama", {"tie_word_embeddings": True}),
        ("Gemma2", {"sliding_window": 16, "head_dim": 8, "attn_implementation": "eager"}),
        ("Qwen3", {"head_dim": 8}),
        ("Mixtral", {"num_local_experts": 3}),
    ],
)
def test_language_models_are_divided_throughout(family, options):
    import transformers

    def build():
        sizes = {"hidden_size": 16, "intermediate_size": 40, "num_hidden_layers": 1}
        heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
        config = getattr(transformers, f"{family}Config")(
            vocab_size=200, **sizes, **heads, **options
        )
        model = getattr(transformers, f"{family}ForCausalLM")(config)
        if family == "Qwen3":
            model.gradient_checkpointing_enable()
        return model

    def loss(model, turn):
        ids, mask = turn.tokens(2, 70), torch.ones(2, 70)
        mask[0, 50:] = family == "Llama"
        labels = ids.masked_fill(mask == 0, -100)
        return model(ids, attention_mask=mask, labels=labels, use_cache=False).loss

    tiled = gradients(Scenario(build, loss), tile_bytes=6000)
    torch.testing.assert_close(tiled, gradients(Scenario(build, loss)), atol=1e-6, rtol=1e-4)


def tied_model(words=700):
    model = language_model(16, 1, words)
    model[-1].weight = model[0].weight
    return model


def predict(model, turn):
    torch.manual_seed(turn.rank)
    ids = turn.tokens(2, 24)
    return F.cross_entropy(model(ids).flatten(0, 1).float() / 4, ids.flatten())


TEXT = Scenario(tied_model, predict, steps=2, tolerance=2e-5, options={"tile_bytes": 6000})


@pytest.mark.ranks(2)
def test_tiles_combine_with_zero(stage, transport):
    model, _ = TEXT.check(stage=stage, transport=transport)
    assert aliquot.stats(model).divided_operators > 0


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("option", ["offload", "update_in_backward", "accumulation"])
def test_a_weight_larger_than_a_tile_is_never_whole(option):
    scenario = copy.copy(TEXT)
    scenario.build = lambda: tied_model(2100)
    scenario.options = {"tile_bytes": 24000, "update_in_backward": option == "update_in_backward"}
    scenario.passes = lambda rank, step: 1 + (option == "accumulation")
    with tempfile.TemporaryDirectory() as folder:
        model, _ = scenario.check(
            offload="disk", offload_dir=folder, stage=1 + 2 * (option != "accumulation")
        )
        assert 0 < aliquot.stats(model).peak_gathered_bytes < model[0].weight.nbytes
        assert not aliquot._engine.is_tiled(model[0].weight.detach().clone())
        with aliquot.gathered(model):
            assert model[0].weight.detach().numpy().shape == (2100, 16)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("precision", ["bf16", "fp16", "autocast"])
def test_tiles_combine_with_half_precision(precision):
    def loss(model, turn):
        with torch.autocast("cpu", enabled=precision == "autocast"):
            return predict(model, turn) / 16

    scenario = Scenario(tied_model, loss, steps=2)
    options = {} if precision == "autocast" else {"precision": precision}
    start = scenario.fresh()[0].state_dict()
    whole, tiled = (
        aliquot.full_state_dict(scenario.sharded(tile_bytes=size, **options)[0])
        for size in (0, 3000)
    )
    apart, moved = (
        sum((whole[k] - each[k]).square().sum() for k in start) for each in (tiled, start)
    )
    assert 0 < apart < 1e-3 * moved


@pytest.mark.ranks(1)
def test_one_large_batch_reads_each_offloaded_weight_once_a_pass():
    def tower():
        return nn.Sequential(*(nn.Sequential(nn.Linear(96, 96), nn.GELU()) for _ in range(8)))

    def read_by(rows, **options):
        with tempfile.TemporaryDirectory() as folder:
            model, _ = Scenario(tower).prepared(offload="disk", offload_dir=folder, **options)
            before = aliquot.stats(model).disk_bytes_read
            model(torch.randn(rows, 96)).square().mean().backward()
            return aliquot.stats(model).disk_bytes_read - before, aliquot.stats(model)

    tiled, stats = read_by(600, tile_bytes=200_000, unit_bytes=40_000)
    assert stats.divided_operators > 0
    assert tiled <= read_by(8, unit_bytes=40_000)[0]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("option", ["pipeline", "tensor"])
def test_tiles_exclude_model_parallelism(option):
    with pytest.raises(aliquot.OptionError, match=f"tile_bytes.*{option}"):
        TEXT.prepared(example=(predict, Turn(rank(), 0)), **{option: 2})
