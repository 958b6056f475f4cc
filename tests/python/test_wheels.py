"""Which engine a torch gets, and what the wheel's build accepts. `make test-wheel` installs one."""

import importlib
import re
import subprocess

import pytest
from packaging.requirements import Requirement
from packaging.version import Version
from processes import ROOT

from aliquot._pick_engine import pick

ENGINES = {
    "2.11.0": ("aaa", "2.11.0"),
    "2.14.0": ("bbb", "2.14.0"),
    "2.14.1": ("ccc", "2.14.0"),
    "2.17.0.dev20270101": ("ddd", "2.17.0"),
}


@pytest.mark.parametrize(
    ("version", "commit", "engine"),
    [
        ("2.11.0+cpu", "aaa", "2.11.0"),
        ("2.14.0", "bbb", "2.14.0"),
        ("2.14.1+cu130", "ccc", "2.14.0"),
        ("2.17.0.dev20270101+cu132", "ddd", "2.17.0"),
    ],
)
def test_a_torch_gets_its_engine(version, commit, engine):
    assert pick(version, commit, ENGINES) == engine


@pytest.mark.parametrize(
    ("version", "commit", "said"),
    [
        ("2.14.2", "eee", "pip install torch==2.14.1"),
        ("2.14.0a0+giteee", "eee", "pip install torch==2.14.1"),
        ("2.17.0.dev20270102", "eee", "pip install torch==2.14.1"),
        ("2.14.1", "Unknown", "its commit is Unknown, not ccc"),
    ],
)
def test_any_other_torch_is_refused(version, commit, said):
    with pytest.raises(ImportError, match=re.escape(", ".join(ENGINES))) as caught:
        pick(version, commit, ENGINES)
    assert said in str(caught.value)
    assert "--force-reinstall SOURCE" in str(caught.value)


@pytest.fixture
def tool(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools")
    return importlib.import_module


def test_the_requirement_admits_only_the_releases_served(tool):
    served = ["2.11.1", "2.13.0", "2.13.2", "2.14.0"]
    admitted = Requirement(tool("build_wheel").requirement([*map(Version, served)])).specifier
    releases = [f"2.{minor}.{patch}" for minor in range(10, 16) for patch in range(4)]
    assert [each for each in releases if f"{each}+cpu" in admitted] == served


def test_a_patch_needs_the_same_headers_and_symbols(tool, tmp_path):
    abi = tool("torch_abi")

    def library(path, source):
        command = ["gcc", "-shared", "-fPIC", "-nostdlib", "-xc", "-", "-o", path]
        subprocess.run(command, input=source, text=True, check=True)

    def torch(patch, source, headers):
        folder = tmp_path / str(patch)
        stamps = {
            "torch/headeronly/version.h": f'#define TORCH_VERSION_PATCH {patch}\n"2.14.{patch}"',
            "caffe2/core/macros.h": f'{{"COMMIT_SHA", "{patch}"}}',
        }
        for name, text in (stamps | headers).items():
            (folder / "include" / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / "include" / name).write_text(text)
        (folder / "lib").mkdir()
        library(folder / "lib" / abi.LIBRARIES[0], source)
        for name in abi.LIBRARIES[1:]:
            (folder / "lib" / name).symlink_to(abi.LIBRARIES[0])
        return folder

    engine = tmp_path / "engine.so"
    library(engine, "extern int table[]; int used(); int f() { return used() + table[0]; }")
    first = torch(0, "int table[2]; int used() { return 0; } void unused() {}", {"a.h": "1"})
    mended = torch(1, "int table[2]; int used() { return table[1]; }", {"a.h": "1"})
    changed = torch(2, "int table[3];", {"a.h": "2", "new.h": ""})
    assert abi.differences([engine], first, mended) == []
    assert abi.differences([engine], first, changed) == ["a.h", "new.h", "table", "used"]
