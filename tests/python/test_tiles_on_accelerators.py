"""Tiles on an accelerator, where those that do not fit wait on the host, and then on the disk."""

import contextlib
import subprocess
import tempfile

import late_device
import pytest
import torch
from devices import accelerator, on_accelerators
from reference import Scenario, Turn
from test_tile_operators import CASES
from tiling import check
from torch import nn
from workloads import MIB

import aliquot


@on_accelerators(1)
@pytest.mark.parametrize("name", ["conv3d", "causal attention", "batch norm", "embedding", "mask"])
def test_operators_are_divided(simulator, name):
    function, *shapes = CASES[name]
    with accelerator(simulator):
        check(function, shapes, 2048, torch.float32, 1e-3)


def wide():
    return nn.Sequential(
        nn.Linear(8, 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 8)
    )


TALL_BATCH = Scenario(
    wide, lambda model, turn: model(turn.numbers(12288, 8)).square().mean(), steps=1
)


def train_in_40_mib(**options):
    """The stats of a run that has kept to its budget, and has plain PyTorch's weights."""
    expected, _ = TALL_BATCH.plain()
    before = torch.accelerator.memory_allocated()
    torch.accelerator.reset_peak_memory_stats()
    model, _ = TALL_BATCH.sharded(memory="40MiB", unit_bytes=None, **options)
    assert torch.accelerator.max_memory_allocated() - before <= 40 * MIB
    torch.testing.assert_close(aliquot.full_state_dict(model), expected.cpu().state_dict())
    return aliquot.stats(model)


@on_accelerators(1)
def test_tiles_wait_on_the_host(simulator):
    with accelerator(simulator):
        assert "waits on the host" in train_in_40_mib(example=(TALL_BATCH.loss, Turn(0, 0))).plan


@contextlib.contextmanager
def host_with(available):
    """For a host that has a mount namespace of its own."""
    with tempfile.NamedTemporaryFile("w") as file:
        print(f"MemAvailable: {available // 1024} kB", file=file, flush=True)
        subprocess.run(["mount", "--bind", file.name, "/proc/meminfo"], check=True)
        try:
            yield
        finally:
            subprocess.run(["umount", "/proc/meminfo"], check=True)


@pytest.mark.cmake("tests/device")
@pytest.mark.hosts((1,), **late_device.POOL)
def test_those_that_the_host_has_no_room_for_go_to_the_disk_or_are_refused(built):
    options = {"example": (TALL_BATCH.loss, Turn(0, 0)), "tile_bytes": MIB}
    with accelerator(built), tempfile.TemporaryDirectory() as folder:
        usual = train_in_40_mib(offload_dir=folder, **options).disk_bytes_written
        with host_with(16 * MIB):
            written = train_in_40_mib(offload_dir=folder, **options).disk_bytes_written
            assert written > usual + 16 * MIB
            with pytest.raises(aliquot.Error, match=r"the host has free.*Give offload_dir="):
                train_in_40_mib(**options)
