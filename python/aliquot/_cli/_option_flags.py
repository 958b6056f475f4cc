"""A flag of `aliquot run` for each option of `prepare`."""

import argparse
import json
from typing import Any

from .. import _engine
from .._core._options import read_each_option

_KINDS = {name: kind.name for name, (kind, _) in _engine.option_specs().items()}
_TEXT = ("CHOICE", "PRECISION", "DEVICE", "PATH")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("options of aliquot.prepare, which override the script's")
    for name, kind in _KINDS.items():
        names = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        how: Any = {"action": "store_const", "const": True} if kind == "FLAG" else {"metavar": "X"}
        group.add_argument(*names, **how)


def _value(kind: str, given: Any) -> Any:
    if kind in (*_TEXT, "FLAG"):
        return given
    if kind == "NAMES":
        return [each.strip() for each in given.split(",")]
    try:
        return json.loads(f"[{given}]" if kind == "REPLICAS" else given)
    except ValueError:
        return given  # Such as 6GiB, or host.


def read(flags: argparse.Namespace, defaults: dict[str, Any]) -> dict[str, Any]:
    """Raises now for a value that every rank would refuse."""
    given = {name: vars(flags)[name] for name in _KINDS if vars(flags)[name] is not None}
    options = defaults | {name: _value(_KINDS[name], value) for name, value in given.items()}
    read_each_option(options)
    return options
