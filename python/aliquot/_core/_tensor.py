"""Tells the engine what a model's modules and configurations say about its layers."""

import contextlib
from collections.abc import Iterator

from torch import nn

from .. import _engine


def _count(config: object, *names: str) -> int:
    counts = (getattr(config, name, None) for name in names)
    return next((count for count in counts if isinstance(count, int)), 0)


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
    configs: dict[str, object] = {}
    layers = []
    own_plan: list[tuple[str, str]] = []
    for name, module in model.named_modules(remove_duplicate=False):
        config = vars(module).get("config")
        if not _count(config, "num_attention_heads"):
            config = configs.get(name.rpartition(".")[0])
        configs[name] = config
        prefix = f"{name}." if name else ""
        if isinstance(plan := vars(module).get("_tp_plan"), dict):
            own_plan += [(prefix + pattern, str(style)) for pattern, style in plan.items()]
        embedding = isinstance(module, nn.Embedding)
        transposed = embedding or type(module).__name__ == "Conv1D"
        if transposed or isinstance(module, nn.Linear):
            vocabulary = id(module) in vocabularies
            heads = _count(config, "num_attention_heads")
            kv = _count(config, "num_key_value_heads", "num_kv_heads")
            layers.append(_engine.LayerHints(name, transposed, embedding, vocabulary, heads, kv))
    return _engine.TensorHints(layers, own_plan)
