"""Whole state dicts on rank 0, which keep their values while training goes on."""

import contextlib
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .._checkpoint._hub import saved_parameters
from .._core import _model
from .._training._adapting import copy_to_cpu

_as_views = ContextVar("as_views", default=False)


@contextlib.contextmanager
def as_views() -> Iterator[None]:
    """For a library's call that without DeepSpeed gives the live weights, and is mostly saved.

    A tensor then shows the weight, so saving holds one at a time, and gets a copy before a step.
    """
    token = _as_views.set(True)
    try:
        yield
    finally:
        _as_views.reset(token)


class Snapshots:
    """One module's."""

    def __init__(self, module: nn.Module, collective: bool) -> None:
        """`collective`: reading a whole weight takes all ranks, so it is copied at once."""
        self._module, self._collective = module, collective
        self._shown: list[weakref.ref[torch.Tensor]] = []

    def take(self, frozen_too: bool) -> dict[str, Any] | None:
        """All ranks call it, and rank 0 is given the state dict."""
        runtime, first = _model.find(self._module).drain("a whole state dict"), dist.get_rank() == 0
        wanted = self._module.parameters() if frozen_too else saved_parameters(self._module)
        parameters = set(map(id, wanted))

        def snapshot(name: str, value: torch.Tensor) -> torch.Tensor | None:
            if self._collective:
                (whole,) = runtime.full_state_dict([(name, value)])
                return whole.to(value.dtype) if first else None
            if not _as_views.get() or not isinstance(value, nn.Parameter):
                return copy_to_cpu(value) if first else None
            shown = value.detach()
            self._shown += [weakref.ref(shown)] if value.requires_grad else []
            return shown

        # By a tensor's id, which is not reused while it is kept here. Tied names share one.
        taken: dict[int, Any] = {}
        entries, own = {}, self._module.state_dict(keep_vars=True)
        for name, value in own.items():
            if not torch.is_tensor(value):
                entries[name] = value
            elif id(value) in parameters or not isinstance(value, nn.Parameter):
                if id(value) not in taken:
                    taken[id(value)] = snapshot(name, value)
                entries[name] = taken[id(value)]
        return entries if first else None

    def before_weights_change(self) -> None:
        while self._shown:
            if (shown := self._shown.pop()()) is not None:
                shown.data = copy_to_cpu(shown)
