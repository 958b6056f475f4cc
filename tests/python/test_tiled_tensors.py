"""A tiled tensor as the program meets it: held, printed, saved, and given to other code."""

import copy
import ctypes
import io
import os
import tempfile
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from reference import Scenario, Turn, adamw, rank, sgd
from tiling import check
from torch import nn
from torch.utils.checkpoint import checkpoint

import aliquot


def outputs(optimizer=sgd, width=300):
    """A model, its optimizer, an input, its tiled result, and plain PyTorch's."""
    scenario = Scenario(lambda: nn.Linear(20, width), optimizer=optimizer)
    x = Turn(0, 0).numbers(400, 20)
    model, optimizer = scenario.prepared(tile_bytes=20_000)
    return model, optimizer, x, model(x), scenario.fresh()[0](x).detach()


@pytest.mark.ranks(1)
@pytest.mark.parametrize("change", ["step", "edit", "load", "input", "free"])
def test_a_result_keeps_its_value_when_what_it_is_computed_from_changes(change):
    model, optimizer, x, result, expected = outputs(adamw)
    if change == "step":
        result.sum().backward()
        optimizer.step()
    elif change == "edit":
        model.weight.data.zero_()
    elif change == "load":
        model.load_state_dict(
            {name: each * 0 for name, each in aliquot.full_state_dict(model).items()}
        )
    elif change == "input":
        x.zero_()
    else:
        del model, optimizer
    torch.testing.assert_close(result.detach(), expected)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("changed", ["input", "weight"])
def test_what_changes_unseen_is_an_error(changed):
    model, _, x, result, _ = outputs()
    (x if changed == "input" else model.weight.detach()).numpy()[5] = 1
    with pytest.raises(RuntimeError, match="has changed since"):
        result.sum()


@pytest.mark.ranks(1)
def test_a_result_can_be_printed_saved_and_made_an_array():
    _, _, _, result, expected = outputs()
    result = result.detach()
    assert str(result) == str(expected)
    assert result[7, :3].tolist() == pytest.approx(expected[7, :3].tolist(), abs=1e-5)
    torch.save(result * 2, file := io.BytesIO())
    torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue())), expected * 2)
    torch.testing.assert_close(copy.deepcopy(result + 1), expected + 1)
    torch.testing.assert_close(torch.from_dlpack(result - 1), expected - 1)
    result[3].numpy()[:] = 0
    assert result[3].count_nonzero() == 0
    np.testing.assert_allclose(result.numpy()[4:], expected[4:], atol=1e-5)


@pytest.mark.ranks(1)
def test_another_thread_is_told_to_untile():
    _, _, _, result, expected = outputs()
    seen = []

    def look():
        try:
            seen.append(result.detach().sum())
        except RuntimeError as error:
            seen.append(str(error))

    for _ in range(2):
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()
        aliquot.untile(result)
    assert "aliquot.untile" in seen[0]
    torch.testing.assert_close(seen[1], expected.sum(), atol=0.05, rtol=0)


class Bank(nn.Linear):
    def __init__(self):
        super().__init__(9, 90)
        self.register_buffer("bank", torch.zeros(60, 90))

    def forward(self, x):
        result = super().forward(x)
        self.bank = 0.9 * self.bank + result.detach()
        return result * self.bank


@pytest.mark.ranks(1)
def test_a_buffer_that_is_replaced_by_a_tiled_tensor_trains_and_is_saved():
    scenario = Scenario(Bank, lambda model, turn: model(turn.numbers(60, 9)).mean(), steps=2)
    model, optimizer = scenario.check(tile_bytes=8000)
    result = model(Turn(0, 0).numbers(60, 9)).detach()
    with tempfile.TemporaryDirectory() as folder:
        aliquot.save(folder, model, optimizer, extra={"result": result})
        again, _ = scenario.prepared()
        assert torch.equal(aliquot.load(folder, again)["result"], result)
    assert torch.equal(again.bank, model.bank)


@pytest.mark.ranks(1)
def test_copies_of_weights_are_ordinary_and_safetensors_saves_a_tiled_result():
    from safetensors.torch import load, save

    model, _ = Scenario(lambda: nn.Linear(20, 300)).prepared(tile_bytes=20_000)
    assert not aliquot._engine.is_tiled(model.weight.detach().to(torch.float64))
    _, _, _, result, expected = outputs()
    torch.testing.assert_close(load(save({"result": result.detach()}))["result"], expected)


@pytest.mark.ranks(1)
def test_a_forked_process_tiles_nothing():
    _, _, _, result, _ = outputs()
    assert result.requires_grad
    if (child := os.fork()) == 0:
        os._exit(int(aliquot._engine.is_tiled(torch.ones(99, 999).mul_(2) + 1)))
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.ranks(2)
def test_ranks_of_which_one_needs_tiles_stay_in_step_in_the_examples_collectives():
    def loss(model, rows):
        hidden = model(torch.ones(rows, 9))
        torch.distributed.all_reduce(hidden.detach().mean())
        return hidden.square().mean()

    scenario = Scenario(lambda: nn.Linear(9, 4096))
    model, _ = scenario.prepared(memory="96MiB", example=(loss, 8 + 8000 * rank()), unit_bytes=None)
    assert ("are divided" in aliquot.stats(model).plan) == (rank() == 1)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


class NegatedByPointer(torch.autograd.Function):
    @staticmethod
    def forward(_ctx, x):
        result = torch.empty_like(x)
        negated = -x
        ctypes.memmove(result.data_ptr(), negated.data_ptr(), x.nbytes)
        return result

    @staticmethod
    def backward(_ctx, gradient):
        return -gradient


def penalised(x):
    (slope,) = torch.autograd.grad(x.sin().softmax(1).square().sum(), x, create_graph=True)
    return slope


AUTOGRAD = {
    "function": Doubled.apply,
    "raw kernel": NegatedByPointer.apply,
    "reentrant checkpoint": lambda x: checkpoint(F.dropout, x.exp(), use_reentrant=True),
    "checkpoint": lambda x: checkpoint(lambda y: F.dropout(y.exp()).sin(), x, use_reentrant=False),
    "double backward": penalised,
    "hook": lambda x: (x.register_hook(lambda gradient: gradient.clamp(-1, 1)), x * 2)[1],
}


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", AUTOGRAD)
def test_autograd_sees_ordinary_tensors(name):
    check(AUTOGRAD[name], [(3, 9, 40)], 2048)


@pytest.mark.ranks(1)
def test_a_tensor_of_more_than_two_to_the_31_elements_is_indexed_rightly():
    model, _ = aliquot.prepare(nn.Embedding(2**16, 1), tile_bytes="1MiB")
    with torch.inference_mode():
        column = model(torch.arange(2**16))
        table = model(torch.arange(2**16)) * column[: 2**15 + 7].T
        table.view(-1)[2**31 + 5 :: 1000] = 7
        expected = (column[-3:] * column[: 2**15 + 7].T).flatten()
        expected[(2**31 + 5 - table.numel() + expected.numel()) % 1000 :: 1000] = 7
        assert table.numel() > 2**31
        assert torch.equal(table[-3:].flatten(), expected)
