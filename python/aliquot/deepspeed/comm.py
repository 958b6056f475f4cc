"""`torch.distributed`, whose names all work here, with two more of DeepSpeed's."""

import datetime
import os
from typing import Any

import torch.distributed as dist

from .._core import _job, _launch_options
from .._core._options import read_options
from .._engine import OptionError
from .._training import _adapting


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: datetime.timedelta | float | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: Any = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Make torch's process group, if there is none. The backend follows from the device."""
    # Scripts read this whatever their launcher, and NCCL's backend picks its GPU by it.
    os.environ.setdefault("LOCAL_RANK", str(get_local_rank()))
    device = _adapting.take_device()
    if not dist.is_initialized():
        if init_method not in (None, "env://"):
            raise OptionError("for an init_method, call torch.distributed.init_process_group first")
        if rank >= 0 and world_size > 0:
            os.environ.update(RANK=str(rank), WORLD_SIZE=str(world_size))
        os.environ.setdefault("MASTER_PORT", str(distributed_port))
        _job.make_process_group(
            device,
            read_options({"timeout": _launch_options.given().get("timeout", timeout)}).timeout,
        )


def get_local_rank() -> int:
    """This rank's place among those of its host."""
    return _adapting.local_rank()
