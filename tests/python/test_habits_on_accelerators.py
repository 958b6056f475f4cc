"""SyncBatchNorm, `.grad` and saving, where streams must be ordered."""

import functools

import pytest
import torch
import torch.distributed as dist
from devices import accelerator, on_accelerators
from processes import ON_GPUS
from reference import Scenario, Turn, assert_same_weights, rank, size
from test_gradient_access import EDITS, editing
from test_weight_access import saved_and_loaded
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import aliquot
from aliquot._core._model import is_prepared


def statistics(x, eps):
    return x.mean(0), (x.var(0, correction=0) + eps).rsqrt()


def gather_statistics(_x, means, inverses, running_mean, running_var, momentum, eps, counts):
    shares, total = counts[:, None] / counts.sum(), counts.sum()
    mean = (shares * means).sum(0)
    variance = (shares * (inverses**-2 - eps + (means - mean) ** 2)).sum(0)
    running_mean.lerp_(mean, momentum)
    running_var.lerp_(variance * total / (total - 1), momentum)
    return mean, (variance + eps).rsqrt()


def normalise(x, weight, bias, mean, inverse, _eps):
    return (x - mean) * inverse * weight + bias


def backward_reduce(slope, x, mean, inverse, *_):
    moment = (slope * (x - mean)).sum(0)
    return slope.sum(0), moment, moment * inverse, slope.sum(0)


def backward_elements(slope, x, mean, inverse, weight, total, moment, counts):
    return (slope - (total + (x - mean) * inverse**2 * moment) / counts.sum()) * inverse * weight


@functools.cache
def simulated_kernels():
    """Torch has these for GPUs alone. They take a matrix of samples by channels."""
    library = torch.library.Library("aten", "IMPL", "PrivateUse1")
    library.impl("batch_norm_stats", statistics)
    library.impl("batch_norm_gather_stats_with_counts", gather_statistics)
    library.impl("batch_norm_elemt", normalise)
    library.impl("batch_norm_backward_reduce", backward_reduce)
    library.impl("batch_norm_backward_elemt", backward_elements)
    return library


@on_accelerators(2)
def test_sync_batch_norm_is_batch_norm_over_all_ranks(simulator, stage):
    def train(model, optimizer, ranks):
        for step in range(3):
            for index in range(2):
                rows = torch.cat([Turn(each, step, index).numbers(5, 9) for each in ranks])
                (model(rows) - 1).square().mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()

    def build():
        layers = ((nn.Linear(9, 9), nn.BatchNorm1d(9), nn.Tanh()) for _ in range(2))
        return nn.Sequential(*(nn.Sequential(*each) for each in layers))

    with accelerator(simulator) as device:
        group = dist.new_group(backend=dist.get_default_backend_for_device(device))
        if not ON_GPUS:
            simulated_kernels()
        plain, optimizer = Scenario(build).fresh()
        train(plain, optimizer, range(size()))
        model, optimizer = Scenario(build).prepared(stage=stage)
        model = DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(model, group))
        train(model, optimizer, [rank()])
        assert_same_weights(model.module, plain, 2e-5)
        torch.testing.assert_close(list(model.buffers()), list(plain.buffers()))


@on_accelerators(2)
@pytest.mark.parametrize("edit", ["norm", "value", "centred"])
def test_gradients_are_edited_and_read_alone(simulator, edit, stage):
    seen = {False: [], True: []}

    def edit_and_read(model):
        EDITS[edit](model)
        if rank() == 0:
            seen[is_prepared(model)].append(model[0].weight.grad.cpu())

    with accelerator(simulator):
        editing(edit_and_read).check(stage=stage)
        torch.testing.assert_close(*seen.values())


@on_accelerators(2)
def test_one_rank_saves_a_weight_at_a_time(simulator):
    with accelerator(simulator) as device:
        model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(32))).to(device)
        aliquot.prepare(model, unit_bytes=64 * 64 * 4)
        expected, before = aliquot.full_state_dict(model), aliquot.stats(model).peak_bytes
        if rank() == 0:
            saved = saved_and_loaded(model.state_dict())
            torch.testing.assert_close(saved, expected, check_device=False)
        assert aliquot.stats(model).peak_bytes - before <= 6 * 64 * 64 * 4
