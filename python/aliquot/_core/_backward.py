"""Sends Python's backward passes through the engine, which gives an fp16 model's the loss scale."""

import functools
from typing import Any

import torch

from .. import _engine


class _ScalingEngine(torch._C._ImperativeEngine):
    """`backward` and `grad`, in all their forms, end in this method."""

    def run_backward(
        self, roots: Any, seeds: Any, keep_graph: bool, *args: Any, **kwargs: Any
    ) -> Any:
        plain = super().run_backward

        def run(scaled: list[Any], keep: bool) -> Any:
            return plain(roots, tuple(scaled), keep, *args, **kwargs)

        accumulates = kwargs.get("accumulate_grad", False)
        results = _engine.run_scaled(roots, seeds, bool(keep_graph), accumulates, run)
        return None if accumulates else tuple(results)


@functools.cache
def scale_from_now_on() -> None:
    torch.autograd.Variable._execution_engine = _ScalingEngine()
