"""Keeps the weights that a model's `generate` gathers until it returns, where they all fit."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from . import _model
from ._patching import wrap


def _generate(generate: Callable[..., Any], module: nn.Module, *given: Any, **named: Any) -> Any:
    kept = _model.is_prepared(module) and (runtime := _model.find(module).runtime).keep_gathered(
        True
    )
    try:
        return generate(module, *given, **named)
    finally:
        if kept:
            runtime.keep_gathered(False)


@functools.cache
def _wrap_class(kind: type) -> None:
    """The class and not the object, as a copy of a prepared model is a plain one."""
    wrap(kind, "generate", _generate)


def gather_once_a_call(model: nn.Module) -> None:
    for kind in {base for module in model.modules() for base in type(module).__mro__}:
        if inspect.isfunction(vars(kind).get("generate")):
            _wrap_class(kind)
