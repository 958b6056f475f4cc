"""Stands in front of other libraries' code, where that has no hook.

It imports nothing of Aliquot's, as a rank also runs it by its path before torch is loaded.
"""

import functools
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def wrap(owner: object, name: str, around: Callable[..., Any]) -> None:
    """From now on, a call of the method is `around(method, *arguments)`."""
    setattr(owner, name, _wrapper(getattr(owner, name), around))


def wrap_classmethod(owner: type, name: str, around: Callable[..., Any]) -> None:
    """As `wrap`; the first argument is the class that it is called on."""
    setattr(owner, name, classmethod(_wrapper(getattr(owner, name).__func__, around)))


def _wrapper(method: Callable[..., Any], around: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(method, *args, **kwargs)

    return wrapper


class _ImportWatcher:
    """A finder that leaves the finding to the others."""

    def __init__(self) -> None:
        self.waiting: dict[str, list[Callable[[Any], None]]] = {}
        self._finding: set[str] = set()

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self.waiting or name in self._finding:
            return None
        self._finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding.remove(name)
        if spec is not None:
            wrap(spec.loader, "exec_module", self._run)
        return spec

    def _run(self, execute: Callable[[ModuleType], None], module: ModuleType) -> None:
        execute(module)
        for action in self.waiting.pop(module.__name__, ()):
            action(module)


@functools.cache
def _watcher() -> _ImportWatcher:
    sys.meta_path.insert(0, watcher := _ImportWatcher())
    return watcher


def when_imported(name: str, action: Callable[[Any], None]) -> None:
    """Calls `action` with the module, which is too large to import for a program that does not."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        _watcher().waiting.setdefault(name, []).append(action)
