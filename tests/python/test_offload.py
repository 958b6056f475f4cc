"""Model state on the host or a disk: the same bits, less memory, and clear errors."""

import contextlib
import copy
import ctypes
import gc
import mmap
import os
import re
import resource
import signal
from pathlib import Path

import pytest
import torch
from processes import Job
from reference import Scenario, Turn, adamw, assert_identical, mlp, rank, sgd, size
from safetensors.torch import save_file
from saved import Run, on_rank_0, peak_growth
from torch import nn

import aliquot

STATE = ("weights", "master", "gradients", "optimizer")
ALL_ON_DISK = {"offload": "disk"}
ALL_ON_HOST = {"offload": "host"}
MIXED = {"offload": "host", "offload_optimizer": "disk"}
OPTIMIZER_ON_DISK = {"offload_optimizer": "disk"}


@contextlib.contextmanager
def host_tier():
    """Gives a CPU model one, whose copies come late."""
    os.environ["ALIQUOT_HOST_TIER"] = "delayed"
    try:
        yield
    finally:
        del os.environ["ALIQUOT_HOST_TIER"]


def everything(model, optimizer):
    state = optimizer.state_dict()["state"]
    moments = {f"{i}/{name}": value for i in state for name, value in state[i].items()}
    return aliquot.full_state_dict(model) | moments


def assert_tiers_change_nothing(scenario, folder, tiers, **options):
    expected = everything(*scenario.sharded(**options))
    for tier in tiers:
        with host_tier():
            model, optimizer = scenario.sharded(offload_dir=folder / str(rank()), **tier, **options)
        assert set(aliquot.stats(model).memory) == {"device", *tier.values()}
        assert_identical(everything(model, optimizer), expected)


def busy():
    """Ranks differ in their passes, and every other step adds to the gradients of the last."""

    def clear(_model, optimizer, step):
        if step % 2 == 1:
            optimizer.zero_grad(set_to_none=False)

    return Scenario(
        optimizer=adamw,
        passes=lambda rank, step: 1 + (rank + step) % 3,
        clear=clear,
        clip=0.5,
        steps=3,
    )


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_tier_changes_no_bit(precision, stage, tmp_path):
    tiers = [ALL_ON_DISK, ALL_ON_HOST, OPTIMIZER_ON_DISK if stage % 2 else MIXED]
    assert_tiers_change_nothing(busy(), tmp_path, tiers, stage=stage, precision=precision)


@pytest.mark.ranks(3)
def test_a_tier_changes_no_bit_over_c10d(stage, tmp_path):
    options = {"stage": stage, "transport": "c10d", "precision": "bf16"}
    assert_tiers_change_nothing(busy(), tmp_path, [MIXED], **options)


@pytest.mark.ranks(2, ALIQUOT_KERNELS="aten")
def test_a_tier_changes_no_bit_with_an_accelerators_arithmetic(tmp_path):
    assert_tiers_change_nothing(busy(), tmp_path, [ALL_ON_HOST], precision="bf16")


def tables(*lengths, optimizer=adamw, **settings):
    """Large parameters whose loss costs next to nothing."""

    def build():
        return nn.ParameterList(nn.Parameter(torch.randn(length)) for length in lengths)

    def loss(model, turn):
        return sum((each * (turn.rank + turn.step + 1)).square().float().mean() for each in model)

    return Scenario(build, loss, optimizer, steps=2, **settings)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("stage", [0, 3])
def test_norms_of_tensors_that_stream_in_pieces_are_the_same(stage, tmp_path):
    scenario = tables(700_001, 33, 270_003, optimizer=lambda m: aliquot.Lamb(m.parameters()))
    scenario.clip, scenario.passes = 1e-3, lambda rank, step: 2
    options = {"stage": stage, "precision": "bf16", "unit_bytes": "1MiB"}
    assert_tiers_change_nothing(scenario, tmp_path, [ALL_ON_DISK, ALL_ON_HOST], **options)


@pytest.mark.ranks(2)
def test_every_micro_batchs_rows_move(stage, tmp_path):
    def loss(model, turn):
        return (model(torch.arange(3) + 3 * turn.index) * turn.numbers(3, 5)).sum()

    scenario = Scenario(lambda: nn.Embedding(13, 5), loss, passes=lambda rank, step: 4, steps=2)
    scenario.optimizer = lambda model: torch.optim.SGD(model.parameters(), lr=0.1)
    model, _ = scenario.check(stage=stage, offload="disk", offload_dir=tmp_path)
    moved = aliquot.full_state_dict(model)["weight"] != scenario.fresh()[0].weight
    assert moved.all(1).tolist() == [True] * 12 + [False]
    assert_tiers_change_nothing(scenario, tmp_path, [ALL_ON_DISK, ALL_ON_HOST], stage=stage)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("stage", [1, 3])
def test_edits_gradients_and_optimizer_state_are_reached_in_any_tier(stage, tmp_path):
    gradients = []

    def look(model, _optimizer, _step):
        gradients.append(aliquot.full_grad(model, "3.weight"))

    @torch.no_grad()
    def edit(model, optimizer, _step):
        model[0].weight.mul_(0.9)
        model[5].weight.data = model[5].weight.data * 0.8
        with aliquot.gathered(model):
            model[3].bias.detach().view(torch.int16).numpy()[0] = 0x3F00
        optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))

    scenario = Scenario(optimizer=adamw, before_step=look, after_step=edit, steps=2)
    assert_tiers_change_nothing(scenario, tmp_path, [MIXED], stage=stage, precision="bf16")
    assert torch.equal(torch.stack(gradients[:2]), torch.stack(gradients[2:]))


@pytest.mark.ranks(1)
def test_a_raw_read_says_that_the_weight_is_offloaded(tmp_path):
    model, _ = aliquot.prepare(mlp(), offload="disk", offload_dir=tmp_path)
    model(torch.ones(9))
    with pytest.raises(RuntimeError, match=r"'0\.weight' is offloaded.*aliquot\.gathered"):
        torch._C.TensorBase.data_ptr(model[0].weight)


@pytest.mark.ranks(1)
def test_the_host_is_where_a_cpu_model_is_already():
    model, _ = Scenario().check(offload="host")
    assert list(aliquot.stats(model).memory) == ["host"]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("background", [False, True])
@pytest.mark.parametrize("stage", [1, 3])
def test_a_job_saves_on_one_tier_and_resumes_on_another(stage, background, tmp_path):
    options = {"stage": stage, "precision": "bf16", "offload_dir": tmp_path / "swap"}
    run = Run(**options).train(1)
    for number, tier in enumerate([ALL_ON_DISK, ALL_ON_HOST, {}], 2):
        run.save(tmp_path / "run", background=background)
        run.train(number)  # which a background save must not see
        aliquot.wait_for_save(run.model)
        with host_tier():
            run = Run(number, **options, **tier).load(tmp_path / "run").train(number)
    assert_identical(run.weights(), Run(**options).train(4).weights())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [1, 3])
def test_weights_go_from_a_file_to_the_disk(stage, tmp_path):
    expected = Scenario().fresh()[0].state_dict()
    on_rank_0(lambda: save_file(expected, tmp_path / "model.safetensors"))
    with aliquot.empty_weights():
        model = mlp()
    options = {"stage": stage, "precision": "bf16", "offload_dir": tmp_path / "swap"}
    aliquot.prepare(model, sgd(model), weights=tmp_path, offload="disk", **options)
    assert_identical(aliquot.full_state_dict(model), expected)


@pytest.mark.ranks(1, 2)
def test_the_ledgers_and_the_traffic_are_as_predicted(stage, tmp_path):
    scenario = tables(*[2**16] * 12)
    options = {"stage": stage, "precision": "bf16", "unit_bytes": "128KiB"}
    state = aliquot.stats(scenario.prepared(**options)[0]).predicted
    model, optimizer = scenario.sharded(offload="disk", offload_dir=tmp_path, **options)
    before = aliquot.stats(model)
    assert [before.memory["disk"][kind] for kind in STATE] == [state[kind] for kind in STATE]
    assert not any(before.memory["host"][kind] or before.predicted[kind] for kind in STATE)
    scenario.run(model, optimizer, [rank()], None)
    after = aliquot.stats(model)
    assert after.memory == before.memory
    assert 0.9 * after.predicted_peak_bytes < after.peak_bytes <= after.predicted_peak_bytes
    if stage == 3:
        # Each step writes all the state once. Of the gradients it reads only what it has summed.
        steps_of_state = scenario.steps * sum(state[kind] for kind in STATE)
        assert after.disk_bytes_written - before.disk_bytes_written == steps_of_state
        fetched = after.disk_bytes_read - before.disk_bytes_read - steps_of_state
        assert 0 < fetched <= scenario.steps * 2 * size() * state["weights"]


def swap_files(folder, process="self"):
    found = []
    for link in Path(f"/proc/{process}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if link.readlink().is_relative_to(folder):
                found.append(link)
    return found


def cached_bytes(path):
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY) as mapped:
        pages = (ctypes.c_ubyte * -(-len(mapped) // mmap.PAGESIZE))()
        start = ctypes.c_void_p(ctypes.addressof(ctypes.c_char.from_buffer(mapped)))
        assert ctypes.CDLL(None).mincore(start, ctypes.c_size_t(len(mapped)), pages) == 0
    return mmap.PAGESIZE * sum(page & 1 for page in pages)


def is_tmpfs(folder):
    device = f"{os.major(folder.stat().st_dev)}:{os.minor(folder.stat().st_dev)}"
    return bool(re.search(rf" {device} .* - tmpfs ", Path("/proc/self/mountinfo").read_text()))


@pytest.mark.ranks(1)
def test_the_state_is_in_neither_memory_nor_the_page_cache(tmp_path):
    def loss(model, _turn):
        return sum(each.sum() for each in model)

    scenario = tables(*[2**17] * 64)
    scenario.loss, state_bytes = loss, 16 * 64 * 2**17
    folder = tmp_path / "swap"
    model, optimizer = scenario.prepared(offload="disk", offload_dir=folder, unit_bytes="512KiB")
    with peak_growth() as growth:
        scenario.run(model, optimizer, [0], None)
        aliquot.save(tmp_path / "run", model, optimizer, background=True)
        aliquot.wait_for_save(model)
    assert growth.bytes < state_bytes / 3
    (file,) = swap_files(folder)
    assert file.stat().st_size >= state_bytes
    assert cached_bytes(file) == 0 or is_tmpfs(folder)
    del model, optimizer
    gc.collect()
    aliquot.prepare(nn.Linear(1, 1))  # The worker frees a model before its next call.
    assert swap_files(folder) == []


@contextlib.contextmanager
def disk_of(limit, here=True):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limits[1]) if here else limits)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.ranks(2)
def test_a_full_disk_is_refused_on_all_ranks_before_anything_changes(tmp_path):
    model, optimizer = tables(2**18).fresh()
    start = model[0].detach().numpy().copy()
    options = {"offload": "disk", "transport": "c10d"}
    message = rf"on rank 1, offload_dir {tmp_path} has no room for 2\.0 MiB \(\d+ bytes\)"
    with disk_of(2**20, rank() == 1), pytest.raises(aliquot.OptionError, match=message):
        aliquot.prepare(model, optimizer, offload_dir=tmp_path, **options)
    (tmp_path / "file").touch()
    with pytest.raises(aliquot.OptionError, match=f"cannot make the folder {tmp_path}/file"):
        aliquot.prepare(model, optimizer, offload_dir=tmp_path / "file", **options)
    assert (model[0].detach().numpy() == start).all()


@pytest.mark.ranks(1)
def test_a_background_save_without_room_leaves_training_be(tmp_path):
    run = Run(offload="disk", offload_dir=tmp_path / "swap").train(1)
    (file,) = swap_files(tmp_path)
    with (
        disk_of(file.stat().st_size),
        pytest.raises(aliquot.Error, match=r"nothing was saved.*room"),
    ):
        run.save(tmp_path / "run", background=True)
    assert_identical(run.train(2).weights(), Run().train(2).weights())


@pytest.mark.ranks(1)
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("tier", ["disk", "host"])
def test_a_forked_worker_is_refused_and_harms_nothing(tier, tmp_path):
    with host_tier():
        run = Run(offload=tier, offload_dir=tmp_path).train(1)

    def use_model(_batch):
        with pytest.raises(RuntimeError, match="a forked process"):
            run.model(Turn(0, 0).numbers(9))
        return "refused"

    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=use_model, multiprocessing_context="fork", timeout=60
    )
    for answer in loader:
        assert answer == "refused"
        run.train(2)
    assert_identical(run.train(3).weights(), Run().train(3).weights())


def lose_the_disk(folder):
    """Rank 1's stops taking writes. Both ranks then wait to be killed."""
    scenario = tables(2**18, 2**18)
    options = {"offload": "disk", "offload_dir": folder, "timeout": 1000}
    model, optimizer = scenario.sharded(**options)
    try:
        with disk_of(2**16, rank() == 1):
            scenario.run(model, optimizer, [rank()], None)
    except RuntimeError as error:
        print("raised:", error)
    print("waiting")
    signal.pause()


def test_a_failing_disk_stops_all_ranks_and_killing_them_leaves_nothing(tmp_path):
    with Job(2, [__file__, tmp_path]) as job:
        for each, process in enumerate(job.processes):
            job.await_output(each, "waiting")
            message = rf"raised: .*cannot write to offload_dir {tmp_path}, where .* are needed"
            assert re.search(message + ".*only partly updated", job.output(each)), job.output(each)
            assert [file.stat().st_nlink for file in swap_files(tmp_path, process.pid)] == [0]
    assert [process.returncode for process in job.processes] == [-signal.SIGKILL] * 2
    assert list(tmp_path.iterdir()) == []


if __name__ == "__main__":
    import sys

    aliquot.prepare(nn.Linear(1, 1))
    lose_the_disk(sys.argv[1])
