"""Puts in place what a model's runtime needs of Python and of other libraries."""

import contextlib

from torch import nn

from .._checkpoint import _streaming
from .._core import _backward, _eager, _experts, _generation, _model, _raw_access


def attach(model: nn.Module, prepared: _model.Prepared, undo: contextlib.ExitStack) -> None:
    """Whenever the model has been sharded."""
    if prepared.runtime.scales_loss():
        _backward.scale_from_now_on()
    _model.register(model, prepared, undo)
    _raw_access.allow_from_now_on()
    _streaming.stream_from_now_on()
    _generation.gather_once_a_call(model)
    _experts.attach(model, prepared.runtime, undo)
    if prepared.runtime.tiles():
        _eager.run_eagerly_while(prepared, undo)
        _raw_access.untile_storages_from_now_on()
