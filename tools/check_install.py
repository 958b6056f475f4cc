"""Installs Aliquot as users do, each time into a new environment, and trains there on two ranks.

This fetches torch and may compile the engine, so it is not part of `make test`. The paths are the
same each time, so that ccache serves all builds but the first.
"""

from __future__ import annotations

import argparse
import ast
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WAYS = ("archive", "wheel", "git")


class User:
    """An empty folder outside the checkout, with a new environment in it."""

    def __init__(self, folder: Path, python: str) -> None:
        self.folder, self.bin = folder, folder / "env" / "bin"
        self.variables = os.environ | {"SKBUILD_BUILD_DIR": "build"}
        self.variables["PYTHONWARNINGS"] = "ignore:Failed to initialize NumPy"
        for name in ("VIRTUAL_ENV", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE"):
            self.variables.pop(name, None)
        self.run(python, "-m", "venv", "env")

    def run(self, *command: str | Path, compiler: bool = True) -> str:
        variables = self.variables | ({} if compiler else {"PATH": str(self.bin)})
        return subprocess.check_output(command, cwd=self.folder, env=variables, text=True)

    def fetch(self, *packages: str | Path) -> None:
        """With uv where there is one, as it links torch's gigabytes from its cache."""
        if shutil.which("uv"):
            self.run("uv", "pip", "install", "--quiet", "--python", self.bin / "python", *packages)
        else:
            self.run(self.bin / "pip", "install", "--quiet", "--no-compile", *packages)

    def torch(self) -> str:
        program = "import importlib.metadata as m; print(m.version('torch'), end='')"
        return self.run(self.bin / "python", "-c", program)

    def install(self, source: str | Path, compiler: bool) -> None:
        before, start = self.torch(), time.monotonic()
        self.run(self.bin / "pip", "install", "--quiet", source, compiler=compiler)
        print(f"pip installed it in {time.monotonic() - start:.1f} s", flush=True)
        if self.torch() != before:
            sys.exit(f"the install replaced torch {before}")

    def train(self) -> None:
        job, command = (
            shutil.copy(ROOT / "tools" / "installed_job.py", self.folder),
            self.bin / "aliquot",
        )
        self.run(command, "run", "--num_gpus", "2", job, compiler=False)
        print(f"two ranks on torch {self.torch()} reached plain PyTorch's weights")
        print(self.run(command, "merge", "run", "model.safetensors", compiler=False), end="")
        print(self.run(command, "--version", compiler=False), flush=True)

    def train_in_cpp(self) -> None:
        shutil.copytree(ROOT / "examples" / "cpp", self.folder / "cpp")
        program = "import aliquot; print(aliquot.cmake_prefix_path, end='')"
        prefix = self.run(self.bin / "python", "-c", program)
        self.run("cmake", "-S", "cpp", "-B", "cpp/build", f"-DCMAKE_PREFIX_PATH={prefix}")
        self.run("cmake", "--build", "cpp/build")
        launch = ("run", "--num_gpus", "2", "--no_python", "--no_local_rank", "cpp/build/train")
        print(self.run(self.bin / "aliquot", *launch), flush=True)


@contextlib.contextmanager
def new_user(title: str, parent: Path, python: str) -> Iterator[User]:
    print(f"== {title}", flush=True)
    (folder := parent / "user").mkdir()
    yield User(folder, python)
    shutil.rmtree(folder)


def check_source(given: argparse.Namespace, parent: Path) -> None:
    for way in given.ways:
        with new_user(way, parent, sys.executable) as user:
            user.fetch(given.torch, "build")
            source: str | Path = f"git+{ROOT.as_uri()}"
            if way != "git":
                user.run("git", "clone", "--quiet", ROOT, "source")
                user.run(
                    user.bin / "python", "-m", "build", "--sdist", "--outdir", "dist", "source"
                )
                (source,) = user.folder.glob("dist/*.tar.gz")
            if way == "wheel":
                user.run(user.bin / "pip", "wheel", "--quiet", "--no-deps", "-w", "dist", source)
                (source,) = user.folder.glob("dist/*.whl")
            user.install(source, compiler=True)
            user.train()


def check_wheel(given: argparse.Namespace, parent: Path) -> None:
    wheel = given.file.resolve()
    with zipfile.ZipFile(wheel) as archive:
        table = archive.read("aliquot/_built_with.py").decode()
    for release in given.torch or ast.literal_eval(table.removeprefix("ENGINES = ")):
        with new_user(f"{wheel.name} beside torch {release}", parent, given.python) as user:
            user.fetch(f"torch=={release}")
            user.install(wheel, compiler=False)
            user.train()
            if given.cpp:
                user.train_in_cpp()
    with new_user(f"{wheel.name} with no torch", parent, given.python) as user:
        user.fetch(wheel)
        user.train()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    source = commands.add_parser("source", help="build the last commit")
    source.set_defaults(check=check_source)
    source.add_argument("ways", nargs="*", default=WAYS, help=", ".join(WAYS))
    source.add_argument("--torch", required=True, help="what the user has, as torch==2.11.0")
    wheel = commands.add_parser("wheel", help="install a wheel, with no compiler on the PATH")
    wheel.set_defaults(check=check_wheel, ways=())
    wheel.add_argument("file", type=Path, help="from `make wheel`")
    wheel.add_argument("--torch", nargs="+", help="as 2.11.0; by default all that the wheel serves")
    wheel.add_argument("--python", default=sys.executable, help="the one that the wheel is for")
    wheel.add_argument("--cpp", action="store_true", help="also build and run the C++ example")
    arguments = parser.parse_args()
    if unknown := set(arguments.ways) - set(WAYS):
        parser.error(f"{unknown.pop()} is none of {', '.join(WAYS)}")
    with tempfile.TemporaryDirectory() as parent:
        arguments.check(arguments, Path(parent))


if __name__ == "__main__":
    main()
