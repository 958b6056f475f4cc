"""Keeps a dry run, on a copy of an optimizer, from changing the program's other objects.

Only the program's own code is searched, since installed packages cannot name those objects.
"""

import contextlib
import dis
import enum
import functools
import inspect
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import CodeType, FunctionType, MemberDescriptorType, ModuleType

import torch
from torch.optim import Optimizer

from ._walk import walk

_CONSTANTS = (type(None), int, float, complex, str, bytes, torch.dtype, torch.device)


def _is_installed(file: str | None) -> bool:
    """Code that is built into the interpreter has no file."""
    if file is None or file.startswith("<frozen"):
        return True
    packages = not {"site-packages", "dist-packages"}.isdisjoint(Path(file).parts)
    own = [Path(sysconfig.get_path("stdlib")), Path(__file__).parents[1]]
    return packages or any(map(Path(file).is_relative_to, own))


def _is_programs(kind: type) -> bool:
    """A notebook's `__main__` has no file, and a script that runpy has run has no module."""
    module = None if kind.__module__ == "__main__" else sys.modules.get(kind.__module__)
    return module is None or not _is_installed(getattr(module, "__file__", None))


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _named_by(function: FunctionType) -> list[object] | None:
    """None if the function assigns a global or a variable of its closure."""
    code = function.__code__
    if _is_installed(code.co_filename):
        return list(filter(inspect.isfunction, [getattr(function, "__wrapped__", None)]))
    try:
        named = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # The program has yet to assign it.
        return None
    named += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for step in _instructions(code):
        if step.opname == "STORE_GLOBAL" or (
            step.opname == "STORE_DEREF" and step.argval in code.co_freevars
        ):
            return None
        if step.opname == "LOAD_GLOBAL":
            named.append(function.__globals__.get(step.argval))
    return named


def _members(kind: type) -> Iterator[object]:
    """The methods, and the class attributes that the program wrote, which a copy would share."""
    for base in kind.__mro__:
        has_data = _is_programs(base) and not issubclass(base, tuple | enum.Enum)
        for name, member in vars(base).items():
            member = getattr(member, "__func__", member)
            if inspect.isfunction(member):
                yield None if name == "__init__" else member  # A dry run constructs no optimizer.
            elif has_data and not name.startswith(("__", "_abc_")):
                yield member


def _references(value: object) -> Iterable[object] | None:
    """What code that uses `value` reaches through it. None if that code could change `value`."""
    if isinstance(value, (*_CONSTANTS, MemberDescriptorType)):
        return ()
    if isinstance(value, tuple | frozenset):
        return value
    if isinstance(value, FunctionType):
        return _named_by(value)
    if isinstance(value, type):
        return _members(value)
    if isinstance(value, property):
        return value.fget, value.fset, value.fdel
    if isinstance(value, functools.cached_property):
        return (value.func,)
    if isinstance(value, ModuleType):
        return () if _is_installed(getattr(value, "__file__", None)) else None
    stateless = inspect.isbuiltin(value) and isinstance(value.__self__, ModuleType | None)
    return () if stateless else None


def _reachable(optimizer: Optimizer) -> list[object] | None:
    """All that its code names, or None if any of that is mutable."""
    held = (found.value for found in walk(optimizer))
    todo: list[object] = [type(optimizer), *filter(inspect.isfunction, held)]
    seen: dict[int, object] = {}
    while todo:
        if id(value := todo.pop()) not in seen:
            seen[id(value)] = value
            if (references := _references(value)) is None:
                return None
            todo += references
    return list(seen.values())


def uses_other_objects(optimizer: Optimizer) -> bool:
    """Through globals, closures or class attributes, in its methods or the functions it holds."""
    return _reachable(optimizer) is None


@contextlib.contextmanager
def restoring_class_attributes(optimizer: Optimizer) -> Iterator[None]:
    """Undoes assignments such as `type(self).steps += 1`, which bytecode does not give away."""
    kinds = (each for each in _reachable(optimizer) or () if isinstance(each, type))
    saved = {base: dict(vars(base)) for kind in kinds for base in kind.__mro__}
    try:
        yield
    finally:
        for base in filter(_is_programs, saved):
            for name in vars(base).keys() - saved[base].keys():
                delattr(base, name)
            for name, value in saved[base].items():
                if name not in vars(base) or vars(base)[name] is not value:
                    setattr(base, name, value)
