"""Torch's functions that list the gradients, and pass over a parameter whose `.grad` is None.

On a rank that has not used a parameter, or is another pipeline stage, that is None until the
reduction has been finished. So these finish it first.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._compile import _disable_dynamo

from .. import _engine
from ._model import follow_changes_of
from ._patching import wrap


def _reduced(parameters: Any, order: float) -> Any:
    listed = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
    follow_changes_of(listed)
    _engine.reduce_gradients_of(listed, order)
    # Torch warns of a generator that is used up.
    return listed or parameters


def _by_norm(
    clip: Callable[..., Any],
    parameters: Any,
    max_norm: float,
    norm_type: Any = 2,
    *args: Any,
    **kwargs: Any,
) -> Any:
    return clip(_reduced(parameters, float(norm_type)), max_norm, norm_type, *args, **kwargs)


def _by_value(clip: Callable[..., Any], parameters: Any, *args: Any, **kwargs: Any) -> Any:
    return clip(_reduced(parameters, 2), *args, **kwargs)


def _unscale(unscale: Callable[..., Any], scaler: Any, optimizer: Any, *args: Any) -> Any:
    _reduced([each for group in optimizer.param_groups for each in group["params"]], 2)
    return unscale(scaler, optimizer, *args)


@functools.cache
def reduce_first_from_now_on() -> None:
    utils = torch.nn.utils
    for function, around in (utils.clip_grad_norm_, _by_norm), (utils.clip_grad_value_, _by_value):
        # A program may have imported the function, so what changes is the one that it decorates.
        (cell,) = function.__closure__ or ()
        wrap(cell, "cell_contents", _disable_dynamo(around))
    wrap(torch.GradScaler, "_unscale_grads_", _unscale)
