"""tools/check_imports.py finds the cycles that `make lint` is to refuse."""

import runpy

import pytest
from processes import ROOT

cycle = runpy.run_path(str(ROOT / "tools" / "check_imports.py"))["cycle"]


@pytest.mark.parametrize(
    ("files", "members"),
    [
        ({"a": "from . import b", "b": "import os", "__init__": "from .a import x"}, set()),
        ({"a": "from . import b", "b": "def f():\n    import top.a"}, {"top.a", "top.b"}),
        ({"a": "from . import x", "__init__": "from .a import y"}, {"top", "top.a"}),
        ({"p/a": "from ..q.b import x", "q/b": "from ..p import c", "p/c": ""}, {"top.p", "top.q"}),
    ],
)
def test_a_cycle_of_modules_or_of_subpackages(files, members, tmp_path):
    for name, text in files.items():
        path = tmp_path / "top" / f"{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    assert set(cycle(tmp_path / "top")) == members
