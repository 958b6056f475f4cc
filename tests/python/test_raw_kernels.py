"""Kernels that write memory behind autograd's back get plain PyTorch's gradients."""

import ctypes
import tempfile
import threading

import numpy as np
import pytest
import torch
from reference import Scenario, Turn, assert_identical
from test_tensor import SplitScenario
from torch import nn
from workloads import MIB, smallest_in

import aliquot


def floats_at(pointer, count):
    return np.ctypeslib.as_array((ctypes.c_float * count).from_address(pointer))


def by_pointer(tensor):
    return floats_at(tensor.data_ptr(), tensor.numel())


def by_another_thread(tensor):
    pointers = []
    thread = threading.Thread(target=lambda: pointers.append(tensor.data_ptr()))
    thread.start()
    thread.join()
    return floats_at(pointers[0], tensor.numel())


# Each gives a flat array on the memory of a contiguous tensor.
ROUTES = {
    "pointer": by_pointer,
    "storage": lambda x: floats_at(x.untyped_storage().data_ptr(), x.numel()),
    "numpy": lambda x: x.detach().numpy().reshape(-1),
    "dlpack": lambda x: by_pointer(torch.from_dlpack(x.detach())),
    "thread": by_another_thread,
}


class Negated(torch.autograd.Function):
    """Like Liger's rotary embedding."""

    @staticmethod
    def forward(_ctx, x, memory_of):
        memory_of(x)[:] *= -1
        return x.view_as(x)

    @staticmethod
    def backward(_ctx, gradient):
        return -gradient, None


class Squared(torch.autograd.Function):
    """Like Liger's SwiGLU, whose backward puts the gradient in place of what it saved."""

    @staticmethod
    def forward(ctx, x, memory_of):
        ctx.save_for_backward(x)
        ctx.memory_of = memory_of
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        (x,) = ctx.saved_tensors
        ctx.memory_of(x)[:] *= 2 * gradient.numpy().reshape(-1)
        return x.detach().clone(), None


@torch.library.custom_op("raw_kernels::halved", mutates_args=())
def halved(x: torch.Tensor) -> torch.Tensor:
    by_pointer(x)[:] *= 0.5
    return torch.ones(())


def input_of_a_function(x, memory_of):
    return Negated.apply(x * 2, memory_of) + 1


def outside_a_function(x, memory_of):
    y = x * 2
    memory_of(y)[::2] = 0.25
    return y + 1


def after_it_was_read(x, memory_of):
    y = x * 2
    before = (y + 1).sin()
    return before + Negated.apply(y, memory_of)


def after_it_was_saved(x, memory_of):
    y = x * 2
    z = y.sin()
    memory_of(y)[:] += 1
    del y
    return z


def own_buffer_used_twice(x, memory_of):
    scratch = torch.empty_like(x)
    memory = memory_of(scratch)
    for value in (1, 2):
        memory[:] = value
        x = (x + scratch).sin()
    return x


def changed_by_apply(x, _memory_of):
    shift = torch.ones(64)
    x = (x + shift).sin()
    shift.apply_(lambda _: 2)
    return x


def data_that_was_read(x, memory_of):
    shift = torch.ones(x.shape)
    x = (x + shift).sin()
    memory_of(shift)[:] = 3
    return x


def saved_and_written_in_backward(x, memory_of):
    with torch.no_grad():
        kept = x * 3
    kept.requires_grad_()
    y = kept.sum() * 0 + x * 2
    earlier = (y + kept).sin() + y.cos()
    for _ in range(6):
        earlier = earlier.tanh()
    return earlier + Squared.apply(y, memory_of) + Squared.apply(kept, memory_of)


def undeclared_by_an_operator(x, _memory_of):
    y = x * 2
    before = (y + 1).sin()
    return before * halved(y.detach()) + y


WRITES = [
    *(input_of_a_function, outside_a_function, after_it_was_read, after_it_was_saved),
    *(own_buffer_used_twice, data_that_was_read, saved_and_written_in_backward),
    *(changed_by_apply, undeclared_by_an_operator),
]


def layers():
    return nn.ModuleList(nn.Linear(64, 64) for _ in range(6))


def loss_with(write, memory_of, rows=64):
    def loss(model, turn):
        x = turn.numbers(rows, 64)
        for layer in model:
            x = x + write(layer(x), memory_of).sin().cos()
        return x.square().mean()

    return loss


@pytest.mark.ranks(1)
@pytest.mark.parametrize("policy", ["recompute", "swap"])
@pytest.mark.parametrize("write", [each.__name__ for each in WRITES])
def test_what_a_kernel_may_have_written_is_never_replayed(write, policy):
    for memory_of in ROUTES.values():
        scenario = Scenario(layers, loss_with(globals()[write], memory_of), steps=1)
        with tempfile.TemporaryDirectory() as folder:
            model, _ = scenario.check(activations=policy, offload_dir=folder, unit_bytes=2**16)
            stats = aliquot.stats(model)
        assert stats.seconds["recompute"] if policy == "recompute" else stats.disk_bytes_read


@pytest.mark.ranks(1)
@pytest.mark.parametrize("write", ["input_of_a_function", "after_it_was_read"])
def test_a_tight_budget_has_room_for_what_kernels_write(write):
    scenario = Scenario(layers, loss_with(globals()[write], by_pointer, 8192), steps=1)
    example = (scenario.loss, Turn(0, 0))
    scenario.plain()  # so that the libraries are in
    with pytest.raises(aliquot.OptionError, match="do not fit the budget") as refusal:
        scenario.prepared(memory=1, example=example, tile_bytes=0)
    # What the planner finds varies by two tensors with the operators' times.
    budget = smallest_in(refusal.value) + 6 * MIB
    model, optimizer = scenario.prepared(
        memory=budget, example=example, unit_bytes=2**16, tile_bytes=0
    )
    assert "recomputed" in aliquot.stats(model).plan
    scenario.run(model, optimizer, [0], None)
    kept, _ = scenario.sharded(unit_bytes=2**16)
    assert_identical(aliquot.full_state_dict(model), aliquot.full_state_dict(kept))


@pytest.mark.ranks(1)
def test_what_kernels_write_during_the_example_is_put_back():
    model = nn.Linear(8, 8)
    for name in ("by_pointer", "by_old_array"):
        model.register_buffer(name, torch.zeros(4))
    array, batch = model.by_old_array.numpy(), torch.ones(2, 8)

    def loss_fn(model, x):
        by_pointer(model.by_pointer)[:] += 1
        array[:] += 1
        by_pointer(x)[:] += 1
        return model(x).sum()

    optimizer = torch.optim.SGD(model.parameters())
    aliquot.prepare(model, optimizer, memory="4GiB", example=(loss_fn, batch))
    assert model.by_pointer.tolist() == model.by_old_array.tolist() == [0] * 4
    assert batch.equal(torch.ones(2, 8))


@pytest.mark.ranks(2)
def test_a_sum_over_tensor_parallel_ranks_may_be_written():
    plan = {"[024]": "column", "[135]": "row"}

    def loss(model, turn):
        x = turn.numbers(64, 64)
        for up, down in zip(model[::2], model[1::2], strict=True):
            x = x + (Negated.apply(down(up(x).tanh()), by_pointer) + 1).sin()
        return x.square().mean()

    def build():
        return nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(6))

    SplitScenario(build, loss, plan=plan, steps=1).check(activations="recompute", unit_bytes=2**16)
