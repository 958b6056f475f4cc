"""Builds a manylinux wheel that serves several releases of torch, for each Python that is named.

A release gets an engine of its own unless that of an earlier patch is shown to fit it. Each engine
has a build folder that is kept, and for another Python only the binding is compiled again.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import os
import re
import runpy
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch_abi
from packaging.version import Version

ROOT = Path(__file__).resolve().parent.parent
# Torch has loaded these by the time the engine is. A second OpenMP would have threads of its own.
FROM_TORCH = (*torch_abi.LIBRARIES, "libgomp.so.1")
# A requirement cannot say "one of these", so patches that may yet come are excluded, up to this.
LAST_PATCH = 4


def run(*command: str | Path) -> None:
    subprocess.run(command, check=True)


def tool(*command: str | Path) -> None:
    run(sys.executable, "-m", *command)


@dataclass(frozen=True)
class Python:
    executable: str
    version: str
    tag: str

    @staticmethod
    def at(command: str) -> Python:
        program = (
            "import sys; print(sys.executable, *sys.version_info[:2], sys.abiflags, sep='\\n')"
        )
        said = subprocess.check_output([command, "-c", program], text=True)
        executable, major, minor, flags = said.splitlines()
        name = f"cp{major}{minor}"
        return Python(executable, f"{major}.{minor}", f"{name}-{name}{flags}")


@dataclass(frozen=True)
class Torch:
    release: Version
    site: Path

    def commit(self) -> str:
        return str(runpy.run_path(str(self.site / "torch" / "version.py"))["git_version"])

    def runs_on(self, python: Python) -> bool:
        (installed,) = importlib.metadata.distributions(name="torch", path=[str(self.site)])
        classifiers = installed.metadata.get_all("Classifier", [])
        return f"Programming Language :: Python :: {python.version}" in classifiers


@dataclass
class Engine:
    folder: Path
    served: list[Torch]
    """It is built against the first."""

    def build(self, python: Python) -> None:
        torch, *patches = self.served
        options = {
            "ALIQUOT_RELOCATABLE": "ON",
            "ALIQUOT_TORCH_DIR": torch.site / "torch",
            "ALIQUOT_TORCH_PATCHES": ";".join(str(each.release) for each in patches),
            "Python_EXECUTABLE": python.executable,
        }
        print(f"Building for torch {torch.release} and Python {python.version}", flush=True)
        forget = ("-UALIQUOT_*", "-UPython_*", "-U_Python_*")
        defined = (f"-D{name}={value}" for name, value in options.items())
        run(
            "cmake",
            "-S",
            ROOT,
            "-B",
            self.folder,
            "-GNinja",
            "--log-level=WARNING",
            *forget,
            *defined,
        )
        run("cmake", "--build", self.folder)

    def fits(self, other: Torch) -> bool:
        own = self.served[0]
        if own.release.release[:2] != other.release.release[:2]:
            return False
        libraries = sorted(self.folder.glob("*.so"))
        found = torch_abi.differences(libraries, own.site / "torch", other.site / "torch")
        verdict = (
            f"differs in {', '.join(found[:5])}" if found else "has the same headers and symbols"
        )
        print(f"Beside torch {own.release}, {other.release} {verdict}", flush=True)
        return not found


def fetch(release: Version, pythons: list[Python], build: Path, reuse: Path | None) -> Torch:
    """Its headers are the same for every Python, so one copy serves them all."""
    site = build / f"torch-{release}"
    for folder in [*(reuse.glob("lib/python*/site-packages") if reuse else ()), site]:
        if (folder / f"torch-{release}.dist-info" / "RECORD").exists():
            return Torch(release, folder.resolve())
    install = [sys.executable, "-m", "uv", "pip", "install", "--no-deps", "--target", str(site)]
    for python in pythons:
        command = [*install, "--python", python.executable, f"torch=={release}"]
        result = subprocess.run(command, capture_output=True, text=True)
        if result.returncode == 0:
            return Torch(release, site)
    sys.exit(f"torch {release} could not be fetched for any of the Pythons given:\n{result.stderr}")


def requirement(releases: list[Version]) -> str:
    """Admits these releases of torch and no other."""
    first, last = min(releases), max(releases)
    clauses = [f">={first}", f"<={last}"]
    for minor in range(first.minor, last.minor + 1):
        patches = [Version(f"{first.major}.{minor}.{patch}") for patch in range(LAST_PATCH + 1)]
        if set(patches).isdisjoint(releases):
            clauses.append(f"!={first.major}.{minor}.*")
        else:
            clauses += [f"!={v}" for v in patches if first < v < last and v not in releases]
    return "torch" + ",".join(clauses)


def replace_line(file: Path, pattern: str, line: str) -> None:
    text, count = re.subn(f"^{pattern}$", line, file.read_text("utf-8"), count=1, flags=re.M)
    if not count:
        sys.exit(f"{file.name} has no line like {pattern}")
    file.write_text(text, "utf-8")


def refuse_local_paths(package: Path) -> None:
    for library in package.rglob("*.so"):
        folders = subprocess.check_output(["patchelf", "--print-rpath", library], text=True)
        if not all(each.startswith("$ORIGIN") for each in folders.split(":")):
            sys.exit(f"{library.name} looks for libraries in {folders}")
    for script in package.rglob("*.cmake"):
        if path := re.search(r'[";]/\w[^";]*', script.read_text("utf-8")):
            sys.exit(f"{script.name} names {path[0][1:]}")


def assemble(
    engines: list[Engine], python: Python, required: str, platform: str, work: Path
) -> Path:
    settings = ("-Cwheel.cmake=false", "-Cwheel.platlib=true")
    tool("uv", "build", "--quiet", "--wheel", "--no-build-isolation", "--python", sys.executable,
         *settings, "--out-dir", work / "bare", ROOT)  # fmt: skip
    tool("wheel", "unpack", "--dest", work / "tree", *work.glob("bare/*.whl"))
    (tree,) = (work / "tree").iterdir()
    package = tree / "aliquot"
    table: dict[str, tuple[str, str]] = {}
    for engine in engines:
        engine.build(python)
        install = ["cmake", "--install", str(engine.folder), "--strip", "--prefix", str(package)]
        subprocess.run(install, check=True, stdout=subprocess.DEVNULL)
        folder = str(engine.served[0].release)
        table |= {str(each.release): (each.commit(), folder) for each in engine.served}
    (package / "_built_with.py").write_text(f"ENGINES = {table}\n")
    refuse_local_paths(package)
    (info,) = tree.glob("*.dist-info")
    replace_line(info / "METADATA", r"Requires-Dist: torch\b.*", f"Requires-Dist: {required}")
    replace_line(info / "WHEEL", r"Tag: cp\w+-cp\w+-(.*)", rf"Tag: {python.tag}-\1")
    tool("wheel", "pack", "--dest-dir", work, tree)
    excluded = (f"--exclude={name}" for name in FROM_TORCH)
    tool("auditwheel", "repair", f"--plat={platform}", *excluded, "--wheel-dir", work / "repaired",
         *work.glob("*.whl"))  # fmt: skip
    (wheel,) = work.glob("repaired/*.whl")
    return wheel


def torch_release(text: str) -> Version:
    if not re.fullmatch(r"2\.\d+\.\d+", text) or Version(text) < Version("2.11"):
        raise argparse.ArgumentTypeError(f"give a release from 2.11.0 on, in full, not {text}")
    return Version(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", nargs="+", type=torch_release, help="as 2.14.0 2.14.1 2.15.0")
    parser.add_argument("--python", nargs="+", default=[sys.executable], help="interpreters")
    parser.add_argument("--platform", default="auto", help="as manylinux_2_28_x86_64")
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--out", type=Path, default=ROOT / "dist")
    parser.add_argument("--reuse", type=Path, help="an environment whose torch need not be fetched")
    arguments = parser.parse_args()
    releases, build = sorted(set(arguments.releases)), arguments.build.resolve()
    # As scikit-build-core names it, so that ccache has what `make setup` compiled.
    os.environ.setdefault("CXX", "g++")
    pythons = [Python.at(each) for each in arguments.python]
    reuse = arguments.reuse and arguments.reuse.resolve()
    torches = [fetch(release, pythons, build, reuse) for release in releases]
    for python in pythons:
        if not any(torch.runs_on(python) for torch in torches):
            parser.error(
                f"none of these releases runs on Python {python.version}; add one that does"
            )

    engines: list[Engine] = []
    for torch in torches:
        if engines and engines[-1].fits(torch):
            engines[-1].served.append(torch)
        else:
            engines.append(Engine((build / f"wheel-{torch.release}").resolve(), [torch]))
            engines[-1].build(next(filter(torch.runs_on, pythons), pythons[0]))

    arguments.out.mkdir(parents=True, exist_ok=True)
    # The same for every Python, as resolvers read it from any one of a version's wheels.
    required = requirement(releases)
    for python in pythons:
        carried = [engine for engine in engines if engine.served[0].runs_on(python)]
        with tempfile.TemporaryDirectory() as work:
            wheel = assemble(carried, python, required, arguments.platform, Path(work))
            print(shutil.copy(wheel, arguments.out), "needs", required)


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(f"This failed: {' '.join(map(str, error.cmd))}")
