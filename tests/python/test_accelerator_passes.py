"""Budgets, recomputing and tensor parallelism on an accelerator; devices.py says which."""

import ctypes

import pytest
import torch
from devices import accelerator, on_accelerators
from processes import ON_GPUS
from reference import Scenario, Turn, assert_same_weights, linears, rank, size
from staged import Staged, squares
from staged import tower as residual_tower
from test_schedules import assert_delayed, simulate
from test_tensor import check_that_differences_are_refused
from torch import nn
from torch.utils.checkpoint import checkpoint

import aliquot

MIB = 2**20


def tower():
    return nn.Sequential(*(layer for _ in range(6) for layer in (nn.Linear(64, 64), nn.Tanh())))


def of_rows(model, rows):
    return model(Turn(0, 0).numbers(rows, 64)).square().mean()


@on_accelerators(1)
def test_a_budget_leaves_the_users_peak_alone_and_is_not_misled_by_it(simulator):
    with accelerator(simulator) as device:
        torch.empty(64 * MIB, dtype=torch.uint8, device=device)
        peak = torch.accelerator.max_memory_allocated()
        model, _ = Scenario(tower).prepared(memory="1GiB", example=(of_rows, 1024))
        assert torch.accelerator.max_memory_allocated() >= peak >= 64 * MIB
        # Six saved results of a quarter MiB, and a few more while the loss is worked out.
        assert 1.5 * MIB < aliquot.stats(model).predicted["activations"] < 4 * MIB


@on_accelerators(1)
def test_a_checkpointed_function_is_never_measured_on_zeros(simulator):
    """On a GPU, the assertion that they might trip would end the process."""
    least = []

    def logarithm(x):
        least.append(x.min().item())
        return x.log()

    def loss(model, rows):
        positive = model(Turn(0, 0).numbers(rows, 64)).exp()
        return checkpoint(logarithm, positive, use_reentrant=True).mean()

    with accelerator(simulator):
        Scenario(tower).prepared(memory="1GiB", example=(loss, 64))
    # Forward and backward, once to load the kernels and once to time them.
    assert len(least) == 4
    assert min(least) > 0


@pytest.mark.skipif(ON_GPUS, reason="the host cannot write a GPU's memory")
@on_accelerators(1)
def test_a_pointer_into_the_devices_memory_keeps_a_tensor_from_being_replayed(simulator):
    class Negated(torch.autograd.Function):
        @staticmethod
        def forward(_ctx, x):
            pointer = x.data_ptr()
            negated = (-x).cpu()
            torch.accelerator.synchronize()  # A real kernel would be ordered by the stream.
            ctypes.memmove(pointer, negated.data_ptr(), x.nbytes)
            return x.view_as(x)

        @staticmethod
        def backward(_ctx, gradient):
            return -gradient

    def loss(model, turn):
        x = turn.numbers(64, 64)
        for layer in model[::2]:
            y = layer(x) * 2
            x = x + (y + 1).sin() + (Negated.apply(y) + 1).sin()
        return x.square().mean()

    with accelerator(simulator):
        Scenario(tower, loss, steps=1).check(activations="recompute", unit_bytes=2**16)


@on_accelerators(2)
def test_tensor_parallel_ranks_whose_data_differs_are_refused(simulator):
    if size() > 1:
        with accelerator(simulator):
            check_that_differences_are_refused()


@on_accelerators(2)
def test_a_pipeline_compares_every_element_of_a_large_batch(simulator):
    if size() == 1:
        return
    with accelerator(simulator) as device:
        scenario = Staged(lambda: residual_tower().to(device), steps=1)
        model, optimizer = scenario.fresh()
        aliquot.prepare(model, optimizer, pipeline=2, cuts=["3"], timeout=30)
        for place in (1, 4096 * 33 + 7, 9 * 20_000 - 1):
            nearly = torch.zeros(20_000, 9)
            nearly.view(-1)[place] = rank() * 1e-30
            with pytest.raises(aliquot.Error, match="different data"):
                aliquot.train_step(model, optimizer, squares, [nearly.to(device)])
        scenario.train(model, optimizer)
        assert_same_weights(model, scenario.plain(1)[0], 2e-5)


@pytest.mark.skipif(ON_GPUS, reason="it shrinks the simulated card")
@on_accelerators(1)
def test_a_budget_keeps_to_what_the_card_has_free(simulator):
    options = {"memory": "1GiB", "example": (of_rows, 8192), "activations": "keep"}
    with accelerator(simulator):
        in_use = torch.accelerator.memory_allocated()
        try:
            torch.ops.late.set_capacity(in_use + 256 * MIB)
            model, _ = Scenario(tower).prepared(**options)
            assert "but the device has room for only" in aliquot.stats(model).plan
            del model
            torch.ops.late.set_capacity(in_use + 16 * MIB)
            with pytest.raises(aliquot.OptionError, match=r"do not fit.*room for only"):
                Scenario(tower).prepared(**options)
        finally:
            torch.ops.late.set_capacity(64 * 1024 * MIB)


@pytest.mark.parametrize("reentrant", [False, True])
@on_accelerators(2)
def test_a_checkpointed_function_runs_again_on_its_stashed_weights(simulator, reentrant):
    def forward(model, x):
        return model["c"](checkpoint(model["b"], model["a"](x).tanh(), use_reentrant=reentrant))

    with accelerator(simulator) as device:
        scenario = Staged(
            lambda: linears("abc").to(device),
            lambda model, x: squares(lambda x: forward(model, x), x),
            steps=2,
        )
        model, optimizer = scenario.prepared(pipeline=2, cuts="c", schedule="pipedream")
        scenario.train(model, optimizer)
        groups = [[batch] for step in range(2) for batch in scenario.batches(0, step)]
        expected = simulate(scenario, groups, lambda name: name[0] != "c", int)
        assert_delayed(model, expected, scenario, groups)
