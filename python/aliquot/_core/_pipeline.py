"""What a pipeline needs of Python: a way out of `loss_fn`, and the line that an error came from."""

import contextlib
import inspect
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

import torch
from torch import nn

from .. import _engine

_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[1], Path(contextlib.__file__))


class StageEnd(BaseException):
    """Leaves `loss_fn` where this rank's stage ends. Like `GeneratorExit`, it is not an error."""


def leave() -> NoReturn:
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        module = frame.f_locals["self"] if frame.f_code is nn.Module._call_impl.__code__ else None
        if module is not None and module._backward_hooks:
            raise RuntimeError(
                f"{_engine.CANNOT_SPLIT}a stage ends in a {type(module).__name__} that has a "
                "backward hook, which needs the whole module; remove it, or choose other cuts="
            )
    raise StageEnd


@contextlib.contextmanager
def naming_the_line(kind: type[Exception]) -> Iterator[None]:
    """The engine's refusal comes out of one of torch's operators, as a RuntimeError."""
    try:
        yield
    except RuntimeError as error:
        text = str(error)
        # Another rank's refusal comes with that rank's line.
        if _engine.CANNOT_SPLIT not in text or "\n  at " in text:
            raise
        frames = traceback.extract_tb(error.__traceback__)
        own = [f for f in frames if not any(map(Path(f.filename).is_relative_to, _LIBRARIES))]
        frame = (own or frames)[-1]
        why = text[text.index(_engine.CANNOT_SPLIT) :].splitlines()[0]
        raise kind(f"{why}\n  at {frame.filename}:{frame.lineno}: {frame.line}") from error
