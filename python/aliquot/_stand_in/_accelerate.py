"""accelerate drives `aliquot.deepspeed`, on CPU ranks too, and takes the launcher's options."""

import atexit
import os
from collections.abc import Callable
from typing import Any

import torch

from .. import _engine
from .._core import _job, _launch_options
from .._core._patching import wrap
from .._training import _adapting
from . import _steps

_ON = "ACCELERATE_USE_DEEPSPEED"
# A comment in a config that is Aliquot's own, for a script that has none.
_OWN = "_made_by_aliquot"


def is_asked_for() -> bool:
    return os.environ.get(_ON, "").lower() == "true"


def _count_cpu_ranks(plain: Callable[..., Any], state: Any, cpu: bool = False, *more: Any) -> Any:
    """Without a GPU each rank would think itself alone, unless told `cpu=True`."""
    if cpu:
        os.environ["DS_ACCELERATOR"] = "cpu"
    return plain(state, _adapting.accelerator() is None, *more)


def _keep_deepspeed_on_cpus(
    plain: Callable[..., None],
    state: Any,
    mixed_precision: Any = None,
    cpu: bool = False,
    **named: Any,
) -> None:
    """`cpu=True` would turn it off, and say nothing."""
    if cpu and is_asked_for():
        os.environ["DS_ACCELERATOR"], cpu = "cpu", False
    plain(state, mixed_precision, cpu, **named)


def _complete_config(plain: Callable[..., None], config: Any, *given: Any, **named: Any) -> None:
    plain(config, *given, **named)
    # A Trainer then gives its max_grad_norm, and accelerate DeepSpeed's default.
    config.config.setdefault("gradient_clipping", "auto")
    # The libraries give tensor-parallel ranks the same batches by this key.
    if tensor := _launch_options.given().get("tensor"):
        config.config.setdefault("tensor_parallel", {})["autotp_size"] = tensor


def _mention_if_idle() -> None:
    if not _job.has_joined() and os.environ.get("RANK") == "0":
        _engine.notice(
            "accelerate had no DeepSpeed config, so Aliquot trained nothing; for it to, add "
            "--stage 3 to aliquot run"
        )


def _with_own_config(
    plain: Callable[..., None], accelerator: Any, *given: Any, **named: Any
) -> None:
    """The launcher's options are meant for a script without a DeepSpeed config too."""
    from accelerate import DeepSpeedPlugin

    has_one = is_asked_for() or named.get("deepspeed_plugin") or named.get("deepspeed_plugins")
    if _launch_options.given() and not has_one and not _adapting.in_own_trainer.get():
        config = {
            _OWN: True,
            "zero_optimization": {"stage": 3},
            "gradient_accumulation_steps": "auto",
        }
        named["deepspeed_plugin"] = DeepSpeedPlugin(hf_ds_config=config)
    plain(accelerator, *given, **named)
    if accelerator.deepspeed_plugin is None:
        atexit.unregister(_mention_if_idle)
        atexit.register(_mention_if_idle)


def _prepare(plain: Callable[..., Any], accelerator: Any, *given: Any, **named: Any) -> Any:
    plugin = accelerator.deepspeed_plugin
    if plugin is None or not any(isinstance(each, torch.nn.Module) for each in given):
        return plain(accelerator, *given, **named)
    config, own = plugin.deepspeed_config, _OWN in plugin.deepspeed_config
    if own:
        config["train_micro_batch_size_per_gpu"] = 1  # The script's loaders decide.
    if not (by_default := config["gradient_clipping"] == "auto"):
        result = plain(accelerator, *given, **named)
    else:
        config["gradient_clipping"] = 0
        try:
            result = plain(accelerator, *given, **named)
        finally:
            config["gradient_clipping"] = "auto"
    for optimizer in result if isinstance(result, tuple) else ():
        if isinstance(optimizer, torch.optim.Optimizer):
            engine = next(each for each in result if isinstance(each, torch.nn.Module))
            _steps.follow(accelerator, engine, optimizer, 1.0 if by_default and not own else None)
    return result


def adapt(accelerate: Any) -> None:
    from accelerate.utils import deepspeed

    wrap(accelerate.PartialState, "_prepare_backend", _count_cpu_ranks)
    wrap(accelerate.state.AcceleratorState, "__init__", _keep_deepspeed_on_cpus)
    wrap(deepspeed.HfDeepSpeedConfig, "__init__", _complete_config)
    # With offloading it would put DeepSpeed's Adam in the place of any optimizer, even SGD.
    accelerate.accelerator.map_pytorch_optim_to_deepspeed = lambda optimizer: optimizer
    wrap(accelerate.Accelerator, "__init__", _with_own_config)
    wrap(accelerate.Accelerator, "prepare", _prepare)
    _steps.adapt(accelerate.Accelerator, deepspeed.DeepSpeedOptimizerWrapper)
