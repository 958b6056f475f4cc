"""Long-lived ranks that run test functions, so that many tests share a job and its imports."""

import gc
import importlib
import multiprocessing.connection
import sys
import traceback

from processes import Job, on_hosts, on_named_hosts, placement

LIMIT_SECONDS = 180


def count_ranks(shape):
    return shape if isinstance(shape, int) else len(placement(shape))


class RankPool:
    """`kind` is the name of a marker, and `shape` one of its arguments."""

    def __init__(self, kind, shape, environment):
        self._network, placing = None, {}
        size = count_ranks(shape)
        if kind == "named_hosts":
            placing = on_named_hosts(shape)
        elif kind == "hosts":
            from hosts import Network

            self._network = Network(max(placement(shape)) + 1)
            placing = on_hosts(self._network, shape)
        # The first prepare of a process picks how control messages travel; let the pools differ.
        transport = "c10d" if shape == 3 else "auto"
        pipes = [multiprocessing.Pipe() for _ in range(size)]
        self._links = [ours for ours, _ in pipes]
        fds = [theirs.fileno() for _, theirs in pipes]
        self._job = Job(size, [__file__, transport], environment, fds=fds, **placing)
        for _, theirs in pipes:
            theirs.close()

    def close(self):
        self._job.__exit__()
        if self._network:
            self._network.close()

    def run(self, module, function, arguments):
        """Gives what went wrong, or None."""
        for link in self._links:
            link.send((module, function, arguments))
        waiting = list(self._links)
        while waiting:
            ready = multiprocessing.connection.wait(waiting, LIMIT_SECONDS)
            link = (ready or waiting)[0]
            rank = self._links.index(link)
            try:
                problem = link.recv() if ready else "it hangs"
            except EOFError:
                problem = "it died"
            if problem:
                return f"on rank {rank}: {problem}\n{self._job.output(rank)[-1000:]}"
            waiting.remove(link)
        return None


def serve(transport, link):
    import torch

    import aliquot

    aliquot.prepare(torch.nn.Linear(1, 1), transport=transport)
    while True:
        module, function, arguments = link.recv()
        try:
            getattr(importlib.import_module(module), function)(**arguments)
        except BaseException:
            link.send(traceback.format_exc())
        else:
            gc.collect()
            gc.freeze()  # or each collection would go through all of torch again
            link.send(None)


if __name__ == "__main__":
    serve(sys.argv[1], multiprocessing.connection.Connection(int(sys.argv[2])))
