"""Keeps a DataLoader from ending the step during which a signal has killed its workers."""

import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType

from .. import _engine


@dataclass
class _ChildHandler:
    """Wraps torch's handler of SIGCHLD, which raises when a worker has died."""

    inner: Callable[[int, FrameType | None], object]
    signals: list[int]

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if not _engine.poll_signals(self.signals):
            self.inner(number, frame)


def outlive_workers(signals: list[int]) -> None:
    handler = signal.getsignal(signal.SIGCHLD)
    if isinstance(handler, _ChildHandler):
        handler.signals = signals
    elif callable(handler) and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGCHLD, _ChildHandler(handler, signals))
