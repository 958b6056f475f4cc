"""What other tests rely on: forked ranks behave as started ones, and peaks are measured truly."""

import signal

import pytest
import torch
from footprint import mark_baseline, measure
from processes import Job

MIB = 2**20

ENDING = """
import atexit, sys, weakref
class Model: pass
model = Model()
alive = weakref.ref(model)
atexit.register(lambda: print("at exit", __name__, bool(alive()), hasattr(sys, "last_value")))
"""


@pytest.mark.parametrize("fresh", [False, True])
@pytest.mark.parametrize(
    ("ending", "code", "raised"),
    [
        ("pass", 0, False),
        ("sys.exit(3)", 3, False),
        ("raise ValueError", 1, True),
        ("raise KeyboardInterrupt", -signal.SIGINT, True),
    ],
)
def test_a_forked_rank_ends_as_a_fresh_one(ending, code, raised, fresh, tmp_path):
    (tmp_path / "program.py").write_text(ENDING + ending)
    with Job(1, [tmp_path / "program.py"], fresh=fresh) as job:
        assert job.wait(0) == code
        assert f"at exit __main__ True {raised}" in job.output(0)


def test_ranks_do_not_share_a_hash_seed(tmp_path):
    (tmp_path / "program.py").write_text("print(hash('name'))")
    with Job(2, [tmp_path / "program.py"]) as job:
        job.succeed()
        assert job.output(0) != job.output(1)


def allocate(before, after):
    held = torch.ones(before, dtype=torch.uint8)
    torch.ones(4 * before, dtype=torch.uint8)
    mark_baseline()
    return torch.ones(after, dtype=torch.uint8)[-1] + held[-1]


@pytest.mark.parametrize("size", [1, 100 * MIB])
def test_the_peak_counts_what_came_and_went_after_the_baseline(size):
    result, peak = measure(allocate, before=50 * MIB, after=size)
    assert result == 2
    assert peak == pytest.approx(size, abs=8 * MIB)


def forget_the_baseline():
    pass


def test_a_measurement_that_goes_wrong_says_how():
    with pytest.raises(AssertionError, match="negative dimension"):
        measure(allocate, before=1, after=-1)
    with pytest.raises(AssertionError, match="never called mark_baseline"):
        measure(forget_the_baseline)
