"""Joins torch's process group, or makes one, and leaves the job in order when Python exits."""

from __future__ import annotations

import atexit
import datetime
import multiprocessing.util
import os
import sys
import weakref
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from . import _engine


@dataclass
class Job:
    world: weakref.ref[dist.ProcessGroup]
    group: _engine.Group
    _own_store: Store | None
    _timeout: datetime.timedelta
    _device_groups: dict[tuple[int, ...], dist.ProcessGroup | None] = field(default_factory=dict)

    @property
    def store(self) -> Store:
        return self._own_store or dist.distributed_c10d._get_default_store()

    def device_group(self, ranks: list[int]) -> dist.ProcessGroup | None:
        """Collective over the job; None on other ranks than these.

        The engine's threads must not share a communicator with the user's, or with each other.
        """
        key = tuple(ranks)
        if key not in self._device_groups:
            accelerator = torch.accelerator.current_accelerator()
            assert accelerator is not None
            backend = dist.get_default_backend_for_device(accelerator)
            group = dist.new_group(ranks, self._timeout, backend)
            self._device_groups[key] = group if isinstance(group, dist.ProcessGroup) else None
        return self._device_groups[key]


_current: Job | None = None


def _leave() -> None:
    # The interpreter sets this when an exception ends the program, but also at a prompt.
    error = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    summary = f"{type(error).__name__}: {error}".splitlines()[0].rstrip(": ")[:300]
    _engine.Group.leave_all(None if error is None else f"raised {summary}")
    _engine.wait_for_all_saves()


def make_process_group(device: torch.device, timeout: float) -> None:
    launch = _engine.Launch()
    backend = "gloo"
    if device.type != "cpu":
        backend = f"cpu:gloo,{device.type}:{dist.get_default_backend_for_device(device)}"
    store = _engine.open_store(launch, timeout)
    dist.init_process_group(
        backend,
        store=store,
        rank=launch.rank,
        world_size=launch.size,
        timeout=datetime.timedelta(seconds=timeout),
    )


def _unused_store(size: int, timeout: float) -> Store | None:
    """Under torchrun, the store of the user's group still has what was left before a restart."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    launch = _engine.Launch()
    return _engine.open_store(launch, timeout) if launch.size == size else None


def join(device: torch.device, options: _engine.Options) -> Job:
    """Collective."""
    global _current
    users_own = dist.is_initialized()
    if not users_own:
        make_process_group(device, options.timeout)
    world = dist.group.WORLD
    assert world is not None
    if _current is None or _current.world() is not world:
        store = _unused_store(world.size(), options.timeout) if users_own else None
        group = _engine.Group.connect(
            store or dist.distributed_c10d._get_default_store(),
            world.rank(),
            world.size(),
            options.transport == "auto",
            options.timeout,
        )
        if _current is None:
            atexit.register(_leave)
            # A rank that multiprocessing has forked runs these, and not atexit's.
            multiprocessing.util.Finalize(None, _leave, exitpriority=0)
        _current = Job(
            weakref.ref(world), group, store, datetime.timedelta(seconds=options.timeout)
        )
    return _current
