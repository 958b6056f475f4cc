"""Holds sharded weights around Triton kernels and compiled graphs, which take pointers to them."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .. import _engine
from .._engine import Use
from ._patching import when_imported, wrap

# Each part of a graph takes seconds to compile, which smaller ones would not repay.
_LEAST_GRAPH_BYTES = 16 << 20


def _launch(run: Callable[..., Any], kernel: Any, *args: Any, **kwargs: Any) -> Any:
    region = _engine.Region()
    try:
        region.hold((*args, kwargs), Use.UNKNOWN)
        return run(kernel, *args, **kwargs)
    finally:
        region.release("a Triton kernel")


def _most_graph_bytes() -> int:
    most = _engine.most_region_bytes()
    return most and max(most, _LEAST_GRAPH_BYTES)


def _run_graph(run: Callable[..., Any], graph: Any, inputs: list[Any]) -> Any:
    region = _engine.Region()
    try:
        region.hold([inputs[index] for index in graph.mutated_input_idxs], Use.WRITE)
        if region.hold(inputs, Use.READ) > _LEAST_GRAPH_BYTES and not hasattr(graph, "_is_judged"):
            graph._is_judged = True
            _advise_if_large(inputs)
        return run(graph, inputs)
    finally:
        region.release("a compiled graph")


def _advise_if_large(inputs: list[Any]) -> None:
    tensors = (each for each in inputs if isinstance(each, torch.Tensor))
    sizes = [each.nbytes for each in tensors if _engine.absence_of(each) == _engine.Absence.WEIGHT]
    most = _most_graph_bytes()
    if most and sum(sizes) - max(sizes, default=0) > 4 * most and dist.get_rank() == 0:
        _engine.notice(
            f"a compiled graph takes {_engine.format_bytes(sum(sizes))} of weights, which are all "
            "gathered at once; call torch.compile on each of the model's blocks instead"
        )


def _divide_graphs(module: Any) -> None:
    """Dynamo divides a graph for DistributedDataParallel's buckets, and units need the same."""

    class Divider(module.DDPOptimizer):  # type: ignore[misc]
        def __init__(self, bucket_bytes_cap: int, *args: Any, **kwargs: Any) -> None:
            self._is_ours = DistributedDataParallel._active_ddp_module is None
            if self._is_ours and not args:
                kwargs.setdefault("first_bucket_cap", bucket_bytes_cap)
            super().__init__(bucket_bytes_cap, *args, **kwargs)

        def add_param_args(self, bucket: Any, node: torch.fx.Node) -> None:
            """Frozen weights count too, as they are gathered."""
            super().add_param_args(bucket, node)
            for given in node.all_input_nodes if self._is_ours else ():
                value = given.meta.get("example_value") if given.op == "placeholder" else None
                if isinstance(value, torch.nn.Parameter) and not value.requires_grad:
                    self.add_param(bucket, value, str(given.target))

    module.DDPOptimizer = Divider


def _buckets(active: Callable[[], Any]) -> Any:
    most = _most_graph_bytes()
    return active() or (SimpleNamespace(bucket_bytes_cap=most) if most else None)


@functools.cache
def hold_from_now_on() -> None:
    _engine.run_functions_as_regions()
    when_imported("triton.runtime.jit", lambda it: wrap(it.JITFunction, "run", _launch))
    when_imported(
        "triton.runtime.interpreter", lambda it: wrap(it.InterpretedFunction, "run", _launch)
    )
    when_imported(
        "torch._inductor.output_code", lambda it: wrap(it.CompiledFxGraph, "__call__", _run_graph)
    )
    when_imported("torch._dynamo.backends.distributed", _divide_graphs)
    wrap(DistributedDataParallel, "_get_active_ddp_module", _buckets)
