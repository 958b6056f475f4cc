"""Makes safetensors files give deferred tensors to a thread that is inside `empty_weights`.

A loader then runs as it is, quantising if it likes, and `prepare` does that again for each shard.
"""

import contextlib
import contextvars
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _engine
from .._core._patching import when_imported, wrap

# Loaders parse small tensors, such as bitsandbytes' settings, through NumPy.
_LARGEST_READ_AT_ONCE = 2048
_NO_LOADING_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"

_inside = contextvars.ContextVar("inside_empty_weights", default=False)


class _Slice:
    def __init__(self, plain: Any, whole: Callable[[], torch.Tensor]) -> None:
        self._plain, self._whole = plain, whole

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._whole()[index]


class _File:
    """Stands for what `safetensors.safe_open` gives."""

    def __init__(self, plain: Any, path: Any, device: Any) -> None:
        self._plain, self._device = plain, device
        self._tensors = _engine.WeightFiles(os.fsencode(os.path.abspath(path)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._plain, name)

    def __enter__(self) -> "_File":
        return self

    def __exit__(self, *error: object) -> None:
        self._plain.__exit__(*error)

    def _is_large(self, name: str) -> bool:
        try:
            return self._tensors.meta(name).nbytes > _LARGEST_READ_AT_ONCE
        except (_engine.Error, IndexError):  # The library reads more dtypes, and names what lacks.
            return False

    def get_tensor(self, name: str) -> Any:
        if _inside.get() and self._is_large(name):
            return self._tensors.defer(name).to(self._device)
        return self._plain.get_tensor(name)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._plain.offset_keys()}

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self._plain.get_slice(name), functools.partial(self.get_tensor, name))


def _open(plain: Any, filename: Any, framework: str, device: Any = "cpu", **others: Any) -> Any:
    opened = plain(filename, framework, device, **others)
    deferred = framework == "pt" and _inside.get()
    return _File(opened, filename, device) if deferred else opened


def _warm_up(plain: Any, *given: Any, **named: Any) -> None:
    """Transformers would reserve a device's memory for the whole model."""
    if not _inside.get():
        plain(*given, **named)


def _stand_in_transformers(module: object) -> None:
    for name, around in (("safe_open", _open), ("caching_allocator_warmup", _warm_up)):
        if hasattr(module, name):
            wrap(module, name, around)


@functools.cache
def _stand_in() -> None:
    """Outside a block, and on other threads, the libraries' functions do as they did."""
    when_imported("safetensors.torch", lambda module: wrap(module, "safe_open", _open))
    when_imported("transformers.modeling_utils", _stand_in_transformers)


@contextlib.contextmanager
def deferring_reads() -> Iterator[None]:
    _stand_in()
    with contextlib.ExitStack() as undo:
        undo.callback(_inside.reset, _inside.set(True))
        if _NO_LOADING_THREADS not in os.environ:
            os.environ[_NO_LOADING_THREADS] = "1"
            undo.callback(os.environ.pop, _NO_LOADING_THREADS, None)
        yield
