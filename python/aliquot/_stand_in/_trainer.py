"""Where Transformers' Trainer would do otherwise with DeepSpeed than it does without."""

import copy
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from .._checkpoint import _zero_checkpoint, _zero_groups
from .._core import _launch_options
from .._core._attributes import replaced
from .._core._patching import wrap
from .._training._prepare_again import may_be_trained
from .._training._shared_batches import refuse_generating
from ..deepspeed._snapshots import as_views
from . import _steps


def _init(plain: Callable[..., None], trainer: Any, *given: Any, **named: Any) -> None:
    plain(trainer, *given, **named)
    if not trainer.is_deepspeed_enabled:
        return
    if trainer.train_dataset is not None:
        may_be_trained.add(trainer.model)
    config = trainer.accelerator.deepspeed_plugin.deepspeed_config
    if config.get("tensor_parallel", {}).get("autotp_size", 1) > 1:
        refuse_generating(
            trainer, "context=" if "context" in _launch_options.given() else "tensor="
        )


def _create_accelerator(plain: Callable[..., None], trainer: Any) -> None:
    plain(trainer)
    _steps.leave_losses_undivided(trainer.accelerator)


def _deepspeed_init(
    plain: Callable[..., Any], trainer: Any, num_training_steps: int, inference: bool = False
) -> Any:
    """It would drop the Trainer's optimizer and scheduler, and for an evaluation the config's."""
    config = trainer.accelerator.deepspeed_plugin.deepspeed_config
    if inference:
        return None, None  # `_evaluation_loop` has seen to the config.
    own, scheduler = trainer.optimizer, trainer.lr_scheduler
    made = plain(trainer, num_training_steps)
    if own is None or "optimizer" in config:
        return made
    is_wrapped = type(own).__name__ == "DeepSpeedOptimizerWrapper"
    return own.optimizer if is_wrapped else own, made[1] if "scheduler" in config else scheduler


def _evaluation_loop(plain: Callable[..., Any], trainer: Any, *given: Any, **named: Any) -> Any:
    """Before training, it works on a copy of the config, as the steps are not yet known."""
    if not trainer.is_deepspeed_enabled or trainer.deepspeed is not None:
        return plain(trainer, *given, **named)
    plugin = trainer.accelerator.deepspeed_plugin
    config = copy.deepcopy(plugin.deepspeed_config)
    for section in ("optimizer", "scheduler"):
        config.pop(section, None)
    with replaced(plugin, deepspeed_config=config), replaced(plugin.hf_ds_config, config=config):
        plugin.hf_ds_config.trainer_config_finalize(trainer.args, trainer.model, 0)
        return plain(trainer, *given, **named)


def _load_checkpoint(
    plain: Callable[..., None], trainer: Any, engine: Any, path: str, **named: Any
) -> None:
    """Also one that was saved without DeepSpeed, or with `save_only_model`."""
    if any(Path(path).glob("global_step*")):
        return plain(engine, path, **named)
    trainer._load_from_checkpoint(path, trainer.model)
    if (state := Path(path, "optimizer.pt")).is_file():
        engine.optimizer.load_state_dict(torch.load(state, "cpu", weights_only=True, mmap=True))


def _train(module: Any, plain: Callable[..., Any], trainer: Any, *given: Any, **named: Any) -> Any:
    if trainer.is_deepspeed_enabled:
        # After an evaluation or a run it would keep that engine, and give it no optimizer.
        trainer.model_wrapped = trainer.model
    load = functools.partial(_load_checkpoint, module.deepspeed_load_checkpoint, trainer)
    with replaced(module, deepspeed_load_checkpoint=load):
        return plain(trainer, *given, **named)


def _save_model(plain: Callable[..., None], trainer: Any, *given: Any, **named: Any) -> None:
    """Before there is an engine too."""
    has_engine = trainer.is_deepspeed_enabled and trainer.deepspeed is not None
    with replaced(trainer, is_deepspeed_enabled=has_engine), as_views():
        plain(trainer, *given, **named)


def _load_scheduler(plain: Callable[..., Any], trainer: Any, checkpoint: str | None) -> None:
    """A scheduler.pt that was saved under DeepSpeed lacks the optimizer's empty groups."""
    plain(trainer, checkpoint)
    if checkpoint is not None and _zero_checkpoint.to_resume(os.fsencode(checkpoint)):
        state = _zero_groups.with_empty_groups(trainer.lr_scheduler.state_dict(), trainer.optimizer)
        trainer.lr_scheduler.load_state_dict(state)


def adapt(module: Any) -> None:
    wrap(module, "deepspeed_init", _deepspeed_init)
    wrap(module.Trainer, "__init__", _init)
    wrap(module.Trainer, "create_accelerator_and_postprocess", _create_accelerator)
    wrap(module.Trainer, "evaluation_loop", _evaluation_loop)
    wrap(module.Trainer, "train", functools.partial(_train, module))
    wrap(module.Trainer, "save_model", _save_model)
    wrap(module.Trainer, "_load_optimizer_and_scheduler", _load_scheduler)
