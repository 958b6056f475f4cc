"""Tells whether an engine that was built against one torch also fits another.

It does if the two have the same headers but for their version, so that building against the other
would give the same code, and if the other exports all that the engine takes from the first.
"""

from __future__ import annotations

import re
import subprocess
from pathlib import Path

LIBRARIES = ("libc10.so", "libtorch_cpu.so", "libtorch_python.so")
# The lines that differ between any two releases.
STAMPS = {
    "torch/headeronly/version.h": rb'#define TORCH_VERSION_PATCH \d+|"\d+\.\d+\.\d+"',
    "caffe2/core/macros.h": rb'\{"(TORCH_VERSION|COMMIT_SHA)", "[^"]*"\}',
}


def _headers(torch: Path) -> dict[str, bytes]:
    """All of them, as a new header can change the engine through `__has_include`."""
    root = torch / "include"
    files = (path for path in root.rglob("*") if path.is_file())
    texts = {str(path.relative_to(root)): path.read_bytes() for path in files}
    return texts | {name: re.sub(stamp, b"", texts[name]) for name, stamp in STAMPS.items()}


def _symbols(which: str, files: list[Path]) -> dict[str, str | None]:
    """Each name, with its size if it is data, such as a virtual table."""
    found = {}
    for file in files:
        listed = subprocess.check_output(
            ["nm", "--dynamic", "--portability", which, file], text=True
        )
        for name, kind, *place in map(str.split, listed.splitlines()):
            found[name] = place[1] if kind in "BDRVu" and len(place) == 2 else None
    return found


def differences(engine: list[Path], built_against: Path, other: Path) -> list[str]:
    """Empty if the libraries `engine` fit the torch in the folder `other`."""
    ours, theirs = _headers(built_against), _headers(other)
    found = [name for name in sorted(ours | theirs) if ours.get(name) != theirs.get(name)]
    before, after = (
        _symbols("--defined-only", [torch / "lib" / name for name in LIBRARIES])
        for torch in (built_against, other)
    )
    imported = sorted(_symbols("--undefined-only", engine).keys() & before)
    return found + [name for name in imported if after.get(name, "missing") != before[name]]
