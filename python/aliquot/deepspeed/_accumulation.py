"""Notices the loops that would accumulate other gradients here than under DeepSpeed."""

import contextlib
from collections.abc import Iterator
from typing import ClassVar

import torch
from torch import nn

from .._core import _model
from .._engine import Error


class Accumulation:
    """Follows a prepared module's gradients, from when its steps have several micro-batches."""

    # Counts those of any engine, as a GAN's loss passes through two.
    _passes_under_way: ClassVar[int] = 0

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._parameters: list[nn.Parameter] = []
        self._stray: torch.Tensor | None = None
        self._held: torch.Tensor | None = None
        self._zero_grad_calls = 0

    def watch(self) -> None:
        """Until this is called, nothing is held and every check passes."""
        if not self._parameters:
            self._parameters = [each for each in self._module.parameters() if each.requires_grad]
            for parameter in self._parameters:
                parameter.register_post_accumulate_grad_hook(self._on_gradient)

    def _on_gradient(self, parameter: torch.Tensor) -> None:
        if not Accumulation._passes_under_way:
            self._stray = parameter

    @staticmethod
    @contextlib.contextmanager
    def engines_backward() -> Iterator[None]:
        Accumulation._passes_under_way += 1
        try:
            yield
        finally:
            Accumulation._passes_under_way -= 1

    def hold(self, held: bool) -> None:
        """`held`: the gradients so far belong to a step that is still to come."""
        with_gradients = (each for each in self._parameters if each.grad is not None)
        self._held = next(with_gradients, None) if held else None
        self._zero_grad_calls = _model.find(self._module).zero_grad_calls

    def check(self) -> None:
        stray, self._stray = self._stray, None
        if stray is not None and stray.grad is not None:
            raise Error(
                "with gradient accumulation, call engine.backward(loss) and not loss.backward(), "
                "so that the loss is divided by the number of micro-batches"
            )
        if self._held is None:
            return
        cleared = self._zero_grad_calls != _model.find(self._module).zero_grad_calls
        if cleared or self._held.grad is None:
            self._held = None
            raise Error(
                "gradients were cleared between two micro-batches of one step, which DeepSpeed "
                "honours at some stages and not at others; remove the zero_grad(), as step() "
                "clears them"
            )

    @property
    def under_way(self) -> bool:
        return self._held is not None
