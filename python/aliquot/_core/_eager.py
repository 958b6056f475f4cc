"""Runs compiled code eagerly, for what must see each operator.

A compiled graph allocates whole tensors, so none of them could be tiled, recomputed or refused.
"""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ._patching import wrap

_owners: set[int] = set()
_stance = contextlib.ExitStack()


def _release(key: int) -> None:
    _owners.discard(key)
    if not _owners:
        _stance.close()


@contextlib.contextmanager
def _compiling_for_operator(environment: Callable[[], Any]) -> Iterator[None]:
    """`flex_attention` and `torch.cond` use the compiler to find the tensors that their functions
    capture, which otherwise get no gradient. Their back end runs each operator."""
    with environment(), contextlib.ExitStack() as stance:
        if _owners and torch._dynamo.eval_frame._stance.stance == "force_eager":
            stance.enter_context(torch.compiler.set_stance("default"))
        yield


@functools.cache
def _spare_higher_order_operators() -> None:
    wrap(torch._higher_order_ops.utils, "_set_compilation_env", _compiling_for_operator)


def run_eagerly_while(owner: object, undo: contextlib.ExitStack) -> None:
    """Until `owner` is freed, or `undo` is closed, compiled code runs eagerly."""
    # Importing the compiler would itself take much of a small budget. Any optimizer has done so.
    if "torch._dynamo" not in sys.modules:
        return
    _spare_higher_order_operators()
    if not _owners:
        _stance.enter_context(torch.compiler.set_stance("force_eager"))
    _owners.add(id(owner))
    release = weakref.finalize(owner, _release, id(owner))
    release.atexit = False
    undo.callback(release)
