"""Has Transformers load a model for ZeRO-3 under `empty_weights`, and otherwise as a plain one.

Its own paths for ZeRO-3 are for parameters that have no shape, and read whole files on each rank.
"""

import contextlib
import functools
import os
import weakref
from collections.abc import Callable
from typing import Any

from .._core import _launch_options
from .._core._patching import wrap, wrap_classmethod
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
        wrap_classmethod(modeling.PreTrainedModel, name, _build)
    wrap(modeling.PreTrainedModel, "resize_token_embeddings", _resize)
