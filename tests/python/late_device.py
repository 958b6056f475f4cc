"""Loads the simulated accelerator of tests/device, whose tensors are on the device "late".

It becomes the accelerator of the whole process for good, so a test needs a pool of its own:

    @pytest.mark.cmake("tests/device")
    @pytest.mark.ranks(2, **late_device.POOL)
    def test_something(built):
        with late_device.checked(built) as device:
            ...

There are four devices, or as many as LATE_DEVICES says when it is loaded.
"""

import contextlib
import os
import types
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

NAME = "late"
# Nothing reads it. It sets a pool apart, by a name that still lets its ranks be forked.
POOL = {"ALIQUOT_TEST_POOL": NAME}


class Waits(NamedTuple):
    """Calls by any thread that would block on CUDA, whether or not there was work to wait for."""

    streams: int = 0  # synchronize of a stream or the device; item(); blocking copies to the host
    uploads: int = 0  # blocking copies to the device, which synchronize the stream too
    events: int = 0
    queries: int = 0  # of events and streams; these do not block


class Pinned(NamedTuple):
    pages: int  # that the engine has pinned itself
    torchs: int  # with what torch's allocator rounds up to, and keeps


def _device_module():
    generator = torch.ops.late.default_generator()
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=torch.ops.late.device_count,
        current_device=torch.accelerator.current_device_index,
        set_device=torch.accelerator.set_device_index,
        device=lambda device: torch.accelerator.device_index(getattr(device, "index", device)),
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


def _device_of_backend(settings, ranks):
    """As NCCL's in the torch at hand: 2.11's waits for a tensor, and 2.15's guesses if it must."""
    if not hasattr(settings, "process_group"):
        return -1
    if settings.process_group is not None and settings.process_group.bound_device_id:
        return settings.process_group.bound_device_id.index
    guess = int(os.environ.get("LOCAL_RANK", ranks[settings.group_rank]))
    return guess % torch.ops.late.device_count()


def _make_backend(settings, _options):
    place = (settings.store, settings.group_rank, settings.group_size)
    ranks = settings.global_ranks_in_group or list(range(settings.group_size))
    # A process group is the one thing that can carry a back end through an operator.
    holder = dist.ProcessGroup(*place)
    gloo = dist.ProcessGroupGloo(*place, settings.timeout)
    holder._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, gloo)
    torch.ops.late.add_backend(holder.boxed(), ranks, _device_of_backend(settings, ranks))
    return holder._get_backend(torch.device(NAME))


def load(path):
    """Takes the library or its build folder, and gives the current device, at first "late:0".

    Later calls only do the latter. Autograd counts devices at the process's first backward pass,
    so this must come before it.
    """
    if not hasattr(torch, NAME):
        path = Path(path)
        torch.ops.load_library(path / "liblate.so" if path.is_dir() else path)
        torch.ops.late.adopt_cpu_kernels()
        torch.ops.late.use_kernels(True)
        torch.utils.rename_privateuse1_backend(NAME)
        torch._register_device_module(NAME, _device_module())
        dist.Backend.register_backend(NAME, _make_backend, extended_api=True, devices=[NAME])
    return torch.device(NAME, torch.accelerator.current_device_index())


def take_races():
    """Since the last call: accesses that nothing ordered, and collectives out of order."""
    return torch.ops.late.take_races()


def take_contexts():
    """The indices of the devices on which CUDA would have made a context, since the last call."""
    return torch.ops.late.take_contexts()


def pinned_bytes():
    return Pinned(*torch.ops.late.pinned_bytes())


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
    """Loads, and gives this rank's device, which it makes the current one.

    Fails on any race in the block that was not taken, and on a context on another device.
    """
    load(path)
    device = torch.device(NAME, int(os.environ.get("RANK", 0)) % torch.ops.late.device_count())
    torch.accelerator.set_device_index(device)
    torch.accelerator.synchronize()
    take_contexts()
    take_races()
    take_waits()
    try:
        yield device
        torch.accelerator.synchronize()
        contexts = take_contexts()
        assert set(contexts) <= {device.index}, f"contexts on {contexts}, working on {device}"
    finally:
        # A race is the likely cause of any other failure.
        races = take_races()
        assert not races, "\n".join(races)
