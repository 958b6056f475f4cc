"""The examples and the C++ interface, built and started as the docs say."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from processes import ROOT, Job, base_environment

import aliquot

FINETUNE = ROOT / "examples" / "finetune.py"


def run(*command):
    result = subprocess.run(
        list(map(str, command)), env=base_environment(), capture_output=True, text=True, timeout=600
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def torchrun(ranks, *arguments):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    return run(*launcher, "--nproc-per-node", ranks, *arguments)


def forked(ranks, *arguments):
    """Rank 0's output. Far quicker to start than `torchrun`."""
    with Job(ranks, arguments) as job:
        job.succeed()
        return job.output(0)


def test_the_version_says_what_was_built():
    output = run(sys.executable, "-m", aliquot.__name__, "--version")
    assert f"built against: torch {torch.__version__.partition('+')[0]}" in output
    library = re.search(r"/\S*/libaliquot\.so", Path("/proc/self/maps").read_text())[0]
    assert ("CUDA kernels: built" in output) == (b".nv_fatbin" in Path(library).read_bytes())


@pytest.mark.cmake("examples/cpp")
def test_the_cpp_example_learns_with_no_python_in_the_process(built):
    output = torchrun(2, "--no-python", built / "train")
    assert (
        float(re.search(r"accuracy (\S+) on 2 ranks, transport: shared memory", output)[1]) > 0.95
    )
    assert "on 1 ranks" in run(built / "train")
    libraries = [line.split()[0] for line in run("ldd", built / "train").splitlines()]
    assert "libaliquot.so" in libraries
    assert not [name for name in libraries if "python" in name]


@pytest.mark.cmake("tests/interface")
def test_the_cpp_interface_matches_plain_libtorch(built, tmp_path, monkeypatch):
    monkeypatch.setenv("SCRATCH", str(tmp_path))
    assert torchrun(3, "--no-python", built / "interface_test").count("[  PASSED  ]") == 3


@pytest.mark.cmake("tests/interface")
@pytest.mark.cmake("tests/device")
def test_the_cpp_interface_trains_on_several_accelerators(builds, monkeypatch):
    monkeypatch.setenv("SIMULATOR", str(builds["tests/device"].finish() / "liblate.so"))
    program = builds["tests/interface"].finish() / "interface_test"
    output = torchrun(2, "--no-python", program, "--gtest_filter=Accelerators.*")
    assert output.count("[  PASSED  ] 1 test") == 2


@pytest.mark.parametrize("launch", [forked, pytest.param(torchrun, marks=pytest.mark.slow)])
def test_finetune_from_scratch_saves_and_resumes(launch, tmp_path):
    arguments = [
        FINETUNE,
        "--from-scratch",
        "--steps",
        30,
        "--length",
        32,
        "--checkpoints",
        tmp_path,
    ]
    output = launch(2, *arguments)
    losses = [float(loss) for loss in re.findall(r"held-out loss (\S+)", output)]
    assert losses[-1] < 0.7 * losses[0]
    for expected in ("tokens/s", "plain data parallelism", "Sample:"):
        assert expected in output

    shutil.rmtree(tmp_path / "save-000002")
    again = forked(2, *arguments)
    assert f"resumed from {tmp_path}\nstep   20/30" in again
    assert re.findall(r"held-out loss (\S+)", again)[-1] == f"{losses[-1]:.3f}"
    assert again.split("Sample:")[1] == output.split("Sample:")[1]


def test_finetune_names_the_smallest_budget(tmp_path):
    arguments = [FINETUNE, "--from-scratch", "--steps", 1, "--batch", 1, "--sequence", 64]
    with Job(1, [*arguments, "--offload-dir", tmp_path, "--memory", "8MiB"]) as job:
        assert job.wait(0) == 1 and "Traceback" not in job.output(0)
        assert "the smallest that would do is" in job.output(0)


GENERATE = """
import sys, transformers
model = transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1])
original = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
text = "The expression list is evaluated once; it should yield an iterable object."
ids = tokenizer(text, return_tensors="pt").input_ids
assert model(ids, labels=ids).loss < original(ids, labels=ids).loss
assert model.generate(ids, min_new_tokens=9, max_new_tokens=9).shape[1] == ids.shape[1] + 9
assert "aliquot" not in sys.modules
"""


@pytest.mark.download
def test_distilgpt2_on_three_ranks_then_two_then_plain_transformers(tmp_path):
    arguments = [FINETUNE, "--length", 32, "--batch", 1, "--checkpoints", tmp_path, "--steps"]
    first, second = (
        re.findall(r"held-out loss (\S+)", torchrun(ranks, *arguments, steps))
        for ranks, steps in [(3, 4), (2, 8)]
    )
    assert float(second[-1]) < float(second[0]) == float(first[-1]) < float(first[0])
    run(sys.executable, "-m", "aliquot", "merge", tmp_path, tmp_path / "merged")
    run(sys.executable, "-c", GENERATE, tmp_path / "merged")


@pytest.fixture(scope="module")
def read_text():
    return runpy.run_path(str(FINETUNE))["read_text"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_finetune_reads_text_as_people_save_it(encoding, line_end, read_text, tmp_path):
    (tmp_path / "text").write_bytes(f"café{line_end}“quoted”".encode(encoding))
    assert read_text(tmp_path / "text") == "café\n“quoted”"


def test_finetune_refuses_what_is_not_text(read_text, tmp_path):
    (tmp_path / "binary").write_bytes(bytes(range(256)))
    (tmp_path / "legacy").write_bytes("café".encode("cp1252"))
    cases = {"binary": "is not a text file", "legacy": "save it as UTF-8", "missing": "cannot read"}
    for name, message in cases.items():
        with pytest.raises(SystemExit, match=message):
            read_text(tmp_path / name)
