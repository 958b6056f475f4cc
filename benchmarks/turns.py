"""Step time of engines that take turns in one job, to show differences below the machine's drift.

The engines share a process, and so Aliquot's allocator. docs/performance.md gives the method.
"""

import argparse
import statistics
import time

import engines
import torch
import torch.distributed as dist
from peers import ENGINE, WARM_UP_STEPS


def time_step(step: engines.Step, tokens: torch.Tensor) -> float:
    dist.barrier()
    start = time.perf_counter()
    step(tokens)
    dist.barrier()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "engines", nargs="*", default=["aliquot-3", "aliquot-3-clip"], help=ENGINE.pattern
    )
    parser.add_argument("--workload", choices=["llama", "gpt2"], default="llama")
    parser.add_argument("--steps", type=int, default=40, help="timed steps of each engine")
    arguments = parser.parse_args()
    names = arguments.engines
    if arguments.steps < 1 or not all(map(ENGINE.fullmatch, names)):
        parser.error(f"--steps must be at least 1, and the engines are {ENGINE.pattern}")

    dist.init_process_group("gloo")
    steps = {}
    for name in names:
        torch.manual_seed(0)
        workload = engines.build(arguments.workload)
        steps[name] = engines.make_step(name, workload)
    torch.manual_seed(dist.get_rank())
    tokens = torch.randint(workload.model.config.vocab_size, (1, workload.tokens_per_rank))
    rounds = [
        {name: time_step(steps[name], tokens) for name in (names if index % 2 else names[::-1])}
        for index in range(WARM_UP_STEPS + arguments.steps)
    ][WARM_UP_STEPS:]

    if dist.get_rank() == 0:
        print(f"| {arguments.workload} | s/step | x first |\n|---|---:|---:|")
        for name in names:
            seconds = statistics.median(each[name] for each in rounds)
            ratio = statistics.median(each[name] / each[names[0]] for each in rounds)
            print(f"| {name} | {seconds:.3f} | {ratio:.3f} |")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
