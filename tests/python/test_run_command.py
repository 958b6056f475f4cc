"""`aliquot run`, whose other hosts are played by an `ssh` that stays on this one."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest
from processes import base_environment, free_port
from saved import command

from aliquot._cli import _hostfile

SCRIPT = """
import json, os, sys
name = f"rank{os.environ['RANK']}"
# A rank may be ended at any moment, once another has failed.
with open(name, "w") as file:
    json.dump({"arguments": sys.argv[1:], **os.environ}, file)
os.rename(name, f"{name}.json")
sys.exit(7 if "fail" in sys.argv and os.environ["RANK"] == "1" else 0)
"""
SSH = """#!/bin/sh
while [ $# -gt 2 ]; do shift; done
cd / && exec env -u MINE HOST_NAME="$1" sh -c "$2"
"""
TEXT = ["--num_gpus", "a b;$(touch ran)", "$$ ${local_rank}", "--", "'\"", ""]


@pytest.fixture
def launch(tmp_path):
    (tmp_path / "my_job.py").write_text(SCRIPT)
    (tmp_path / "ssh").write_text(SSH)
    (tmp_path / "ssh").chmod(0o755)
    (tmp_path / ".deepspeed_env").write_text("# A comment\nMINE=a $SECOND\n")
    env = base_environment() | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    env["SECOND"] = "b"
    del env["OMP_NUM_THREADS"]

    def run(*flags):
        words = [sys.executable, "-m", "aliquot", "run", *map(str, flags)]
        done = subprocess.run(
            words, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=200
        )
        return done, [json.loads(path.read_text()) for path in sorted(tmp_path.glob("rank*.json"))]

    return run


def test_ranks_get_their_arguments_as_text_and_a_share_of_the_cores(launch):
    done, ranks = launch("--num_gpus", 2, "my_job.py", *TEXT)
    assert done.returncode == 0, done.stderr
    assert [rank["arguments"] for rank in ranks] == [[f"--local_rank={i}", *TEXT] for i in (0, 1)]
    threads = str(max(1, len(os.sched_getaffinity(0)) // 2))
    assert {(rank["OMP_NUM_THREADS"], rank["MINE"]) for rank in ranks} == {(threads, "a b")}


def test_a_ranks_exit_code_is_the_commands(launch):
    port = free_port()
    flags = ["--include=localhost:0,3", "--master_port", port, "--no_local_rank", "--module"]
    done, ranks = launch(*flags, "my_job", "fail")
    assert done.returncode == 7
    assert "rank 1 exited with 7" in done.stderr
    assert (ranks[-1]["arguments"], ranks[-1]["MASTER_PORT"]) == (["fail"], str(port))


def test_hosts_are_started_over_ssh(launch, tmp_path):
    (tmp_path / "hosts").write_text("a slots=1\nb slots=4\nc slots=3\n")
    where = ["--master_addr=127.0.0.1", f"--master_port={free_port()}"]
    done, ranks = launch("--hostfile=hosts", "--exclude=b@c:1", *where, "my_job.py", *TEXT)
    assert done.returncode == 0, done.stderr
    places = [(rank["HOST_NAME"], rank["LOCAL_RANK"], rank["WORLD_SIZE"]) for rank in ranks]
    assert places == [("a", "0", "3"), ("c", "0", "3"), ("c", "1", "3")]
    assert (ranks[2]["arguments"], ranks[2]["MINE"]) == (["--local_rank=1", *TEXT], "a b")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_hostfile_as_people_save_it(encoding, tmp_path):
    (tmp_path / "hosts").write_text("# Ours\r\n\r\n a\tslots=2 # new\r\nme@b.c slots=1", encoding)
    assert _hostfile.read(str(tmp_path / "hosts")) == {"a": [0, 1], "me@b.c": [0]}


@pytest.mark.parametrize(
    ("hosts", "flags", "words"),
    [
        ("a slots=1\na slots=2", [], "line 2: a is there twice"),
        ("a 2", [], "line 1"),
        ("-oOption=x slots=2", [], "line 1"),
        ("a slots=0", [], "line 1"),
        ("a slots=1 6", [], "line 1"),
        ("a slots=2 b slots=2", [], "line 1"),
        pytest.param(
            "".join(f"h{i} slots=4096\n" for i in range(58_000)), [], "line 33: past", id="many"
        ),
        ("a slots=16", ["--include=a:1 2"], "must be like"),
        ("# none", [], "names no host"),
        ("a slots=2", ["--include=b"], "names b"),
        ("a slots=2", ["--include=a:2"], "so no 2"),
        ("a slots=2", ["--include=a", "--exclude=a"], "not both"),
        ("a slots=2", ["--exclude=a"], "leaves no slot"),
        ("a slots=2", ["--num_gpus=3"], "has 2 slots"),
        ("a slots=2", ["--num_nodes=2"], "has 1"),
        ("a slots=2\nb slots=2", ["--no_ssh"], "needs --node_rank"),
        ("a slots=2", ["--launcher=slurm"], "srun"),
        ("a slots=2", [], "there is no script"),
    ],
)
def test_what_cannot_be_launched_is_refused(hosts, flags, words, tmp_path):
    (tmp_path / "hosts").write_text(hosts)
    code, _, err = command("run", "--hostfile", tmp_path / "hosts", *flags, tmp_path / "none.py")
    assert code == 1
    assert words in err


def test_a_flag_may_need_an_option_that_the_script_gives(tmp_path):
    with mock.patch.dict(os.environ):
        code, _, err = command("run", "--overlap_param_gather", tmp_path / "none.py")
    assert code == 1 and "there is no script" in err


ZERO_3 = """# As accelerate config writes it
compute_environment: LOCAL_MACHINE
deepspeed_config:
  gradient_accumulation_steps: 2
  offload_optimizer_device: none
  zero3_init_flag: true
  zero_stage: 3
distributed_type: DEEPSPEED
downcast_bf16: 'no'
mixed_precision: no
num_machines: 1
num_processes: 2
tpu_env: []
"""
TRAINING = """
import importlib.metadata, torch, deepspeed
from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from deepspeed.moe.layer import MoE

assert importlib.metadata.version("deepspeed") == deepspeed.__version__
config = {"train_batch_size": 2, "optimizer": {"type": "SGD", "params": {"lr": 0.1}}}
engine, *_ = deepspeed.initialize(model=torch.nn.Linear(2, 1), config=config)
assert (engine.zero_optimization_stage(), engine.bfloat16_enabled()) == (2, True)
"""


def test_aliquot_stands_in_with_accelerates_file_and_its_own_options(launch, tmp_path):
    (tmp_path / "zero3.yaml").write_text(ZERO_3)
    (tmp_path / "train.py").write_text(TRAINING + SCRIPT)
    flags = ["--config_file", "zero3.yaml", "--stage", 2, "--precision=bf16", "--save_pid"]
    done, ranks = launch(*flags, "--enable_each_rank_log", "logs", "train.py")
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("Aliquot stands in for DeepSpeed") == 1
    assert [rank["arguments"] for rank in ranks] == [[], []]
    wanted = {"USE_DEEPSPEED": "true", "DEEPSPEED_ZERO_STAGE": "3", "MIXED_PRECISION": "no"}
    assert {name: ranks[1][f"ACCELERATE_{name}"] for name in wanted} == wanted
    assert len(list((tmp_path / "logs").rglob("stderr.log"))) == 2


@pytest.mark.parametrize(
    ("text", "flags", "words"),
    [
        (ZERO_3.replace("zero_stage", "zero_stag"), [], "the nearest is 'zero_stage'"),
        (ZERO_3.replace("num_machines: 1", "num_machines: 3"), [], "does not divide 2"),
        (ZERO_3.replace("precision: no", "precision: fp8"), [], "bf16 or fp16"),
        (ZERO_3.replace("DEEPSPEED", "XLA"), [], "make it DEEPSPEED"),
        ('{"zero_optimization": {"stage": 3}}', [], "it is a DeepSpeed config"),
        (ZERO_3.replace("flag: true", "flag: ture"), [], "one of true, false"),
        ("a: [", [], "not YAML"),
        ("", [], "it is empty"),
        (ZERO_3, ["--memory", "lots"], "memory="),
        (ZERO_3, ["--autotuning", "run"], "aliquot plan"),
    ],
)
def test_a_bad_file_or_option_is_refused(text, flags, words, tmp_path):
    (tmp_path / "a.yaml").write_text(text)
    code, _, err = command("run", "--config_file", tmp_path / "a.yaml", *flags, "none.py")
    assert code == 1
    assert words in err
