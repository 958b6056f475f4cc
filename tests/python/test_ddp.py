"""A script that was written for DistributedDataParallel needs only `prepare` added."""

import copy

import pytest
import torch
import torch.distributed as dist
from reference import Scenario, Turn, assert_same_weights, rank, regression, size
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

import aliquot


class Named(DistributedDataParallel):
    def forward(self, x):
        return super().forward(x * 1)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wrapper", [DistributedDataParallel, Named], ids=["plain", "subclass"])
@pytest.mark.parametrize("when", ["before", "after"])
def test_a_wrapped_model(wrapper, when, stage):
    scenario = Scenario(passes=lambda *_: 2, steps=3)
    model, optimizer = scenario.fresh()
    if when == "after":
        aliquot.prepare(model, optimizer, stage=stage)
    wrapped = wrapper(model, find_unused_parameters=True)
    wrapped.register_comm_hook(None, default_hooks.allreduce_hook)
    if when == "before":
        assert aliquot.prepare(wrapped, optimizer, stage=stage)[0] is wrapped
    for step in range(scenario.steps):
        with wrapped.no_sync():
            regression(wrapped, Turn(rank(), step, 0)).backward()
        regression(wrapped, Turn(rank(), step, 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert isinstance(wrapped, wrapper)
    assert_same_weights(wrapped.module, scenario.plain()[0])
    assert list(aliquot.full_state_dict(wrapped)) == list(wrapped.state_dict())
    with pytest.raises(aliquot.Error, match=r"go on calling optimizer\.step"):
        wrapped.join()


@pytest.mark.ranks(2)
def test_a_wrapper_that_does_other_work_is_refused_and_still_works():
    def summing(_state, bucket):
        return (
            dist.all_reduce(bucket.buffer(), async_op=True)
            .get_future()
            .then(lambda f: f.value()[0])
        )

    model = DistributedDataParallel(nn.Linear(2, 1))
    model.register_comm_hook(None, summing)
    with pytest.raises(aliquot.OptionError, match=r"communication hook .*summing"):
        aliquot.prepare(model)
    model(torch.ones(2)).backward()
    assert model.module.bias.grad.item() == size()


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:`broadcast_buffers`")
@pytest.mark.parametrize("when", ["before", "after"])
def test_buffers_that_are_not_broadcast_stay_each_ranks_own(when):
    def train(prepare):
        model, optimizer = Scenario(lambda: nn.BatchNorm1d(9)).fresh()
        if when == "after":
            prepare(model, optimizer)
        wrapped = DistributedDataParallel(model, broadcast_buffers=False)
        if when == "before":
            prepare(wrapped, optimizer)
        for step in range(2):
            wrapped(Turn(rank(), step).numbers(6, 9)).sum().backward()
            optimizer.step()
        assert not wrapped.broadcast_buffers and not wrapped.find_unused_parameters
        return copy.deepcopy(wrapped).state_dict()

    torch.testing.assert_close(train(aliquot.prepare), train(lambda *_: None))
