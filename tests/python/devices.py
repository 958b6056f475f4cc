"""Runs a test on an accelerator: the simulated one, or with TEST_DEVICE=cuda the machine's GPUs.

@on_accelerators(1, 2)
def test_something(simulator):
    with accelerator(simulator):
        Scenario().check()
"""

import contextlib
import warnings

import late_device
import pytest
import reference
import torch
from processes import ON_GPUS


def on_accelerators(*sizes, **environment):
    """NCCL needs a GPU for each rank, so there a job has as many of these as there are."""
    if ON_GPUS:
        count = torch.cuda.device_count()
        assert count > 0, "TEST_DEVICE is cuda, and torch finds no GPU"
        sizes = sorted({min(size, count) for size in sizes})
        return pytest.mark.ranks(*sizes, CUBLAS_WORKSPACE_CONFIG=":4096:8", **environment)
    pooled = pytest.mark.ranks(*sizes, LATE_DEVICE="1", **environment)
    return lambda test: pytest.mark.cmake("tests/device")(pooled(test))


@contextlib.contextmanager
def _gpu():
    torch.cuda.set_device(reference.rank())
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.deterministic = True
    yield torch.device("cuda", reference.rank())
    torch.cuda.synchronize()


@contextlib.contextmanager
def accelerator(simulator):
    """Scenarios run on it inside the block. On the simulated one, any race fails the test."""
    with _gpu() if ON_GPUS else late_device.checked(simulator) as reference.DEVICE:
        yield reference.DEVICE


@contextlib.contextmanager
def never_waiting(polling=False):
    """No thread may wait for the device. The simulator also sees events, and `polling` them."""
    torch.accelerator.synchronize()
    if ON_GPUS:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
    else:
        late_device.take_waits()
        yield
        waits = late_device.take_waits()
        # One query finds that the norm of the step before has arrived.
        assert waits == late_device.Waits(queries=waits.queries if polling else 1), waits
