"""Unedited Transformers models are split by their own plans, or by the ones that are built in."""

import re

import pytest
import test_libraries
import torch
from reference import Turn, assert_identical, size
from test_tensor import SplitScenario

import aliquot

WIDTH, LAYERS = 24, 2
IDS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
COMMON = IDS | {
    "vocab_size": 53,
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 6,
}
ENCODER = COMMON | {"intermediate_size": 20}
DECODER = ENCODER | {"num_key_value_heads": 3, "head_dim": 4}
FAMILIES = {
    "GPT2LMHeadModel": COMMON,
    "LlamaForCausalLM": DECODER | {"tie_word_embeddings": True, "attention_dropout": 0.1},
    "BertForMaskedLM": ENCODER,
    "Qwen3ForCausalLM": DECODER,
    "Phi3ForCausalLM": DECODER,
    "Gemma2ForCausalLM": DECODER,
    "Olmo2ForCausalLM": DECODER,
    "GPTNeoXForCausalLM": ENCODER | {"rotary_pct": 0.5},
    "MixtralForCausalLM": DECODER | {"num_local_experts": 4},
}


def language_model(name, **changes):
    def build():
        import transformers

        kind = getattr(transformers, name)
        return kind(kind.config_class(**(FAMILIES[name] | changes)))

    def loss(model, turn):
        ids = turn.tokens(2, 7) % model.config.vocab_size
        mask = torch.ones_like(ids)
        mask[0, 7 - turn.step % 2 :] = 0
        return model(ids, attention_mask=mask, labels=ids.masked_fill(mask == 0, -100)).loss

    return SplitScenario(build, loss, steps=2, options={"unit_bytes": 4096})


@pytest.mark.ranks(2)
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", list(FAMILIES)[:3])
def test_the_best_known_models_gather_nothing(name, attention):
    scenario = language_model(name, attn_implementation=attention)
    model, _ = scenario.check()
    tokens = 2 * 7
    for training in (True, False):
        sent = aliquot.stats(model).bytes_sent
        scenario.loss(model.train(training), Turn(0, training)).backward()
        # Each way, two sums a layer and one for the vocabulary; and the loss's three numbers.
        numbers = tokens * (2 * (2 * LAYERS + 1) * WIDTH + 3)
        assert aliquot.stats(model).bytes_sent - sent == 4 * numbers


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", list(FAMILIES)[3:])
def test_other_families(name):
    language_model(name).check()


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "start", ["Mamba", "Albert", "T5", "Bart", "ViT", "CLIP", "Whisper", "Wav"]
)
def test_families_that_the_tables_cover_only_in_part(start):
    whole = test_libraries.family(next(n for n in test_libraries.FAMILIES if n.startswith(start)))
    SplitScenario(**vars(whole) | {"steps": 2}).check()


def gemma_4(with_vision=False):
    """Its two layers differ in their key/value heads, and in the size of a head."""
    import transformers

    text = DECODER | {"num_attention_heads": 4, "num_key_value_heads": 2, "attention_k_eq_v": True}
    text |= {"num_global_key_value_heads": 1, "global_head_dim": 8}
    text |= {"layer_types": ["sliding_attention", "full_attention"]}
    text |= {"vocab_size_per_layer_input": 53, "hidden_size_per_layer_input": 4}
    if not with_vision:
        return transformers.Gemma4ForCausalLM(transformers.Gemma4TextConfig(**text))
    vision = {"hidden_size": 16, "intermediate_size": 20, "num_hidden_layers": 1, "head_dim": 8}
    vision |= {"num_attention_heads": 2, "num_key_value_heads": 2, "position_embedding_size": 4}
    vision |= {"patch_size": 2, "pooling_kernel_size": 2}
    config = transformers.Gemma4Config(text_config=text, vision_config=vision, image_token_id=52)
    return transformers.Gemma4ForConditionalGeneration(config)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("with_vision", [False, True])
def test_heads_that_differ_by_layer(with_vision):
    def loss(model, turn):
        ids, image = turn.tokens(2, 7) % 52, {}
        if with_vision:
            ids[:, 1] = 52
            image["pixel_values"] = turn.tokens(2, 4, 12) % 8 / 8
            image["image_position_ids"] = torch.tensor([[[0, 0], [0, 1], [1, 0], [1, 1]]] * 2)
        return model(input_ids=ids, labels=ids, **image).loss

    scenario = SplitScenario(lambda: gemma_4(with_vision), loss, steps=2)
    model, _ = scenario.check()
    if not with_vision:
        # The second layer has one key/value head, so its k_proj stays whole.
        is_split = re.compile(r"embed_tokens\.|mlp|[qo]_proj|0\.self_attn\.[kv]_proj").search
        sizes = {name: each.numel() for name, each in model.named_parameters()}
        percent = 100 * sum(sizes[name] for name in filter(is_split, sizes)) // sum(sizes.values())
        assert f" {percent}% of the weights are split" in aliquot.stats(model).plan


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("GPT2LMHeadModel", {"num_attention_heads": 4}),
        ("GPT2LMHeadModel", {"num_attention_heads": 2}),
        ("LlamaForCausalLM", {"num_attention_heads": 4, "num_key_value_heads": 2}),
        ("Phi3ForCausalLM", {"num_key_value_heads": 2}),
    ],
    ids=["uneven heads", "too few heads", "too few groups", "too few fused groups"],
)
def test_sizes_that_do_not_divide(name, changes):
    scenario = language_model(name, vocab_size=11, **changes)
    model, _ = scenario.prepared()
    assert_identical(aliquot.full_state_dict(model), scenario.fresh()[0].state_dict())
    scenario.check()


@pytest.mark.ranks(2)
def test_a_rank_holds_its_share_of_the_weights():
    scenario = language_model("LlamaForCausalLM", num_key_value_heads=2, vocab_size=54)
    model, _ = scenario.prepared()
    whole = sum(parameter.nbytes for parameter in model.parameters())
    held = sum(kinds["weights"] for kinds in aliquot.stats(model).memory.values())
    assert held < 1.2 * whole / size()


@pytest.mark.ranks(2)
def test_the_users_plan_comes_first():
    scenario = language_model("LlamaForCausalLM")
    scenario.plan = {"lm_head": "whole", "*.0.mlp": "whole", "*.1.mlp.up_proj": "row"}
    scenario.check()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    scenario = language_model("GPT2LMHeadModel")
    plain = scenario.build

    def build():
        model = plain()
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    scenario.build = build
    scenario.check()


@pytest.mark.ranks(2)
def test_recomputing_changes_no_bit():
    scenario = language_model("GPT2LMHeadModel")
    kept, recomputed = (
        aliquot.full_state_dict(scenario.sharded(precision="bf16", activations=policy)[0])
        for policy in ("keep", "recompute")
    )
    assert_identical(kept, recomputed)


@pytest.mark.ranks(2)
def test_lora():
    scenario = language_model("LlamaForCausalLM")
    plain = scenario.build

    def build():
        import peft

        config = peft.LoraConfig(r=2, target_modules=["q_proj", "o_proj"], init_lora_weights=False)
        return peft.get_peft_model(plain(), config)

    scenario.build = build
    scenario.check()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "Qwen3ForCausalLM"])
def test_generate(name):
    scenario = language_model(name)
    models = scenario.fresh()[0].eval(), scenario.prepared()[0].eval()
    for options in ({}, {"num_beams": 2}, {"do_sample": True}):
        texts = []
        for model in models:
            torch.manual_seed(1)
            texts.append(model.generate(Turn(0, 0).tokens(2, 3), max_new_tokens=4, **options))
        assert torch.equal(*texts)
