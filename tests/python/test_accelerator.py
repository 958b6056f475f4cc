"""The engine on an accelerator; devices.py says which."""

import dataclasses
import gc
import time

import late_device
import pytest
import test_autograd
import test_divergence
import test_early_update
import test_transparency
import torch
import torch.distributed as dist
from devices import accelerator, never_waiting, on_accelerators
from optimizer_zoo import Elementwise, Paired
from processes import HERE, ON_GPUS, Job, torchrun_variables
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

# A GPU's matmuls round in other ways for other alignments.
TOLERANCE = 2e-5

simulated_only = pytest.mark.skipif(ON_GPUS, reason="it needs the simulator's controls")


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


@simulated_only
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
    "server with offload": {"staleness": 0, "offload": "host"},
    "server with an offloaded optimizer": {"staleness": 0, "offload_optimizer": "host"},
    "hybrid": {"shard_within": 1},
    "overlapped gather": {"stage": 2, "overlap_param_gather": True},
}


@on_accelerators(2)
@pytest.mark.parametrize("name", OPTIONS)
def test_so_does_each_option(name, simulator, tmp_path):
    with accelerator(simulator):
        check(WIDE, offload_dir=tmp_path, **OPTIONS[name])


@on_accelerators(2)
@pytest.mark.parametrize(
    ("kind", "tier"), [(torch.optim.NAdam, "disk"), (Elementwise, "host"), (Paired, "host")]
)
def test_so_does_an_offloaded_optimizer_with_its_own_step(kind, tier, simulator, tmp_path):
    def make(model):
        return kind(model.parameters(), **({"eps": 1e-3} if tier == "disk" else {}))

    with accelerator(simulator):
        scenario = dataclasses.replace(WIDE, optimizer=make, steps=2)
        model, optimizer = check(scenario, offload=tier, offload_dir=tmp_path / "swap")
        aliquot.load(aliquot.save(tmp_path / "run", model, optimizer), model, optimizer)
        memory = aliquot.stats(model).memory
        # Two moments of the biases and of the last weight are too small to be offloaded.
        assert memory["device"]["optimizer"] < 10_000 < memory[tier]["optimizer"]


@on_accelerators(2, 4)
@pytest.mark.parametrize("axis", ["pipeline", "tensor"])
def test_so_does_a_split_model(axis, simulator):
    with accelerator(simulator):
        expected, plain = WIDE.fresh()
        plan = {"tensor_plan": {"0": "column", "2": "row"}} if axis == "tensor" else {}
        model, optimizer = WIDE.prepared(example=(many_rows, Turn(0, 0)), **{axis: 2}, **plan)
        at = aliquot.layout(model)
        for step in range(3):
            turns = [[Turn(each, step, index) for index in (0, 1)] for each in range(at.data_size)]
            aliquot.train_step(model, optimizer, many_rows, turns[at.data_rank])
            losses = [many_rows(expected, turn) for own in turns for turn in own]
            (sum(losses) / len(losses)).backward()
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
            gradients = [
                (torch.randint(-9, 9, each.shape, generator=random) / 4096).to(each)
                for each in model
            ]
            torch.autograd.backward(list(model), gradients)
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
    "options",
    [{"stage": stage} for stage in range(4)]
    + [{"activations": "swap"}, {"shard_within": 1}, {"stage": 1, "overlap_param_gather": True}],
    ids=str,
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


@on_accelerators(4)
def test_nor_does_one_among_some_ranks_which_waits_for_no_others(simulator):
    with accelerator(simulator) as device:
        backend = dist.get_default_backend_for_device(device)
        pairs = [dist.new_group(ranks, backend=backend) for ranks in ([0, 1], [2, 3])]
        model, _ = dataclasses.replace(WIDE, steps=1).sharded(timeout=20)
        total = to_device(torch.ones(1))
        store = dist.distributed_c10d._get_default_store()
        if rank() >= 2:
            store.wait(["the first pair is through"])
        for index in range(2):
            for _ in range(2 * (rank() % 2)):
                with torch.no_grad():
                    many_rows(model, Turn(0, 0, index))
            dist.all_reduce(total, group=pairs[rank() // 2])
        assert total.item() == 4
        store.set("the first pair is through", "yes")


@on_accelerators(2)
def test_nor_does_a_receive_that_waits_for_a_rank_which_needs_them(simulator):
    def evaluate(model, _optimizer, step):
        model.zero_grad()
        number = to_device(torch.ones(1))
        if rank() == 1:
            dist.recv(number, 0, group)
        for index in range(3 - 2 * rank()):
            with torch.no_grad():
                many_rows(model, Turn(0, step, index))
        if rank() == 0:
            dist.send(number, 1, group)

    with accelerator(simulator) as device:
        group = dist.new_group(backend=dist.get_default_backend_for_device(device))
        # NCCL connects two ranks in their first transfer, and loads its kernel.
        (dist.recv if rank() else dist.send)(to_device(torch.ones(1)), 1 - rank(), group)
        model, _ = dataclasses.replace(WIDE, clear=evaluate).sharded(timeout=20)
        assert_same_weights(model, WIDE.plain()[0], TOLERANCE)


@on_accelerators(2)
def test_a_collective_of_the_programs_does_not_make_the_host_wait_for_the_device(simulator):
    with accelerator(simulator) as device:
        group = dist.new_group(backend=dist.get_default_backend_for_device(device))
        scenario = dataclasses.replace(WIDE, optimizer=adamw, clip=0.5, steps=2)
        model, optimizer = scenario.sharded()
        total = to_device(torch.ones(1))
        dist.all_reduce(total, group=group)
        with never_waiting():
            dist.all_reduce(total, group=group)
            dataclasses.replace(scenario, steps=1).run(model, optimizer, [rank()], None)
        assert total.item() == 4


def counted_on_host(model):
    return sum(aliquot.stats(model).memory["host"].values())


def eventually(condition):
    """For what happens on the worker, once all ranks have let go of a model."""
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


@simulated_only
@on_accelerators(2)
@pytest.mark.parametrize(
    "options",
    [{"offload": "host"}, {"offload_optimizer": "host"}, {"activations": "swap"}],
    ids=str,
)
def test_no_more_is_pinned_than_is_counted_and_it_is_given_back(options, simulator, tmp_path):
    with accelerator(simulator):
        torchs = late_device.pinned_bytes().torchs
        model, optimizer = dataclasses.replace(WIDE, optimizer=adamw).sharded(**options)
        held = counted_on_host(model)
        assert held > 100_000
        assert eventually(lambda: late_device.pinned_bytes().pages == held)
        aliquot.save(tmp_path, model, optimizer, background=True)
        assert late_device.pinned_bytes().pages == held
        aliquot.wait_for_save(model)
        assert counted_on_host(model) == held
        del model, optimizer
        gc.collect()
        assert eventually(lambda: late_device.pinned_bytes().pages == 0)
        # The batches pass through torch's.
        assert late_device.pinned_bytes().torchs - torchs < 50_000


@simulated_only
@on_accelerators(1)
def test_pinned_memory_for_activations_does_not_pile_up_as_batches_grow(simulator):
    def pinned_after(*batches):
        model, optimizer = WIDE.prepared(activations="swap")
        for rows in batches:
            model(torch.ones(rows, 9, device=device)).square().mean().backward()
            optimizer.step()
        return counted_on_host(model)

    with accelerator(simulator) as device:
        assert 0 < pinned_after(*range(100, 201, 20)) <= 1.25 * pinned_after(200)


@simulated_only
@on_accelerators(1, 2)
def test_the_disks_copies_do_not_make_the_program_wait_for_the_device(simulator, tmp_path):
    with accelerator(simulator):
        model, optimizer = WIDE.sharded(offload="disk", offload_dir=tmp_path)
        before = aliquot.stats(model)
        late_device.take_waits()
        many_rows(model, Turn(0, 0)).backward()
        waits = late_device.take_waits()
        optimizer.step()
        assert (waits.streams, waits.uploads) == (0, 0)
        assert aliquot.stats(model).disk_bytes_read > before.disk_bytes_read


@simulated_only
@pytest.mark.cmake("tests/device")
@pytest.mark.parametrize("group", ["ours", "the program's"])
def test_a_job_keeps_to_its_devices_and_outlives_the_process_group(group, built):
    def variables(rank, size):
        return torchrun_variables(rank, size) | {"LOCAL_RANK": "0"}

    with Job(2, [HERE / "device_program.py", built, group], variables=variables) as job:
        job.succeed()
        for each in (0, 1):
            assert f"contexts on [{each + 2}], and 0 back ends open" in job.output(each)
        assert "evaluated alone" in job.output(0)
