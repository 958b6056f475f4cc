"""Finds whether a program's optimizer uses the program's other objects.

A trial on a copy of the optimizer would step those for real. Installed packages cannot name them.
"""

from __future__ import annotations

import dis
import inspect
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType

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


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _function_is_contained(function: FunctionType, seen: set[int]) -> bool:
    code = function.__code__
    if _is_installed(code.co_filename):
        wrapped = getattr(function, "__wrapped__", None)
        return not inspect.isfunction(wrapped) or _is_contained(wrapped, seen)
    try:
        named = [cell.cell_contents for cell in function.__closure__ or ()]
    except ValueError:  # The program has yet to assign it.
        return False
    named += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    for step in _instructions(code):
        if step.opname == "STORE_GLOBAL" or (
            step.opname == "STORE_DEREF" and step.argval in code.co_freevars
        ):
            return False
        if step.opname == "LOAD_GLOBAL":
            named.append(function.__globals__.get(step.argval))
    return all(_is_contained(each, seen) for each in named)


def _is_contained(value: object, seen: set[int]) -> bool:
    """Whether code that uses `value` changes nothing but its own arguments."""
    if id(value) in seen or isinstance(value, _CONSTANTS):
        return True
    seen.add(id(value))
    if isinstance(value, tuple | frozenset):
        return all(_is_contained(each, seen) for each in value)
    if isinstance(value, ModuleType):
        return _is_installed(getattr(value, "__file__", None))
    if isinstance(value, FunctionType):
        return _function_is_contained(value, seen)
    if isinstance(value, type):
        members = (item for base in value.__mro__ for item in vars(base).items())
        # A trial does not construct the optimizer again.
        methods = (getattr(each, "__func__", each) for name, each in members if name != "__init__")
        return all(_is_contained(each, seen) for each in filter(inspect.isfunction, methods))
    return inspect.isbuiltin(value) and isinstance(value.__self__, ModuleType | None)


def uses_other_objects(optimizer: Optimizer) -> bool:
    """Through the globals or closures of its methods, or of the functions that it holds."""
    held = [found.value for found in walk(optimizer) if inspect.isfunction(found.value)]
    seen: set[int] = set()
    return not all(_is_contained(each, seen) for each in (type(optimizer), *held))
