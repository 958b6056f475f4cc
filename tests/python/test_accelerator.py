"""The engine on an accelerator; devices.py says which."""

import dataclasses

import pytest
import test_autograd
import test_divergence
import test_early_update
import test_transparency
import torch
import torch.distributed as dist
from devices import accelerator, never_waiting, on_accelerators
from processes import ON_GPUS
from reference import (
    Scenario,
    Turn,
    adamw,
    assert_identical,
    assert_same_weights,
    rank,
    regression,
    sgd,
    size,
    to_device,
)
from torch import nn

import aliquot

# A GPU's products round in other ways for other alignments.
TOLERANCE = 2e-5


def check(scenario, **options):
    tolerance = max(scenario.tolerance, TOLERANCE)
    return dataclasses.replace(scenario, tolerance=tolerance).check(**options)


def wide():
    return nn.Sequential(
        nn.Linear(9, 300), nn.GELU(), nn.Linear(300, 300), nn.Tanh(), nn.Linear(300, 2)
    )


def many_rows(model, turn):
    return model(turn.numbers(128, 9)).square().mean()


CLIPPED = Scenario(optimizer=adamw, passes=lambda rank, step: 2, clip=0.2, steps=3)
WIDE = Scenario(wide, many_rows, steps=3, options={"unit_bytes": 100_000})
TABLE = {
    **{
        name: test_transparency.SCENARIOS[name]
        for name in ("tied", "volumes", "odd_parameters", "double")
    },
    **dict(list(test_divergence.SCENARIOS.items())[:3]),
    **dict(list(test_autograd.SCENARIOS.items())[:3]),
    "edits": test_early_update.LOOPS["edits after the step"],
    "clipped and never cleared": Scenario(clip=0.2, clear=lambda *_: None),
    "another optimizer": Scenario(
        optimizer=lambda m: torch.optim.RMSprop(m.parameters(), eps=1e-2)
    ),
}


@on_accelerators(1, 2, 3)
def test_each_stage_gives_plain_pytorchs_weights(stage, simulator):
    with accelerator(simulator):
        check(CLIPPED, stage=stage)


@on_accelerators(2)
@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("name", TABLE)
def test_so_does_each_model_and_loop(name, stage, simulator):
    with accelerator(simulator):
        check(TABLE[name], stage=stage)


@on_accelerators(2, ALIQUOT_KERNELS="aten")
def test_so_does_a_build_without_the_kernels(simulator):
    with accelerator(simulator):
        check(CLIPPED)
        check(Scenario(optimizer=adamw, steps=1), moments="8bit")


@pytest.mark.skipif(ON_GPUS, reason="only the simulator's kernels can be taken away")
@on_accelerators(2)
def test_so_does_a_job_in_which_one_rank_lacks_them(simulator):
    with accelerator(simulator):
        torch.ops.late.use_kernels(rank() == 0)
        check(CLIPPED)
        torch.ops.late.use_kernels(True)


OPTIONS = {
    "offload": {"offload": "host"},
    "offload at stage 1": {"offload": "host", "stage": 1},
    "offloaded optimizer": {"offload_optimizer": "host"},
    "disk": {"offload": "disk"},
    "swap": {"activations": "swap"},
    "recompute": {"activations": "recompute"},
    "early": {"update_in_backward": True},
    "early with offload": {"update_in_backward": True, "offload": "host"},
    "server": {"staleness": 0},
    "hybrid": {"shard_within": 1},
}


@on_accelerators(2)
@pytest.mark.parametrize("name", OPTIONS)
def test_so_does_each_option(name, simulator, tmp_path):
    with accelerator(simulator):
        check(WIDE, offload_dir=tmp_path, **OPTIONS[name])


@pytest.mark.skipif(ON_GPUS and torch.cuda.device_count() < 2, reason="it needs two GPUs")
@on_accelerators(2)
@pytest.mark.parametrize("axis", ["pipeline", "tensor"])
def test_so_does_a_split_model(axis, simulator):
    with accelerator(simulator):
        turns = [[Turn(0, step, index) for index in range(2)] for step in range(3)]
        expected, plain = WIDE.fresh()
        plan = {"tensor_plan": {"0": "column", "2": "row"}} if axis == "tensor" else {}
        model, optimizer = WIDE.prepared(example=(many_rows, turns[0][0]), **{axis: 2}, **plan)
        for batches in turns:
            aliquot.train_step(model, optimizer, many_rows, batches)
            sum(many_rows(expected, turn) / 2 for turn in batches).backward()
            plain.step()
            plain.zero_grad()
        assert_same_weights(model, expected, TOLERANCE)


def lamb(model):
    return aliquot.Lamb(model.parameters(), lr=0.01)


@on_accelerators(2)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_kernels_give_the_cpus_bits(precision, simulator):
    def trained(device, make, **options):
        torch.manual_seed(0)
        model = nn.ParameterList(torch.randn(count) for count in [70_001, *range(1, 140, 3)]).to(
            device
        )
        _, optimizer = aliquot.prepare(model, make(model), precision=precision, **options)
        for step in range(4):
            # Gradients that no device rounds in a way of its own.
            random = Turn(rank(), step // 2).generator()
            for each in model:
                gradient = torch.randint(-9, 9, each.shape, generator=random) / 4096
                each.backward(gradient.to(each))
            if step % 2 == 1:
                optimizer.step()
                optimizer.zero_grad()
        return aliquot.full_state_dict(model)

    with accelerator(simulator) as device:
        for make, options in ((sgd, {}), (adamw, {}), (adamw, {"moments": "8bit"})):
            assert_identical(trained(device, make, **options), trained("cpu", make, **options))
        torch.testing.assert_close(trained(device, lamb), trained("cpu", lamb))


@on_accelerators(1, 2)
@pytest.mark.parametrize(
    "options", [{"stage": stage} for stage in range(4)] + [{"activations": "swap"}], ids=str
)
def test_a_steady_step_waits_only_for_the_step_before(options, simulator):
    def build():
        return nn.Sequential(nn.BatchNorm1d(9), wide())

    with accelerator(simulator):
        scenario = dataclasses.replace(WIDE, build=build, optimizer=adamw, clip=0.5, steps=2)
        model, optimizer = scenario.sharded(precision="bf16", **options)
        with never_waiting(polling="activations" in options):
            dist.all_reduce(torch.ones(1))
            dataclasses.replace(scenario, steps=1).run(model, optimizer, [rank()], None)
        assert aliquot.stats(model).steps == 3


@on_accelerators(2)
def test_a_step_that_the_device_skips_leaves_no_trace(simulator):
    def spoilt(model, turn):
        bad = turn.step in (0, 2) and turn.rank == size() - 1
        return regression(model, turn) + (model[3].bias.sum() * torch.inf if bad else 0)

    with accelerator(simulator):
        scenario = Scenario(loss=spoilt, optimizer=adamw, clip=0.2)
        model, optimizer = scenario.sharded()
        skipping = dataclasses.replace(scenario, passes=lambda rank, step: int(step not in (0, 2)))
        assert_same_weights(model, skipping.plain()[0], TOLERANCE)
        assert aliquot.stats(model).skipped_steps == 2
        assert optimizer.state_dict()["state"][0]["step"] == 3
        with pytest.raises(aliquot.Error, match=r"20 steps in a row .* '3\.bias' is not finite"):
            Scenario(loss=lambda model, turn: spoilt(model, Turn(turn.rank, 0)), steps=21).sharded()


@on_accelerators(2)
@pytest.mark.parametrize("options", [{}, {"offload": "host", "moments": "8bit"}], ids=str)
def test_resuming_is_exact(options, simulator, tmp_path):
    with accelerator(simulator):
        scenario = dataclasses.replace(CLIPPED, options={"precision": "bf16"} | options)
        first, second = scenario.sharded(), scenario.prepared()
        aliquot.save(tmp_path, *first)
        aliquot.load(tmp_path, *second)
        for pair in (first, second):
            scenario.run(*pair, [rank()], None)
        assert_identical(aliquot.full_state_dict(first[0]), aliquot.full_state_dict(second[0]))


class Branches(nn.Module):
    """One of its two branches runs on a stream of its own."""

    def __init__(self):
        super().__init__()
        self.left, self.right = (nn.Sequential(*(nn.Linear(9, 9) for _ in range(8))) for _ in "lr")
        self.side = None

    def forward(self, x):
        main = torch.accelerator.current_stream()
        self.side = self.side or torch.Stream(x.device)
        self.side.wait_stream(main)
        x.record_stream(self.side)
        with self.side:
            left = self.left(x)
        right = self.right(x)
        main.wait_stream(self.side)
        left.record_stream(main)
        return (left + right)[:, :2]


@on_accelerators(2)
@pytest.mark.parametrize("offload", [None, "host"])
def test_a_model_may_use_streams_of_its_own(offload, simulator):
    with accelerator(simulator):
        check(Scenario(Branches, steps=3), offload=offload, unit_bytes=300)


@on_accelerators(2)
@pytest.mark.parametrize("asynchronous", [False, True])
@pytest.mark.parametrize("options", [{}, {"offload": "host", "activations": "swap"}], ids=str)
def test_a_collective_of_the_programs_holds_up_no_weights(options, asynchronous, simulator):
    def loss(model, turn):
        x = turn.numbers(2048, 9)
        for _ in range(1 + 2 * turn.rank):
            x = model[2](model[1](model[0](x))).tanh()
        work = dist.all_reduce(to_device(torch.ones(1)), group=group, async_op=asynchronous)
        x = model[3](x.tanh().tanh())
        if asynchronous:
            work.wait()
        return model[4:](x.tanh().tanh()).square().mean()

    with accelerator(simulator) as device:
        group = dist.new_group(backend=dist.get_default_backend_for_device(device))
        check(
            Scenario(lambda: nn.Sequential(*(nn.Linear(9, 9) for _ in range(9))), loss, steps=2),
            unit_bytes=100,
            **options,
        )


@on_accelerators(2)
def test_nor_does_one_that_follows_the_models_own_zero_grad(simulator):
    def evaluate(model, _optimizer, step):
        model.zero_grad()
        for index in range(3 if rank() == 0 else 0):
            with torch.no_grad():
                many_rows(model, Turn(0, step, index))
        dist.all_reduce(to_device(torch.ones(1)), group=group)

    with accelerator(simulator) as device:
        group = dist.new_group(backend=dist.get_default_backend_for_device(device))
        model, _ = dataclasses.replace(WIDE, clear=evaluate).sharded(timeout=20)
        assert_same_weights(model, WIDE.plain()[0], TOLERANCE)
