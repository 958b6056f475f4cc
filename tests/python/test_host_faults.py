"""When a host is cut off or dies, the ranks that are left say whom they lost, and end."""

import contextlib
import json
import re

import pytest
from hosts import Network, obstacle
from processes import HERE, Job, on_hosts, placement

TIMEOUT = 4
LOST = r"((?:rank \d+(?:, | and )?)+) (?:(?:has )?stopped responding|died, or the link to it broke)"

# The layout, what happens, to which host, and the options.
CASES = [
    ((2, 2), "cut", 1, {"stage": 3}),
    ((1, 2), "cut", 1, {"pipeline": 3}),
    ((1, 1, 1), "power_cut", 1, {"stage": 2}),
    ((1, 2), "power_cut", 0, {"stage": 3}),
    ((2, 2), "killed", 1, {"stage": 3}),
]


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """All meet their faults here, so that they wait for the timeout together."""
    if reason := obstacle():
        pytest.skip(reason)
    with contextlib.ExitStack() as stack:
        jobs = []
        for layout, fault, host, options in CASES:
            network = stack.enter_context(Network(len(layout)))
            folder = tmp_path_factory.mktemp("job")
            (folder / "hold-2").touch()
            program = [HERE / "host_program.py", folder, json.dumps(options | {"timeout": TIMEOUT})]
            jobs.append(stack.enter_context(Job(sum(layout), program, **on_hosts(network, layout))))
            for rank in range(sum(layout)):
                jobs[-1].await_output(rank, "held")
            if fault != "killed":
                network.hosts[host].cut()
            if fault != "cut":
                network.hosts[host].kill()
            (folder / "hold-2").unlink()
        yield jobs


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_survivors_name_the_lost_ranks(case, jobs):
    layout, fault, lost_host, _ = case
    job, hosts = jobs[CASES.index(case)], placement(layout)
    for rank, host in enumerate(hosts):
        if host == lost_host and fault != "cut":
            continue
        code, output = job.wait(rank, 30), job.output(rank)
        assert code == 1, output
        error = re.search(rf"{LOST}.*\(rank {rank} was waiting for ", output)
        assert error, output
        named = set(map(int, re.findall(r"\d+", error[1])))
        lost = {r for r, theirs in enumerate(hosts) if (theirs == lost_host) != (host == lost_host)}
        # Only rank 0 can ask all the others, and the first closed connection ends the job.
        assert named <= lost if 0 in lost or fault == "killed" else named == lost, output
        # Loosely, for a busy machine: the point is that the timeout bounds the wait.
        assert float(re.search(r"waited (\S+)", output)[1]) < 2 * TIMEOUT
