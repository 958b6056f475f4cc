"""`torch.compile` under a Trainer, whose loss must be watched call by call.

The compiler would trace the watcher too, and hide the loss from it. So the model's blocks stay
compiled and are not watched, and all else runs eagerly.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch._dynamo import OptimizedModule
from torch.overrides import TorchFunctionMode

from .._core._attributes import replaced
from .._core._eager import run_eagerly_while


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of modules."""
    for child in module.children():
        yield from [child] if isinstance(module, nn.ModuleList) else blocks_of(child)


def _compiled_call(block: nn.Module) -> str | None:
    if isinstance(block, OptimizedModule):
        return "forward"
    return None if block._compiled_call_impl is None else "_compiled_call_impl"


def compile_blocks(model: nn.Module, backend: str, mode: str | None) -> None:
    for block in blocks_of(model):
        if _compiled_call(block) is None:
            block.compile(backend=backend, mode=mode)


@contextlib.contextmanager
def watching(model: nn.Module, watcher: TorchFunctionMode) -> Iterator[None]:
    eager = contextlib.ExitStack()

    def unwatched(call: Callable[..., Any], *given: Any, **named: Any) -> Any:
        # Backward, which may recompute a block, has no modes.
        is_watched = torch.overrides._get_current_function_mode() is watcher
        with torch.overrides._pop_mode_temporarily() if is_watched else contextlib.nullcontext():
            eager.close()
            try:
                return call(*given, **named)
            finally:
                run_eagerly_while(watcher, eager)

    with eager, watcher, contextlib.ExitStack() as wrapped:
        run_eagerly_while(watcher, eager)
        for block in dict.fromkeys(blocks_of(model)):
            if name := _compiled_call(block):
                call = functools.partial(unwatched, getattr(block, name))
                wrapped.enter_context(replaced(block, **{name: call}))
        yield
