"""The classes whose objects an optimizer's checkpoint may hold.

A file names a class only to pick it from this table, which the running program alone decides. So
loading imports nothing, and `_objects` builds the object without calling any of its code.
"""

import enum
import sys
from collections.abc import Iterable
from types import SimpleNamespace

from .._optim._objects import is_plain_class

# Their optimizers keep no objects, and their other classes have no place in a file.
_FRAMEWORKS = frozenset({"torch", "aliquot", *sys.stdlib_module_names}) - {"__main__"}


def name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


def is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields") and not hasattr(kind, "__del__")


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _classes_in(namespace: object, packages: set[str], found: set[type]) -> None:
    # A lazy proxy would do its work for isinstance, but not for type.
    for value in list(getattr(namespace, "__dict__", {}).values()):
        is_new = issubclass(type(value), type) and value not in found
        if is_new and _package(value.__module__) in packages:
            found.add(value)
            _classes_in(value, packages, found)


def known_classes(optimizer_class: type, shown: Iterable[type]) -> dict[str, type]:
    """Those of the imported modules of the optimizer's own packages, and those that its dry run has
    `shown`, by `name_of`."""
    packages = {_package(base.__module__) for base in optimizer_class.__mro__} - _FRAMEWORKS
    found: set[type] = set()
    for name, module in list(sys.modules.items()):
        if _package(name) in packages:
            _classes_in(module, packages, found)
    return {
        name_of(kind): kind
        for kind in (SimpleNamespace, *found, *shown)
        if is_plain_class(kind) or is_named_tuple(kind) or issubclass(kind, enum.Enum)
    }
