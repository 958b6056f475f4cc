"""Joins torch's process group, or makes one, and leaves the job in order when Python exits."""

import atexit
import contextlib
import datetime
import multiprocessing.util
import os
import sys
import weakref
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from .. import _engine
from . import _backends


@dataclass(frozen=True)
class Job:
    """The ranks that a model is prepared on, and this rank's device for it."""

    world: weakref.ref[dist.ProcessGroup]
    group: _engine.Group
    device: torch.device
    _own_store: Store | None

    @property
    def store(self) -> Store:
        return self._own_store or dist.distributed_c10d._get_default_store()

    def device_group(self, ranks: list[int], seconds: float) -> dist.ProcessGroup:
        """Collective over `ranks`. A new group, whose backend the engine keeps for itself."""
        timeout = datetime.timedelta(seconds=seconds)
        return _backends.make_private_group(self.store, ranks, self.device, timeout)


_current: Job | None = None


def _leave() -> None:
    # The interpreter sets this when an exception ends the program, but also at a prompt.
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    summary = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(": ")[:300]
    if error is None:
        # Another rank may yet print a gradient. A failure is that rank's to report.
        with contextlib.suppress(_engine.Error):
            _engine.serve_gradients_before("exit", None)
    _engine.Group.leave_all(None if error is None else f"raised {summary}")
    _engine.wait_for_all_saves()


def _with_index(device: torch.device) -> torch.device:
    if device.type == "cpu" or device.index is not None:
        return device
    return torch.device(device.type, torch.accelerator.current_device_index())


def make_process_group(device: torch.device, timeout: float) -> None:
    launch = _engine.Launch()
    backend, bound = "gloo", None
    if device.type != "cpu":
        bound = _with_index(device) if _backends.BOUND_AT_CREATION else None
        backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    dist.init_process_group(
        backend,
        store=_engine.open_store(timeout),
        rank=launch.rank,
        world_size=launch.size,
        timeout=datetime.timedelta(seconds=timeout),
        device_id=bound,
    )


def join(device: torch.device, options: _engine.Options) -> Job:
    """Collective. Connects the engine to torch's default group, once for each such group."""
    global _current
    users_own = dist.is_initialized()
    if not users_own:
        make_process_group(device, options.timeout)
    world = dist.group.WORLD
    assert world is not None
    if _current is None or _current.world() is not world:
        # Under torchrun, the store of the user's group still has what was left before a restart.
        stale = users_own and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
        reopen = stale and _engine.Launch().size == world.size()
        store = _engine.open_store(options.timeout) if reopen else None
        shared = store or dist.distributed_c10d._get_default_store()
        local = options.transport == "auto"
        group = _engine.Group.connect(shared, world.rank(), world.size(), local, options.timeout)
        if _current is None:
            atexit.register(_leave)
            # A rank that multiprocessing has forked runs its finalizers, and not atexit's.
            multiprocessing.util.Finalize(None, _leave, exitpriority=0)
        _current = Job(weakref.ref(world), group, device, store)
    return replace(_current, device=_with_index(device))
