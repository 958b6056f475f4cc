"""How `aliquot run` passes a scheduler's signals on, and leaves no process behind."""

import contextlib
import os
import signal
import subprocess
import sys
import termios
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

PASSED_ON = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
"""Signals whose meaning the ranks decide; they take as long as they need."""

ENDING = (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
"""Signals on which torchrun ends the ranks, by force after 30 seconds."""


def tied(command: Iterable[str]) -> list[str]:
    """Wraps the command of a child that must not outlive this process."""
    program = str(Path(__file__).with_name("_tied_exec.py"))
    return [sys.executable, "-I", "-S", program, str(os.getpid()), *command]


@contextlib.contextmanager
def _handling(handle: Callable[[signal.Signals], None]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for number in PASSED_ON:
            previous = signal.signal(number, lambda got, _: handle(signal.Signals(got)))
            stack.callback(signal.signal, number, previous)
        yield


def _ranks() -> list[int]:
    """The ranks' process ids, which torchrun keeps to itself: the children that lead a session."""
    found = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError, ValueError):
            fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
            parent, _, session = map(int, fields[1:4])
            found += [pid] if (parent, session) == (os.getpid(), pid) else []
    return found


@contextlib.contextmanager
def passing_to_ranks(with_children: bool) -> Iterator[None]:
    """A Python rank's children are spared until it ends, as a dead DataLoader worker fails it."""
    from torch.distributed.elastic.multiprocessing import SignalException

    signalled: set[int] = set()

    def pass_on(number: signal.Signals) -> None:
        if not (ranks := _ranks()):
            raise SignalException(f"got {number.name} with no rank running", number)
        signalled.update(ranks)
        for pid in ranks:
            with contextlib.suppress(ProcessLookupError):
                (os.killpg if with_children else os.kill)(pid, number)

    try:
        with _handling(pass_on):
            yield
    finally:
        for group in signalled:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, signal.SIGTERM)


def passing_to_hosts(
    connections: Iterable[subprocess.Popen[bytes]],
) -> contextlib.AbstractContextManager[None]:
    """ssh carries no signals, so their names go to each host's standard input."""

    def pass_on(number: signal.Signals) -> None:
        for connection in connections:
            assert connection.stdin is not None
            with contextlib.suppress(BrokenPipeError):
                connection.stdin.write(f"{number.name}\n".encode())

    return _handling(pass_on)


def take_from_stdin() -> None:
    """The far end of `passing_to_hosts`. The ranks get an empty input."""
    lines = open(os.dup(0), "rb", buffering=0)  # noqa: SIM115
    with open(os.devnull, "rb") as empty:
        os.dup2(empty.fileno(), 0)
    if lines.isatty():
        settings = termios.tcgetattr(lines)
        settings[3] &= ~termios.ECHO
        termios.tcsetattr(lines, termios.TCSANOW, settings)
    numbers = {number.name.encode(): number for number in PASSED_ON}

    def listen() -> None:
        with contextlib.suppress(OSError):  # A terminal that hangs up also sends SIGHUP.
            for line in lines:
                if number := numbers.get(line.strip()):
                    os.kill(os.getpid(), number)

    threading.Thread(target=listen, daemon=True).start()
