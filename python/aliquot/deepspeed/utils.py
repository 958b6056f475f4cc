"""DeepSpeed's helpers for data and for whole tensors."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .._core import _model
from .._engine import Error


class RepeatingLoader(Iterator[Any]):
    """Starts `loader` again whenever it ends."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self._batches = iter(loader)

    def __next__(self) -> Any:
        try:
            return next(self._batches)
        except StopIteration:
            self._batches = iter(self.loader)
            return next(self._batches)


def _owner(parameter: torch.Tensor) -> _model.Prepared:
    if (prepared := _model.owner_of(parameter)) is None:
        raise Error("this tensor is not a parameter of a model that has been through initialize")
    return prepared


def safe_get_full_fp32_param(param: torch.Tensor) -> torch.Tensor:
    """A copy of the master weight. All ranks call it."""
    prepared = _owner(param)
    runtime = prepared.drain("safe_get_full_fp32_param()")
    return runtime.full_state_dict([(prepared.names[id(param)], param)])[0].to(param.device)


def safe_get_full_grad(param: torch.Tensor) -> torch.Tensor | None:
    """A copy of the gradient, between `backward` and `step`. All ranks call it."""
    prepared = _owner(param)
    return prepared.runtime.full_grad(prepared.names[id(param)])
