"""Step time, peak memory and network traffic of Aliquot beside its peers, on this machine.

Run it on an otherwise idle machine: shared memory and loopback traffic are read system-wide.
docs/performance.md gives the method.
"""

from __future__ import annotations

import argparse
import os
import re
import socket
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from multiprocessing import get_context
from multiprocessing.queues import SimpleQueue
from multiprocessing.synchronize import Barrier
from pathlib import Path

WARM_UP_STEPS = 2
ENGINE = re.compile(
    r"(bare|ddp|fsdp2|deepspeed-[0-3]|aliquot-[0-3](-c10d)?(-8bit)?(-early|-clip)?)(-compiled)?"
)
DEFAULT_ENGINES = ["bare", "fsdp2", "deepspeed-3", "aliquot-3", "aliquot-3-c10d"]


@dataclass
class Result:
    parameters: int
    seconds: float
    network_bytes: float
    loss: float
    gpu_bytes: int


def kibibyte_fields(path: str, *names: str) -> int:
    try:
        text = Path(path).read_text()
    except OSError:  # The rank has ended.
        return 0
    return 1024 * sum(map(int, re.findall(rf"^(?:{'|'.join(names)}):\s*(\d+)", text, re.MULTILINE)))


def job_memory(pids: list[int | None]) -> int:
    private = sum(kibibyte_fields(f"/proc/{pid}/status", "RssAnon", "RssFile") for pid in pids)
    return private + kibibyte_fields("/proc/meminfo", "Shmem")


def loopback_traffic() -> int:
    return int(re.findall(r"lo:\s*(\d+)", Path("/proc/net/dev").read_text())[0])


def run_rank(
    rank: int,
    engine: str,
    arguments: argparse.Namespace,
    log: str,
    gate: Barrier,
    results: SimpleQueue[Result],
) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    with open(log, "a") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    import engines
    import torch
    import torch.distributed as dist

    engines.import_library(engine)
    on_gpu = arguments.device == "cuda"
    if on_gpu:
        torch.cuda.set_device(rank)
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo")
    _widening = engines.widen_products() if arguments.same_products else None
    gate.wait()  # The parent reads the baseline between these two.
    gate.wait()

    torch.manual_seed(0)
    with torch.device(arguments.device):
        workload = engines.build(arguments.workload)
    parameters = workload.model.num_parameters()
    step = engines.make_step(engine, workload)
    torch.manual_seed(rank)
    tokens = torch.randint(workload.model.config.vocab_size, (1, workload.tokens_per_rank))
    tokens = tokens.to(arguments.device)
    marks = []
    for _ in range(WARM_UP_STEPS + arguments.steps):
        loss = step(tokens).item()
        dist.all_reduce(torch.zeros(1))  # A barrier that stays off the GPUs.
        marks.append((time.perf_counter(), loopback_traffic()))
    times, traffic = zip(*marks[WARM_UP_STEPS - 1 :], strict=True)
    seconds = statistics.median(times[i + 1] - times[i] for i in range(arguments.steps))
    network_bytes = (traffic[-1] - traffic[0]) / arguments.steps
    gpu_bytes = torch.tensor(torch.cuda.max_memory_allocated() if on_gpu else 0)
    dist.all_reduce(gpu_bytes)
    if rank == 0:
        results.put(Result(parameters, seconds, network_bytes, loss, int(gpu_bytes)))
    dist.destroy_process_group()


def measure(engine: str, arguments: argparse.Namespace) -> tuple[Result, int]:
    """Gives rank 0's result, and the job's peak: of its GPUs, or above what its imports took."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        os.environ["MASTER_PORT"] = str(probe.getsockname()[1])
    context = get_context("spawn")
    gate = context.Barrier(arguments.ranks + 1)
    results: SimpleQueue[Result] = context.SimpleQueue()
    with tempfile.NamedTemporaryFile("r") as log:
        ranks = [
            context.Process(
                target=run_rank,
                args=(rank, engine, arguments, log.name, gate, results),
                daemon=True,
            )
            for rank in range(arguments.ranks)
        ]
        for process in ranks:
            process.start()
        baseline, peak = None, 0
        while None in (codes := [process.exitcode for process in ranks]) and not any(codes):
            memory = job_memory([process.pid for process in ranks])
            if baseline is not None:
                peak = max(peak, memory - baseline)
            elif gate.n_waiting == len(ranks):
                gate.wait()
                baseline = job_memory([process.pid for process in ranks])
                gate.wait()
            time.sleep(0.02)
        if any(codes):
            sys.exit(f"{engine} failed:\n{log.read()[-3000:]}")
    result = results.get()
    return result, result.gpu_bytes or peak


def count_gpus() -> int:
    import torch

    return torch.cuda.device_count() or sys.exit("torch finds no GPU")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engines", nargs="*", default=DEFAULT_ENGINES, help=ENGINE.pattern)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--workload", choices=["llama", "gpt2", "large-llama"])
    parser.add_argument("--ranks", type=int, help="by default 2 on a CPU, or one for each GPU")
    parser.add_argument("--steps", type=int, default=5, help="timed steps")
    parser.add_argument(
        "--same-products",
        action="store_true",
        help="on a CPU without bf16 instructions, give the other engines Aliquot's matmuls",
    )
    arguments = parser.parse_args()
    on_gpus = arguments.device == "cuda"
    arguments.workload = arguments.workload or ("large-llama" if on_gpus else "llama")
    if arguments.ranks is None:
        arguments.ranks = count_gpus() if on_gpus else 2
    for engine in arguments.engines:
        if not ENGINE.fullmatch(engine):
            parser.error(f"{engine!r} is not an engine; they are {ENGINE.pattern}")
    if min(arguments.ranks, arguments.steps) < 1:
        parser.error("--ranks and --steps must be at least 1")
    size = str(arguments.ranks)
    os.environ.update(WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, MASTER_ADDR="127.0.0.1")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    if not on_gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""

    print(f"| {arguments.workload:15} | s/step | x first | memory | network | last loss |")
    print("|-----------------|-------:|--------:|-------:|--------:|----------:|")
    first = None
    for engine in arguments.engines:
        result, peak = measure(engine, arguments)
        first = first or result.seconds
        print(
            f"| {engine:15} | {result.seconds:6.3f} | {result.seconds / first:7.2f} "
            f"| {peak / result.parameters:6.1f} | {result.network_bytes / result.parameters:7.1f} "
            f"| {result.loss:9.3f} |",
            flush=True,
        )
    print("\nMemory (the whole job's peak) and network (a step) are in bytes a parameter.")


if __name__ == "__main__":
    main()
