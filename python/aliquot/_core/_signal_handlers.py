"""Tells whether the caller is a signal handler, which Python runs between any two instructions."""

import inspect
import signal
from types import CodeType, FrameType

from .._engine import Error


def _code_of(handler: object) -> CodeType | None:
    while hasattr(handler, "func"):  # functools.partial
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


def _was_given_its_caller(frame: FrameType) -> bool:
    """A handler's last argument is the frame that it interrupted."""
    arguments = inspect.getargvalues(frame)
    values = [arguments.locals.get(name) for name in arguments.args]
    if isinstance(rest := arguments.locals.get(arguments.varargs or ""), tuple):
        values += rest
    return any(value is frame.f_back for value in values)


def _may_have_replaced_itself(code: CodeType) -> bool:
    takes_two = code.co_argcount > 1 or bool(code.co_flags & inspect.CO_VARARGS)
    return takes_two and "signal" in code.co_names


def refuse_inside(call: str) -> None:
    handlers = {_code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    frame = inspect.currentframe()
    while frame is not None and frame.f_back is not None:
        # Reading a frame's variables keeps them alive, so that is done only for likely ones.
        likely = frame.f_code in handlers or _may_have_replaced_itself(frame.f_code)
        if likely and _was_given_its_caller(frame):
            raise Error(
                f"{call} was called from a signal handler, which finds each rank at another point "
                "of a step; remove the handler, and call aliquot.save_if_preempted() after every "
                "step"
            )
        frame = frame.f_back
