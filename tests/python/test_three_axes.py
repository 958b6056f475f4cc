"""Data, pipeline and tensor parallelism at once."""

import pytest
import torch
from reference import adamw, rank
from staged import Staged, next_word, words
from test_stage_models import language_model

import aliquot


@pytest.mark.ranks(8)
def test_two_by_two_by_two():
    scenario = Staged(lambda: language_model("gpt2"), next_word, words, adamw, clip=0.5, steps=2)
    model, *_ = scenario.check(
        pipeline=2, tensor=2, stage=3, schedule="zero-bubble", unit_bytes=4096, timeout=120
    )
    assert aliquot.layout(model) == aliquot.Layout(
        rank() // 2 % 2, 2, rank() // 4, 2, rank() % 2, 2, 0, 1, 0, 1
    )


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "options",
    [
        {"schedule": "gpipe"},
        {"schedule": "interleaved", "transport": "c10d"},
        {"memory": "2GiB"},
        {"cuts": "model.layers.1.mlp.down_proj"},
        {"cuts": "model.layers.2.self_attn.o_proj"},
    ],
    ids=str,
)
def test_a_pipeline_of_split_layers(options):
    scenario = Staged(
        lambda: language_model("llama", num_key_value_heads=2), next_word, words, steps=2
    )
    scenario.check(pipeline=2, tensor=2, **options)


@pytest.mark.ranks(4)
def test_delayed_weights_are_the_same_with_split_layers():
    scenario = Staged(lambda: language_model("gpt2"), next_word, words, steps=2)
    scenario.batches = lambda _pipeline, step: Staged.batches(scenario, 0, step)
    options = {"pipeline": 2, "schedule": "pipedream", "cuts": "transformer.h.2"}
    torch.testing.assert_close(scenario.weights(tensor=2, **options), scenario.weights(**options))
