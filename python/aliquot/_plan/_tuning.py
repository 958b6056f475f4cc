"""Quantises a Hugging Face model and adds LoRA to it, with the libraries that a run would use."""

import contextlib
import copy
import dataclasses
import importlib.util
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .._core import _options
from .._engine import OptionError

# The values of `quant_method` whose weights `prepare` shards, which are their packages' names too.
_SHARDED_METHODS = ("bitsandbytes", "torchao")


def _require(package: str, user: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise OptionError(f"{user} needs the {package} package; install it")


@contextlib.contextmanager
def _no_progress_bar() -> Iterator[None]:
    """Transformers would say that it is loading weights."""
    from transformers.utils import logging

    with contextlib.ExitStack() as restore:
        if logging.is_progress_bar_enabled():
            logging.disable_progress_bar()
            restore.callback(logging.enable_progress_bar)
        yield


@dataclasses.dataclass(frozen=True)
class Tuning:
    """`plan`'s keywords for these, which are named as TRL's are."""

    lora_r: int | None = None
    lora_target_modules: tuple[str, ...] | None = None
    lora_modules_to_save: tuple[str, ...] | None = None
    lora_dropout: float = 0
    half_adapters: bool = False
    load_in_4bit: bool = False
    load_in_8bit: bool = False
    use_bnb_nested_quant: bool = False
    # False for a reference model.
    trained: bool = True

    def given(self) -> list[str]:
        return [name for name in READERS if getattr(self, name)]

    def least_bytes(self) -> float:
        """No more than a parameter's state takes; 0 if all parameters are trained."""
        return 0.5 if self.load_in_4bit else 1 if self.load_in_8bit else 2 if self.lora_r else 0

    def take_quantisation(self, config: Any) -> tuple[dict[str, Any] | None, str | None]:
        """Takes a configuration's `quantization_config` out of it.

        Gives the one to build with, and the method of one that cannot be trained on as it is.
        """
        own: dict[str, Any] = {}
        for holder in (config.get_text_config(), config):
            found = vars(holder).pop("quantization_config", None) or own
            own = found.to_dict() if hasattr(found, "to_dict") else found
        if not isinstance(own, dict):
            raise OptionError(f"quantization_config is a {type(own).__name__}; it must be a dict")
        in_bits = own.get("load_in_4bit") or own.get("load_in_8bit")
        method = "bitsandbytes" if in_bits else own.get("quant_method")
        if method in _SHARDED_METHODS:
            # As in from_pretrained, weights that are quantised already stay as they are.
            _require(method, "this model's quantization_config")
            if self.trained and not self.lora_r:
                raise OptionError(
                    "this model has a quantization_config, and quantised weights are frozen; "
                    "give lora_r to train adapters on them"
                )
            return own, None
        left_out = str(method or "unknown") if own else None
        if not self.load_in_4bit and not self.load_in_8bit:
            return None, left_out
        _require("bitsandbytes", "a quantised base")
        asked = {"load_in_4bit": self.load_in_4bit, "load_in_8bit": self.load_in_8bit}
        asked["bnb_4bit_use_double_quant"] = self.use_bnb_nested_quant
        return asked | {"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "nf4"}, left_out

    def base(
        self, kind: Any, config: Any, quantisation: dict[str, Any] | None, dtype: torch.dtype
    ) -> Any:
        """The model as `from_pretrained` would give it, where that differs from a new one."""
        if quantisation is None and not self.lora_r:
            return kind(config)
        model = kind._from_config(copy.deepcopy(config), dtype=dtype)
        if quantisation is None:
            return model
        from transformers.quantizers import AutoQuantizationConfig

        if quantisation.get("load_in_4bit"):
            quantisation = {"bnb_4bit_compute_dtype": dtype} | quantisation
        with _no_progress_bar():
            return kind.from_pretrained(
                None,
                config=model.config,
                state_dict=model.state_dict(),
                quantization_config=AutoQuantizationConfig.from_dict(quantisation),
                dtype=dtype,
                device_map="cpu",
            ).train()

    def with_adapters(self, model: Any) -> nn.Module:
        if not self.lora_r:
            return model  # type: ignore[no-any-return]
        import peft

        for wanted in self.lora_modules_to_save or ():
            if not any(name.endswith(wanted) for name, _ in model.named_modules()):
                raise OptionError(f"lora_modules_to_save has {wanted!r}, and no module ends so")
        targets = self.lora_target_modules
        config = peft.LoraConfig(
            r=self.lora_r,
            target_modules="all-linear" if targets == ("all-linear",) else targets and [*targets],
            modules_to_save=self.lora_modules_to_save and [*self.lora_modules_to_save],
            lora_dropout=self.lora_dropout,
        )
        dtype = model.dtype
        try:
            adapted: nn.Module = peft.get_peft_model(model, config)
        except ValueError as error:
            reason = str(error).partition("\n")[0].rstrip(".")
            names = {name.rpartition(".")[2] for name, _ in _linear_layers(model)}
            raise OptionError(
                f"PEFT could not add the adapters: {reason}. For "
                f"lora_target_modules give all-linear, or some of {', '.join(sorted(names))}"
            ) from error
        for parameter in adapted.parameters() if self.half_adapters else ():
            if parameter.requires_grad:
                parameter.data = parameter.data.to(dtype)
        return adapted


def _linear_layers(model: nn.Module) -> list[tuple[str, nn.Module]]:
    return [
        (name, each)
        for name, each in model.named_modules()
        if isinstance(each, nn.Linear) or type(each).__name__ == "Conv1D"
    ]


def _rank(name: str, value: object) -> int:
    if (rank := _options.read_count(name, value)) < 1:
        raise OptionError(f"{name}={value!r} is not at least 1")
    return rank


def _names(name: str, value: object) -> tuple[str, ...]:
    texts = value if isinstance(value, list | tuple | set) else [value]
    names = (each for text in texts for each in _options.read_text(name, text).split(","))
    if not (found := tuple(filter(None, map(str.strip, names)))):
        raise OptionError(f"{name}={value!r} names no module")
    return found


def _probability(name: str, value: object) -> float:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < 1:
        raise OptionError(f"{name}={value!r} is not at least 0 and below 1")
    return float(value)


READERS: dict[str, Callable[[str, object], Any]] = {
    "lora_r": _rank,
    "lora_target_modules": _names,
    "lora_modules_to_save": _names,
    "lora_dropout": _probability,
    **dict.fromkeys(
        ("half_adapters", "load_in_4bit", "load_in_8bit", "use_bnb_nested_quant"),
        _options.read_flag,
    ),
}


def read(options: dict[str, Any]) -> Tuning:
    """Takes its keywords out of `options`."""
    given = {name: options.pop(name, None) for name in READERS}
    tuning = Tuning(**{k: READERS[k](k, value) for k, value in given.items() if value is not None})
    if tuning.load_in_4bit and tuning.load_in_8bit:
        raise OptionError("give load_in_4bit or load_in_8bit, and not both")
    if tuning.use_bnb_nested_quant and not tuning.load_in_4bit:
        raise OptionError("use_bnb_nested_quant is for the scales of load_in_4bit; give that too")
    if tuning.lora_r:
        _require("peft", "lora_r")
    elif names := tuning.given():
        raise OptionError(f"{names[0]} is for training LoRA's adapters; give their rank as lora_r")
    return tuning
