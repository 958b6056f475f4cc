"""Real launchers start a job on several hosts, and start it again when one fails.

No test names an interface, and a host's own name resolves to loopback, as on a new Debian.
"""

import json
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from host_program import unbroken
from processes import HERE, Job, base_environment, on_hosts

DEBIAN = "127.0.1.1"


def program(folder, **options):
    return [HERE / "host_program.py", folder, json.dumps(options)]


def assert_unbroken(folder):
    torch.testing.assert_close(torch.load(folder / "weights.pt"), unbroken(), atol=1e-5, rtol=1e-5)


def torchrun(hosts, folder, flags, elastic=False, **options):
    """An agent on each host, as the ranks of a `Job`."""
    (folder / "torchrun.py").write_text("from torch.distributed.run import main\nmain()\n")
    common = "--max-restarts 3 --rdzv-backend c10d --rdzv-endpoint host0:29400 --rdzv-id job"
    arguments = [folder / "torchrun.py", *f"{common} {flags}".split(), *program(folder, **options)]
    variables = {"GLOO_SOCKET_IFNAME": None}
    if elastic:  # Or torchrun's own agents cannot take in a new one.
        variables["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    return Job(len(hosts), arguments, hosts=hosts, variables=lambda *_: variables)


@pytest.mark.slow
def test_torchrun_goes_on_when_a_cut_link_is_mended(make_network, tmp_path):
    hosts = make_network(2, DEBIAN).hosts
    (tmp_path / "hold-5").touch()
    with torchrun(hosts, tmp_path, "--nnodes 2", stage=3, timeout=4) as agents:
        for node in range(2):
            agents.await_output(node, "held at step 5")
        hosts[1].cut()
        (tmp_path / "hold-5").unlink()
        agents.await_output(0, "rank 1 stopped responding")
        agents.await_output(1, "rank 0 has stopped responding")
        hosts[1].mend()
        agents.succeed()
        assert "2 ranks begin after step 3" in agents.output(1)
    assert_unbroken(tmp_path)


def test_torchrun_goes_on_without_a_dead_host_and_then_with_a_new_one(make_network, tmp_path):
    hosts = make_network(3, DEBIAN).hosts
    for step in (5, 8):
        (tmp_path / f"hold-{step}").touch()
    flags = "--nnodes 1:2 --rdzv-conf last_call_timeout=1,keep_alive_interval=1"
    with torchrun(hosts[:2], tmp_path, flags, elastic=True, stage=3, timeout=20) as agents:
        for node in range(2):
            agents.await_output(node, "2 ranks held at step 5")
        hosts[1].kill()
        (tmp_path / "hold-5").unlink()
        agents.await_output(0, "1 ranks held at step 8")
        assert "rank 1 died" in agents.output(0)
        assert "1 ranks begin after step 3" in agents.output(0)
        # The first agent has counted one restart, and this one none.
        with torchrun(hosts[2:], tmp_path, flags, elastic=True, stage=3, timeout=20) as newcomer:
            newcomer.await_output(0, "2 ranks begin after step 6")
            (tmp_path / "hold-8").unlink()
            newcomer.succeed()
        assert agents.wait(0) == 0, agents.output(0)
    assert_unbroken(tmp_path)


@pytest.mark.skipif(not shutil.which("ompi_info"), reason="it needs Open MPI's mpirun")
def test_mpirun(make_network, tmp_path):
    first, second = make_network(2, DEBIAN).hosts
    # It stands in for ssh, whose first argument is the host.
    shell = tmp_path / "remote"
    shell.write_text(f'#!/bin/sh\nshift\nexec {shlex.join(second.enter)} sh -c "$*"\n')
    shell.chmod(0o755)
    environment = base_environment() | {"TMPDIR": str(tmp_path)}
    del environment["GLOO_SOCKET_IFNAME"]
    mpirun = ["mpirun", "--allow-run-as-root", "--bind-to", "none", "--mca", "plm_rsh_agent", shell]
    mpirun += ["--host", "host0:1,host1:2", "-x", "MASTER_ADDR=host0", sys.executable]
    command = list(map(str, [*first.enter, *mpirun, *program(tmp_path, stage=3)]))
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=180)
    assert result.returncode == 0, result.stdout + result.stderr
    assert [result.stdout.count(f"3 ranks finished on host{i}") for i in (0, 1)] == [1, 2]
    assert_unbroken(tmp_path)


def test_slurms_variables_are_enough(make_network, tmp_path):
    def variables(rank, size):
        step = {"NUM_TASKS": str(size), "TASKS_PER_NODE": "2,1", "NODELIST": "host[0-1]"}
        names = {f"SLURM_STEP_{name}": value for name, value in step.items()}
        return names | {"SLURM_PROCID": str(rank), "GLOO_SOCKET_IFNAME": None}

    placing = on_hosts(make_network(2, DEBIAN), (2, 1)) | {"variables": variables}
    with Job(3, program(tmp_path, stage=2), **placing) as job:
        job.succeed()
    assert_unbroken(tmp_path)


# As with a group that has only NCCL, the program's own never connects through Gloo.
OWN_GROUP = """
import os, sys, torch, torch.distributed as dist, aliquot
import torch.testing._internal.distributed.fake_pg
rank = int(os.environ["RANK"])
if sys.argv[1] == "tcp":
    store = dist.TCPStore(os.environ.pop("MASTER_ADDR"), 29500, 2, rank == 0)
else:
    del os.environ["MASTER_ADDR"]
    store = dist.FileStore(sys.argv[1], 2)
dist.init_process_group("fake", store=store, rank=rank, world_size=2)
model, _ = aliquot.prepare(torch.nn.Linear(9, 9), timeout=30)
aliquot.full_state_dict(model)
"""


def test_the_interface_is_found_for_a_programs_own_group_or_asked_for(make_network, tmp_path):
    (tmp_path / "program.py").write_text(OWN_GROUP)
    network = make_network(2, DEBIAN)
    network.hosts[1].run("hostname unlisted")
    with Job(2, [tmp_path / "program.py", "tcp"], **on_hosts(network, (1, 1))) as job:
        job.succeed()
    with Job(2, [tmp_path / "program.py", tmp_path / "store"], **on_hosts(network, (1, 1))) as job:
        for rank in range(2):
            assert job.wait(rank) == 1
            assert "set GLOO_SOCKET_IFNAME" in job.output(rank)
