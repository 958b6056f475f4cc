"""Lightning on several ranks, against its own run in one process."""

import pytest
import torch
from forked_ranks import run_jobs

NAMES = ["full", "sharded", "manual", "twice"]
RESUMED = NAMES[:3]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    def calls(labels):
        return [("lightning_program.run", label) for label in labels]

    shared = "lightning_program.run_shared", None
    return run_jobs(
        tmp_path_factory.mktemp("runs"),
        (1, [*calls(NAMES), ("lightning_program.run_alone", None)]),
        (2, [*calls([*NAMES, "half"]), ("lightning_program.run_requeued", None)]),
        (3, calls(f"{name}:2-{name}" for name in RESUMED)),
        (1, [shared]),
        (4, [shared]),
    )


def assert_same(runs, ours, name, tolerance=5e-6):
    seen, expected = (torch.load(runs / each / "seen.pt") for each in (ours, f"1-{name}"))
    torch.testing.assert_close(seen, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", NAMES)
def test_weights_and_losses_are_those_of_one_process(runs, name):
    assert_same(runs, f"2-{name}", name)


@pytest.mark.parametrize("name", RESUMED)
def test_so_they_are_after_a_resume_on_three_ranks(runs, name):
    assert_same(runs, f"3-{name}", name)


def test_ranks_that_share_a_sample_are_given_the_same_batches(runs):
    torch.testing.assert_close(*(torch.load(runs / f"{ranks}-shared.pt") for ranks in (4, 1)))


def test_bf16_trains_near_fp32(runs):
    assert_same(runs, "2-half", "full", 0.03)


def test_a_full_checkpoint_is_lightnings_own_and_a_folder_keeps_one(runs):
    ours, plain = (torch.load(runs / f"{n}-full" / "last.ckpt") for n in (2, 1))
    torch.testing.assert_close(ours["state_dict"], plain["state_dict"])
    torch.testing.assert_close(*(each["optimizer_states"][0]["state"] for each in (ours, plain)))
    assert len(list((runs / "2-sharded" / "last.ckpt").glob("save-*"))) == 1


def test_slurms_warning_saves_at_the_end_of_the_step_and_requeues(runs):
    (saved,) = (runs / "requeued").glob("hpc_ckpt_1.ckpt/save-*/lightning.ckpt")
    assert torch.load(saved)["global_step"] == 2
    assert torch.load(runs / "commands.pt") == [["scontrol", "requeue", "7"]]


@pytest.mark.parametrize("option", ["tensor", "stage", "state_dict_type"])
def test_a_bad_option_is_refused_at_once(runs, option):
    kind, message = torch.load(runs / "alone.pt")["options"][option]
    assert kind == "OptionError" and option in message


def test_weights_only_reaches_the_loader_and_what_would_be_dropped_is_refused(runs):
    seen = torch.load(runs / "alone.pt")
    assert seen["steps"] == 4
    assert seen["plugin"][0] == "OptionError" and "Mine would not run" in seen["plugin"][1]


def test_each_optimizer_is_clipped_in_its_own_way(runs):
    torch.testing.assert_close(*torch.load(runs / "alone.pt")["two"])


def test_the_default_precision_leaves_a_modules_type(runs):
    assert torch.load(runs / "alone.pt")["type"] == torch.bfloat16
