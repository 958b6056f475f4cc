"""Accelerators on several axes, whose collectives are launched in the program's order."""

import late_device
import pytest
import reference
import torch
from devices import accelerator, on_accelerators
from processes import HERE, Job
from reference import Scenario, Turn, adamw, assert_same_weights, rank, size
from staged import Staged, squares, tower
from test_accelerator import TOLERANCE, check, simulated_only
from test_two_levels import PLAN
from torch import nn

import aliquot

SPLIT = {"tensor": 2, "tensor_plan": PLAN}


def on_device(**fields):
    """The same shapes in every step."""
    fields = {"loss": squares, "batch": lambda turn: turn.numbers(3, 9)} | fields
    return Staged(lambda: tower().to(reference.DEVICE), tolerance=TOLERANCE, **fields)


@simulated_only
@on_accelerators(8)
def test_a_steady_step_on_three_axes_waits_only_for_its_loss(simulator):
    with accelerator(simulator):
        scenario = on_device(optimizer=adamw, clip=0.5)
        model, optimizer, _ = scenario.check(pipeline=2, stage=3, timeout=120, **SPLIT)
        batches = scenario.batches(aliquot.layout(model).data_rank, 9)
        aliquot.train_step(model, optimizer, squares, batches)
        late_device.take_waits()
        aliquot.train_step(model, optimizer, squares, batches)
        waits = late_device.take_waits()
        assert waits == late_device.Waits(streams=1, queries=waits.queries), waits


@on_accelerators(4)
@pytest.mark.parametrize(
    "options",
    [
        {"pipeline": 4},
        {"pipeline": 2, "schedule": "interleaved"},
        {"pipeline": 2, "schedule": "zero-bubble", **SPLIT},
        {"pipeline": 2, "schedule": "gpipe", "shard_within": 1},
        {"pipeline": 2, "replicas": [1, 3]},
        {"activations": "recompute", **SPLIT},
    ],
    ids=str,
)
def test_each_layout_gives_plain_pytorchs_weights(options, simulator):
    with accelerator(simulator):
        on_device(clip=0.5).check(**options)


@on_accelerators(4)
@pytest.mark.parametrize("options", [{"pipeline": 2}, SPLIT], ids=str)
def test_data_parallel_ranks_may_have_other_numbers_of_batches(options, simulator):
    with accelerator(simulator):
        on_device(count=lambda pipeline, step: 1 + (pipeline + step) % 3).check(**options)


@on_accelerators(4)
def test_they_may_take_other_paths_between_tensor_parallel_collectives(simulator):
    def loss(model, batch):
        x, first = batch
        for index in range(4):
            x = model[(first + index) % 6](x)
        return x.square().mean()

    with accelerator(simulator):
        on_device(loss=loss, batch=lambda turn: (turn.numbers(3, 9), turn.rank * turn.step)).check(
            **SPLIT
        )


@on_accelerators(2)
def test_a_weights_gradient_is_made_while_its_inputs_is_all_reduced(simulator):
    with accelerator(simulator):
        model, _ = on_device().prepared(**SPLIT)
        loss = model(Turn(0, 0).numbers(3, 9)).sum()
        with torch.autograd.profiler.profile() as profile:
            loss.backward()
        order = ["SharedInputBackward", "LinearWeightBackward", "AllReduceWaitBackward"]
        names = [event.name for event in profile.function_events if event.name in order]
        assert names[:15] == order * 5


@on_accelerators(2)
def test_gradients_of_gradients_pass_through_that(simulator):
    def penalised(model, x):
        x = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.square().mean()

    with accelerator(simulator):
        on_device(loss=penalised, steps=1).check(**SPLIT)


@on_accelerators(2)
@pytest.mark.parametrize("in_backward", [False, True])
def test_unequal_batches_are_refused_and_change_nothing(in_backward, simulator):
    with accelerator(simulator):
        scenario = on_device(
            loss=lambda model, x: model(x).square().mean(), count=lambda *_: 1, steps=1
        )
        model, optimizer = scenario.prepared(update_in_backward=in_backward, **SPLIT)
        with pytest.raises(aliquot.Error, match="differ"):
            aliquot.train_step(model, optimizer, scenario.loss, scenario.batches(rank(), 0))
        scenario.train(model, optimizer)
        assert_same_weights(model, scenario.plain(1)[0], TOLERANCE)


class Skipping(nn.Module):
    """Its first layer's result is gathered, and is used after the last layer too."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Linear(9, 9) for _ in range(3))

    def forward(self, x):
        x = self.a(x)
        return self.c(self.b(x.cumsum(-1).tanh())) + x


@on_accelerators(4)
def test_a_gathered_activation_keeps_its_memory_until_it_is_sent(simulator):
    with accelerator(simulator) as device:
        scenario = on_device(count=lambda *_: 12, steps=2)
        scenario.build = lambda: Skipping().to(device)
        model, _, _ = scenario.check(pipeline=2, cuts=["b"], tensor=2, tensor_plan={"a": "column"})
        losses = [aliquot.eval_step(model, squares, scenario.batches(0, 0)) for _ in range(3)]
        assert losses == [losses[0]] * 3


@on_accelerators(3)
def test_a_tensor_may_skip_a_stage_more_often_than_torch_has_streams(simulator):
    with accelerator(simulator) as device:
        scenario = on_device(count=lambda *_: 13)
        scenario.build = lambda: Skipping().to(device)
        scenario.check(pipeline=3, cuts=["b", "c"], schedule="gpipe")


@on_accelerators(2)
def test_local_sgd_averages_after_the_same_steps_as_on_a_cpu(simulator):
    def weights():
        model, _ = Scenario(steps=5).sharded(shard_within=1, average_every=3)
        return aliquot.full_state_dict(model)

    expected = weights()
    with accelerator(simulator):
        torch.testing.assert_close(weights(), expected, atol=TOLERANCE, rtol=0)


@on_accelerators(2)
def test_a_large_half_precision_weight_may_thaw(simulator):
    def build():
        return nn.Sequential(nn.Linear(9, 4096).requires_grad_(False), nn.Linear(4096, 2))

    with accelerator(simulator):
        scenario = Scenario(build, steps=2, after_step=lambda model, *_: model.requires_grad_())
        model, _ = scenario.sharded(precision="bf16", unit_bytes="1MiB")
        first = scenario.fresh()[0][0].weight.detach().bfloat16().float().cpu()
        assert not torch.equal(aliquot.full_state_dict(model)["0.weight"], first)


@on_accelerators(3, 4)
def test_replicas_all_reduce_beside_backward(simulator):
    with accelerator(simulator):
        check(Scenario(optimizer=adamw, clip=0.2), shard_within=1)
        scenario = Scenario(passes=lambda rank, step: 1 + step * (rank == 1))
        model, _ = scenario.sharded(shard_within=2 - size() % 2)
        assert_same_weights(model, scenario.plain()[0], TOLERANCE)


@simulated_only
@pytest.mark.cmake("tests/device")
@pytest.mark.parametrize(
    ("fault", "message"), [("dies", "rank 1 died"), ("sleeps", "rank 1 had not arrived")]
)
def test_a_rank_that_waits_for_its_device_learns_of_a_fault(fault, message, built):
    with Job(2, [HERE / "device_fault_program.py", built, fault]) as job:
        assert job.wait(0, 60) != 0
        assert message in job.output(0)
