"""The models that `aliquot.plan` takes, and what planning leaves behind."""

import json

import pytest
import torch
import transformers
from saved import command
from test_tensor_models import gemma_4
from torch import nn

import aliquot

TOKENS = {"vocab_size": 300, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
CONFIGS = {
    "gpt2": lambda: transformers.GPT2Config(vocab_size=300, n_embd=64, n_layer=2, n_head=4),
    "llama": lambda: transformers.LlamaConfig(**TOKENS, intermediate_size=96),
    "mixtral": lambda: transformers.MixtralConfig(
        **TOKENS, intermediate_size=96, num_key_value_heads=2
    ),
    "bert": lambda: transformers.BertConfig(**TOKENS, intermediate_size=96),
    "t5": lambda: transformers.T5Config(
        vocab_size=300, d_model=64, d_ff=96, num_layers=2, decoder_start_token_id=0
    ),
    "vit": lambda: transformers.ViTConfig(**TOKENS, intermediate_size=96, image_size=32),
}
CLASSES = {"bert": "MaskedLM", "t5": "Seq2SeqLM", "vit": "ImageClassification"}


def mean_square(model, x):
    return model(x).square().mean()


def mlp(micro_batch=64):
    model = nn.Sequential(nn.Linear(64, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 64))
    return model, (mean_square, torch.randn(micro_batch, 64))


@pytest.mark.parametrize("name", CONFIGS)
def test_hugging_face_folders(name, tmp_path):
    config = CONFIGS[name]()
    config.save_pretrained(tmp_path)
    plan = aliquot.plan(tmp_path, ranks=2)
    kind = getattr(transformers, f"AutoModelFor{CLASSES.get(name, 'CausalLM')}")
    assert plan.parameters == kind.from_config(config).num_parameters()
    assert {(each.pipeline, each.tensor) for each in plan.layouts} == {(1, 1), (2, 1), (1, 2)}
    assert aliquot.plan(config, ranks=2).layouts == plan.layouts


@pytest.mark.parametrize("with_vision", [False, True])
def test_a_configuration_that_differs_by_layer(with_vision, tmp_path):
    model = gemma_4(with_vision)
    model.config.save_pretrained(tmp_path)
    plan = aliquot.plan(tmp_path, ranks=2, tensor=2, sequence=16)
    assert plan.parameters == model.num_parameters()
    assert plan.model_state_bytes[0] < 0.75 * 14 * plan.parameters


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_configuration_as_people_save_it(encoding, tmp_path):
    fields = CONFIGS["llama"]().to_dict() | {"note": "café"}
    text = json.dumps(fields, indent=2, ensure_ascii=False).replace("\n", "\r\n")
    (tmp_path / "mine.json").write_bytes(text.encode(encoding))
    expected = aliquot.plan(CONFIGS["llama"]()).layouts
    assert aliquot.plan(tmp_path / "mine.json").layouts == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{", "could not be read as JSON"),
        ("[" * 100_000, "could not be read as JSON"),
        ("[]", 'no "model_type"'),
        ('{"model_type": "mine"}', "no model of the type 'mine'"),
        ('{"model_type": "llama", "num_hidden_layers": 1000000000}', "up to 2048 layers"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "hidden_size"),
        ('{"model_type": "wav2vec2"}', "takes input_values"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_configuration_is_refused(text, message, tmp_path):
    (tmp_path / "config.json").write_text(text)
    code, out, err = command("plan", tmp_path)
    assert (code, out) == (1, "")
    assert message in err


@pytest.mark.download
def test_a_hugging_face_name():
    assert aliquot.plan("distilbert/distilgpt2").parameters == 81_912_576


def test_a_function_in_a_file_that_prints(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "mine.py").write_text("from test_plan_models import mlp\nprint('hello')")
    arguments = ["--micro-batch", 512, "--ranks", 2, "--tensor", 2, "--json"]
    styles = ["--tensor-plan", "0=column", "--tensor-plan", "3=row"]
    code, out, err = command("plan", f"{tmp_path}/mine.py:mlp", *arguments, *styles)
    assert (code, err) == (0, "hello\n")
    assert json.loads(out)["layouts"][0]["options"]["tensor_plan"] == {"0": "column", "3": "row"}
    assert "no function 'other'" in command("plan", f"{tmp_path}/mine.py:other")[2]
    assert "mine.py:build" in command("plan", tmp_path / "mine.py")[2]


def test_a_function_is_given_the_sizes_that_it_takes():
    def activations(**options):
        return aliquot.plan(mlp, **options).layouts[0].peak.by_kind["activations"]

    assert activations(micro_batch=64) == activations()
    assert activations(micro_batch=8192) == pytest.approx(2 * activations(micro_batch=4096), 0.02)
    with pytest.raises(aliquot.OptionError, match="no argument of that name"):
        aliquot.plan(mlp, sequence=5)


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.rates = torch.linspace(0, 1, 3).tolist()
        self.recurrent = nn.LSTM(64, 64)
        self.experts = nn.ModuleList(nn.Linear(64, 64) for _ in range(2))
        nn.init.orthogonal_(self.experts[0].weight)
        nn.init.trunc_normal_(self.experts[1].weight)

    def forward(self, x):
        x = self.recurrent(x)[0]
        chosen = x.argmax(-1) % 2
        self.seen = x.detach().float().numpy().max()
        parts = [
            torch.utils.checkpoint.checkpoint(expert, x[chosen == i], use_reentrant=bool(i))
            for i, expert in enumerate(self.experts)
            if (chosen == i).any()
        ]
        return torch.cat(parts)


def test_a_model_that_reads_its_numbers():
    def build():
        with aliquot.empty_weights():
            return Awkward(), (mean_square, torch.randn(128, 64))

    plan = aliquot.plan(build, ranks=2, precision="fp32")
    assert plan.parameters == sum(each.numel() for each in Awkward().parameters())
    assert {(each.pipeline, each.tensor) for each in plan.layouts} == {(1, 1)}
    assert "cannot be split into pipeline stages" in str(plan)
    assert "would split nothing" in str(plan)


def test_frozen_parameters_have_their_weights_alone():
    def build():
        model, example = mlp()
        model[:3].requires_grad_(False)
        return model, example

    state = aliquot.plan(build).model_state_bytes[0]
    assert state == pytest.approx(2 * 67 * 256 + 14 * 257 * 64, rel=0.01)


def test_what_was_there_before_is_as_it_was():
    model, example = mlp()
    before = {name: value.clone() for name, value in model.state_dict().items()}
    state = torch.get_rng_state()
    assert aliquot.plan(lambda: (model, example), ranks=2).layouts == (
        aliquot.plan(mlp, ranks=2).layouts
    )
    assert torch.equal(torch.get_rng_state(), state)
    torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
    assert all(each.grad is None for each in model.parameters())
    mean_square(model, example[1]).backward()
    assert model[0].weight.grad.abs().sum() > 0


def test_a_tensor_that_was_kept_from_a_plan_cannot_pass_for_zeros():
    kept = []
    aliquot.plan(lambda: kept.append(mlp()) or kept[0])
    model, (_, batch) = kept[0]
    for tensor in (model[0].weight, batch):
        with pytest.raises(RuntimeError, match=r"made inside aliquot\.plan"):
            tensor.sum()


@pytest.mark.parametrize(
    ("build", "kind", "message"),
    [
        (lambda: mlp()[0], aliquot.OptionError, "must return the model and its example"),
        (lambda: (nn.ReLU(), mlp()[1]), aliquot.OptionError, "no parameters"),
        (lambda: (mlp()[0].requires_grad_(False), mlp()[1]), aliquot.OptionError, "no gradient"),
        (lambda: (nn.Linear(65, 65), mlp()[1]), RuntimeError, "cannot be multiplied"),
        (lambda: aliquot.plan(mlp), aliquot.Error, "has called aliquot.plan itself"),
        (lambda: {}["missing"], KeyError, "missing"),
    ],
)
def test_a_fault_in_the_function_is_named_and_leaves_torch_working(build, kind, message):
    with pytest.raises(kind, match=message):
        aliquot.plan(build)
    assert torch.ones(64, 64).sum() == 4096
