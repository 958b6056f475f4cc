"""Keeps the weights that a model's `generate` gathers until it returns, where they all fit."""

import contextvars
import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .. import _engine
from . import _model
from ._patching import wrap

_inside = contextvars.ContextVar("inside_generate", default=False)


def _keeping_weights(runtime: _engine.Runtime, device: torch.device, run: Callable[[], Any]) -> Any:
    if not runtime.keep_gathered(True):
        return run()
    generator = torch if device.type == "cpu" else torch.get_device_module(device)
    state = generator.get_rng_state()
    try:
        return run()
    except torch.OutOfMemoryError:
        generator.set_rng_state(state)  # A long rollout needs the room that the weights took.
    finally:
        runtime.keep_gathered(False)
    return run()


def _generate(generate: Callable[..., Any], module: nn.Module, *given: Any, **named: Any) -> Any:
    run = functools.partial(generate, module, *given, **named)
    if _inside.get() or not _model.is_prepared(module):
        return run()
    token = _inside.set(True)
    try:
        return _keeping_weights(_model.find(module).runtime, next(module.parameters()).device, run)
    finally:
        _inside.reset(token)


@functools.cache
def _wrap_class(kind: type) -> None:
    """The class and not the object, as a copy of a prepared model is a plain one."""
    wrap(kind, "generate", _generate)


def gather_once_a_call(model: nn.Module) -> None:
    for kind in {base for module in model.modules() for base in type(module).__mro__}:
        if inspect.isfunction(vars(kind).get("generate")):
            _wrap_class(kind)
