"""DeepSpeed's helpers for data, logs and whole tensors."""

from collections.abc import Iterable, Iterator
from logging import INFO, WARNING, getLogger  # `logging` is also a submodule of this one.
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._pytree import tree_map_only

from .. import _engine
from .._core import _model
from .._engine import Error

logger = getLogger("DeepSpeed")


def log_dist(message: str, ranks: list[int] | None = None, level: int = INFO) -> None:
    """Log on those ranks; -1 stands for all."""
    rank = dist.get_rank() if dist.is_initialized() else -1
    if not {-1, rank}.isdisjoint(ranks or ()) or rank == -1:
        logger.log(level, "[Rank %d] %s", rank, message)


def see_memory_usage(message: str, force: bool = False) -> None:
    """With `force`, rank 0 logs what it holds."""
    if force:
        held = f"{_engine.format_bytes(_engine.resident_bytes())} in host memory"
        if torch.accelerator.is_available():
            held += f", {_engine.format_bytes(torch.accelerator.memory_allocated())} on the device"
        log_dist(f"{message}: {held}", [0], WARNING)


def set_z3_leaf_modules(model: nn.Module, classes: list[Any], *_: Any, **__: Any) -> list[Any]:
    """Gives the modules of those classes, and changes nothing: ranks may take different paths."""
    names = {each if isinstance(each, str) else each.__name__ for each in classes}
    return [each for each in model.modules() if type(each).__name__ in names]


def clone_tensors_for_torch_save(item: Any, device: Any = "cpu") -> Any:
    """Copies the tensors in nested lists, tuples and dicts."""
    return tree_map_only(torch.Tensor, lambda each: each.detach().to(device, copy=True), item)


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
