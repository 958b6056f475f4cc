"""Runs compiled code eagerly while a model has a budget.

A compiled graph allocates and reads whole tensors with no operator, so none of them could be tiled,
recomputed or refused.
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
        # The collector may run this inside a compiled function, where the stance cannot change.
        with contextlib.suppress(RuntimeError):
            _stance.close()


def run_eagerly_while(owner: object, undo: contextlib.ExitStack) -> None:
    """Until `owner` is freed, or `undo` is closed."""
    # Importing the compiler would itself take much of a small budget. Any optimizer has done so.
    if "torch._dynamo" not in sys.modules:
        return
    if not _owners:
        _stance.enter_context(torch.compiler.set_stance("force_eager"))
    _owners.add(id(owner))
    release = weakref.finalize(owner, _release, id(owner))
    release.atexit = False
    undo.callback(release)
