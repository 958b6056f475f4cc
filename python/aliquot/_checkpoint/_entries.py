"""A model's state_dict as files hold it, with each quantised weight in its parts."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .._core import _quantised
from .._core._model import plain_name
from .._engine import Error


def encode_settings(settings: Mapping[str, Any], length: int = 0) -> torch.Tensor:
    """As bitsandbytes does; padded to `length`."""
    text = json.dumps(settings).ljust(length)
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).clone()


def decode_settings(name: str, weight: _quantised.Quantised, saved: torch.Tensor) -> dict[str, Any]:
    """Raises unless `weight` can adopt them."""
    try:
        settings = dict(json.loads(bytes(saved.tolist())))
    except (TypeError, ValueError, RecursionError):
        raise Error(f"'{name}' is not the JSON that describes a quantised weight") from None
    if misfit := weight.misfit(settings):
        raise Error(f"'{name}' has {misfit}; quantise the model as it was then")
    return settings


class Entries:
    """
    Attributes:
        own: The model's `state_dict`, with its parameters themselves.
        flat: The same, with parts and settings in the place of each wrapper.
        quantised: The quantised weights, by their names in `own` as `plain_name` gives them.
        settings: The same, by the names of the entries with their settings.
        registered: The ids of the tensors that the model holds, which a load can write.
    """

    def __init__(self, model: nn.Module) -> None:
        self.own = model.state_dict(keep_vars=True)
        self.flat: dict[str, Any] = {}
        self.quantised: dict[str, _quantised.Quantised] = {}
        self.settings: dict[str, _quantised.Quantised] = {}
        tensors = (*(each for _, each in _quantised.parameters_of(model)), *model.buffers())
        self.registered = set(map(id, tensors))
        found = _quantised.in_model(model)
        for name, value in self.own.items():
            weight = found.get(id(value))
            if isinstance(weight, _quantised.Wrapper):
                self.flat.update(weight.parts(name))
                self.flat[weight.settings_name(name)] = encode_settings(weight.settings())
            else:
                self.flat[name] = value
            if weight is not None:
                self.quantised[plain_name(name)] = weight
                if key := weight.settings_name(plain_name(name)):
                    self.settings[key] = weight
