"""Lightning on several ranks, against its own run in one process."""

import pytest
import torch
from processes import HERE, Job, torchrun_variables

import aliquot

NAMES = ["full", "sharded", "manual", "twice"]
RESUMED = NAMES[:3]


def variables(rank, size):
    return torchrun_variables(rank, size) | {"LOCAL_RANK": str(rank), "GROUP_RANK": "0"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for size, engine, labels in (
        (1, "plain", NAMES),
        (2, "aliquot", [*NAMES, "half"]),
        (3, "aliquot", [f"{name}:aliquot-2-{name}" for name in RESUMED]),
    ):
        arguments = [HERE / "lightning_program.py", engine, folder, *labels]
        with Job(size, arguments, {}, variables) as job:
            assert job.wait(0, 400) == 0, job.output(0)
            job.succeed()
    return folder


def assert_same(runs, ours, name, tolerance=5e-6):
    seen, expected = (torch.load(runs / each / "seen.pt") for each in (ours, f"plain-1-{name}"))
    torch.testing.assert_close(seen, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", NAMES)
def test_weights_and_losses_are_those_of_one_process(runs, name):
    assert_same(runs, f"aliquot-2-{name}", name)


@pytest.mark.parametrize("name", RESUMED)
def test_so_they_are_after_a_resume_on_three_ranks(runs, name):
    assert_same(runs, f"aliquot-3-{name}-resumed", name)


def test_bf16_trains_near_fp32(runs):
    assert_same(runs, "aliquot-2-half", "full", 0.03)


def test_a_full_checkpoint_is_lightnings_own_and_a_folder_keeps_one(runs):
    ours, plain = (torch.load(runs / f"{n}-full" / "last.ckpt") for n in ("aliquot-2", "plain-1"))
    torch.testing.assert_close(ours["state_dict"], plain["state_dict"])
    torch.testing.assert_close(*(each["optimizer_states"][0]["state"] for each in (ours, plain)))
    assert len(list((runs / "aliquot-2-sharded" / "last.ckpt").glob("save-*"))) == 1


@pytest.mark.parametrize("options", [{"tensor": 2}, {"stage": 4}, {"state_dict_type": "local"}])
def test_a_bad_option_is_refused_at_once(options):
    from aliquot.lightning import Strategy

    with pytest.raises(aliquot.OptionError, match=next(iter(options))):
        Strategy(**options)
