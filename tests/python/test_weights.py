"""`prepare(weights=...)` reads safetensors files and Hugging Face folders into the shards."""

import functools
import json
import random

import pytest
import safetensors
import safetensors.torch
import torch
import torch.distributed as dist
from reference import Turn, assert_identical, mlp, rank, sgd, size
from saved import Run, Varied, merge, on_rank_0, peak_growth
from test_empty_weights import MIB, empty
from test_libraries import FAMILIES, transformer
from torch import nn

import aliquot
from aliquot import _engine


def write(tensors, path):
    copies = {
        name: value.clone(memory_format=torch.contiguous_format) for name, value in tensors.items()
    }
    on_rank_0(lambda: safetensors.torch.save_file(copies, path))
    return path


def save_pretrained(model, folder, **options):
    model.save_pretrained(folder, **options)  # Rank 0 writes.
    dist.barrier()
    return folder


def seeded(build, *arguments):
    torch.manual_seed(1)
    return build(*arguments)


def loaded(build, path, **options):
    torch.manual_seed(2 + rank())
    model = empty(build)
    aliquot.prepare(model, sgd(model), weights=path, **options)
    return aliquot.full_state_dict(model)


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_file_reaches_master_weights_and_buffers(stage, transport, precision, tmp_path):
    source = seeded(Varied)
    source.frozen.bfloat16().float()
    tensors = {name: v for name, v in source.state_dict().items() if name != "first.weight"}
    path = write(tensors, tmp_path / "w.safetensors")
    weights = loaded(
        Varied, path, stage=stage, transport=transport, precision=precision, unit_bytes=400
    )
    assert_identical(weights, source.state_dict())


@pytest.mark.ranks(2)
def test_a_checkpoint_serves_as_weights(tmp_path):
    run = Run().train(1)
    for path in (run.save(tmp_path), tmp_path):
        assert_identical(loaded(Varied, path, stage=1), run.weights())
    paths = [run.save(tmp_path), run.train(2).save(tmp_path)]
    with pytest.raises(aliquot.Error, match="weights is the checkpoint with the id"):
        loaded(Varied, paths[rank()])
    on_rank_0(lambda: merge(tmp_path, tmp_path))
    with pytest.raises(aliquot.OptionError, match="has both checkpoints and model"):
        loaded(Varied, tmp_path)


@pytest.mark.ranks(2)
def test_a_real_model_another_type_and_another_memory_format(tmp_path):
    source = seeded(nn.Conv2d, 3, 4, 2).half()
    write(source.state_dict(), tmp_path / "only.safetensors")
    model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    aliquot.prepare(model, weights=str(tmp_path))
    assert_identical(aliquot.full_state_dict(model), source.float().state_dict())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", FAMILIES)
def test_a_split_hugging_face_folder(name, tmp_path):
    source = seeded(transformer, name)
    save_pretrained(source, tmp_path, max_shard_size=3000)
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert_identical(loaded(lambda: transformer(name), tmp_path), source.state_dict())


@pytest.mark.ranks(2)
def test_a_base_model_prefix_may_be_on_either_side(tmp_path):
    def with_head():
        return transformer("GPT2LMHeadModel")

    def base():
        return with_head().transformer

    for saved, built in [(base, with_head), (with_head, base)]:
        folder = save_pretrained(seeded(saved), tmp_path / saved.__name__)
        assert_identical(loaded(built, folder), seeded(built).state_dict())

    def wrapped():
        return nn.ModuleDict({"module": mlp()})

    for saved, built in [(mlp, wrapped), (wrapped, mlp)]:
        path = write(seeded(saved).state_dict(), tmp_path / f"{saved.__name__}.safetensors")
        assert_identical(loaded(built, path), seeded(built).state_dict())


@pytest.mark.ranks(2)
def test_lora_on_a_base_model_from_a_folder(tmp_path):
    import peft

    def adapted(**settings):
        config = peft.LoraConfig(
            r=2, target_modules=["q_proj"], modules_to_save=["norm"], **settings
        )
        return peft.get_peft_model(transformer("LlamaForCausalLM"), config)

    source = seeded(transformer, "LlamaForCausalLM")
    nn.init.normal_(source.model.norm.weight)
    source.generation_config.eos_token_id = [2, 7]
    base = save_pretrained(source, tmp_path / "base")
    for settings in ({"use_dora": True}, {"init_lora_weights": "pissa"}):
        with pytest.raises(aliquot.OptionError, match="may start from the base model's weights"):
            aliquot.prepare(empty(functools.partial(adapted, **settings)), weights=base)
    model, _ = aliquot.prepare(empty(adapted), weights=base)
    assert model.generation_config.eos_token_id == [2, 7]
    tokens = Turn(0, 0).tokens(2, 5)
    torch.testing.assert_close(model(tokens).logits, source(tokens).logits)
    first, second = (p for name, p in model.named_parameters() if "lora_A" in name)
    assert first.std() > 0.05 and not torch.equal(first, second)

    aliquot.save(tmp_path, model)
    whole = merge(tmp_path, tmp_path / f"{rank()}.safetensors")
    assert_identical(loaded(adapted, whole), aliquot.full_state_dict(model))


@pytest.mark.ranks(2)
def test_what_does_not_fit_is_listed_and_may_be_left_out(tmp_path):
    tensors = seeded(mlp).state_dict()
    del tensors["0.bias"], tensors["2.weight"]
    tensors |= {
        "5.weight": torch.ones(3, 11),
        "5.bias": torch.ones(2).char(),
        "ema.0.bias": torch.ones(31),
    }
    path = write(tensors, tmp_path / "w.safetensors")
    model = empty(mlp)
    with pytest.raises(aliquot.OptionError) as raised:
        aliquot.prepare(model, weights=path)
    assert str(raised.value).splitlines()[1:4] == [
        "  missing from the file: 0.bias and 2.weight",
        "  extra in the file: ema.0.bias",
        "  misshapen: 5.weight ([3, 11] in the file, [2, 11] in the model) and "
        "5.bias (I8 in the file, F32 in the model)",
    ]
    with pytest.raises(aliquot.OptionError, match=r'names "eme.0".* the nearest is "ema.0"'):
        aliquot.prepare(model, weights=path, weights_ignore="eme.0")
    aliquot.prepare(model, weights=path, weights_ignore=["0.bias", "2", "5.*", "ema"])
    assert torch.equal(model[3].weight, tensors["3.weight"])
    assert model[2].weight.eq(1).all() and 0.05 < model[5].weight.std() < 0.3


@pytest.mark.ranks(2)
def test_a_vocabulary_may_have_grown(tmp_path):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 10}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2)
    saved = seeded(lambda: transformers.LlamaForCausalLM(config)).state_dict()
    with aliquot.empty_weights():
        model = transformers.LlamaForCausalLM(config)
        model.resize_token_embeddings(13, mean_resizing=False)
    aliquot.prepare(model, weights=write(saved, tmp_path / "w.safetensors"))
    assert torch.equal(model.lm_head.weight[:10], saved["lm_head.weight"])
    assert 0.005 < model.lm_head.weight[10:].std() < 0.05


@pytest.mark.ranks(2)
def test_tied_names_that_differ_in_the_file_are_refused(tmp_path):
    tensors = seeded(Varied).state_dict()
    tensors["third.weight"] = tensors["third.weight"] + (torch.arange(49).view(7, 7) == 48)
    model = seeded(Varied)
    with pytest.raises(aliquot.OptionError, match=r"'first.weight' and 'third.weight' are tied"):
        aliquot.prepare(model, weights=write(tensors, tmp_path / "w.safetensors"))
    assert model.first.weight.tolist() == tensors["first.weight"].tolist()
    weights = loaded(Varied, tmp_path, weights_ignore="first.weight")
    assert torch.equal(weights["first.weight"], tensors["third.weight"])


@pytest.mark.ranks(1)
def test_files_that_cannot_be_read_are_named(tmp_path):
    def index(name, text):
        (tmp_path / name).mkdir()
        write({"a": torch.ones(1)}, tmp_path / name / "one.safetensors")
        (tmp_path / name / "model.safetensors.index.json").write_text(text)
        return tmp_path / name

    (tmp_path / "pickled").mkdir()
    torch.save(mlp().state_dict(), tmp_path / "pickled" / "pytorch_model.bin")
    (tmp_path / "pointer").write_text("version https://git-lfs.github.com/spec/v1\n")
    for path, message in [
        ("gpt2", "there is no file or folder gpt2"),
        (tmp_path / "pickled", "pickled weights"),
        (tmp_path / "pickled" / "pytorch_model.bin", "zip file such as torch.save writes"),
        (tmp_path / "pointer", "Git LFS pointer"),
        (index("cut", '{"weight_map": {'), "index.json is not valid JSON"),
        (index("gone", '{"weight_map": {"a": "two.safetensors"}}'), "cannot read .*two.safet"),
        (index("lacks", '{"weight_map": {"b": "one.safetensors"}}'), "which does not have it"),
        (index("outside", '{"weight_map": {"a": "../pointer"}}'), "not a file in its folder"),
        (3, "it must be a path"),
    ]:
        with pytest.raises(aliquot.OptionError, match=message):
            aliquot.prepare(mlp(), weights=path)


@pytest.mark.ranks(3)
def test_no_rank_holds_the_whole_file(tmp_path):
    def large():
        return nn.Sequential(nn.Embedding(2**15, 1024), *(nn.Linear(1024, 1024) for _ in range(32)))

    path = tmp_path / "w.safetensors"
    shapes = {name: value.shape for name, value in empty(large).state_dict().items()}
    on_rank_0(
        lambda: safetensors.torch.save_file(
            {k: torch.ones(v).half() for k, v in shapes.items()}, path
        )
    )
    with peak_growth() as growth:
        model, _ = aliquot.prepare(empty(large), weights=path, transport="c10d")
    assert growth.bytes < 256 * MIB / size() + 32 * MIB
    assert model[32].weight.eq(1).all()


def read_both_ways(data, path):
    """What the library and Aliquot make of a file; None if they refuse it."""
    path.write_bytes(data)
    try:
        theirs = {k: (v["shape"], bytes(v["data"])) for k, v in safetensors.deserialize(data)}
    except safetensors.SafetensorError:
        theirs = None
    try:
        files = _engine.WeightFiles(bytes(path))
        tensors = {name: files.read(name) for name in files.names()}
    except aliquot.Error:
        return theirs, None
    as_bytes = {k: (list(v.shape), v.flatten().view(torch.uint8)) for k, v in tensors.items()}
    return theirs, {k: (shape, v.numpy().tobytes()) for k, (shape, v) in as_bytes.items()}


def test_the_reader_agrees_with_the_safetensors_library_on_every_type(tmp_path):
    tensors = {
        f'{dtype} é"{shape}': (torch.rand(shape) * 99).to(dtype)
        for dtype in safetensors.torch._TYPES.values()
        for shape in [(), (0, 3), (2, 1, 3)]
    }
    path = tmp_path / "w.safetensors"
    theirs, ours = read_both_ways(safetensors.torch.save(tensors, {"note": "x"}), path)
    assert ours == theirs and len(ours) == len(tensors)
    files = _engine.WeightFiles(bytes(path))
    assert all(files.read(name).dtype == value.dtype for name, value in tensors.items())


def test_the_reader_agrees_with_the_library_on_fuzzed_files(tmp_path):
    sound = safetensors.torch.save({"a": torch.rand(2, 3), "b": torch.arange(4)}, {"k": "v"})
    end = 8 + int.from_bytes(sound[:8], "little")
    chance, accepted = random.Random(0), 0
    odd = [
        0,
        1,
        2,
        3,
        6,
        24,
        32,
        56,
        -1,
        2**32,
        2**63,
        2**64,
        1.0,
        None,
        "F32",
        "I64",
        "U8",
        [],
        {},
    ]
    for _ in range(3000):
        header = json.loads(sound[8:end])
        entry = header[chance.choice(list(header))]
        field = chance.choice(list(entry))
        if isinstance(entry[field], list) and chance.random() < 0.8:
            entry, field = entry[field], chance.randrange(len(entry[field]))
        entry[field] = chance.choice(odd)
        text = json.dumps(header).encode()
        data = bytearray(len(text).to_bytes(8, "little") + text + sound[end:])
        if chance.random() < 0.3:
            data = bytearray(sound[: chance.choice([None, chance.randrange(1, len(sound))])])
            data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        theirs, ours = read_both_ways(bytes(data), tmp_path / "w")
        assert ours == theirs, bytes(data)
        accepted += ours is not None
    assert 100 < accepted < 2000
