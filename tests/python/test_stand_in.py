"""Scripts for DeepSpeed, with Aliquot standing in, against their plain runs in one process."""

import json

import pytest
import torch
from forked_ranks import run_jobs
from safetensors.torch import load_file

KINDS = ("sft", "dpo", "grpo")
EXACT = ["sft", "dpo flags", "grpo", *(f"{kind} lora" for kind in KINDS), "dpo precomputed"]
EXACT += ["sft context", "dpo lora context"]
HALF = [f"{kind} bf16" for kind in KINDS]
RESUMED = ["sft", "dpo lora", "grpo"]
OTHERS = [
    ("loop", "loop"),
    ("loop", "loop with a config"),
    ("trainer", "twice"),
    ("trainer", "tensor"),
    ("fit", "fit"),
    ("fabric", "fabric"),
]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    calls = [("stand_in_program.trl", label) for label in EXACT + HALF]
    calls += [(f"stand_in_program.{function}", label) for function, label in OTHERS]
    return run_jobs(
        tmp_path_factory.mktemp("runs"),
        (0, [("stand_in_program.make_base", None)]),
        (1, calls),
        (2, calls),
        (3, [("stand_in_program.trl", f"{label} resumed") for label in RESUMED]),
    )


def weights(folder):
    (file,) = (folder / "final").glob("*.safetensors")
    return load_file(file)


def seen(folder):
    return json.loads((folder / "seen.json").read_text())


def logged(folder, key):
    return [row[key] for row in seen(folder)["log"] if key in row]


@pytest.mark.parametrize(
    ("ranks", "name"),
    [(2, name) for name in EXACT + [label for _, label in OTHERS]]
    + [(3, name) for name in RESUMED],
)
def test_the_weights_are_those_of_the_plain_run(runs, ranks, name):
    ours, plain = weights(runs / f"{ranks}-{name}"), weights(runs / f"1-{name}")
    torch.testing.assert_close(ours, plain, rtol=0, atol=3e-6)


@pytest.mark.parametrize("name", EXACT)
def test_the_logged_norms_are_those_of_the_plain_run(runs, name):
    plain = logged(runs / f"1-{name}", "grad_norm")
    assert min(plain) > 1e-3
    assert logged(runs / f"2-{name}", "grad_norm") == pytest.approx(plain, rel=1e-3)


@pytest.mark.parametrize("name", HALF)
def test_in_bf16_the_weights_move_as_in_the_plain_run(runs, name):
    start = load_file(runs / "base" / "model.safetensors")
    moved = [
        torch.cat([(each[key].float() - start[key]).flatten() for key in start])
        for each in (weights(runs / f"2-{name}"), weights(runs / f"1-{name}"))
    ]
    assert (moved[0] - moved[1]).norm() < 0.15 * moved[1].norm()


def test_a_reference_starts_equal_to_its_policy(runs):
    assert logged(runs / "2-dpo bf16", "rewards/chosen")[0] == 0


@pytest.mark.parametrize(("name", "models"), [("sft lora", 1), ("dpo flags", 2), ("grpo", 3)])
def test_reference_and_reward_models_are_sharded_as_the_policy_is(runs, name, models):
    assert seen(runs / f"2-{name}")["shares"] == pytest.approx([0.5] * models, abs=0.1)


def test_a_checkpoint_of_adapters_leaves_out_their_base(runs):
    files = (runs / "2-sft lora" / "checkpoint-2").glob("global_step2/*/manifest.json")
    (manifest,) = (json.loads(each.read_text()) for each in files)
    stored = [key for key in manifest["tensors"] if key.startswith("model/")]
    assert stored
    assert all(".lora_" in key for key in stored)


def test_a_whole_state_dict_keeps_its_values(runs):
    ours, plain = (load_file(runs / f"{ranks}-loop" / "first.safetensors") for ranks in (2, 1))
    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-7)


def test_tensor_parallel_ranks_predict_each_row_once(runs):
    ours, plain = (torch.load(runs / f"{ranks}-tensor" / "predictions.pt") for ranks in (2, 1))
    torch.testing.assert_close(ours, plain, rtol=0, atol=1e-4)
