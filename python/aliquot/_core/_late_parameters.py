"""Finds the parameters that a model has gained since it was sharded."""

import weakref
from collections.abc import Callable

import torch
from torch import nn


class LateParameters:
    def __init__(self, model: nn.Module, is_prepared: Callable[[torch.Tensor], bool]) -> None:
        self._model = weakref.ref(model)
        self._is_prepared = is_prepared
        self._remember(model)

    def _remember(self, model: nn.Module) -> None:
        self._modules = [weakref.ref(module) for module in model.modules()]
        self._members = self._current_members()

    def _current_members(self) -> list[int]:
        """Far quicker than walking the model. Prepared parameters are kept, so no id is reused."""
        return [
            id(member)
            for reference in self._modules
            if (module := reference()) is not None
            for members in (module._parameters, module._modules)
            for member in members.values()
        ]

    def find(self, on_change: Callable[[nn.Module], None]) -> list[tuple[str, nn.Parameter]]:
        """Those that require a gradient. `on_change` is told if the model has other members."""
        model = self._model()
        if model is None or self._current_members() == self._members:
            return []
        on_change(model)
        named = (each for each in model.named_parameters() if isinstance(each[1], nn.Parameter))
        late = [(name, parameter) for name, parameter in named if not self._is_prepared(parameter)]
        if not late:
            self._remember(model)
        return [(name, parameter) for name, parameter in late if parameter.requires_grad]
