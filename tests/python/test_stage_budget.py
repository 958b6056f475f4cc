"""`memory=` in a pipeline, whose stages hold several passes at once."""

import functools
import json

import pytest
from processes import HERE, Job


@functools.cache
def by_rank(schedule, mib):
    with Job(2, [HERE / "stage_budget_program.py", schedule, mib]) as job:
        job.succeed()
        return [json.loads(job.output(rank).splitlines()[-1]) for rank in range(2)]


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe", "zero-bubble", "interleaved"])
def test_every_rank_is_within_a_budget_that_needs_recomputing(schedule):
    budget = 130
    unbounded, expected, _ = by_rank("1f1b", 4096)[0]
    assert unbounded > 1.2 * (budget << 20)
    assert "is recomputed" in by_rank(schedule, budget)[0][2]
    for peak, losses, _ in by_rank(schedule, budget):
        assert peak <= budget << 20
        assert losses == expected
