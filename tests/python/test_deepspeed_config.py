"""`aliquot config`, and what `initialize` makes of the same files."""

import base64
import json
import random

import pytest
import torch
from processes import ROOT
from saved import command
from torch import nn

import aliquot
from aliquot.deepspeed._config import Config
from aliquot.deepspeed._keys import KEYS, SECTIONS

PLAIN = {"stage": 0, "precision": "fp32", "max_grad_norm": 1.0}


def zero(**keys):
    return {"zero_optimization": keys}


def ask(tmp_path, content):
    path = tmp_path / "ds config.json"
    content = json.dumps(content) if isinstance(content, dict) else content
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return command("config", path)


NVME = {"device": "nvme", "nvme_path": "/no/such/folder"}


@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({"train_batch_size": 8}, {}),
        ({"zero_optimization": True, "gradient_clipping": 0}, {"stage": 1, "max_grad_norm": None}),
        ({"bfloat16": {"enabled": True}, "fp16": {"enabled": "auto"}}, {"precision": "bf16"}),
        ({"fp16": {"enabled": "false"}, "gradient_clipping": 5e-1}, {"max_grad_norm": 0.5}),
        (
            {"fp16": {"enabled": "auto"}, "gradient_clipping": "auto"},
            {"precision": "auto", "max_grad_norm": "auto"},
        ),
        (zero(stage=2, cpu_offload=True), {"stage": 2, "offload_optimizer": "host"}),
        (zero(stage=2, offload_param={"device": "cpu"}, reduce_bucket_size=5e8), {"stage": 2}),
        (
            zero(stage=3, offload_param={"device": "cpu"}, offload_optimizer=NVME),
            {"stage": 3, "offload": "host", "offload_optimizer": "disk"}
            | {"offload_dir": "/no/such/folder"},
        ),
        (
            zero(stage=3, zero_hpz_partition_size=8, zero_quantized_weights=True),
            {"stage": 3, "host_copy": True, "compress": "weights"},
        ),
        ({"tensor_parallel": {"autotp_size": 2}, "_comment": "", "my_note": 1}, {"tensor": 2}),
    ],
)
def test_the_options_that_a_config_stands_for(config, options, tmp_path):
    code, out, _ = ask(tmp_path, config)
    assert (code, json.loads(out)) == (0, PLAIN | options)


TEXT = '{// café\n"zero_optimization": {"stage": 2,}, /* x */\n# y\n bf16: {enabled: true},\n}\n'


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_files_as_people_save_them(encoding, newline, tmp_path):
    code, out, err = ask(tmp_path, TEXT.replace("\n", newline).encode(encoding))
    assert (code, json.loads(out)) == (0, PLAIN | {"stage": 2, "precision": "bf16"}), err


def test_a_legacy_encoding_is_refused_and_not_guessed(tmp_path):
    code, _, err = ask(tmp_path, TEXT.encode("cp1252"))
    assert code == 1
    assert "ds config.json" in err
    assert "save it as UTF-8" in err


def test_a_config_in_base64():
    encoded = base64.urlsafe_b64encode(json.dumps(zero(stage=3)).encode()).decode()
    assert Config(encoded).options()["stage"] == 3


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"zero_optimisation": {}}, "did you mean 'zero_optimization'"),
        ({"gradientClipping": 1}, "did you mean 'gradient_clipping'"),
        ({"fp61": {}}, "did you mean 'fp16'"),
        (zero(stgae=2), "did you mean 'stage'"),
        (zero(offload_optimizer={"devise": "cpu"}), "did you mean 'device'"),
        (zero(banana=2), "no key 'banana' in zero_optimization"),
        ({"stage": 2}, "belongs in zero_optimization"),
        (zero(gradient_clipping=1), "belongs at the top"),
        ({"optimizer": {"type": "AdamWW"}}, "did you mean 'AdamW'"),
        ({"optimizer": {"type": "Adam", "params": {"weight_deacy": 0}}}, "mean 'weight_decay'"),
        ({"optimizer": {"type": "Adam", "params": {"lr": "fast"}}}, "lr is 'fast'"),
        ({"scheduler": {"type": "WarmupLR", "params": {"warmup_steps": 3}}}, "'warmup_num_steps'"),
        ('{"fp16": {"enabled": true, "enabled": false}}', "'enabled' is a duplicate"),
        ({"bf16": {}, "bfloat16": {}}, "bfloat16 is a duplicate of bf16"),
        (zero(max_live_parameters=1, stage3_max_live_parameters=1), "is a duplicate of"),
        (zero(cpu_offload=True, offload_optimizer={}), "is a duplicate of offload_optimizer"),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": True}}, "both enabled"),
        (zero(stage=4), "from 0 to 3"),
        (zero(stage=True), "from 0 to 3"),
        ('{"gradient_clipping": NaN\n}', "gradient_clipping is 'NaN'"),
        ({"train_batch_size": 2.5}, "a whole number"),
        ({"train_batch_size": 6, "gradient_accumulation_steps": 4}, "no multiple"),
        (zero(stage=3, offload_param={"device": "nvme"}), "needs an nvme_path"),
        ({"fp16": True}, "must be an object"),
        ("", "it is empty"),
        ("[1]", "one JSON object"),
        ('{"fp16": {', "not JSON"),
        pytest.param('{"aio": ' + "[" * 33 + "]" * 33 + "}", "more than 32 deep", id="deep"),
        pytest.param("[" * 100_000, "more than 32 deep", id="deeper"),
        pytest.param(" " * 2**18 + "{}", "limit of 256 KiB", id="large"),
    ],
)
def test_a_bad_file_is_refused(content, words, tmp_path):
    code, out, err = ask(tmp_path, content)
    assert (code, out) == (1, "")
    assert words in err
    assert "ds config.json" in err


def test_damaged_files_raise_only_our_error(tmp_path):
    numbers, path, refused = random.Random(0), tmp_path / "ds.json", 0
    optimizer = {"optimizer": {"type": "Adam", "params": {"betas": [0.9, 0.99]}}}
    sound = json.dumps(zero(stage=3, offload_param=NVME) | optimizer, indent=1).encode()
    for _ in range(500):
        data = bytearray(sound)
        at = numbers.randrange(len(data))
        data[at : at + numbers.randrange(30)] = numbers.choices(b"{}[]\":,\\\0\xff'/*1e \n", k=2)
        path.write_bytes(data)
        try:
            Config(path).options()
        except aliquot.OptionError:
            refused += 1
    assert refused > 300


@pytest.mark.parametrize(
    "config",
    [
        {"sparse_attention": {"mode": "fixed"}},
        {"amp": {"enabled": True}},
        {"bf16": {"bf16_optimizer_states": True}},
        {"gradient_allreduce_op": "sum"},
        {"torch_autocast": {"enabled": True, "dtype": "float16"}},
        {"optimizer": {"type": "OneBitAdam", "params": {"freeze_step": 4}}},
        {"optimizer": {"type": "Adam", "params": {"bias_correction": False}}},
        zero(zenflow={}),
        {"compression_training": {"a": {"enabled": False}, "b": {"c": {"enabled": True}}}},
    ],
)
def test_what_would_change_the_result_is_refused_only_when_training_starts(config, tmp_path):
    code, _, err = ask(tmp_path, config)
    assert code == 0
    assert f"training will refuse {next(iter(config))}" in err
    with pytest.raises(aliquot.OptionError, match=f"cannot train with {next(iter(config))}"):
        Config(config).start(False, None, None)


def test_a_feature_that_is_off_is_not_refused_and_needless_keys_are_noted(tmp_path):
    config = {"amp": {"enabled": False}, "gradient_allreduce_op": "mean"} | zero(overlap_comm=True)
    config["compression_training"] = {"weight_quantization": {"shared": {"enabled": False}}}
    _, _, err = ask(tmp_path, config)
    assert "refuse" not in err
    assert "zero_optimization.overlap_comm" in err


@pytest.mark.parametrize(
    ("given", "sizes"),
    [
        ((24, None, None), (24, 12, 1)),
        ((None, 4, None), (8, 4, 1)),
        ((24, 4, None), (24, 4, 3)),
        ((24, None, 3), (24, 4, 3)),
        ((None, 4, 3), (24, 4, 3)),
        ((24, "auto", 3), (24, 4, 3)),
        ((12, 4, None), None),
        ((4, 4, None), None),
        ((3, None, 3), None),
        ((None, None, 3), None),
    ],
)
def test_the_batch_size_rule_on_two_ranks(given, sizes):
    names = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    config = Config(dict(zip(names, given, strict=True)))
    config.start(False, None, None)
    if sizes is None:
        with pytest.raises(aliquot.OptionError, match="train_batch_size"):
            config.batch_sizes(2)
    else:
        assert config.batch_sizes(2) == sizes


def optimizer_of(name, weight, **params):
    return Config({"optimizer": {"type": name, "params": params}}).make_optimizer([weight])


@pytest.mark.parametrize(
    ("name", "params", "kind", "decay"),
    [
        ("adam", {}, torch.optim.AdamW, 0),
        ("Adam", {"adam_w_mode": False}, torch.optim.Adam, 0),
        ("AdamW", {"adam_w_mode": False}, torch.optim.AdamW, 0),
        ("Adam", {"torch_adam": True}, torch.optim.AdamW, 0.01),
        ("RMSprop", {"weight_decay": 0.5}, torch.optim.RMSprop, 0.5),
    ],
)
def test_optimizers_have_deepspeeds_defaults(name, params, kind, decay):
    optimizer = optimizer_of(name, nn.Parameter(torch.ones(1)), **params)
    assert (type(optimizer), optimizer.defaults["weight_decay"]) == (kind, decay)


@pytest.mark.parametrize(
    ("name", "params", "after"),
    [
        # The direction is sqrt(10) times the sign, the ratio 5 / sqrt(20), the bias 1 / sqrt(10).
        ("Lamb", {}, [3 - 0.5 / 20**0.5, 4 + 0.5 / 20**0.5]),
        ("Lamb", {"max_coeff": 0.5}, [2.95, 4.05]),
        ("Lion", {"weight_decay": 1.0}, [2.6, 3.7]),
    ],
)
def test_the_first_step_of_deepspeeds_own_optimizers(name, params, after):
    weight = nn.Parameter(torch.tensor([3.0, 4.0]))
    weight.grad = torch.tensor([2.0, -7.0])
    optimizer_of(name, weight, lr=0.1, **params).step()
    assert weight.tolist() == pytest.approx(after)


def test_auto_is_not_guessed_for_a_learning_rate():
    config = Config({"optimizer": {"type": "Adam", "params": {"lr": "auto", "eps": "auto"}}})
    config.start(False, None, None)
    with pytest.raises(aliquot.OptionError, match='lr is "auto"'):
        config.make_optimizer([nn.Parameter(torch.ones(1))])


def test_the_manual_names_every_key_that_is_honoured_or_refused():
    page = (ROOT / "docs" / "migrating.md").read_text()
    names = {path.rpartition(".")[2] for path, key in KEYS.items() if not key.needless}
    assert {
        name for name in names | {s.split(".")[0] for s in SECTIONS} if name not in page
    } == set()
