"""accelerate drives `aliquot.deepspeed`, on CPU ranks too, and takes the launcher's options."""

import functools
import os
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from .._core import _launch_options
from .._core._patching import wrap
from .._engine import Error
from .._training import _adapting, _shared_batches
from . import _steps

_ON = "ACCELERATE_USE_DEEPSPEED"
_ROWS = "train_micro_batch_size_per_gpu"
# A comment in a config that is Aliquot's own, for a script that has none.
_OWN = "_made_by_aliquot"


def _is_on() -> bool:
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
    if cpu and _is_on():
        os.environ["DS_ACCELERATOR"], cpu = "cpu", False
    plain(state, mixed_precision, cpu, **named)


def _complete_config(plain: Callable[..., None], config: Any, *given: Any, **named: Any) -> None:
    plain(config, *given, **named)
    # A Trainer then gives its max_grad_norm, and accelerate DeepSpeed's default.
    config.config.setdefault("gradient_clipping", "auto")
    if _launch_options.given().get("context"):
        _launch_options.set_default("tensor", _ranks_of_a_batch(config.config))
    launch = _launch_options.given()
    # The libraries give consecutive ranks the same batches by this key.
    if sharing := launch.get("tensor", 0) * launch.get("context", 1):
        config.config.setdefault("tensor_parallel", {})["autotp_size"] = sharing


def _ranks_of_a_batch(config: dict[str, Any]) -> int:
    return max(1, int(config.get("tensor_parallel", {}).get("autotp_size", 1)))


def _with_shared_batches(
    around: Callable[..., Any],
    plain: Callable[..., Any],
    accelerator: Any,
    *given: Any,
    **named: Any,
) -> Any:
    sharing = _ranks_of_a_batch(getattr(accelerator.deepspeed_plugin, "deepspeed_config", {}))
    return around(sharing, accelerator, functools.partial(plain, accelerator), *given, **named)


def _with_own_config(
    plain: Callable[..., None], accelerator: Any, *given: Any, **named: Any
) -> None:
    """The launcher's options are meant for a script without a DeepSpeed config too."""
    from accelerate import DeepSpeedPlugin, state

    has_one = _is_on() or named.get("deepspeed_plugin") or named.get("deepspeed_plugins")
    if not _launch_options.given() or has_one or _adapting.in_own_trainer.get():
        return plain(accelerator, *given, **named)
    if not state.AcceleratorState._shared_state.get("deepspeed_plugins"):
        config = {_OWN: True, "zero_optimization": {"stage": 3}}
        config |= dict.fromkeys((_ROWS, "gradient_accumulation_steps"), "auto")
        named["deepspeed_plugin"] = DeepSpeedPlugin(hf_ds_config=config)
    try:
        plain(accelerator, *given, **named)
    finally:
        os.environ.pop(_ON, None)  # Or later arguments of a Trainer's would make another config.


def _sort(given: tuple[Any, ...]) -> tuple[list[Any], list[Any], list[Any]]:
    """Models, optimizers and schedulers. accelerate would keep the last of each, or ignore one."""
    from accelerate.utils import DummyOptim, DummyScheduler

    kinds = (nn.Module, (Optimizer, DummyOptim), (LRScheduler, DummyScheduler))
    models, optimizers, schedulers = ([x for x in given if isinstance(x, kind)] for kind in kinds)
    if len(optimizers) > len(models) or max(len(optimizers), len(schedulers)) > 1:
        raise Error(
            "under aliquot run, accelerator.prepare takes one model with one optimizer, in one "
            "call, and one scheduler. For more, call aliquot.prepare(model, [optimizers]) before "
            "it, and start the script with no options or DeepSpeed config"
        )
    return models, optimizers, schedulers


def _prepare(plain: Callable[..., Any], accelerator: Any, *given: Any, **named: Any) -> Any:
    from accelerate.utils import convert_outputs_to_fp32

    if (plugin := accelerator.deepspeed_plugin) is None:
        return plain(accelerator, *given, **named)
    models, optimizers, schedulers = _sort(given)
    by_ranks = accelerator.step_scheduler_with_optimizer and not accelerator.split_batches
    is_torchs = any(isinstance(each, LRScheduler) for each in schedulers)
    for name in ("tensor", "context"):
        if is_torchs and by_ranks and _launch_options.given().get(name, 1) > 1:
            raise Error(
                f"accelerate steps a scheduler once for each rank, and with --{name} several ranks "
                f"share a batch; do not give the scheduler to accelerator.prepare, or remove "
                f"--{name}"
            )
    if not models:
        given = tuple(
            accelerator.prepare_scheduler(x) if isinstance(x, LRScheduler) else x for x in given
        )
        return plain(accelerator, *given, **named)

    config = plugin.deepspeed_config
    is_own, by_default = _OWN in config, config.get("gradient_clipping") == "auto"
    if is_own and config[_ROWS] == "auto":
        config[_ROWS] = 1  # The script's loaders decide, and it need not have given one yet.
    config.update({"gradient_clipping": 0} if by_default else {})
    try:
        result = plain(accelerator, *given, **named)
    finally:
        config.update({"gradient_clipping": "auto"} if by_default else {})
    results = result if isinstance(result, tuple) else (result,)
    engine = next(each for each in results if isinstance(each, nn.Module))
    if is_own and accelerator.mixed_precision != "no":
        engine.forward = convert_outputs_to_fp32(engine.forward)
    if optimizers:
        optimizer = next(each for each in results if isinstance(each, Optimizer))
        _steps.follow(accelerator, engine, optimizer, 1.0 if by_default and not is_own else None)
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
    for name, around in (
        ("gather_for_metrics", _shared_batches.gather_each_row_once),
        ("prepare_data_loader", _shared_batches.prepare_loader),
    ):
        wrap(accelerate.Accelerator, name, functools.partial(_with_shared_batches, around))
    _steps.adapt(accelerate.Accelerator, deepspeed.DeepSpeedOptimizerWrapper)
