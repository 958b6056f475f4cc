"""Ranks that share each sample, against plain PyTorch."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from reference import Turn, adamw, assert_same_weights, rank, size
from staged import Staged, next_word, words
from test_stage_models import language_model
from torch import nn

import aliquot


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(
            nn.Conv3d(1, 4, 3, padding=1), nn.BatchNorm3d(4), nn.LeakyReLU(inplace=True)
        )
        self.bottom = nn.Sequential(
            nn.Conv3d(4, 6, 3, 2, 1),
            nn.GroupNorm(2, 6),
            nn.SiLU(),
            nn.Conv3d(6, 6, (5, 1, 5), padding=(4, 0, 4), dilation=2),
            nn.ConvTranspose3d(6, 4, 2, 2),
        )
        self.head = nn.Conv3d(8, 3, 1)

    def forward(self, x):
        skip = self.down(x)
        return self.head(torch.cat([self.bottom(skip), skip], 1))


def volumes(turn):
    """The longest dimension changes, and at the bottom it may have fewer slices than ranks."""
    return turn.numbers(2, 1, *[(4, 2, 2), (4, 6, 14), (2, 10, 4)][(turn.step + turn.index) % 3])


def dice_and_entropy(model, volume):
    labels = (volume[:, 0] > 0).long() + (volume[:, 0] > 1)
    logits = model(volume)
    found, wanted = logits.softmax(1), F.one_hot(labels, 3).movedim(-1, 1)
    dice = (found * wanted).sum((2, 3, 4)) / (found + wanted).sum((2, 3, 4))
    return F.cross_entropy(logits, labels) - dice.mean()


def two(_pipeline, _step):
    return 2


def text(family="llama", **sizes):
    return Staged(
        lambda: language_model(family, **sizes), next_word, words, adamw, two, 0.5, 2, 2e-5
    )


IMAGING = Staged(UNet, dice_and_entropy, volumes, count=two, steps=2)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"stage": 1, "transport": "c10d"},
        {"activations": "recompute", "tile_bytes": 1024},
        {"memory": "1GiB"},
    ],
    ids=str,
)
def test_a_volume_trains_as_on_one_rank(options):
    model, _, expected = IMAGING.check(context=size(), **options)
    assert aliquot.layout(model) == aliquot.Layout(0, 1, 0, 1, 0, 1, rank(), size(), 0, 1)
    torch.testing.assert_close(model.down[1].running_var, expected.down[1].running_var)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_a_sequence_trains_as_on_one_rank_and_nothing_is_gathered(family):
    model, *_ = text(family).check(context=3)
    assert aliquot.stats(model).gathering_operators == []


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "options",
    [
        {"stage": 2},
        {"shard_within": 2, "transport": "c10d"},
        {"tensor": 2},
        {"tensor": 2, "memory": "1GiB"},
        {"pipeline": 2},
        {"pipeline": 2, "schedule": "zero-bubble"},
        {"pipeline": 2, "schedule": "interleaved", "memory": "1GiB"},
        {"pipeline": 2, "schedule": "gpipe", "tile_bytes": 512},
    ],
    ids=str,
)
def test_it_combines_with_the_other_axes(options):
    text(num_key_value_heads=2).check(context=2, **options)


@pytest.mark.ranks(4)
def test_a_volume_passes_through_a_pipeline_in_parts():
    IMAGING.check(context=2, pipeline=2)


def padded(model, ids):
    mask = (torch.arange(ids.shape[1]) >= torch.tensor([[0], [2]])).long()
    return model(
        ids, attention_mask=mask, labels=ids.masked_fill(mask.roll(1, 1) * mask == 0, -100)
    ).loss


def packed(model, ids):
    places = (torch.arange(ids.shape[1]) % 3).expand_as(ids)
    return model(ids, position_ids=places, labels=ids, use_cache=False).loss


@pytest.mark.ranks(2)
@pytest.mark.parametrize("loss", [padded, packed])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_masks_and_windows_hold(loss, attention):
    def build():
        from transformers import MistralConfig, MistralForCausalLM

        sizes = {
            "hidden_size": 12,
            "intermediate_size": 20,
            "num_attention_heads": 3,
            "num_key_value_heads": 1,
        }
        config = MistralConfig(
            vocab_size=53,
            num_hidden_layers=2,
            sliding_window=3,
            attn_implementation=attention,
            **sizes,
        )
        return MistralForCausalLM(config)

    Staged(build, loss, words, count=two, steps=2).check(context=2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_dropout_and_checkpointing_draw_plain_pytorchs_numbers_in_an_unedited_loop(reentrant):
    def train(**options):
        torch.manual_seed(0)
        model = language_model("gpt2", resid_pdrop=0.2, attn_pdrop=0.2, embd_pdrop=0.2).train()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        if options:
            aliquot.prepare(model, optimizer, **options)
        torch.manual_seed(rank() if options else 0)
        for step in range(2):
            ids = words(Turn(0, step))
            model(ids, labels=ids).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
        return model

    assert_same_weights(train(context=2), train())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_is_as_near_as_without_sharing(precision):
    scenario = text()
    scenario.batches = lambda _pipeline, step: Staged.batches(scenario, 0, step)
    torch.testing.assert_close(
        scenario.weights(context=2, precision=precision),
        scenario.weights(precision=precision),
        atol=4e-3,
        rtol=0,
    )


@pytest.mark.ranks(2)
def test_a_rerun_gives_the_same_bits():
    torch.testing.assert_close(
        IMAGING.weights(context=2), IMAGING.weights(context=2), atol=0, rtol=0
    )


@pytest.mark.ranks(2)
def test_each_rank_keeps_its_part_and_a_gradient_is_sent_once():
    def measure(**options):
        scenario = Staged(lambda: nn.Sequential(*(nn.Linear(256, 256) for _ in range(3))))
        model, optimizer = scenario.prepared(
            stage=2, transport="c10d", tile_bytes="4KiB", unit_bytes=None, **options
        )
        model(Turn(0, 0).numbers(1, 64, 256)).square().mean().backward()
        optimizer.step()
        return aliquot.stats(model)

    alone, shared = measure(), measure(context=2)
    assert shared.bytes_sent < 1.02 * alone.bytes_sent


@pytest.mark.ranks(2)
def test_generation_gives_the_same_tokens():
    torch.manual_seed(0)
    model = language_model("llama").eval()
    ids = words(Turn(0, 0))
    expected = model.generate(ids, max_new_tokens=4, do_sample=False)
    aliquot.prepare(model, context=2)
    assert torch.equal(model.generate(ids, max_new_tokens=4, do_sample=False), expected)


@pytest.mark.ranks(2)
def test_one_rank_may_run_the_model_alone_inside_gathered():
    model, _ = IMAGING.prepared(context=2)
    x = volumes(Turn(0, 1))
    with aliquot.gathered(model), torch.no_grad():
        if rank() == 0:
            torch.testing.assert_close(model(x), IMAGING.fresh()[0](x))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("differs", ["inputs", "labels"])
def test_ranks_that_were_given_different_samples_are_refused(differs):
    model, _ = IMAGING.prepared(context=2)
    x = volumes(Turn(rank() if differs == "inputs" else 0, 1))
    with pytest.raises((aliquot.Error, RuntimeError), match=r"context-parallel ranks.*data_rank"):
        (model(x) - Turn(rank(), 0).numbers(14)).square().mean().backward()
    dist.barrier()


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"context": 2}, "context=2 does not divide 3 data-parallel ranks; use 1 or 3"),
        ({"context": 3, "tile_bytes": 0}, "leave tile_bytes unset"),
        ({"context": 3, "staleness": 1}, "same weights"),
    ],
)
def test_what_cannot_be_done_is_refused(options, error):
    with pytest.raises(aliquot.OptionError, match=error):
        IMAGING.prepared(**options)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("rows", [2, 3])
def test_the_samples_of_a_batch_are_each_split_and_no_row_travels(rows):
    def sent(rows, length):
        scenario = Staged(lambda: nn.Sequential(*(nn.Linear(16, 16) for _ in range(3))))
        model, _ = scenario.prepared(stage=1, transport="c10d", context=size())
        before = aliquot.stats(model).bytes_sent
        model(Turn(0, 0).numbers(rows, length, 16)).square().mean().item()
        return aliquot.stats(model).bytes_sent - before

    assert sent(rows, 601) == sent(1, 601) < 1024


@pytest.mark.ranks(2)
@pytest.mark.parametrize("differs", ["labels", "input", None])
def test_data_that_is_tiled_before_it_is_split_is_compared_too(differs):
    model, _ = Staged(lambda: nn.Conv1d(3, 3, 3, padding=1)).prepared(context=2, tile_bytes=512)

    def one_hot(name):
        labels = Turn(rank() if differs == name else 0, 0).tokens(1, 300) % 3
        return F.one_hot(labels, 3).float().mT

    def run():
        first = model(Turn(0, 0).numbers(1, 3, 300))
        ((first + model(one_hot("input"))) * one_hot("labels")).mean().backward()

    with pytest.raises(RuntimeError, match="data_rank") if differs else contextlib.nullcontext():
        run()
    assert aliquot.stats(model).divided_operators > 0
    dist.barrier()


@pytest.mark.ranks(2)
def test_one_rank_may_keep_the_result_of_an_evaluation():
    scenario = Staged(lambda: nn.Conv1d(1, 2, 3, padding=1))
    model, _ = scenario.prepared(context=2, memory="1GiB", tile_bytes="4KiB", example=None)
    kept = []
    for step in range(3):
        x = Turn(0, step).numbers(1, 1, 2**13) / 2
        with torch.no_grad():
            kept.append(model(x))
            torch.testing.assert_close(kept[-1].mean(), scenario.fresh()[0](x).mean())
        if rank() > 0:
            kept.clear()
