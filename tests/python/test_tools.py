import itertools
import runpy

import pairwise
import pytest
from processes import ROOT


@pytest.mark.parametrize(
    ("path", "line", "objection"),
    [
        ("shard/a.h", '#include "comm/transport.h"', None),
        ("comm/a.h", '#include "shard/shard_store.h"', "may include only"),
        ("solver/a.h", "#include <ATen/core/Tensor.h>", "without torch"),
        ("graph/a.h", "#include <torch/csrc/distributed/c10d/Work.hpp>", "only src/comm"),
        ("base/a.h", '#include "aliquot/aliquot.h"', "public interface"),
        ("params/a.h", "x.unsafeGetTensorImpl()", "src/internals"),
        ("internals/a.h", "x.unsafeGetTensorImpl()", None),
        ("misc/a.h", "", "no place in the order"),
    ],
)
def test_the_folder_check(path, line, objection, tmp_path):
    (tmp_path / path).parent.mkdir()
    (tmp_path / path).write_text(line)
    found = runpy.run_path(str(ROOT / "tools" / "check_folders.py"))["problems"](tmp_path)
    assert [objection in problem for problem in found] == ([True] if objection else [])


def test_clang_tidy_runs_again_when_a_header_or_a_setting_changes(tmp_path):
    fingerprint = runpy.run_path(str(ROOT / "tools" / "tidy.py"))["fingerprint"]
    files = {"a.cpp": '#include "b.h"', "b.h": '#include "c.h"', "c.h": "", "unused.h": ""}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    first = fingerprint(tmp_path / "a.cpp", "")
    (tmp_path / "unused.h").write_text("int x;")
    assert fingerprint(tmp_path / "a.cpp", "") == first != fingerprint(tmp_path / "a.cpp", "more")
    (tmp_path / "c.h").write_text("int x;")
    assert fingerprint(tmp_path / "a.cpp", "") != first


def test_pairwise_cases_cover_their_pairs_and_are_few():
    names = ("model", "job_size", "stage", "transport")
    grid = itertools.product("abcde", (1, 2, 3), range(4), ("auto", "c10d"))
    cases = {str(values): dict(zip(names, values, strict=True)) for values in grid}
    drawn = [cases[name] for name in pairwise.draw(cases)]
    assert len(drawn) < len(cases) / 4

    def pairs(some):
        several = [case for case in some if case["job_size"] == 2]
        layouts = [[(name, case[name]) for name in names[1:]] for case in several]
        return {pair for layout in layouts for pair in itertools.combinations(layout, 2)} | {
            (case["model"], case["stage"] == 3) for case in several
        }

    assert pairs(drawn) == pairs(cases.values())
    assert {case["model"] for case in drawn if case["job_size"] == 1} == set("abcde")
    assert sum(case["job_size"] == 3 for case in drawn) == 1
