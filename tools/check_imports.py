"""Checks that the Python package's modules, and its subpackages, import each other in no cycle.

Imports inside functions and under TYPE_CHECKING count too.
"""

import ast
import graphlib
import sys
from collections import defaultdict
from collections.abc import Iterator
from importlib.util import resolve_name
from pathlib import Path


def imports(root: Path) -> Iterator[tuple[str, str]]:
    """Each module under `root`, with each module there that it imports."""
    files = {
        ".".join(path.relative_to(root.parent).with_suffix("").parts): path
        for path in root.rglob("*.py*")
        if path.suffix in (".py", ".pyi")
    }
    modules = {name.removesuffix(".__init__") for name in files}
    for name, path in files.items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            targets = []
            if isinstance(node, ast.Import):
                targets = [each.name for each in node.names]
            elif isinstance(node, ast.ImportFrom):
                base = resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
                members = (f"{base}.{each.name}" for each in node.names)
                targets = [each if each in modules else base for each in members]
            for target in modules.intersection(targets):
                yield name.removesuffix(".__init__"), target


def cycle(root: Path) -> list[str]:
    """Empty if there is none. Each member imports the next."""
    for depth in (None, 2):
        importers: dict[str, set[str]] = defaultdict(set)
        for edge in imports(root):
            source, target = (".".join(name.split(".")[:depth]) for name in edge)
            importers[target] |= {source} - {target}
        try:
            graphlib.TopologicalSorter(importers).prepare()
        except graphlib.CycleError as error:
            return list(error.args[1])
    return []


if __name__ == "__main__":
    if found := cycle(Path(__file__).parent.parent / "python" / "aliquot"):
        sys.exit(f"{' imports '.join(found)}; move what they share into a module below them")
