"""Transformers' Trainer on several ranks, against its own run in one process."""

import json

import pytest
import torch
from forked_ranks import run_jobs
from safetensors.torch import load_file
from trainer_losses import CASES

import aliquot

NAMES = ["config", "recipes", "best", "peft", "generate", "stock"]
RESUMED = ["config", "recipes", "peft"]
ON_THREE = ["t5", "a sum", "a subclass", "a stream", "one row left", "one pass"]

SHARED = ["t5", "a sum", "a function of the count", "a stream"]
SHARED += ["a stream that ends within a step"]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    def calls(module, labels):
        return [(f"trainer_{module}.run", label) for label in labels]

    resumed = [f"{name}:2-{name}" for name in RESUMED] + ["best:1-best"]
    parts = calls("parts", ["references", "types", "saving", "refusals"])
    return run_jobs(
        tmp_path_factory.mktemp("runs"),
        (0, [("trainer_program.warm_up", None)]),
        (1, calls("program", NAMES) + calls("losses", CASES)),
        (1, calls("parts", ["weights_option", "late_auto"])),
        (2, calls("program", [*NAMES, "half"]) + calls("losses", CASES) + parts),
        (3, calls("program", resumed) + calls("losses", ON_THREE)),
        (4, calls("program", ["context"]) + calls("losses", (f"{x} in context" for x in SHARED))),
    )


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
    assert_same_outcome(runs / f"2-{name}", runs / f"1-{name}")


@pytest.mark.parametrize("name", [*RESUMED, "best"])
def test_so_they_are_after_a_resume_on_three_ranks(runs, name):
    assert_same_outcome(runs / f"3-{name}", runs / f"1-{name}")


def test_so_they_are_where_ranks_share_each_sample(runs):
    assert_same_outcome(runs / "4-context", runs / "1-config")
    for name in SHARED:
        ours, plain = (
            torch.load(runs / f"{each}.pt") for each in (f"4-{name} in context", f"1-{name}")
        )
        torch.testing.assert_close(ours, plain, rtol=2e-5, atol=2e-6)


def test_bf16_trains_near_fp32_and_saves_bf16(runs):
    weights, log, _ = outcome(runs / "2-half")
    assert {value.dtype for value in weights.values()} == {torch.bfloat16}
    assert log == pytest.approx(outcome(runs / "1-config")[1], rel=0.05)


@pytest.mark.parametrize(
    ("ranks", "name"), [(2, name) for name in CASES] + [(3, name) for name in ON_THREE]
)
def test_each_kind_of_loss_is_that_of_one_process(runs, ranks, name):
    ours, plain = (torch.load(runs / f"{size}-{name}.pt") for size in (ranks, 1))
    torch.testing.assert_close(ours, plain, rtol=2e-5, atol=2e-6)


def test_what_would_differ_from_one_process_is_refused(runs):
    seen = torch.load(runs / "refusals.pt")
    assert "counts over the ranks" in seen["gathered"]
    assert "multiplied by the number of ranks" in seen["times ranks"]
    assert seen["doubled"] == ""
    assert "different numbers of labels" in seen["other targets"]
    assert ["add up or average" in each for each in seen["sums"]] == [True] * 4
    assert "reentrant checkpoint" in seen["reentrant"]
    assert "inside compute_loss" in seen["divided late"]
    assert "in compiled code inside one of the model's blocks" in seen["compiled"]
    assert "enable_jit_checkpoint" in seen["jit"]


def test_a_reference_model_is_sharded_and_computes_as_the_policy_does(runs):
    seen = torch.load(runs / "references.pt")
    assert seen["losses"] == [0] * 4
    assert seen["shares"] == pytest.approx([0.5] * 2, abs=0.2)


def test_parameters_keep_their_types_unless_an_argument_casts_them(runs):
    full, half = torch.float32, torch.bfloat16
    assert torch.load(runs / "types.pt") == {
        "fp32": (full, full),
        "loaded in bf16": (half, half),
        "upcast": (full, full),
        "cast": (half, half),
        "mixed": (half, full),
        "asked": (half, full),
    }


def test_saving_never_holds_the_whole_model_on_the_device(runs):
    seen = torch.load(runs / "saving.pt")
    assert seen["added"] < seen["whole"] / 2
    saved = load_file(runs / "streamed" / "model.safetensors")
    assert sum(each.nbytes for each in saved.values()) == seen["whole"]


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


def test_our_arguments_are_refused_by_another_trainer(tmp_path):
    import transformers

    from aliquot.transformers import Trainer, TrainingArguments

    args = TrainingArguments(tmp_path, report_to=[], aliquot={"stage": 3})
    Trainer(torch.nn.Linear(1, 1), args)
    with pytest.raises(aliquot.OptionError, match="this Trainer is not"):
        transformers.Trainer(torch.nn.Linear(1, 1), args)


def test_the_weights_option_comes_before_saving_and_resuming(runs):
    seen = torch.load(runs / "weights_option.pt")
    untrained, trained = (
        load_file(runs / "weights" / name / "model.safetensors")["shared.weight"]
        for name in ("untrained", "checkpoint-2")
    )
    assert torch.equal(untrained, seen["base"])
    assert torch.equal(seen["resumed"], trained)
    assert not torch.equal(trained, seen["base"])


def test_auto_is_what_the_arguments_are_when_training_starts(runs):
    assert torch.load(runs / "late_auto.pt") == 0.25


def test_ranks_that_transformers_does_not_see_are_refused(tmp_path, monkeypatch):
    from aliquot.transformers import Trainer, TrainingArguments

    slurm = {"PROCID": "0", "NTASKS": "2", "STEP_NUM_TASKS": "2", "STEP_NODELIST": "localhost"}
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    with pytest.raises(aliquot.OptionError, match="2 ranks, and Transformers counts 1"):
        Trainer(torch.nn.Linear(1, 1), TrainingArguments(tmp_path, report_to=[]))
