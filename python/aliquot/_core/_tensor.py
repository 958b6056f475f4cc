"""Tells the engine what a model's modules and configurations say about its layers."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import nn

from .. import _engine
from . import _experts

# A module's configuration, and which of that one's layers the module is in.
_Setting = tuple[object, int | None]


def count_in(config: Any, layer: int | None, *names: str) -> int:
    """The first of those settings that a configuration has for that layer, or else 0.

    A setting may differ by layer, through `per_layer_config` or in a list beside it.
    """
    if layer is not None and getattr(config, "is_heterogeneous", False):
        with contextlib.suppress(IndexError):
            config = config.per_layer_config[layer]
    for name in names:
        # Transformers raises if it is asked for all layers, and they differ.
        with contextlib.suppress(RuntimeError):
            counts = getattr(config, f"{name}_per_layer", None)
            if isinstance(counts, list | tuple) and layer is not None and layer < len(counts):
                return int(counts[layer])
            if isinstance(count := getattr(config, name, None), int):
                return count
    return 0


def _setting_of(name: str, module: nn.Module, outer: _Setting) -> _Setting:
    """`outer` is that of the module which holds this one."""
    config, layer = outer
    own = vars(module).get("config")
    if own is not config and count_in(own, 0, "num_attention_heads"):
        config, layer = own, None
    if isinstance(index := vars(module).get("layer_idx"), int):
        layer = index
    elif layer is None and (last := name.rpartition(".")[2]).isdecimal():
        layer = int(last)
    return config, layer


def embeddings_of(model: nn.Module) -> Iterator[nn.Module]:
    """A Transformers model's input and output embeddings, where it has them."""
    for getter in ("get_input_embeddings", "get_output_embeddings"):
        # Transformers gives every model these methods, and they raise if it has no such layer.
        with contextlib.suppress(AttributeError, NotImplementedError):
            if isinstance(layer := getattr(model, getter)(), nn.Module):
                yield layer


def hints(model: nn.Module) -> _engine.TensorHints:
    embeddings = (layer for module in model.modules() for layer in embeddings_of(module))
    vocabularies = {id(getattr(layer, "base_layer", layer)) for layer in embeddings}
    settings: dict[str, _Setting] = {}
    layers = []
    own_plan: list[tuple[str, str]] = []
    for name, module in model.named_modules(remove_duplicate=False):
        outer = settings.get(name.rpartition(".")[0], (None, None))
        setting = settings[name] = _setting_of(name, module, outer)
        prefix = f"{name}." if name else ""
        if isinstance(plan := vars(module).get("_tp_plan"), dict):
            own_plan += [(prefix + pattern, str(style)) for pattern, style in plan.items()]
        embedding = isinstance(module, nn.Embedding)
        transposed = embedding or type(module).__name__ == "Conv1D"
        if transposed or isinstance(module, nn.Linear):
            vocabulary = id(module) in vocabularies
            heads = count_in(*setting, "num_attention_heads")
            kv = count_in(*setting, "num_key_value_heads", "num_kv_heads")
            layers.append(_engine.LayerHints(name, transposed, embedding, vocabulary, heads, kv))
    return _engine.TensorHints(layers, own_plan, _experts.own_plan(model))
