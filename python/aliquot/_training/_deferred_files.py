"""Makes safetensors files give deferred tensors to a thread that is inside `empty_weights`.

A loader then runs as it is, quantising if it likes, and `prepare` does that again for each shard.
"""

import contextlib
import functools
import importlib
import importlib.util
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .. import _engine

# Loaders parse small tensors, such as bitsandbytes' settings, through NumPy.
_LARGEST_READ_AT_ONCE = 2048
_NO_LOADING_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"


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
        if _BLOCKS.includes_this_thread() and self._is_large(name):
            return self._tensors.defer(name).to(self._device)
        return self._plain.get_tensor(name)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self._plain.offset_keys()}

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self._plain.get_slice(name), functools.partial(self.get_tensor, name))


def _open(plain: Any, filename: Any, framework: str, device: Any = "cpu", **others: Any) -> Any:
    opened = plain(filename, framework, device, **others)
    deferred = framework == "pt" and _BLOCKS.includes_this_thread()
    return _File(opened, filename, device) if deferred else opened


def _warm_up(plain: Any, *given: Any, **named: Any) -> None:
    """Transformers would reserve a device's memory for the whole model."""
    if not _BLOCKS.includes_this_thread():
        plain(*given, **named)


def _replace(undo: contextlib.ExitStack, module_name: str, name: str, wrapper: Any) -> None:
    module = importlib.import_module(module_name)
    if (plain := getattr(module, name, None)) is not None:
        setattr(module, name, functools.partial(wrapper, plain))
        undo.callback(setattr, module, name, plain)


class _Blocks:
    """Keeps the libraries' functions replaced for as long as any thread is inside a block."""

    def __init__(self) -> None:
        self._threads: list[int] = []
        self._lock = threading.Lock()
        self._undo = contextlib.ExitStack()

    def includes_this_thread(self) -> bool:
        return threading.get_ident() in self._threads

    def enter(self) -> None:
        with self._lock:
            if not self._threads:
                self._replace_all()
            self._threads.append(threading.get_ident())

    def leave(self) -> None:
        with self._lock:
            self._threads.remove(threading.get_ident())
            if not self._threads:
                self._undo.close()

    def _replace_all(self) -> None:
        if importlib.util.find_spec("safetensors") and importlib.util.find_spec("numpy"):
            _replace(self._undo, "safetensors.torch", "safe_open", _open)
        if not sys.modules.get("transformers"):
            return
        _replace(self._undo, "transformers.modeling_utils", "safe_open", _open)
        _replace(self._undo, "transformers.modeling_utils", "caching_allocator_warmup", _warm_up)
        if _NO_LOADING_THREADS not in os.environ:
            os.environ[_NO_LOADING_THREADS] = "1"
            self._undo.callback(os.environ.pop, _NO_LOADING_THREADS, None)


_BLOCKS = _Blocks()


@contextlib.contextmanager
def deferring_reads() -> Iterator[None]:
    _BLOCKS.enter()
    try:
        yield
    finally:
        _BLOCKS.leave()
