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


def _within_budget(tensor: torch.Tensor) -> torch.Tensor:
    _engine.announce_unseen_read(tensor)
    return tensor


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    _engine.untile(tensor)
    return tensor


def _for_array(tensor: torch.Tensor) -> torch.Tensor:
    """An array shares the tensor's memory, so even one of a small part takes all of it."""
    if 4 * tensor.nbytes >= torch._C.TensorBase.untyped_storage(tensor).nbytes():
        return _whole(tensor)
    try:
        return _within_budget(tensor)
    except _engine.Error as error:
        raise _engine.Error(f"{error}. For an array of this part alone, clone() it first") from None


def _for_list(tensor: torch.Tensor) -> torch.Tensor:
    return _whole(tensor.detach().clone())


def _wrap(name: str, prepare: Callable[[torch.Tensor], torch.Tensor]) -> None:
    method = getattr(torch.Tensor, name)

    @functools.wraps(method)
    def wrapper(tensor: torch.Tensor, *arguments: Any, **options: Any) -> Any:
        if not torch.compiler.is_compiling() and _engine.is_tiled(tensor):
            tensor = prepare(tensor)
        return method(tensor, *arguments, **options)

    setattr(torch.Tensor, name, wrapper)


@functools.cache
def untile_for_pointers() -> None:
    """From now on NumPy, lists, Triton, DLPack, pickle and deepcopy are given whole tensors.

    Torch has no hook that runs before a locked storage refuses its pointer.
    """
    _wrap("numpy", _for_array)
    _wrap("tolist", _for_list)
    for name in ("data_ptr", "storage", "untyped_storage", "__dlpack__"):
        _wrap(name, _within_budget)
    for name in ("__reduce_ex__", "__deepcopy__"):
        _wrap(name, _whole)
