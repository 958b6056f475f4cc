"""What a rank holds and sends, by the ledger and by the system."""

import ctypes
import gc
import resource
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from reference import Scenario, Turn, adamw, rank, size
from torch import nn

import aliquot

STATE = ("weights", "master", "gradients", "optimizer")
# Bytes a parameter, as (on every rank, divided among the ranks), by stage.
FORMULAS = {
    "fp32": [(16, 0), (8, 8), (4, 12), (0, 16)],
    "bf16": [(14, 0), (4, 10), (2, 12), (0, 14)],
    "fp16": [(16, 0), (4, 12), (2, 14), (0, 16)],
}


def stack(width, depth, steps=2):
    def build():
        return nn.Sequential(*(nn.Linear(width, width) for _ in range(depth)))

    def loss(model, turn):
        return model(turn.numbers(2, width)).float().square().mean()

    return Scenario(build, loss, adamw, steps=steps, options={"unit_bytes": None})


def count(model):
    return sum(parameter.numel() for parameter in model.parameters())


def held(model):
    return aliquot.stats(model).memory["host"]


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("precision", FORMULAS)
def test_model_state_follows_each_stages_formula(precision, stage, transport):
    model, _ = stack(161, 8).sharded(stage=stage, transport=transport, precision=precision)
    whole, divided = FORMULAS[precision][stage]
    stats = aliquot.stats(model)
    state = sum(held(model)[kind] for kind in STATE)
    assert state / count(model) == pytest.approx(whole + divided / size(), rel=0.015)
    assert [held(model)[kind] for kind in STATE] == [stats.predicted[kind] for kind in STATE]
    assert 0.85 * stats.predicted_peak_bytes < stats.peak_bytes <= stats.predicted_peak_bytes, stats
    assert sum(stats.data_parallel.values()) == 16 * count(model)


def page_faults():
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt


def anonymous_bytes():
    return 1024 * int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])


@pytest.mark.ranks(1, ALIQUOT_KERNELS="portable")
def test_a_steady_step_reuses_its_pages_and_idle_ones_go_back():
    scenario = Scenario(loss=lambda model, _: model(torch.ones(300_000, 9)).mean(), steps=2)
    model, optimizer = scenario.sharded()
    faults, busy = page_faults(), anonymous_bytes()
    scenario.run(model, optimizer, [0], None)
    assert page_faults() - faults < 500  # One of its tensors has 9,000 pages.
    Scenario(steps=10).run(model, optimizer, [0], None)
    assert anonymous_bytes() < busy - 100 * 2**20


def resident_bytes():
    """Of the whole job, with shared pages counted once."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    dist.barrier()
    lines = Path("/proc/self/smaps_rollup").read_text().splitlines()
    kinds = ("Pss_Anon:", "Pss_Shmem:")
    own = torch.tensor(sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(kinds)))
    dist.all_reduce(own)
    return own.item()


@pytest.mark.ranks(2)
def test_the_ledger_agrees_with_the_system(stage, transport):
    def settled():
        # The other ranks' leave to free a model comes with their next call.
        aliquot.prepare(nn.Linear(1, 1))
        return resident_bytes()

    options = {"stage": stage, "transport": transport, "precision": "bf16"}
    stack(1000, 1).sharded(**options)
    before = settled()
    model, optimizer = stack(1000, 12).sharded(**options)
    ledger = torch.tensor(sum(held(model).values()))
    dist.all_reduce(ledger)
    assert settled() - before == pytest.approx(ledger.item(), rel=0.04)
    del model, optimizer
    gc.collect()
    assert settled() - before < 0.04 * ledger.item()


@pytest.mark.ranks(2)
def test_frozen_parameters_carry_weights_alone(stage, transport):
    scenario = stack(101, 8)
    build = scenario.build

    def mostly_frozen():
        model = build()
        model[1:].requires_grad_(False)
        return model

    scenario.build = mostly_frozen
    model, _ = scenario.sharded(stage=stage, transport=transport, precision="bf16")
    beyond_weights = sum(held(model)[kind] for kind in STATE[1:])
    whole, divided = FORMULAS["bf16"][stage]
    expected = whole + divided / 2 - (1 if stage == 3 else 2)
    assert beyond_weights / count(model[0]) == pytest.approx(expected, rel=0.02)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("passes", [1, 3])
def test_a_steady_step_allocates_nothing(passes, stage, transport):
    scenario = stack(101, 8, steps=3)
    scenario.passes = lambda rank, step: passes
    model, optimizer = scenario.sharded(stage=stage, transport=transport, precision="bf16")
    before = held(model)
    scenario.run(model, optimizer, [rank()], None)
    assert held(model) == before


@pytest.mark.ranks(2)
def test_weights_are_released_even_where_inputs_need_no_gradient():
    def branches(model, turn):
        x = turn.numbers(2, 64)
        return sum(branch[1](branch[0](x)).square().mean() for branch in model)

    def build():
        pairs = ([nn.Linear(64, 64, bias=False) for _ in range(2)] for _ in range(8))
        return nn.ModuleList(nn.ModuleList(pair) for pair in pairs)

    unit = 64 * 64 * 4
    model, _ = Scenario(build, branches).sharded(transport="c10d", unit_bytes=unit)
    branches(model, Turn(rank(), 0)).backward()
    stats = aliquot.stats(model)
    assert (stats.gathered_bytes, stats.peak_gathered_bytes) == (0, 3 * unit)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [2, 3])
def test_gradients_are_freed_while_backward_runs(stage, transport):
    model, _ = stack(101, 40).sharded(stage=stage, transport=transport, unit_bytes="41KiB")
    stats = aliquot.stats(model)
    assert stats.peak_bytes - sum(held(model).values()) < 4 * count(model) / 8


@pytest.mark.ranks(3)
def test_traffic_is_the_minimum(stage, transport):
    scenario = stack(101, 40)
    model, optimizer = scenario.sharded(stage=stage, transport=transport, precision="bf16")
    before = aliquot.stats(model).bytes_sent
    scenario.run(model, optimizer, [rank()], None)
    sent = torch.tensor(aliquot.stats(model).bytes_sent - before)
    dist.all_reduce(sent)
    passes = sent.item() / scenario.steps / (2 * count(model) * (size() - 1))
    expected = 2 if stage < 3 else {"auto": 1, "c10d": 3}[transport]
    # Backward finds the last units of forward still there, and a unit is padded to equal slices.
    assert expected * 0.93 < passes < expected * 1.01
    assert aliquot.stats(model).transport == {"auto": "shared memory", "c10d": "c10d"}[transport]
