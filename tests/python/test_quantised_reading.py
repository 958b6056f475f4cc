"""Weights are quantised as they are read, to what the library itself would give."""

import contextlib
import os

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from quantising import KINDS, Network, contents, network
from reference import Scenario, Turn, rank
from saved import merge, peak_growth
from torch import nn

import aliquot

INPUT = Turn(0, 9).numbers(5, 9)
TOKENS = Turn(0, 9).tokens(2, 5)


def write(path, save):
    if rank() == 0:
        save(path)
    dist.barrier()
    return path


def plain_file(folder, build=Network):
    torch.manual_seed(5)
    path = folder / "plain.safetensors"
    return write(path, lambda to: safetensors.torch.save_file(build().state_dict(), to))


def assert_same_bits(model, expected):
    ours, theirs = contents(aliquot.full_state_dict(model)), contents(expected.state_dict())
    torch.testing.assert_close(ours, theirs, atol=0, rtol=0, check_dtype=False)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("way", ["initialised", "loaded", "weights"])
def test_an_empty_model_is_quantised_as_a_plain_one_is(kind, way, tmp_path):
    file = plain_file(tmp_path)
    torch.manual_seed(0)
    expected = network(kind, None if way == "initialised" else safetensors.torch.load_file(file))
    torch.manual_seed(0)
    with aliquot.empty_weights():
        model = network(kind, safetensors.torch.load_file(file) if way == "loaded" else None)
    for part in contents(model.first.state_dict()).values():
        if part.nbytes > 1024:
            assert aliquot._engine.is_deferred(part)
    if way != "weights":
        assert torch.equal(model(INPUT), expected(INPUT))
    if (kind, way) == ("wrapper", "weights"):
        with pytest.raises(aliquot.OptionError, match="load the file and then quantise"):
            aliquot.prepare(model, weights=file)
        return
    aliquot.prepare(model, weights=file if way == "weights" else None)
    assert_same_bits(model, expected)
    assert torch.equal(model(INPUT), expected(INPUT))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["nested", "int8"])
@pytest.mark.parametrize("building", [aliquot.empty_weights, contextlib.nullcontext])
def test_prepare_quantises_layers_that_were_never_moved(kind, building, tmp_path):
    file = plain_file(tmp_path)
    with building():
        model = Network(KINDS[kind][0])
    aliquot.prepare(model, weights=file)
    assert_same_bits(model, network(kind, safetensors.torch.load_file(file)))


@pytest.mark.ranks(1)
def test_a_file_that_changes_before_prepare_is_refused(tmp_path):
    file = plain_file(tmp_path)
    with aliquot.empty_weights():
        model = network("nf4", safetensors.torch.load_file(file))
    os.utime(file, (0, 0))
    with pytest.raises(aliquot.Error, match=r"plain\.safetensors has changed since"):
        aliquot.prepare(model)


def config_of(kind):
    import transformers
    from torchao.quantization import Int8WeightOnlyConfig

    if kind == "torchao":
        return transformers.TorchAoConfig(Int8WeightOnlyConfig(set_inductor_config=False))
    if kind == "int8":
        return transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=0.0)
    return transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )


def base_folder(folder, family="llama", seed=0, width=64, layers=1):
    import transformers

    sizes = {"vocab_size": 40, "hidden_size": width, "num_hidden_layers": layers}
    config = transformers.AutoConfig.for_model(
        family, num_attention_heads=2, num_key_value_heads=2, intermediate_size=2 * width, **sizes
    )

    def save(to):
        torch.manual_seed(seed)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(to)

    return write(folder / f"base-{seed}", save)


def pretrained(folder, kind=None, **settings):
    import transformers

    settings |= {"quantization_config": config_of(kind)} if kind else {}
    return transformers.AutoModelForCausalLM.from_pretrained(folder, device_map="cpu", **settings)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["nested", "int8", "torchao"])
def test_qlora_trains_as_it_does_on_a_whole_base(kind, tmp_path):
    import peft

    folder = base_folder(tmp_path, "qwen2")

    def with_lora(base):
        base = peft.prepare_model_for_kbit_training(base, use_gradient_checkpointing=False)
        config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return peft.get_peft_model(base, config).train()

    def empty():
        with aliquot.empty_weights():
            base = pretrained(folder, kind, dtype=torch.bfloat16)
        return with_lora(base)

    def loss(model, turn):
        return model(turn.tokens(2, 5), labels=turn.tokens(2, 5)).loss

    whole = Scenario(
        lambda: with_lora(pretrained(folder, kind, dtype=torch.bfloat16)), loss, steps=2
    )
    expected, _ = whole.plain()
    model, optimizer = Scenario(empty, loss, steps=2).sharded(unit_bytes=8000, transport="c10d")
    ours, theirs = contents(aliquot.full_state_dict(model)), contents(expected.state_dict())
    torch.testing.assert_close(ours, theirs, check_dtype=False)

    aliquot.save(tmp_path / "run", model, optimizer)
    aliquot.load(tmp_path / "run", model, optimizer)
    adapter = merge(tmp_path / "run", tmp_path / f"adapter-{rank()}")
    base = pretrained(folder, kind, dtype=torch.bfloat16)
    base = peft.prepare_model_for_kbit_training(base, use_gradient_checkpointing=False)
    opened = peft.PeftModel.from_pretrained(base, adapter).eval()
    torch.testing.assert_close(
        model.eval()(TOKENS).logits, opened(TOKENS).logits, atol=0.02, rtol=0
    )


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("kind", "family"), [("nested", "gpt2"), ("int8", "llama"), ("torchao", "llama")]
)
def test_folders_are_read_and_merged_quantised_or_not(kind, family, tmp_path):
    folder, other = base_folder(tmp_path, family), base_folder(tmp_path, family, seed=1)
    expected = pretrained(folder, kind, dtype=torch.bfloat16)
    quantised = write(tmp_path / "quantised", expected.save_pretrained)
    for weights in (folder, quantised):
        with aliquot.empty_weights():
            model = pretrained(other, kind, dtype=torch.bfloat16)
        assert_same_bits(aliquot.prepare(model, weights=weights)[0], expected)
    with aliquot.empty_weights():
        model = pretrained(quantised).requires_grad_(False)
    assert_same_bits(aliquot.prepare(model)[0], expected)

    aliquot.save(tmp_path / "run", model)
    merged = merge(tmp_path / "run", tmp_path / f"merged-{rank()}")
    assert_same_bits(model, pretrained(merged, dtype=torch.bfloat16))


@pytest.mark.slow
@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["nf4", "torchao"])
def test_no_rank_holds_the_whole_base(kind, tmp_path):
    layer, quantise = KINDS[kind]

    def build(layer=nn.Linear, count=640):
        blocks = (nn.ModuleDict({"first": layer(512, 512, False)}) for _ in range(count))
        return nn.ModuleList(blocks).to(torch.bfloat16)

    def prepared(file, count):
        with aliquot.empty_weights():
            model = build(layer, count)
            model.load_state_dict(safetensors.torch.load_file(file), strict=False)
            for block in model:
                quantise(block)
        return aliquot.prepare(model, offload="disk", offload_dir=tmp_path, unit_bytes=2**18)

    file = plain_file(tmp_path, build)
    prepared(file, 1)
    with peak_growth() as growth:
        prepared(file, 640)
    assert growth.bytes < 640 * 512 * 512 / (2 if kind == "nf4" else 1)
