"""`torch.compile` under a Trainer, whose loss must be watched call by call.

The compiler would trace the watcher too, and hide the loss from it. So compiled code stays
so inside the model's blocks, where it must have no loss function, and all else runs eagerly.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch._dynamo import OptimizedModule
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._core._attributes import replaced
from .._core._eager import run_eagerly_while
from .._engine import Error


def blocks_of(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of modules."""
    for child in module.children():
        yield from [child] if isinstance(module, nn.ModuleList) else blocks_of(child)


def _compiled_call(block: nn.Module) -> str | None:
    if isinstance(block, OptimizedModule):
        return "forward"
    return None if block._compiled_call_impl is None else "_compiled_call_impl"


def compile_blocks(model: nn.Module, backend: str, mode: str | None) -> None:
    # The blocks share their compiled code, and not their hooks.
    torch._dynamo.config.skip_nnmodule_hook_guards = False
    for block in blocks_of(model):
        if _compiled_call(block) is None:
            block.compile(backend=backend, mode=mode)


class LossFinder(TorchFunctionMode):
    """All of the watching that the compiler can trace."""

    found_loss = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        over_labels = func is functional.cross_entropy or func is functional.nll_loss
        if over_labels or kwargs.get("reduction") in ("sum", "none"):
            self.found_loss = True
        return func(*args, **kwargs)


@contextlib.contextmanager
def watching(model: nn.Module, watcher: LossFinder) -> Iterator[None]:
    eager = contextlib.ExitStack()

    def compiling(call: Callable[..., Any], finder: LossFinder, /, *args: Any, **named: Any) -> Any:
        with contextlib.ExitStack() as undo:
            if finder is not watcher:
                # Backward, which may recompute a block, has no modes.
                if torch.overrides._get_current_function_mode() is watcher:
                    undo.enter_context(torch.overrides._pop_mode_temporarily())
                undo.enter_context(finder)
            eager.close()
            undo.callback(run_eagerly_while, watcher, eager)
            result = call(*args, **named)
        if finder.found_loss:
            raise Error(
                "a loss function is called in compiled code inside one of the model's blocks, "
                "where it cannot be weighted over the ranks; call it outside the blocks, or do "
                "not compile them"
            )
        return result

    with eager, watcher, contextlib.ExitStack() as wrapped:
        run_eagerly_while(watcher, eager)
        for block in dict.fromkeys(blocks_of(model)):
            if name := _compiled_call(block):
                call = functools.partial(compiling, getattr(block, name), LossFinder())
            else:  # It may have compiled kernels, such as flex_attention.
                name = "_compiled_call_impl"
                call = functools.partial(compiling, block._call_impl, watcher)
            wrapped.enter_context(replaced(block, **{name: call}))
        yield
