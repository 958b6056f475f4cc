"""Python code that reaches a tensor's memory with no operator, while tensors may be tiled."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .. import _engine

_owners: set[int] = set()
_stance = contextlib.ExitStack()


def _release(key: int) -> None:
    _owners.discard(key)
    if not _owners:
        # The collector may run this inside a compiled function, where the stance cannot change.
        with contextlib.suppress(RuntimeError):
            _stance.close()


def run_eagerly_while(owner: object, undo: contextlib.ExitStack) -> None:
    """Until `owner` is freed, or `undo` is closed, compiled code runs eagerly.

    A compiled graph allocates whole tensors, so none of them could be tiled, recomputed or refused.
    """
    # Importing the compiler would itself take much of a small budget. Any optimizer has done so.
    if "torch._dynamo" not in sys.modules:
        return
    if not _owners:
        _stance.enter_context(torch.compiler.set_stance("force_eager"))
    _owners.add(id(owner))
    release = weakref.finalize(owner, _release, id(owner))
    release.atexit = False
    undo.callback(release)


def _untiling_first(name: str, untile: Callable[[torch.Tensor], None]) -> None:
    method = getattr(torch.Tensor, name)

    @functools.wraps(method)
    def wrapper(tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        if not torch.compiler.is_compiling() and _engine.is_tiled(tensor):
            untile(tensor)
        return method(tensor, *arguments, **options)

    setattr(torch.Tensor, name, wrapper)


@functools.cache
def untile_for_pointers() -> None:
    """From now on, Triton, ctypes, DLPack, pickle and deepcopy are given whole tensors.

    Torch has no hook that runs before a locked storage refuses its pointer.
    """
    for name in ("data_ptr", "__dlpack__"):
        _untiling_first(name, _engine.announce_unseen_read)
    for name in ("__reduce_ex__", "__deepcopy__"):
        _untiling_first(name, _engine.untile)
