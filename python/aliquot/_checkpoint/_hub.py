"""What Transformers and PEFT know of how a model lies in their folders.

Neither is imported here: a model can be theirs only if they are loaded already.
"""

import copy
import functools
import importlib
import json
import os
import re
import sys
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import _engine
from .._core._model import plain_name
from .._engine import OptionError
from . import _zero_checkpoint

# What PEFT's wrappers add to the names of the base model's tensors.
_PEFT_PARTS = re.compile(r"(?<=\.)(base_layer|original_module|modules_to_save\.[^.]+)\.")
# Buffers that older releases saved, and that models now compute.
_NO_LONGER_SAVED = r"rotary_emb\.inv_freq$|(^|\.)position_ids$|\.(attn|attention)\.(masked_)?bias$"


def _is_instance(value: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _is_pretrained(module: nn.Module) -> bool:
    return _is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def _describe_pretrained(model: Any, entries: Mapping[str, Any]) -> dict[str, Any]:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    configs = {"config.json": config.to_json_string(use_diff=True)}
    if model.can_generate() and getattr(model, "generation_config", None) is not None:
        configs["generation_config.json"] = model.generation_config.to_json_string(use_diff=True)
    tensors = {plain_name(name): value for name, value in entries.items()}
    # from_pretrained ties a name again only if the file lacks it.
    tied = getattr(model, "all_tied_weights_keys", {})
    names = {k: k for k, value in tensors.items() if tensors.get(tied.get(k, "")) is not value}
    return {"weights_file": "model.safetensors", "configs": configs, "names": names}


def _was_resized(model: Any) -> bool:
    """Whether its vocabulary is not its base model's, as far as this machine's files tell."""
    name = model.active_peft_config.base_model_name_or_path
    if not name or not hasattr(getattr(model, "config", None), "vocab_size"):
        return False
    try:
        original = type(model.config).from_pretrained(name, local_files_only=True)
    except OSError:
        return False
    return bool(original.vocab_size != model.config.vocab_size)


def _describe_adapter(model: Any, entries: Mapping[str, Any]) -> dict[str, Any]:
    config = model.active_peft_config
    if config.is_prompt_learning:  # Its file holds what its encoder computes.
        return {}
    saved = sys.modules["peft"].get_peft_model_state_dict(
        model, dict(entries), model.active_adapter, save_embedding_layers=_was_resized(model)
    )
    ours = {id(value): plain_name(name) for name, value in entries.items()}
    settings = config.to_dict() | {"inference_mode": True}
    return {
        "weights_file": "adapter_model.safetensors",
        "configs": {"adapter_config.json": json.dumps(settings, indent=2, default=sorted)},
        "names": {name: ours[id(value)] for name, value in saved.items()},
    }


def describe(model: nn.Module, entries: Mapping[str, Any]) -> dict[str, Any]:
    """What `aliquot merge` needs to write a folder that `from_pretrained` opens, if any does."""
    model = getattr(model, "_orig_mod", model)
    adapter = _is_instance(model, "peft.peft_model", "PeftModel")
    if not adapter and not _is_pretrained(model):
        return {}
    try:
        found = (_describe_adapter if adapter else _describe_pretrained)(model, entries)
    except Exception as error:  # The weights matter more.
        warnings.warn(f"the checkpoint will lack the model's config: {error!r}", stacklevel=3)
        return {}
    return found and found | {"adapter": adapter}


def _only_pretrained(model: nn.Module) -> Any:
    """The model itself, or the one Transformers model that it wraps."""
    if _is_pretrained(model):
        return model
    found = {id(inner): inner for child in model.children() if (inner := _only_pretrained(child))}
    return next(iter(found.values())) if len(found) == 1 else None


def _convert(
    model: Any, name: str, converter: Any, sources: list[tuple[str, str]], read: Callable[..., Any]
) -> dict[str, torch.Tensor]:
    converter = copy.deepcopy(converter)
    for pattern, key in sources:
        converter.add_tensor(name, key, pattern, functools.partial(read, key))
    results = converter.convert(name, model=model, config=model.config)
    return {key: each[0] if isinstance(each, list) else each for key, each in results.items()}


def _pick(convert: Callable[..., dict[str, torch.Tensor]], read: object, name: str) -> torch.Tensor:
    return convert(read)[name]


def _follow_conversions(
    model: Any, files: _engine.WeightFiles, known: Mapping[str, object]
) -> tuple[dict[str, str], dict[str, _engine.Made], set[str]]:
    """Renames and reshapes as `from_pretrained` does: by the model's name, the file's or a recipe;
    and the file's names that the recipes use."""
    try:
        loading = importlib.import_module("transformers.core_model_loading")
        mapping = importlib.import_module("transformers.conversion_mapping")
    except ImportError:  # Before version 5, files have the model's own names.
        return {}, {}, set()
    rules = mapping.get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    renamed: dict[str, str] = {}
    recipes: dict[str, list[tuple[str, str]]] = {}
    prefix = model.base_model_prefix
    for key in sorted(files.names(), key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, known)
        if name not in known:
            name, pattern = loading.rename_source_key(key, [], [], prefix, known)
        if name in known and pattern is None:
            renamed[name] = key
        elif name in known:
            recipes.setdefault(name, []).append((pattern, key))

    made = {}
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    for name, sources in recipes.items():
        convert = functools.partial(_convert, model, name, by_pattern[sources[0][0]], sources)
        try:
            metas = convert(files.meta)
        except Exception as error:
            keys = ", ".join(key for _, key in sources[:8])
            raise OptionError(f"weights: cannot make '{name}' of {keys}: {error}") from error
        for result, like in metas.items():
            made[result] = _engine.Made(like, functools.partial(_pick, convert, files.read, result))
    return renamed, made, {key for sources in recipes.values() for _, key in sources}


def _refuse_derived_adapters(model: nn.Module) -> None:
    """Such adapters were computed from the base model's random weights, not the file's."""
    for name, config in getattr(model, "peft_config", {}).items():
        if (
            config.peft_type not in ("LORA", "ADALORA", "IA3", "LOHA", "LOKR")
            or getattr(config, "init_lora_weights", True) not in (True, False, "gaussian")
            or getattr(config, "use_dora", False)
            or getattr(config, "trainable_token_indices", None)
        ):
            raise OptionError(
                f"weights: the adapter '{name}' may start from the base model's weights, as DoRA "
                "and PiSSA do, and was made before they were read; load the base model with "
                "from_pretrained instead, or give a file that has the adapter too"
            )


def _matching(patterns: Any, names: Any) -> set[str]:
    return {name for name in names if any(re.search(each, name) for each in patterns or ())}


def weight_hints(model: nn.Module, path: bytes) -> _engine.WeightHints:
    """How the model's tensors are found at `path`, which is the `weights` option."""
    own = set(map(id, (*model.parameters(), *model.buffers())))
    saved = model.state_dict(keep_vars=True)
    entries = {plain_name(name): value for name, value in saved.items() if id(value) in own}
    hints = _engine.WeightHints(list(entries.items()))
    hints.optional = optional = _matching([r"(^|\.)num_batches_tracked$"], entries)
    inner = _only_pretrained(model)
    try:
        if _zero_checkpoint.is_one(path):
            hints.files = _zero_checkpoint.read(path).files
            return hints
        if inner is None or _engine.is_checkpoint(path):
            return hints
        files = _engine.WeightFiles(path)
    except _engine.Error as error:
        raise OptionError(f"weights: {error}") from None
    if inner is not model and not entries.keys().isdisjoint(files.names()):
        return hints  # The file is of the wrapper.
    _refuse_derived_adapters(model)

    start = next(name for name, module in model.named_modules() if module is inner)
    start = plain_name(f"{start}.") if start else ""
    inside = (name for name in entries if name.startswith(start))
    theirs = {name: _PEFT_PARTS.sub("", name.removeprefix(start)) for name in inside}
    known = {name: entries[ours] for ours, name in theirs.items()}
    renamed, made, spent = _follow_conversions(inner, files, known)
    hints.renamed = {ours: renamed[name] for ours, name in theirs.items() if name in renamed}
    hints.made = {ours: made[name] for ours, name in theirs.items() if name in made}

    needless = [_NO_LONGER_SAVED, *(inner._keys_to_ignore_on_load_unexpected or ())]
    hints.spent = spent | (_matching(needless, files.names()) - known.keys())
    lacking = _matching(inner._keys_to_ignore_on_load_missing, known)
    optional |= {ours for ours, name in theirs.items() if name in lacking}
    for adapter in getattr(model, "peft_config", ()):
        optional |= _matching([rf"\.{re.escape(adapter)}(\.|$)"], entries)
    hints.optional = optional
    return hints


def adopt_generation_config(model: nn.Module, path: bytes) -> None:
    """As `from_pretrained` does, so that a merged folder stops on the tokens that the first did."""
    inner = _only_pretrained(model)
    own = getattr(inner, "generation_config", None)
    if own is None or own != type(own).from_model_config(inner.config):
        return
    folder = Path(os.fsdecode(path))
    if (folder / "generation_config.json").is_file():
        inner.generation_config = type(own).from_pretrained(folder)
