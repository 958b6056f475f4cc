"""Checks that a folder includes only folders before it, that the first few need no torch, and that
only src/internals uses the parts of torch that change between its releases."""

from __future__ import annotations

import re
import sys
from pathlib import Path

TORCH_FREE = ["base", "io", "schedule", "solver", "config", "report", "kernels"]
STATE = ["internals", "memory", "comm", "shard", "optim", "checkpoint"]
LAYERS = ["dispatch", "graph", "init", "precision", "params", "tiles", "activations"]
PARALLEL = ["tensor", "context", "experts", "pipeline"]
RUNTIME = ["model", "step", "gradients", "state_dict", "engine"]
WITH_TORCH = [*STATE, *LAYERS, *PARALLEL, *RUNTIME, "plan", "api"]
ORDER = [*TORCH_FREE, *WITH_TORCH]
# Plain data that the public interface shares with the engine.
SHARED_HEADERS = {f"aliquot/{name}.h" for name in ("backend", "error", "loss", "options", "stats")}
INTERNALS = re.compile(
    r"unsafeGet\w+|_unsafe_get_target|_no_checks|(?:c10|autograd)::impl\b|at::detail\b"
    r"|torch/csrc/autograd/(?!autograd\.h)\S+\.h"
)
INCLUDE = re.compile(r'^\s*#\s*include\s*(["<])([^">]+)', re.MULTILINE)


def objection(folder: str, header: str, ours: bool) -> str | None:
    first = header.split("/")[0]
    if not ours:
        if first in ("ATen", "c10", "torch") and folder in TORCH_FREE:
            return f"src/{folder} must build without torch"
        if "/c10d/" in header and folder != "comm":
            return "only src/comm may use c10d"
        return None
    if first == "aliquot":
        public = header not in SHARED_HEADERS and folder not in ORDER[-2:]
        return "only src/api and src/plan may use the public interface" if public else None
    if first not in ORDER or ORDER.index(first) > ORDER.index(folder):
        return f"src/{folder} may include only {', '.join(ORDER[: ORDER.index(folder) + 1])}"
    return None


def problems(source: Path) -> list[str]:
    found = []
    for path in sorted(source.rglob("*.*")):
        folder = path.relative_to(source).parts[0]
        if folder not in ORDER:
            found.append(f"{path}: src/{folder} has no place in the order")
            continue
        for quote, header in INCLUDE.findall(path.read_text()):
            if why := objection(folder, header, quote == '"'):
                found.append(f"{path}: includes {header}, but {why}")
        if folder != "internals":
            found += (
                f"{path}: uses {name}; wrap that in src/internals"
                for name in INTERNALS.findall(path.read_text())
            )
    return found


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(__file__).parent.parent / "src")) or 0)
