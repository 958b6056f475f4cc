"""Has Transformers load a model for ZeRO-3 under `empty_weights`, and otherwise as a plain one.

Its own paths for ZeRO-3 are for parameters that have no shape, and read whole files on each rank.
"""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

from .._checkpoint import _zero_checkpoint, _zero_groups
from .._core import _launch_options
from .._core._patching import wrap
from .._training import _adapting
from .._training._empty import empty_weights

# The one that Transformers would have kept, for as long as the program does.
_config: list[weakref.ref[Any]] = []


def _loads_into_shards() -> bool:
    if os.environ.get("ACCELERATE_DEEPSPEED_ZERO3_INIT", "").lower() == "false":
        return False
    if _launch_options.given() or _adapting.in_own_trainer.get():
        return True
    if _config and (config := _config[0]()) is not None:
        return bool(config.is_zero3())
    return os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"


def _build(plain: Callable[..., Any], *given: Any, **named: Any) -> Any:
    with empty_weights() if _loads_into_shards() else contextlib.nullcontext():
        return plain(*given, **named)


def _resize(plain: Callable[..., Any], model: Any, *given: Any, **named: Any) -> Any:
    with empty_weights() if _adapting.is_empty(model) else contextlib.nullcontext():
        return plain(model, *given, **named)


def _train(plain: Callable[..., Any], trainer: Any, *given: Any, **named: Any) -> Any:
    """After an evaluation or a run it would keep that engine, and give it no new optimizer."""
    if trainer.is_deepspeed_enabled:
        trainer.model_wrapped = trainer.model
    return plain(trainer, *given, **named)


def _load_scheduler(plain: Callable[..., Any], trainer: Any, checkpoint: str | None) -> None:
    """A scheduler.pt that was saved under DeepSpeed lacks the optimizer's empty groups."""
    plain(trainer, checkpoint)
    if checkpoint is not None and _zero_checkpoint.to_resume(os.fsencode(checkpoint)):
        state = _zero_groups.with_empty_groups(trainer.lr_scheduler.state_dict(), trainer.optimizer)
        trainer.lr_scheduler.load_state_dict(state)


@functools.cache
def adapt_config(integration: Any) -> None:
    def keep(config: Any) -> None:
        _config[:] = [weakref.ref(config)]

    integration.unset_hf_deepspeed_config()
    integration.set_hf_deepspeed_config = keep
    wrap(integration, "unset_hf_deepspeed_config", lambda _: _config.clear())


@functools.cache
def adapt_models(modeling: Any) -> None:
    for name in ("from_pretrained", "_from_config"):
        wrap(modeling.PreTrainedModel, name, _build)
    wrap(modeling.PreTrainedModel, "resize_token_embeddings", _resize)


def adapt_trainer(module: Any) -> None:
    wrap(module.Trainer, "train", _train)
    wrap(module.Trainer, "_load_optimizer_and_scheduler", _load_scheduler)
