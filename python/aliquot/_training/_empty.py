import contextlib
import functools
import weakref
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.modules import module as modules

from .. import _engine
from .._checkpoint import _quantised_weights, _streaming
from .._core import _quantised, _raw_access
from ._deferred_files import deferring_reads

_Layers = weakref.WeakValueDictionary[int, nn.Module]


def _defer(layer: nn.Module, parameter: torch.Tensor) -> None:
    if found := _quantised.recognise(parameter, layer):
        _engine.defer_together([part for _, part in found.parts("")])
    else:
        _engine.defer(parameter)


def _on_parameter(seen: _Layers, layer: nn.Module, name: str, new: torch.Tensor | None) -> None:
    if new is None:
        return
    _defer(layer, new)
    if _quantised.is_bitsandbytes(new, "Params4bit", "Int8Params"):
        seen[id(layer)] = layer
    if (old := layer._parameters.get(name)) is not None:
        _quantised_weights.note_replacement(old, new)


def _on_buffer(_layer: nn.Module, _name: str, buffer: torch.Tensor | None) -> None:
    if buffer is not None:
        _engine.make_real(buffer)


@contextlib.contextmanager
def empty_weights() -> Iterator[None]:
    """Build a model whose parameters take no memory; its buffers are real.

    Its initialisation is recorded, as is loading it from safetensors files and quantising it.
    `prepare` runs that one parameter at a time, or reads `weights=` instead, so no rank ever holds
    the whole model.
    """
    _raw_access.read_from_now_on()
    _streaming.stream_from_now_on()
    # These quantise in `Module.to`, which calls no hook.
    layers: _Layers = weakref.WeakValueDictionary()
    on_parameter = functools.partial(_on_parameter, layers)
    with (
        deferring_reads(),
        modules.register_module_parameter_registration_hook(on_parameter),
        modules.register_module_buffer_registration_hook(_on_buffer),
    ):
        _engine.begin_empty_weights()
        try:
            yield
            for layer in list(layers.values()):
                for parameter in layer.parameters(recurse=False):
                    _defer(layer, parameter)
        finally:
            _engine.end_empty_weights()
