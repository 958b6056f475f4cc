"""Plans for LoRA, quantised bases and reference models. test_forecasts.py sets them beside runs."""

import json

import pytest
import quantising
import torch
import transformers
from forecasts import lora, next_word
from saved import command

import aliquot

WIDTH, HIDDEN, VOCABULARY = 256, 512, 1024
MATRICES = 4 * WIDTH * WIDTH + 3 * WIDTH * HIDDEN
OTHERS = 2 * VOCABULARY * WIDTH + 3 * WIDTH
# Of rank 8, on q_proj and v_proj.
ADAPTERS = 2 * 8 * 2 * WIDTH
SMALL = {"device": "cpu", "sequence": 32}


def config(**more):
    sizes = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "vocab_size": VOCABULARY}
    return transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=4, **more)


@pytest.mark.parametrize(
    ("options", "matrix_bytes", "adapter_bytes"),
    [
        ({}, 2, 16),
        ({"half_adapters": True}, 2, 14),
        ({"load_in_4bit": True}, 1 / 2 + 4 / 64, 16),
        ({"load_in_4bit": True, "use_bnb_nested_quant": True}, 1 / 2 + 1 / 64, 16),
        ({"load_in_8bit": True}, 1 + 4 / WIDTH, 16),
    ],
)
def test_only_adapters_have_more_than_their_weights(options, matrix_bytes, adapter_bytes):
    plan = aliquot.plan(config(), lora_r=8, **options, **SMALL)
    assert plan.parameters == MATRICES + OTHERS + ADAPTERS
    assert plan.trained_parameters == ADAPTERS
    assert plan.quantised_parameters == (MATRICES if matrix_bytes < 2 else 0)
    expected = matrix_bytes * MATRICES + 2 * OTHERS + adapter_bytes * ADAPTERS
    assert plan.model_state_bytes[0] == pytest.approx(expected, rel=0.002)


def test_flags_a_quantised_configuration_and_a_function_agree(tmp_path):
    base = lora(1, bits=4)[0].get_base_model()
    base.config.save_pretrained(tmp_path / "quantised")
    del base.config.quantization_config
    base.config.save_pretrained(tmp_path / "plain")
    expected = aliquot.plan(lambda: lora(1, bits=4), ranks=2)
    assert "does not divide a quantised layer's work" in str(expected)
    assert {(each.pipeline, each.tensor) for each in expected.layouts} == {(1, 1), (2, 1)}
    flags = ["--lora_r", 16, "--lora-target-modules", "all-linear", "--sequence", 256, "--ranks", 2]
    for folder, more in [
        ("quantised", []),
        ("plain", ["--load-in-4bit", "--use_bnb_nested_quant"]),
    ]:
        code, out, err = command("plan", tmp_path / folder, *flags, *more, "--json")
        assert code == 0, err
        assert json.loads(out)["layouts"] == json.loads(expected.json)["layouts"]


def test_a_4_bit_layer_takes_the_time_and_the_memory_of_its_whole_weight():
    def planned(layer):
        def build():
            frozen = layer(4096, 4096, bias=False).requires_grad_(False)
            model = torch.nn.Sequential(frozen, torch.nn.Linear(4096, 1))
            return model, (lambda model, x: model(x).sum(), torch.ones(64, 4096).bfloat16())

        return aliquot.plan(build, device="cpu", flops="1G").layouts[0]

    plain, quantised = planned(torch.nn.Linear), planned(quantising.four_bits)
    assert quantised.seconds == pytest.approx(plain.seconds, rel=0.02)
    more = quantised.peak.by_kind["activations"] - plain.peak.by_kind["activations"]
    assert more == pytest.approx((2 + 4 / 64) * 4096 * 4096, rel=0.01)


@pytest.mark.parametrize("kind", quantising.KINDS)
def test_a_quantised_model_that_was_there_before_is_as_it_was(kind):
    model, batch = quantising.network(kind), torch.randn(4, 9)
    before = model(batch)
    plan = aliquot.plan(lambda: (model, (lambda model, x: model(x).sum(), batch)), precision="fp32")
    assert plan.quantised_parameters == 2 * 128 * 256
    assert plan.parameters == sum(each.numel() for each in quantising.Network().parameters())
    assert torch.equal(model(batch), before)


def test_a_reference_costs_its_weights_and_a_forward_pass():
    options = SMALL | {"ranks": 2, "ranks_per_host": 1, "stage": 3, "pipeline": 1, "tensor": 1}
    options |= {"flops": "1M"}
    alone, copied, other = (
        aliquot.plan(config(), ref_model=each, **options)
        for each in (None, True, config(tie_word_embeddings=True))
    )
    weights = 2 * (MATRICES + OTHERS)
    for plan, more in [(copied, weights), (other, weights - 2 * VOCABULARY * WIDTH)]:
        for stage, share in [(2, 1), (3, 1 / 2)]:
            added = plan.model_state_bytes[stage] - alone.model_state_bytes[stage]
            assert added == pytest.approx(share * more, rel=0.002)
        assert plan.layouts[0].seconds == pytest.approx(4 / 3 * alone.layouts[0].seconds, rel=0.02)
    assert alone.layouts[0].reference_options is None
    assert 'aliquot.prepare(reference, stage=3, precision="bf16")' in str(copied)


def test_under_lora_the_reference_has_no_weights_of_its_own():
    alone, plan = (aliquot.plan(config(), lora_r=8, ref_model=it, **SMALL) for it in (None, "copy"))
    assert plan.model_state_bytes == alone.model_state_bytes
    assert plan.layouts[0].reference_options is None
    assert plan.layouts[0].seconds > 1.3 * alone.layouts[0].seconds


def test_a_count_takes_adapters():
    plan = aliquot.plan("2M", lora_r=4, load_in_4bit=True, **SMALL)
    assert plan.parameters - plan.trained_parameters == pytest.approx(2e6, rel=0.002)
    assert plan.model_state_bytes[0] < 2.5e6


def test_the_largest_model_is_larger_with_a_quantised_base():
    options = SMALL | {"largest": True, "device_memory": "40MiB", "activations": "keep"}
    plan = aliquot.plan(lora_r=4, load_in_4bit=True, **options)
    assert plan.layouts[0].fits
    assert plan.parameters > 5 * aliquot.plan(**options).parameters


def test_a_quantisation_that_cannot_be_sharded_is_said_to_be_left_out():
    plan = aliquot.plan(config(quantization_config={"quant_method": "fp8"}), **SMALL)
    assert "without its fp8 quantisation" in str(plan)
    assert plan.model_state_bytes == aliquot.plan(config(), **SMALL).model_state_bytes


def same_model_each_time():
    built = transformers.LlamaForCausalLM(config()), (next_word, torch.ones(1, 8).long())
    return lambda sequence: built


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (config, {"load_in_4bit": True}, "give their rank as lora_r"),
        (config, {"lora_r": 0}, "not at least 1"),
        (config, {"lora_r": 8, "lora_dropout": 1}, "below 1"),
        (config, {"lora_r": 8, "load_in_4bit": True, "load_in_8bit": True}, "not both"),
        (config, {"lora_r": 8, "lora_target_modules": "query"}, "or some of down_proj, gate_proj"),
        (config, {"lora_rank": 8}, "the nearest is 'lora_r'"),
        (config, {"ref_model": "missing.json"}, "ref_model: there is no file"),
        (config, {"ref_model": True, "ranks": 2, "pipeline": 2}, "not planned with a reference"),
        (lambda: config(quantization_config={"load_in_8bit": True}), {}, "give lora_r"),
        (lambda: lora, {"lora_r": 8}, "a function adds its own"),
        (same_model_each_time, {"ref_model": True}, "must build a new model each time"),
    ],
)
def test_what_cannot_be_planned_is_refused(model, options, message):
    with pytest.raises(aliquot.OptionError, match=message):
        aliquot.plan(model(), **options, **SMALL)
