"""Loads the simulated accelerator of tests/device, whose tensors are on the device "late".

It becomes the accelerator of the whole process for good, so a test needs a pool of its own:

    @pytest.mark.cmake("tests/device")
    @pytest.mark.ranks(2, LATE_DEVICE="1")
    def test_something(built):
        with late_device.checked(built) as device:
            ...
"""

import contextlib
import types
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

NAME = "late"


class Waits(NamedTuple):
    """Calls by any thread that would block on CUDA, whether or not there was work to wait for."""

    streams: int = 0  # synchronize of a stream or the device; item(); blocking copies to the host
    uploads: int = 0  # blocking copies to the device, which synchronize the stream too
    events: int = 0
    queries: int = 0  # of events and streams; these do not block


def _device_module():
    generator = torch.ops.late.default_generator()
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=lambda device: contextlib.nullcontext(),
        synchronize=lambda device=None: torch.accelerator.synchronize(),
        manual_seed_all=generator.manual_seed,
        get_rng_state=lambda device=None: generator.get_state(),
        set_rng_state=lambda state, device=None: generator.set_state(state),
        get_amp_supported_dtype=list,
        _is_in_bad_fork=lambda: False,
        # Without it torch 2.11 never counts the device as initialised, and skips `synchronize`.
        _lazy_init=lambda: None,
    )
    return module


def _make_backend(store, rank, size, timeout):
    # A process group is the one thing that can carry a back end through an operator.
    holder = dist.ProcessGroup(store, rank, size)
    gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
    holder._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
    torch.ops.late.add_backend(holder.boxed())
    return holder._get_backend(torch.device(NAME))


def load(path):
    """Takes the library or its build folder, and gives the device. Later calls only do the latter.

    Autograd counts devices at the process's first backward pass, so this must come before it.
    """
    if not hasattr(torch, NAME):
        path = Path(path)
        torch.ops.load_library(path / "liblate.so" if path.is_dir() else path)
        torch.ops.late.adopt_cpu_kernels()
        torch.ops.late.use_kernels(True)
        torch.utils.rename_privateuse1_backend(NAME)
        torch._register_device_module(NAME, _device_module())
        dist.Backend.register_backend(NAME, _make_backend, devices=[NAME])
    return torch.device(NAME, 0)


def take_races():
    """The conflicting accesses that nothing ordered, since the last call."""
    return torch.ops.late.take_races()


def take_waits():
    """Since the last call."""
    return Waits(*torch.ops.late.take_counts())


def set_delays(seed=0, longest=0.003):
    """Work that the host does not wait for starts after half to all of `longest` seconds."""
    torch.ops.late.set_delays(seed, round(longest * 1e6))


@contextlib.contextmanager
def held():
    """Work runs only when the host waits or polls for it, even if another rank needs it."""
    torch.ops.late.hold(True)
    try:
        yield
    finally:
        torch.ops.late.hold(False)


@contextlib.contextmanager
def checked(path):
    """Loads, gives the device, and fails on any race in the block that was not taken."""
    device = load(path)
    torch.accelerator.synchronize()
    take_races()
    take_waits()
    try:
        yield device
        torch.accelerator.synchronize()
    finally:
        # A race is the likely cause of any other failure.
        races = take_races()
        assert not races, "\n".join(races)
