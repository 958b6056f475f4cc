"""A rank's fault ends the ranks of every group, which name it by its number in the job."""

import re

import pytest
from processes import HERE, Job

PROGRAM = HERE / "layout_fault_program.py"


@pytest.mark.parametrize(
    ("fault", "culprit", "transport", "message"),
    [
        ("dies", 3, "auto", "rank 3 died"),
        ("dies", 2, "c10d", "rank 2 died"),
        ("sleeps", 3, "auto", "rank 3 had not arrived after timeout=5"),
        ("exits", 1, "c10d", r"called aliquot.train_step\(\) while rank 1 exited"),
        ("saves_alone", 2, "auto", r"rank 2 called aliquot.full_state_dict\(\)"),
    ],
)
def test_all_groups_end_and_name_the_rank_at_fault(fault, culprit, transport, message):
    with Job(4, [PROGRAM, fault, culprit, transport]) as job:
        for rank in set(range(4)) - {culprit}:
            code, output = job.wait(rank), job.output(rank)
            assert code == 1, output
            assert re.search(message, output), output
            assert f"(rank {rank} was waiting for " in output


def test_all_groups_are_left_in_order(transport):
    with Job(4, [PROGRAM, "none", 0, transport]) as job:
        job.succeed()
        assert all(job.output(rank).strip() == "finished" for rank in range(4))


def test_a_shard_group_that_spoils_its_step_ends_the_others():
    with Job(2, [HERE / "spoilt_group_program.py"]) as job:
        assert job.wait(0) == 1
        assert "is not finite" in job.output(0)
