"""`memory=` in a pipeline, whose stages hold several passes at once."""

import functools
import json
import time

import pytest
import torch
from processes import HERE, Job
from reference import rank
from staged import squares
from torch import nn

import aliquot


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


@pytest.mark.ranks(2)
def test_what_waits_between_stages_is_predicted():
    def build():
        return nn.Sequential(nn.Linear(4, 2048), nn.Linear(2048, 4)), (squares, batches[0])

    torch.manual_seed(0)
    batches = torch.randn(8, 1024, 4).unbind()
    options = {"pipeline": 2, "schedule": "gpipe", "activations": "keep"}
    plan = aliquot.plan(build, device="cpu", ranks=2, batch=8, precision="fp32", **options)
    model, example = build()
    model[0].bias.register_hook(lambda _: time.sleep(0.1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
    aliquot.prepare(model, optimizer, memory="4GiB", example=example, **options)
    with aliquot.record(model) as peaks:
        aliquot.train_step(model, optimizer, squares, batches)
    assert max(peak.bytes for peak in peaks) < 1.02 * plan.layouts[0].peak.bytes
    held = peaks[rank()].by_kind["activations"]
    assert held < 1.02 * aliquot.stats(model).predicted["activations"]
