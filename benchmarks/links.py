"""Step time on a slow link: two hosts of one rank and one thread, with Aliquot beside its peers.

The hosts are network namespaces, so it needs root. Unless a rate is given, the link is slowed until
the bytes of stage 3 take as long as forward and backward alone.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any

import hosts

WARM_UP_STEPS = 2
ENGINE = re.compile(r"fsdp2|deepspeed-[0-3]|aliquot-[0-3](-copy|-hybrid|-overlap)?(-compress)?")
DEFAULT_ENGINES = [
    "fsdp2",
    "deepspeed-3",
    "aliquot-2",
    "aliquot-2-overlap",
    "aliquot-3",
    "aliquot-3-copy",
    "aliquot-3-hybrid",
    "aliquot-3-compress",
]


def seconds_of(step: Callable[[], object]) -> float:
    import torch.distributed as dist

    start = time.perf_counter()
    step()
    dist.barrier()
    return time.perf_counter() - start


def time_steps(
    step: Callable[[], object], steps: int, bare: Callable[[], object] = lambda: None
) -> dict[str, float]:
    """The median times of a step and of `bare`, and the bytes that the hosts send in a step.

    The two take turns, so that they meet the same noise. A timed step follows another, and so pays
    for what that has left in flight.
    """
    import torch
    import torch.distributed as dist

    for each in [*[step] * WARM_UP_STEPS, bare]:
        seconds_of(each)
    before = hosts.sent_bytes()
    times = [[seconds_of(each) for each in (step, step, bare)][1:] for _ in range(steps)]
    sent = [torch.zeros((), dtype=torch.int64) for _ in range(2)]
    dist.all_gather(sent, torch.tensor(hosts.sent_bytes() - before))
    return {
        "seconds": statistics.median(seconds for seconds, _ in times),
        "compute": statistics.median(seconds for _, seconds in times),
        "most": max(map(int, sent)) / (2 * steps),
        "both": sum(map(int, sent)) / (2 * steps),
    }


def run_rank(engine: str, arguments: argparse.Namespace) -> dict[str, float]:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    if engine == "link":
        # Both ways at once, as in training, and for about half a second.
        sent, received = torch.zeros(2, int(arguments.rate * 1e6 / 8 / 2), dtype=torch.uint8)

        def exchange() -> None:
            peer = 1 - dist.get_rank()
            for work in [dist.irecv(received, peer), dist.isend(sent, peer)]:
                assert work is not None
                work.wait()

        return time_steps(exchange, 3)

    import engines

    torch.manual_seed(0)
    workload = engines.build(arguments.workload)
    parameters = workload.model.num_parameters()
    step = engines.make_step(engine, workload)
    torch.manual_seed(dist.get_rank())
    length = arguments.tokens or workload.tokens_per_rank
    tokens = torch.randint(workload.model.config.vocab_size, (1, length))
    sizes = {"parameters": parameters, "weight_bytes": parameters * workload.dtype.itemsize}
    if engine == "bare":
        return time_steps(lambda: step(tokens), arguments.steps) | sizes
    bare = engines.make_step("bare", engines.build(arguments.workload))
    return time_steps(lambda: step(tokens), arguments.steps, lambda: bare(tokens))


def measure(network: hosts.Network, engine: str, *flags: str) -> Any:
    """What `run_rank` gives on rank 0."""
    common = os.environ | {
        "WORLD_SIZE": "2",
        "LOCAL_RANK": "0",
        "LOCAL_WORLD_SIZE": "1",
        "MASTER_ADDR": network.hosts[0].address,
        "MASTER_PORT": "29500",
        "GLOO_SOCKET_IFNAME": hosts.INTERFACE,
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, __file__, *sys.argv[1:], *flags, "--as-rank", engine]
    with tempfile.TemporaryFile("a+") as log:
        ranks = [
            subprocess.Popen(
                [*host.enter, *command], env=common | {"RANK": str(rank)}, stdout=log, stderr=log
            )
            for rank, host in enumerate(network.hosts)
        ]
        while None in (codes := [rank.poll() for rank in ranks]) and not any(codes):
            time.sleep(0.2)
        log.seek(0)
        output = log.read()
    if any(codes):
        sys.exit(f"{engine} failed:\n{output[-3000:]}")
    return json.loads(re.findall(r"result (\{.*\})", output)[0])


def compare(network: hosts.Network, arguments: argparse.Namespace) -> None:
    bare = measure(network, "bare")
    compute, parameters = bare["seconds"], bare["parameters"]
    # Each host sends its half of the weights twice, and the other's half of the gradients.
    rate = arguments.rate or 1.5 * bare["weight_bytes"] / compute * 8 / 1e6
    for host in network.hosts:
        host.limit(rate * 1e6 / 8)
    link = measure(network, "link", "--rate", str(rate))
    throughput = link["most"] / link["seconds"]
    print(f"{parameters / 1e6:.0f}M parameters; forward and backward alone take {compute:.2f} s.")
    print(
        f"The link is set to {rate:.0f} Mbit/s, and carries {throughput * 8 / 1e6:.0f} each way.\n"
    )
    print(f"| {arguments.workload:24} | s/step |  link | transfer | compute | x longer |")
    print(
        "|--------------------------|-------:|------:|---------:|--------:|---------:|", flush=True
    )
    for engine in arguments.engines:
        result = measure(network, engine)
        seconds, compute = result["seconds"], result["compute"]
        transfer = result["most"] / throughput
        print(
            f"| {engine:24} | {seconds:6.2f} | {result['both'] / parameters:5.1f} "
            f"| {transfer:8.2f} | {compute:7.2f} | {seconds / max(compute, transfer):8.2f} |",
            flush=True,
        )
    print(
        "\nLink is in bytes a parameter and step, both ways. Transfer and compute are the seconds"
        "\nthat each takes alone. The last column is a step against the longer of the two."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", default=DEFAULT_ENGINES, help=ENGINE.pattern)
    parser.add_argument(
        "--workload", choices=["small-llama", "llama", "gpt2"], default="small-llama"
    )
    parser.add_argument("--rate", type=float, help="of the link, in Mbit/s each way")
    parser.add_argument("--tokens", type=int, help="on each rank; by default the workload's")
    parser.add_argument("--steps", type=int, default=3, help="timed steps")
    parser.add_argument("--as-rank", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    for engine in arguments.engines:
        if not ENGINE.fullmatch(engine):
            parser.error(f"{engine!r} is not an engine; they are {ENGINE.pattern}")
    if any(
        each is not None and each < 1
        for each in (arguments.steps, arguments.tokens, arguments.rate)
    ):
        parser.error("--steps, --tokens and --rate must be at least 1")
    if arguments.as_rank:
        import torch.distributed as dist

        result = run_rank(arguments.as_rank, arguments)
        if dist.get_rank() == 0:
            print("result", json.dumps(result), flush=True)
        dist.destroy_process_group()
    elif reason := hosts.obstacle():
        sys.exit(reason)
    else:
        with hosts.Network(2) as network:
            compare(network, arguments)


if __name__ == "__main__":
    main()
