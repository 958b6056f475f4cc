"""Measures from outside how much memory a function takes in a process of its own.

def train(width):
    import_and_warm_up()
    mark_baseline()
    ...

result, peak_bytes = measure(train, width=64)
"""

import ctypes
import gc
import importlib
import multiprocessing.connection
import pickle
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from processes import Job

PERIOD_SECONDS = 0.003
LIMIT_SECONDS = 300

_link = None


class Measurement(NamedTuple):
    result: Any
    peak_bytes: int


def _status(pid):
    """The sizes in bytes, of which a process that has ended has none."""
    rows = map(str.split, Path(f"/proc/{pid}/status").read_text().splitlines())
    return {row[0].rstrip(":"): 1024 * int(row[1]) for row in rows if row[-1] == "kB"}


def _resident(status):
    return status.get("RssAnon", 0) + status.get("RssFile", 0)


def measure(function, environment=None, **arguments):
    """Runs a test module's `function(**arguments)` as a new job of one rank, with one thread.

    The peak is that of its private and file-backed resident pages, from its last `mark_baseline()`
    until it returns, above what it then held. Libraries' pages count when it first touches them.
    The kernel's high-water mark catches what the samples miss. `environment` is as for a `Job`.
    """
    link, theirs = multiprocessing.Pipe()
    with link, theirs, Job(1, [__file__], environment, fds=[theirs.fileno()]) as job:
        theirs.close()
        pid, deadline = job.processes[0].pid, time.monotonic() + LIMIT_SECONDS
        baseline, peak = None, 0
        try:
            link.send((function.__module__, function.__name__, arguments))
            while True:
                assert time.monotonic() < deadline, f"it hangs:\n{job.output(0)}"
                event = link.recv() if link.poll(PERIOD_SECONDS) else None
                status = _status(pid)
                peak = max(peak, _resident(status))
                if event == "baseline":
                    baseline = peak = _resident(status)
                    link.send(None)
                elif event == "returned":
                    assert baseline is not None, f"{function.__name__} never called mark_baseline()"
                    peak = max(peak, status["VmHWM"] - status["RssShmem"])
                    link.send(None)
                    return Measurement(link.recv(), peak - baseline)
        except (EOFError, ConnectionError):
            raise AssertionError(f"it ended with code {job.wait(0)}:\n{job.output(0)}") from None


def _pause_at(event):
    _link.send(event)
    _link.recv()


def mark_baseline():
    """Called by the function that `measure` runs."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Or memory freed earlier could be used again unseen.
    Path("/proc/self/clear_refs").write_text("5")  # This resets the high-water mark.
    _pause_at("baseline")


def serve(link):
    global _link
    _link = link
    module, function, arguments = link.recv()
    result = getattr(importlib.import_module(module), function)(**arguments)
    _pause_at("returned")
    link.send_bytes(pickle.dumps(result))  # `send` would pass a tensor as shared memory.


if __name__ == "__main__":
    # Through the module that tests import, not this second copy of it.
    server = importlib.import_module("footprint").serve
    server(multiprocessing.connection.Connection(int(sys.argv[1])))
