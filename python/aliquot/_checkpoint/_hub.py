"""What Transformers and PEFT know of how a model lies in their folders.

Neither is imported here: a model can be theirs only if they are loaded already.
"""

import copy
import dataclasses
import functools
import importlib
import json
import os
import re
import sys
import typing
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import _engine
from .._core._model import plain_name
from .._core._quantised import is_wrapper, plain_tensors
from .._core._tensor import embeddings_of
from .._engine import OptionError
from . import _zero_checkpoint
from ._entries import Entries
from ._quantised_weights import QuantisedWeights, Stored

# What PEFT's wrappers add to the names of the base model's tensors.
_PEFT_PARTS = re.compile(r"(?<=\.)(base_layer|original_module|modules_to_save\.[^.]+)\.")
# Buffers that older releases saved, and that models now compute.
_NO_LONGER_SAVED = r"rotary_emb\.inv_freq$|(^|\.)position_ids$|\.(attn|attention)\.(masked_)?bias$"


def _is_instance(value: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def _is_pretrained(module: nn.Module) -> bool:
    return _is_instance(module, "transformers.modeling_utils", "PreTrainedModel")


def _torchao_metadata(entries: Mapping[str, Any]) -> dict[str, str]:
    """What torchao's `flatten_tensor_state_dict` gives, which would copy all the weights."""
    if not any(type(each).__module__.startswith("torchao.") for each in entries.values()):
        return {}
    utilities = importlib.import_module("torchao.prototype.safetensors.safetensors_utils")
    encode = functools.partial(json.dumps, cls=utilities.TensorSubclassAttributeJSONEncoder)
    described = {k: encode(v if is_wrapper(v) else {"_type": "Tensor"}) for k, v in entries.items()}
    return described | {"tensor_names": json.dumps(list(entries))}


def _describe_pretrained(model: Any, entries: Entries) -> dict[str, Any]:
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    configs = {"config.json": config.to_json_string(use_diff=True)}
    if model.can_generate() and getattr(model, "generation_config", None) is not None:
        configs["generation_config.json"] = model.generation_config.to_json_string(use_diff=True)
    tensors = {plain_name(name): value for name, value in entries.own.items()}
    # from_pretrained ties a name again only if the file lacks it.
    tied = getattr(model, "all_tied_weights_keys", {})
    kept = {k: value for k, value in tensors.items() if tensors.get(tied.get(k, "")) is not value}
    names = {name: name for each in kept.items() for name, _ in plain_tensors(*each)}
    found = {"weights_file": "model.safetensors", "configs": configs, "names": names}
    return found | {"metadata": _torchao_metadata(kept)}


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


def _describe_adapter(model: Any, entries: Entries) -> dict[str, Any]:
    config = model.active_peft_config
    if config.is_prompt_learning:  # Its file holds what its encoder computes.
        return {}
    saved = sys.modules["peft"].get_peft_model_state_dict(
        model, dict(entries.own), model.active_adapter, save_embedding_layers=_was_resized(model)
    )
    ours = {id(value): plain_name(name) for name, value in entries.own.items()}
    settings = config.to_dict() | {"inference_mode": True}
    return {
        "weights_file": "adapter_model.safetensors",
        "configs": {"adapter_config.json": json.dumps(settings, indent=2, default=sorted)},
        "names": {name: ours[id(value)] for name, value in saved.items()},
    }


def describe(model: nn.Module, entries: Entries) -> dict[str, Any]:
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


def only_pretrained(model: nn.Module) -> Any:
    """The model itself, or the one Transformers model that it wraps."""
    if _is_pretrained(model):
        return model
    found = {id(inner): inner for child in model.children() if (inner := only_pretrained(child))}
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
    model: Any, files: _engine.WeightSources, known: Mapping[str, object]
) -> tuple[dict[str, str], dict[str, Stored], set[str]]:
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
            made[result] = Stored(like, functools.partial(_pick, convert, files.read, result))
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


@dataclasses.dataclass
class _Whereabouts:
    """As the fields of `WeightHints`, by the model's names."""

    renamed: dict[str, str] = dataclasses.field(default_factory=dict)
    made: dict[str, Stored] = dataclasses.field(default_factory=dict)
    spent: set[str] = dataclasses.field(default_factory=set)
    optional: set[str] = dataclasses.field(default_factory=set)


def _locate_in_pretrained(
    model: nn.Module, inner: Any, entries: Mapping[str, object], files: _engine.WeightSources
) -> _Whereabouts:
    start = next(name for name, module in model.named_modules() if module is inner)
    start = plain_name(f"{start}.") if start else ""
    inside = (name for name in entries if name.startswith(start))
    theirs = {name: _PEFT_PARTS.sub("", name.removeprefix(start)) for name in inside}
    known = {name: entries[ours] for ours, name in theirs.items()}
    renamed, made, spent = _follow_conversions(inner, files, known)

    needless = [_NO_LONGER_SAVED, *(inner._keys_to_ignore_on_load_unexpected or ())]
    lacking = _matching(inner._keys_to_ignore_on_load_missing, known)
    optional = {ours for ours, name in theirs.items() if name in lacking}
    for adapter in getattr(model, "peft_config", ()):
        optional |= _matching([rf"\.{re.escape(adapter)}(\.|$)"], entries)
    return _Whereabouts(
        {ours: renamed[name] for ours, name in theirs.items() if name in renamed},
        {ours: made[name] for ours, name in theirs.items() if name in made},
        spent | (_matching(needless, files.names()) - known.keys()),
        optional,
    )


def locate(
    model: nn.Module, entries: Mapping[str, object], files: _engine.WeightSources
) -> _Whereabouts:
    """Where a Transformers folder has the model's entries, if not under their own names."""
    inner = only_pretrained(model)
    # The file may be of a wrapper around the Transformers model.
    if inner is None or not (inner is model or set(files.names()).isdisjoint(entries)):
        return _Whereabouts()
    return _locate_in_pretrained(model, inner, entries, files)


def saved_parameters(model: nn.Module) -> list[nn.Parameter]:
    """Those that are trained, and those that a PEFT model's file may hold beside them."""
    if not (adapters := list(getattr(model, "peft_config", ()))):
        return [each for each in model.parameters() if each.requires_grad]
    named, parts = model.named_parameters(), (*adapters, "bias")
    own = [p for name, p in named if p.requires_grad or any(part in name for part in parts)]
    return own + [p for layer in embeddings_of(model) for p in layer.parameters()]


def _with_own_rows(read: Callable[[], torch.Tensor], own: torch.Tensor) -> torch.Tensor:
    rows = read()
    grown: Any = _engine.call_intercepted(lambda: own.detach().to("cpu", copy=True))
    _engine.make_real(grown)
    grown[: len(rows)] = rows
    return typing.cast(torch.Tensor, grown)


def _grown_embeddings(
    model: nn.Module, entries: Mapping[str, Any], find: Callable[[str], Stored | None]
) -> dict[str, Stored]:
    """Those to which `resize_token_embeddings` has added rows, which keep their initialisation."""
    own = {id(p) for layer in embeddings_of(only_pretrained(model)) for p in layer.parameters()}
    grown = {}
    for name, each in entries.items():
        if id(each) not in own or (stored := find(name)) is None or not stored.like.dim():
            continue
        if len(stored.like) < len(each) and stored.like.shape[1:] == each.shape[1:]:
            make = functools.partial(_with_own_rows, stored.read, each)
            grown[name] = Stored(torch.empty(each.shape, dtype=each.dtype, device="meta"), make)
            if os.environ.get("RANK", "0") == "0":
                _engine.notice(
                    f"weights: the last {len(each) - len(stored.like)} rows of '{name}' are new"
                )
    return grown


def _unquantised_dtype(model: nn.Module, inner: Any) -> torch.dtype | None:
    given = None if inner is None else getattr(inner.config, "dtype", None)
    plain = (each for each in model.parameters() if type(each) is nn.Parameter)
    first = next((each.dtype for each in plain if each.is_floating_point()), None)
    return given if isinstance(given, torch.dtype) else first


def _transposed_weights(model: nn.Module) -> set[str]:
    """Transformers puts bitsandbytes' linear layers in the place of its `Conv1D`."""
    kinds = ((name, vars(each).get("source_cls")) for name, each in model.named_modules())
    found = (name for name, kind in kinds if getattr(kind, "__name__", "") == "Conv1D")
    return {plain_name(f"{name}.weight") for name in found}


def download_if_named(path: bytes) -> bytes:
    """The folder of a model on the hub, for a `weights` option like "org/model" that is no path."""
    name = os.fsdecode(path)
    named = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) and not name.endswith(".safetensors")
    if not named or os.path.lexists(name.partition("/")[0]):
        return path
    try:
        hub = importlib.import_module("huggingface_hub")
        patterns = ["*.json", "model*.safetensors"]
        return os.fsencode(hub.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:
        raise OptionError(
            f"weights: there is no folder {name}, and it cannot be downloaded: {error}"
        ) from error


def weight_hints(model: nn.Module, path: bytes) -> tuple[_engine.WeightHints, Callable[[], None]]:
    """How the model's tensors are found at `path`, which is the `weights` option; and what to call
    once they have been read."""
    saved, inner = Entries(model), only_pretrained(model)
    flat = {plain_name(name): value for name, value in saved.flat.items()}
    quantised = QuantisedWeights(saved, _unquantised_dtype(model, inner))
    entries = {name: value for name, value in flat.items() if id(value) in saved.registered}
    wanted = dict.fromkeys(quantised.names(), torch.empty(0)) | entries
    try:
        theirs = _zero_checkpoint.read(path).files if _zero_checkpoint.is_one(path) else None
        is_pretrained = inner is not None and theirs is None and not _engine.is_checkpoint(path)
        files = _engine.WeightSources(path, theirs)
    except _engine.Error as error:
        raise OptionError(f"weights: {error}") from None
    keys, at = set(files.names()), _Whereabouts()
    if is_pretrained and (at := locate(model, wanted, files)).renamed:
        _refuse_derived_adapters(model)

    def find(name: str) -> Stored | None:
        if name in at.made or (key := at.renamed.get(name, name)) not in keys:
            return at.made.get(name)
        return Stored(files.meta(key), functools.partial(files.read, key))

    for name in quantised.follow(find, _transposed_weights(model)):
        at.spent.add(at.renamed.pop(name, name))
    for name, stored in _grown_embeddings(model, entries, find).items():
        at.made[name] = stored
        at.spent.add(at.renamed.pop(name, name))
    entries |= quantised.entries
    hints = _engine.WeightHints([(name, entries[name]) for name in flat if name in entries])
    hints.files, hints.renamed, hints.spent = theirs, at.renamed, at.spent
    made = at.made | quantised.made
    hints.made = {name: _engine.Made(each.like, each.read) for name, each in made.items()}
    counters = _matching([r"(^|\.)num_batches_tracked$"], entries)
    hints.optional = at.optional | quantised.optional | counters
    return hints, quantised.finish


def adopt_generation_config(model: nn.Module, path: bytes) -> None:
    """As `from_pretrained` does, so that a merged folder stops on the tokens that the first did."""
    inner = only_pretrained(model)
    own = getattr(inner, "generation_config", None)
    if own is None or own != type(own).from_model_config(inner.config):
        return
    folder = Path(os.fsdecode(path))
    if (folder / "generation_config.json").is_file():
        inner.generation_config = type(own).from_pretrained(folder)
