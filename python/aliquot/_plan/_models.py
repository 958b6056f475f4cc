"""Turns what a user gives `plan` into a function that builds a model and its example."""

import copy
import importlib
import inspect
import json
import numbers
import os
import re
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import _engine
from .._core import _tensor, _text
from .._engine import OptionError
from . import _figures
from ._tuning import Tuning

_LARGEST_CONFIG_KIB = 16 << 10
_MOST_LAYERS = 2048
_USUAL_SEQUENCE = 2048
_FUNCTION = re.compile(r"(?P<place>.+):(?P<name>[A-Za-z_]\w*)")
_PREDICTS_TOKENS = ("CausalLM", "LMHeadModel", "MaskedLM", "ConditionalGeneration")


class Source(NamedTuple):
    # Is given the dtype of the plan's precision.
    build: Callable[[torch.dtype], Any]
    name: str
    micro_batch: int = 1
    sequence: int | None = None


def is_count(model: object) -> bool:
    return isinstance(model, numbers.Real) or (isinstance(model, str) and _figures.is_count(model))


def source_of(
    model: object, micro_batch: int | None, sequence: int | None, tuning: Tuning
) -> Source:
    rows = micro_batch or 1
    if is_count(model):
        config = _llama_of(_figures.count("parameters", model))
        name = f"a Llama of {config.num_hidden_layers} layers and width {config.hidden_size}"
        return _from_config(config, name, rows, sequence, tuning)
    if isinstance(model, nn.Module):
        raise OptionError(
            "plan takes a function that builds the model, so that its weights need no memory: "
            "lambda: (MyModel(), (loss_fn, micro_batch))"
        )
    if isinstance(model, str | os.PathLike):
        text = os.path.expanduser(os.fsdecode(model))
        if os.path.exists(text) or not (named := _FUNCTION.fullmatch(text)):
            return _from_config(_read_config(text), text, rows, sequence, tuning)
        model = _find_function(**named.groupdict())
    if hasattr(model, "model_type") and hasattr(model, "to_dict"):
        return _from_config(model, type(model).__name__, rows, sequence, tuning)
    if not callable(model):
        raise OptionError(
            f"the model is a {type(model).__name__}; it must be a count of parameters, a Hugging "
            "Face name, folder or configuration, or a function that builds a model and an example"
        )
    if tuning.given():
        raise OptionError(
            f"{tuning.given()[0]} is for a count or a Hugging Face model; a function adds its own "
            "adapters, and quantises its own model"
        )
    return _from_function(model, {"micro_batch": micro_batch, "sequence": sequence}, tuning.trained)


def _llama_of(parameters: int) -> Any:
    """The GPT of that size, with the weights of its MLPs in three matrices in place of two."""
    width, layers, heads, hidden, vocabulary = _engine.proportions_of(parameters)
    return _transformers().LlamaConfig(
        architectures=["LlamaForCausalLM"],
        hidden_size=width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        intermediate_size=2 * round(hidden / 3),
        vocab_size=vocabulary,
        tie_word_embeddings=True,
        use_cache=False,
    )


def _find_function(place: str, name: str) -> object:
    is_file = place.endswith(".py")
    if is_file and not os.path.isfile(place):
        raise OptionError(f"there is no file {place!r}")
    # As `python FILE` and `python -m MODULE` have it.
    sys.path.insert(0, os.path.abspath(os.path.dirname(place) if is_file else "."))
    if is_file:
        names = runpy.run_path(place, run_name=Path(place).stem)
    else:
        try:
            names = vars(importlib.import_module(place))
        except (ModuleNotFoundError, TypeError) as error:
            raise OptionError(f"{place!r} could not be imported: {error}") from error
    if name not in names:
        raise OptionError(f"{place!r} has no function {name!r}")
    return names[name]


def _from_function(
    function: Callable[..., Any], sizes: dict[str, int | None], trained: bool
) -> Source:
    """A reference is offered the sizes of the trained model, and need not take them."""
    name = f"{getattr(function, '__name__', type(function).__name__)}()"
    takes = inspect.signature(function).parameters
    given = {}
    for key, value in sizes.items():
        if key not in takes and value is not None and trained:
            raise OptionError(
                f"{key}={value} would change nothing, as {name} has no argument of that name; "
                f"give it one, or leave {key} out"
            )
        if key in takes:
            usual = {"micro_batch": 1, "sequence": _USUAL_SEQUENCE}[key]
            own = takes[key].default
            given[key] = value or (own if isinstance(own, int) else usual)
    return Source(lambda _: function(**given), name, **given)


def _transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise OptionError("a Hugging Face model needs the transformers package") from error
    return transformers


def _read_config(place: str) -> Any:
    if os.path.exists(place) or place.endswith((".json", ".py")):
        return _read_config_file(Path(place, "config.json" if os.path.isdir(place) else ""))
    if re.fullmatch(r"[\d.,_ ]+[A-Za-z]*", place):
        raise OptionError(f"{place!r} is not a count such as 7.5B, 350M or 7.5e9")
    try:
        return _transformers().AutoConfig.from_pretrained(place, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise OptionError(
            f"{place!r} is not a count such as 7.5B, a file, a folder or FILE.py:FUNCTION, and "
            f"Transformers could not read it as a name: {str(error).splitlines()[0]}"
        ) from error


def _read_config_file(path: Path) -> Any:
    if path.suffix == ".py":
        raise OptionError(f"name the function that builds the model, as in {path}:build")
    if not path.is_file():
        raise OptionError(f"there is no file {str(path)!r}")
    text = _text.read(path, _LARGEST_CONFIG_KIB)
    try:
        fields = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise OptionError(f"{path} could not be read as JSON: {error}") from error
    kind = fields.get("model_type") if isinstance(fields, dict) else None
    if not isinstance(kind, str):
        raise OptionError(f'{path} has no "model_type", and so is not a model\'s configuration')
    transformers = _transformers()
    if kind not in transformers.CONFIG_MAPPING:
        raise OptionError(
            f"Transformers {transformers.__version__} has no model of the type {kind!r}, and code "
            "that comes with a model is not run; give a function that builds it"
        )
    _check_depth(fields)
    try:
        return transformers.CONFIG_MAPPING[kind].from_dict(fields)
    except Exception as error:
        raise OptionError(f"Transformers refuses {path}: {error}") from error


def _check_depth(fields: dict[str, Any]) -> None:
    for key, value in fields.items():
        if isinstance(value, dict):
            _check_depth(value)
        counts_layers = re.fullmatch(r"(n|num)_\w*layers?|\w+coder_layers|depth", str(key))
        if counts_layers and isinstance(value, int) and value > _MOST_LAYERS:
            raise OptionError(f"{key} is {value}, and a plan takes up to {_MOST_LAYERS} layers")


def _model_class(config: Any) -> Any:
    transformers = _transformers()
    for name in config.architectures or []:
        found = getattr(transformers, str(name), None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    tasks = ["FOR_MASKED_LM_", "FOR_CAUSAL_LM_", "FOR_IMAGE_CLASSIFICATION_", ""]
    for task in ["FOR_SEQ_TO_SEQ_CAUSAL_LM_"] * bool(config.is_encoder_decoder) + tasks:
        mapping = getattr(transformers, f"MODEL_{task}MAPPING")
        if type(config) in mapping:
            found = mapping[type(config)]
            return found[0] if isinstance(found, tuple) else found
    raise OptionError(f"Transformers has no model for a {type(config).__name__}")


def _check_positions(model: nn.Module, sequence: int | None) -> None:
    """A plan skips the lookup that would fail in a run."""
    for name, module in model.named_modules():
        learned = name.endswith(("wpe", "position_embeddings", "embed_positions"))
        if learned and isinstance(module, nn.Embedding) and (sequence or 0) > len(module.weight):
            raise OptionError(
                f"sequence={sequence} is more than the {len(module.weight)} positions of {name}"
            )


def _from_config(config: Any, name: str, rows: int, sequence: int | None, tuning: Tuning) -> Source:
    _check_depth(config.to_dict())
    kind = _model_class(config)
    labelled = kind.__name__.endswith(_PREDICTS_TOKENS)
    if kind.main_input_name == "input_ids":
        longest = _tensor.count_in(config.get_text_config(), 0, "max_position_embeddings")
        # RoBERTa's first two positions are not used.
        usual = longest - longest % 8 if longest > 8 else None
        sequence = sequence or min(_USUAL_SEQUENCE, usual or _USUAL_SEQUENCE)
        shape, dtype = [rows, sequence], torch.long
    elif kind.main_input_name == "pixel_values" and sequence is None:
        side = getattr(config, "image_size", 224)
        sides = list(side) if isinstance(side, list | tuple) else [side, side]
        shape, dtype = [rows, getattr(config, "num_channels", 3), *sides], torch.float32
    else:
        raise OptionError(
            f"{kind.__name__} takes {kind.main_input_name}, whose shape a plan cannot tell from "
            "these options; give a function that builds the model and an example"
        )

    def loss_fn(model: Any, batch: torch.Tensor) -> Any:
        inputs = {kind.main_input_name: batch}
        if labelled:
            return model(**inputs, labels=batch).loss
        if config.is_encoder_decoder and dtype == torch.long:
            inputs["decoder_input_ids"] = batch
        return model(**inputs)[0].float().mean()

    config = copy.deepcopy(config)
    quantisation, left_out = tuning.take_quantisation(config)

    def build(precision: torch.dtype) -> Any:
        try:
            model = tuning.base(kind, config, quantisation, precision)
        except Exception as error:
            raise OptionError(f"Transformers could not build {name}: {error}") from error
        _check_positions(model, sequence)
        return tuning.with_adapters(model), (loss_fn, torch.full(shape, 3, dtype=dtype))

    remark = f", without its {left_out} quantisation" if left_out else ""
    return Source(build, f"{name} ({kind.__name__}{remark})", rows, sequence)
