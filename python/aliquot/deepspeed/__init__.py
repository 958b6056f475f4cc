"""DeepSpeed's interface over Aliquot's engine: `import aliquot.deepspeed as deepspeed`."""

import argparse
import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from .._engine import OptionError, notice
from .._training._adapting import read_own_options, refuse_partitioned
from . import _names, checkpointing, comm, lr_schedules, ops, pipe, utils, zero
from ._config import Config
from ._version import VERSION
from .accelerator import get_accelerator
from .comm import init_distributed
from .engine import DeepSpeedEngine
from .pipe import PipelineEngine, PipelineModule

__all__ = [
    "DeepSpeedEngine",
    "PipelineEngine",
    "PipelineModule",
    "add_config_arguments",
    "checkpointing",
    "comm",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "lr_schedules",
    "ops",
    "pipe",
    "tp_model_init",
    "utils",
    "zero",
]
__version__ = VERSION


@functools.cache
def _say_once() -> None:
    if sys.modules.get("deepspeed") is sys.modules[__name__] and dist.get_rank() == 0:
        notice("Aliquot stands in for DeepSpeed")


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds `--deepspeed` and `--deepspeed_config`, which `initialize` reads from `args`."""
    group = parser.add_argument_group("DeepSpeed")
    group.add_argument("--deepspeed", action="store_true", help="for the script's own use")
    group.add_argument("--deepspeed_config", metavar="FILE", help="a DeepSpeed config")
    return parser


def tp_model_init(model: nn.Module, tp_size: int, dtype: Any, config: Any = None) -> nn.Module:
    """Gives the model as it is: `initialize` splits it, by the config's `autotp_size`."""
    if config is None or Config(config).options().get("tensor", 1) != tp_size:
        raise OptionError(
            f"tp_model_init needs the config, with tensor_parallel.autotp_size of {tp_size}; that "
            "key is enough, without this call"
        )
    return model


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Optimizer | Callable[[Any], Optimizer] | None = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[Any], Any] | None = None,
    config: Any = None,
    mesh_param: Any = None,
    config_params: Any = None,
    *,
    aliquot: Mapping[str, Any] | None = None,
) -> tuple[Any, Any, Any, Any]:
    """Prepare `model` as the config says. All ranks call it.

    Args:
        args: Its `deepspeed_config` is the config, if `config` is not given.
        optimizer: One, or a function of `model_parameters` that makes one. It overrides the
            config's, as `lr_scheduler` does, which may be a function of the optimizer.
        training_data: A data set, to make this rank's loader of.
        config: A dict, or a file's path.
        aliquot: Options of `aliquot.prepare`, which override the config's.

    Returns:
        The engine, the optimizer, the loader and the scheduler. The last three may be None.
    """
    if not isinstance(model, nn.Module):
        raise OptionError(f"the model is a {type(model).__name__}; it must be a torch.nn.Module")
    refuse_partitioned(model)
    if mpu is not None or mesh_param is not None:
        raise OptionError(
            "mpu and mesh_param are for a model that is split by hand; give the whole model, with "
            "tensor_parallel.autotp_size or a PipelineModule"
        )
    config = config_params if config is None else config
    from_args = getattr(args, "deepspeed_config", None)
    if (config is None) == (from_args is None):
        raise OptionError("give either config= or args.deepspeed_config")
    read = Config(from_args if config is None else config)
    options = read_own_options(aliquot)
    init_distributed(distributed_port=distributed_port, timeout=options.get("timeout"))
    _say_once()
    kind = PipelineEngine if isinstance(model, PipelineModule) else DeepSpeedEngine
    engine = kind(model, read, options, optimizer, model_parameters, lr_scheduler, collate_fn)
    if training_data is not None:
        engine._set_training_data(training_data)
    return engine, engine.optimizer, engine.training_dataloader, engine.lr_scheduler


_names.complete_package({comm: dist})
