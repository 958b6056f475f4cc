"""Unedited models of Transformers, PEFT and MONAI match plain PyTorch."""

import tempfile

import pytest
import torch
from reference import Scenario, Turn, adamw, assert_identical, assert_same_weights, rank, sgd

import aliquot

SMALL = {
    "vocab_size": 37,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
DECODER = SMALL | {"num_key_value_heads": 1, "head_dim": 8}
IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
TWO_STACKS = (
    IDS
    | {"vocab_size": 37, "d_model": 16}
    | {
        f"{side}_{name}": value
        for side in ("encoder", "decoder")
        for name, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
    }
)


def text(turn):
    return {"input_ids": turn.tokens(2, 7), "labels": turn.tokens(2, 7)}


def few_tokens(turn):
    """So few that the ranks use different experts."""
    return {"input_ids": turn.tokens(1, 2), "labels": turn.tokens(1, 2)}


def pictures(turn):
    return {"pixel_values": turn.numbers(3, 3, 16, 16), "labels": turn.tokens(3) % 2}


def spectrograms(turn):
    return {"input_features": turn.numbers(2, 8, 12), "labels": turn.tokens(2, 5)}


def waves(turn):
    return {"input_values": turn.numbers(2, 200), "labels": turn.tokens(2, 3)}


def captioned(turn):
    return {
        "input_ids": turn.tokens(3, 5),
        "pixel_values": turn.numbers(3, 3, 16, 16),
        "return_loss": True,
    }


VISION = SMALL | {"image_size": 16, "patch_size": 8}
FAMILIES = {
    "GPT2LMHeadModel": (text, IDS | {"vocab_size": 37, "n_embd": 16, "n_layer": 2, "n_head": 2}),
    "LlamaForCausalLM": (text, DECODER | {"tie_word_embeddings": True}),
    "Gemma2ForCausalLM": (text, DECODER),
    "MambaForCausalLM": (text, {"vocab_size": 37, "hidden_size": 16, "num_hidden_layers": 1}),
    "MixtralForCausalLM": (few_tokens, DECODER | {"num_local_experts": 6}),
    "SwitchTransformersForConditionalGeneration": (
        few_tokens,
        IDS
        | {"vocab_size": 37, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_heads": 2}
        | {"num_layers": 2, "num_decoder_layers": 2, "num_experts": 4}
        | {"num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1},
    ),
    "BertForMaskedLM": (text, SMALL),
    "AlbertForMaskedLM": (text, SMALL | {"embedding_size": 8}),
    "T5ForConditionalGeneration": (
        text,
        IDS
        | {"vocab_size": 37, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2},
    ),
    "BartForConditionalGeneration": (text, TWO_STACKS),
    "ViTForImageClassification": (pictures, VISION),
    "ResNetForImageClassification": (
        pictures,
        {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 1], "layer_type": "basic"},
    ),
    "CLIPModel": (
        captioned,
        {"text_config": SMALL | IDS, "vision_config": VISION, "projection_dim": 8},
    ),
    "WhisperForConditionalGeneration": (
        spectrograms,
        TWO_STACKS | {"num_mel_bins": 8, "max_source_positions": 6, "max_target_positions": 16},
    ),
    "Wav2Vec2ForCTC": (
        waves,
        SMALL
        | {"conv_dim": [8, 8], "conv_stride": [5, 2], "conv_kernel": [10, 3]}
        | {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
        | {"mask_time_prob": 0.0, "ctc_loss_reduction": "mean"},
    ),
}


def transformer(name):
    import transformers

    kind = getattr(transformers, name)
    return kind(kind.config_class(**FAMILIES[name][1]))


def loss_on(inputs):
    def loss(model, turn):
        # Dropout and LayerDrop stay on, and draw what that rank would in the plain run.
        torch.manual_seed(turn.generator().initial_seed())
        return model(**inputs(turn)).loss

    return loss


def family(name, **settings):
    defaults = {"clip": 1.0, "steps": 3, "tolerance": 2e-5, "options": {"unit_bytes": 2000}}
    return Scenario(lambda: transformer(name), loss_on(FAMILIES[name][0]), **(defaults | settings))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", FAMILIES)
@pytest.mark.parametrize(("stage", "transport"), [(1, "auto"), (3, "auto"), (3, "c10d")])
def test_transformers_families(name, stage, transport):
    family(name).check(stage=stage, transport=transport)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", FAMILIES)
def test_they_run_in_bf16_with_their_usual_inputs(name):
    scenario = family(name)
    plain, _ = scenario.fresh()
    # This one's routers cast themselves to fp32.
    kept = ["*.router"] if name.startswith("Switch") else []
    model, _ = scenario.prepared(precision="bf16", keep_fp32=kept)
    loss = scenario.loss(model, Turn(0, 0))
    loss.backward()
    assert loss.item() == pytest.approx(scenario.loss(plain, Turn(0, 0)).item(), rel=0.1)
    assert 0 < aliquot.grad_norm(model) < 1e4


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_lora_with_gradient_checkpointing(reentrant, stage, transport):
    def build():
        import peft

        base = transformer("LlamaForCausalLM")
        base.gradient_checkpointing_enable({"use_reentrant": reentrant})
        base.enable_input_require_grads()
        settings = peft.LoraConfig(
            r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False
        )
        return peft.get_peft_model(base, settings).train()

    scenario = Scenario(build, loss_on(text), adamw, steps=3)
    model, _ = scenario.check(stage=stage, transport=transport)
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    start, end = scenario.fresh()[0].state_dict(), aliquot.full_state_dict(model)
    assert_identical({name: end[name] for name in frozen}, {name: start[name] for name in frozen})


@pytest.mark.skipif(not hasattr(torch.jit, "interface"), reason="MONAI needs TorchScript to import")
@pytest.mark.ranks(2)
def test_monai_unet(stage, transport):
    def build():
        from monai.networks.nets import UNet

        return UNet(3, 1, 2, channels=(2, 4, 8), strides=(2, 2), num_res_units=1)

    def loss(model, turn):
        labels = (turn.numbers(1, 8, 8, 8) > 0).long()
        return torch.nn.functional.cross_entropy(model(turn.numbers(1, 1, 8, 8, 8)), labels)

    Scenario(build, loss, sgd, steps=3, tolerance=2e-5).check(stage=stage, transport=transport)


@pytest.mark.ranks(2)
def test_generate_to_different_lengths(transport):
    def generate(model):
        length = 2 + 5 * rank()
        prompt = Turn(0, 0).tokens(1, 3)
        return model.eval().generate(prompt, min_new_tokens=length, max_new_tokens=length)

    scenario = family("GPT2LMHeadModel")
    model, _ = scenario.sharded(transport=transport)
    assert torch.equal(generate(model), generate(scenario.plain()[0]))


@pytest.mark.ranks(2)
def test_save_pretrained_writes_the_weights(stage, transport):
    model, _ = family("LlamaForCausalLM").sharded(stage=stage, transport=transport)
    weights = aliquot.full_state_dict(model)
    with tempfile.TemporaryDirectory() as folder:
        if rank() == 0:
            model.save_pretrained(folder)
            assert_identical(type(model).from_pretrained(folder).state_dict(), weights)
    assert_same_weights(model, family("LlamaForCausalLM").plain()[0], 2e-5)
