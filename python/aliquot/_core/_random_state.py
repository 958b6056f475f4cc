"""The state of Python's and NumPy's global generators. The engine looks after torch's."""

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any


def get() -> dict[str, Any]:
    """Checkpoints hold it as it is. Torch imports NumPy wherever it is installed."""
    state: dict[str, Any] = {"python": random.getstate()}
    if numpy := sys.modules.get("numpy"):
        state["numpy"] = numpy.random.get_state(legacy=False)
    return state


def restore(state: dict[str, Any]) -> None:
    if "python" in state:
        random.setstate(state["python"])
    if "numpy" in state and (numpy := sys.modules.get("numpy")):
        numpy.random.set_state(state["numpy"])


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    before = get()
    try:
        yield
    finally:
        restore(before)
