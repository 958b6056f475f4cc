"""The part of a model's state_dict that its modules, and not the engine, have to take back."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from .. import _engine
from .._core._model import Named, plain_name
from .._engine import Error
from . import _document
from ._entries import Entries, decode_settings

_NEVER_RESIZE = (nn.Module._load_from_state_dict, nn.BatchNorm1d._load_from_state_dict)


def _is_dense(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided


def dense(entries: Mapping[str, Any]) -> Named:
    return [(plain_name(name), value) for name, value in entries.items() if _is_dense(value)]


def export(entries: Mapping[str, Any]) -> _engine.Document:
    """The entries that are not `dense`."""
    others = {plain_name(name): value for name, value in entries.items() if not _is_dense(value)}
    return _document.encode(others, "state_dict()")


def _loads_in_its_own_way(module: nn.Module) -> bool:
    own_method = type(module)._load_from_state_dict not in _NEVER_RESIZE
    return own_method or bool(module._load_state_dict_pre_hooks)


class Restoration:
    """One load. The engine writes `entries`, and reads for us what has a name in `open`."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        entries = Entries(model)
        self._own, self._quantised = entries.flat, entries.settings
        self._metadata = getattr(entries.own, "_metadata", None)
        self._settings: dict[str, dict[str, Any]] = {}
        self._left: dict[str, Any] = {}
        self.entries = [entry for entry in dense(self._own) if id(entry[1]) in entries.registered]
        self._written = dict(self.entries)
        # Such as quantisation's observers, which resize their buffers to what they are given.
        special = filter(_loads_in_its_own_way, model.modules())
        resizable = {id(buffer) for module in special for buffer in module.buffers(recurse=False)}
        fixed = {name for name, value in self._written.items() if id(value) not in resizable}
        self.open = set(map(plain_name, self._own)) - fixed

    def take(self, loaded: _engine.TrainingState) -> None:
        """Raises unless the checkpoint has the same entries. Changes nothing in the model."""
        values = dict(loaded.entries) | _document.decode(loaded.modules)
        for label, names in (
            ("missing from the file", self.open - values.keys()),
            ("extra in the file", values.keys() - self.open - self._written.keys()),
        ):
            if names:
                raise Error(f"it is of another model; {label}: {', '.join(sorted(names))}")
        for own_name in self._own:
            if (name := plain_name(own_name)) in self._quantised:
                self._settings[name] = decode_settings(name, self._quantised[name], values[name])
            elif name in self.open and not (
                name in self._written and self._written[name].shape == values[name].shape
            ):
                self._left[own_name] = values[name]

    def finish(self) -> None:
        for name, settings in self._settings.items():
            self._quantised[name].adopt(settings)
        if not self._left:
            return
        # A module may look for all its buffers, so it is given those that are loaded already too.
        buffers = set(map(id, self._model.buffers()))
        state: Any = OrderedDict(item for item in self._own.items() if id(item[1]) in buffers)
        state._metadata = self._metadata
        state.update(self._left)
        self._model.load_state_dict(state, strict=False)
