"""Runs clang-tidy on all C++ code: `tidy.py BUILD_FOLDER`, after the engine has been built there.

Checking torch's headers takes far longer than checking one of our files, so the files that need
torch are joined and checked as one, as are those that need GoogleTest or JSON. Names in unnamed
namespaces must therefore differ between them.

A file that has passed is not checked again until it, one of our headers that it includes, the
settings, clang-tidy or torch changes. That record is in ~/.cache/aliquot/tidy.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDERS = ("src", "python", "examples", "tests", "benchmarks")
PASSED = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "aliquot", "tidy")
INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)', re.MULTILINE)


def engine_commands(build: Path) -> dict[Path, list[str]]:
    """The compiler's arguments for each file of the engine and its binding."""
    folder = build / "engine"
    entries = json.loads((folder / "compile_commands.json").read_text())
    return {(folder / each["file"]).resolve(): shlex.split(each["command"]) for each in entries}


def search_paths(commands: dict[Path, list[str]]) -> list[str]:
    system = {
        arguments[i + 1]: None
        for arguments in commands.values()
        for i, argument in enumerate(arguments)
        if argument == "-isystem"
    }
    own = (f"-I{ROOT / folder}" for folder in ("include", "src", "."))
    return [*own, *(f"-isystem{path}" for path in system)]


def fingerprint(source: Path, settings: str) -> str:
    """A hash of `source` and all of our files that it includes, wherever the checkout is."""
    digest, seen, todo = hashlib.sha256(settings.encode()), {source}, [source]
    while todo:
        path = todo.pop()
        text = path.read_bytes()
        digest.update(text.replace(bytes(ROOT), b""))
        folders = (path.parent, ROOT / "include", ROOT / "src", ROOT)
        for name in INCLUDE.findall(text):
            for found in (folder / os.fsdecode(name) for folder in folders):
                if found not in seen and found.is_file():
                    seen.add(found)
                    todo.append(found)
    return digest.hexdigest()


def check_unless_passed(source: Path, flags: list[str], settings: str) -> bool:
    record = PASSED / fingerprint(source, settings)
    if not record.exists() and check(source, flags):
        PASSED.mkdir(parents=True, exist_ok=True)
        record.touch()
    return record.exists()


def check(source: Path, flags: list[str]) -> bool:
    config = f"--config-file={ROOT / '.clang-tidy'}"
    folders = "|".join((*FOLDERS, "include"))
    command = [
        "clang-tidy",
        "--quiet",
        config,
        f"--header-filter=^{ROOT}/({folders})/",
        str(source),
    ]
    result = subprocess.run([*command, "--", *flags], capture_output=True, text=True)
    if result.returncode != 0:
        print(result.stdout, result.stderr)
    return result.returncode == 0


def main(build: Path) -> int:
    commands = engine_commands(build)
    flags = ["-std=c++20", "-Wall", "-Wextra", "-DALIQUOT_ISA=portable", *search_paths(commands)]
    flags += ["-DNDEBUG", "-DUSE_DISTRIBUTED", "-DUSE_C10D_GLOO"]
    with_torch: list[Path] = []
    core: list[Path] = []
    core_tests: list[Path] = []
    with_json: list[Path] = []
    for source in sorted(path for name in FOLDERS for path in (ROOT / name).rglob("*.cpp")):
        if source.parent in (ROOT / "tests" / "cpp", ROOT / "benchmarks" / "cpp"):
            core_tests.append(source)
        elif source in commands and not any("USE_C10D" in each for each in commands[source]):
            (with_json if source.parent.name in ("io", "checkpoint") else core).append(source)
        else:
            with_torch.append(source)

    joined = []
    groups = {"with_torch": with_torch, "core_tests": core_tests, "with_json": with_json}
    for name, sources in groups.items():
        joined.append(build / f"{name}.cpp")
        joined[-1].write_text("".join(f'#include "{source}"  // NOLINT\n' for source in sources))
    tidy = subprocess.check_output(["clang-tidy", "--version"], text=True)
    settings = [
        tidy,
        version("torch"),
        Path(__file__).read_text(),
        (ROOT / ".clang-tidy").read_text(),
    ]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        passed = list(
            pool.map(
                lambda source: check_unless_passed(source, flags, repr(settings)), [*joined, *core]
            )
        )
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).resolve()))
