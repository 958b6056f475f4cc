"""Makes the engine's backends for an accelerator, which torch.distributed does not know of.

`dist.new_group` will not do. `destroy_process_group` shuts its groups down, while another rank may
still need this one's shards; and it may split them off the default group, on that group's device.
"""

import collections
import datetime
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, _DistributedBackendOptions

# Torch 2.15's NCCL backend takes its device as it is made: its process group's, or else a guess
# from LOCAL_RANK. That of 2.11 waits for the first tensor, and is better left so: once its default
# group has a device, making a Gloo group of some ranks hangs the others.
BOUND_AT_CREATION = hasattr(_DistributedBackendOptions, "process_group")

_made: collections.Counter[tuple[int, ...]] = collections.Counter()


def _create(kind: str, settings: Any) -> Any:
    """As `new_group` does. Torch 2.15 registers its own backends as plugins, on demand."""
    if hasattr(dist.Backend, "_ensure_backend_registered"):
        dist.Backend._ensure_backend_registered(kind)
    place = (settings.store, settings.group_rank, settings.group_size)
    plugin = dist.Backend._plugins.get(kind.upper())
    if plugin is None:
        built_in = getattr(dist.distributed_c10d, f"ProcessGroup{kind.upper()}")
        options = built_in.Options()
        options._timeout = settings.timeout
        options.global_ranks_in_group = settings.global_ranks_in_group
        options.group_name = settings.group_id
        return built_in(*place, options)
    if plugin.extended_api:
        return plugin.creator_fn(settings, None)
    return plugin.creator_fn(*place, settings.timeout)


def make_private_group(
    store: Store, ranks: list[int], device: torch.device, timeout: datetime.timedelta
) -> dist.ProcessGroup:
    """Collective over `ranks`, of which this rank is one. The group only carries its backend."""
    _made[tuple(ranks)] += 1
    name = f"aliquot-{ranks[0]}-{ranks[-1]}-{len(ranks)}-{_made[tuple(ranks)]}"
    settings: Any = _DistributedBackendOptions()
    settings.store = own_store = PrefixStore(f"{name}/", store)
    settings.group_rank = ranks.index(dist.get_rank())
    settings.group_size = len(ranks)
    settings.timeout = timeout
    settings.group_id = name
    settings.global_ranks_in_group = ranks
    group = dist.ProcessGroup(own_store, settings.group_rank, len(ranks))
    group.bound_device_id = device
    if BOUND_AT_CREATION:
        settings.process_group = group
    with torch.accelerator.device_index(device.index):
        backend = _create(dist.get_default_backend_for_device(device), settings)
        group._register_backend(device, dist.ProcessGroup.BackendType.CUSTOM, backend)
    group._set_group_name(dist.distributed_c10d.GroupName(name))
    return group
