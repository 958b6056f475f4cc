"""Transformers' Trainer on several ranks, against its own run in one process."""

import json

import pytest
import torch
from processes import HERE, Job, torchrun_variables
from safetensors.torch import load_file

import aliquot

PLAIN, OURS = "transformers", "aliquot.transformers"
NAMES = ["config", "recipes", "best", "peft", "generate", "stock"]
RESUMED = ["config", "recipes", "peft"]


def variables(rank, size):
    return torchrun_variables(rank, size) | {"LOCAL_RANK": str(rank) if size > 1 else None}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for size, module, labels in (
        (1, PLAIN, NAMES),
        (2, OURS, [*NAMES, "half"]),
        (3, OURS, [f"{name}:{OURS}-2-{name}" for name in RESUMED] + [f"best:{PLAIN}-1-best"]),
    ):
        with Job(
            size, [HERE / "trainer_program.py", module, folder, *labels], {}, variables
        ) as job:
            assert job.wait(0, 400) == 0, job.output(0)
            job.succeed()
    return folder


def outcome(folder):
    seen = json.loads((folder / "seen.json").read_text())
    (file,) = (folder / "final").glob("*.safetensors")
    keys = ("loss", "grad_norm", "learning_rate", "eval_loss")
    log = {(row["step"], key): row[key] for row in seen["log"] for key in keys if key in row}
    return load_file(file), log | {"before": seen["before"]}, torch.tensor(seen["predictions"])


def assert_same_outcome(ours, plain):
    (weights, log, predictions), expected = outcome(ours), outcome(plain)
    torch.testing.assert_close(weights, expected[0], rtol=0, atol=5e-6)
    assert log == pytest.approx(expected[1], rel=1e-4)
    torch.testing.assert_close(predictions, expected[2], rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_weights_logs_and_predictions_are_those_of_one_process(runs, name):
    assert_same_outcome(runs / f"{OURS}-2-{name}", runs / f"{PLAIN}-1-{name}")


@pytest.mark.parametrize("name", [*RESUMED, "best"])
def test_so_they_are_after_a_resume_on_three_ranks(runs, name):
    assert_same_outcome(runs / f"{OURS}-3-{name}-resumed", runs / f"{PLAIN}-1-{name}")


def test_bf16_trains_near_fp32_and_saves_bf16(runs):
    weights, log, _ = outcome(runs / f"{OURS}-2-half")
    assert {value.dtype for value in weights.values()} == {torch.bfloat16}
    assert log == pytest.approx(outcome(runs / f"{PLAIN}-1-config")[1], rel=0.05)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (
            {"deepspeed": {"gradient_clipping": 3}},
            "gradient_clipping is 3.0, but the Trainer has 1",
        ),
        ({"deepspeed": {"bf16": {"enabled": True}}}, "bf16.enabled is True"),
        ({"deepspeed": {"sparse_attention": {"block": 16}}}, "cannot train with sparse_attention"),
        ({"aliquot": {"pipeline": 2}}, "your own loop"),
        ({"aliquot": {"stag": 2}}, "the nearest is 'stage'"),
    ],
)
def test_what_a_trainer_cannot_do_is_refused(arguments, words, tmp_path):
    from aliquot.transformers import Trainer, TrainingArguments

    with pytest.raises(aliquot.OptionError, match=words):
        Trainer(torch.nn.Linear(1, 1), TrainingArguments(tmp_path, report_to=[], **arguments))


def test_the_arguments_can_come_from_a_command_line(tmp_path):
    from aliquot.transformers import HfArgumentParser, TrainingArguments

    line = ["--output_dir", str(tmp_path), "--deepspeed", "ds.json", "--aliquot", '{"stage": 1}']
    (args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses(line)
    assert (args.deepspeed, args.aliquot) == ("ds.json", {"stage": 1})


def tiny_trainer(folder, model=None, **arguments):
    from aliquot.transformers import Trainer, TrainingArguments

    args = TrainingArguments(folder, max_steps=2, report_to=[], disable_tqdm=True, **arguments)
    data = [dict.fromkeys(("input_ids", "labels"), torch.arange(3, 9))] * 16
    return Trainer(model or t5(0), args, train_dataset=data)


def t5(seed):
    from transformers import T5Config, T5ForConditionalGeneration

    torch.manual_seed(seed)
    config = T5Config(d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2, vocab_size=16)
    config.decoder_start_token_id = 0
    return T5ForConditionalGeneration(config)


def shared_weight(folder):
    return load_file(folder / "model.safetensors")["shared.weight"]


@pytest.mark.ranks(1, LIBRARY="transformers")
def test_the_weights_option_comes_before_saving_and_resuming(tmp_path):
    t5(1).save_pretrained(tmp_path / "base")
    own = {"aliquot": {"weights": tmp_path / "base"}, "learning_rate": 0.1}
    tiny_trainer(tmp_path, **own).save_model(tmp_path / "untrained")
    assert torch.equal(shared_weight(tmp_path / "untrained"), t5(1).shared.weight)

    tiny_trainer(tmp_path, save_only_model=True, **own).train()
    resumed = tiny_trainer(tmp_path / "next", **own | {"learning_rate": 0.0})
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    weight = aliquot.full_state_dict(resumed.model)["shared.weight"]
    assert torch.equal(weight, shared_weight(tmp_path / "checkpoint-2"))
    assert not torch.equal(weight, t5(1).shared.weight)


@pytest.mark.ranks(1, LIBRARY="transformers")
def test_auto_is_what_the_arguments_are_when_training_starts(tmp_path):
    config = {"optimizer": {"type": "AdamW", "params": {"weight_decay": "auto"}}}
    trainer = tiny_trainer(tmp_path, deepspeed=config, save_strategy="no")
    trainer.args.weight_decay = 0.25
    trainer.train()
    assert trainer.optimizer.param_groups[0]["weight_decay"] == 0.25


def test_ranks_that_transformers_does_not_see_are_refused(tmp_path, monkeypatch):
    slurm = {"PROCID": "0", "NTASKS": "2", "STEP_NUM_TASKS": "2", "STEP_NODELIST": "localhost"}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    with pytest.raises(aliquot.OptionError, match="2 ranks, and Transformers counts 1"):
        tiny_trainer(tmp_path)
