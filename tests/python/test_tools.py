import runpy

import pytest
from processes import ROOT


@pytest.mark.parametrize(
    ("path", "line", "objection"),
    [
        ("shard/a.h", '#include "comm/wire.h"', None),
        ("comm/a.h", '#include "shard/store.h"', "may include only"),
        ("plan/a.h", "#include <ATen/core/Tensor.h>", "without torch"),
        ("graph/a.h", "#include <torch/csrc/distributed/c10d/Work.hpp>", "only src/comm"),
        ("base/a.h", '#include "aliquot/aliquot.h"', "public interface"),
        ("misc/a.h", "", "no place in the order"),
    ],
)
def test_the_folder_check(path, line, objection, tmp_path):
    (tmp_path / path).parent.mkdir()
    (tmp_path / path).write_text(line)
    found = runpy.run_path(str(ROOT / "tools" / "check_folders.py"))["problems"](tmp_path)
    assert [objection in problem for problem in found] == ([True] if objection else [])
