"""Runs compiled code eagerly, for what must see each operator.

A compiled graph allocates whole tensors, so none of them could be tiled, recomputed or refused.
"""

import contextlib
import sys
import weakref

import torch

_owners: set[int] = set()
_stance = contextlib.ExitStack()


def _release(key: int) -> None:
    _owners.discard(key)
    if not _owners:
        _stance.close()


def run_eagerly_while(owner: object, undo: contextlib.ExitStack) -> None:
    """Until `owner` is freed, or `undo` is closed, compiled code runs eagerly."""
    # Importing the compiler would itself take much of a small budget. Any optimizer has done so.
    if "torch._dynamo" not in sys.modules:
        return
    if not _owners:
        _stance.enter_context(torch.compiler.set_stance("force_eager"))
    _owners.add(id(owner))
    release = weakref.finalize(owner, _release, id(owner))
    release.atexit = False
    undo.callback(release)
