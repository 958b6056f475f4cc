"""What the example did not show, and goes wrong in a step, ends all ranks with its cause."""

import pytest
from processes import HERE, Job


@pytest.mark.parametrize(
    ("fault", "cause", "has_a_line"),
    [
        ("draws", "calls aten::mul as it did not on the rank of stage 0", True),
        ("reads", "reads the memory of a tensor that an earlier stage made", True),
        ("goes_back", "in stage 1, and only stage 0 has that", True),
        ("remembers", "a tensor kept from an earlier pass", True),
        ("shares_a_buffer", "writes the buffer 'count', and 0 uses it too", False),
        ("raises", "KeyError", False),
        ("clears", "leave zero_grad() and step() to train_step", False),
    ],
)
def test_all_ranks_are_told(fault, cause, has_a_line):
    with Job(3, [HERE / "stage_fault_program.py", fault]) as job:
        for rank in range(3):
            assert job.wait(rank) == 1, job.output(rank)
            error = job.output(rank).rsplit("Traceback", 1)[1].split("Error: ", 1)[-1]
            assert cause in job.output(rank)
            assert not has_a_line or "# at fault" in error
