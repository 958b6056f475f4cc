"""What coordinating costs as ranks are added, beside FSDP2. Start it with torchrun.

Each rank counts as a host, and the model has many layers and little arithmetic. There may be more
ranks than cores, so this measures processor time, and not the clock's.
"""

from __future__ import annotations

import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import aliquot

WIDTH, LAYERS, WARM_UP_STEPS, STEPS = 384, 16, 2, 5


def processor_seconds(engine: str) -> torch.Tensor:
    """Of a step, by rank."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS)))
    if engine == "fsdp2":
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        for module in (*model, model):
            fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if engine == "aliquot":
        aliquot.prepare(model, optimizer, stage=3)

    def train(steps: int) -> float:
        start = time.process_time()
        for _ in range(steps):
            model(torch.randn(2, WIDTH)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        dist.barrier()
        return (time.process_time() - start) / steps

    train(WARM_UP_STEPS)
    seconds = torch.zeros(dist.get_world_size())
    seconds[dist.get_rank()] = train(STEPS)
    dist.all_reduce(seconds)
    return seconds


def main() -> None:
    os.environ["ALIQUOT_HOST"] = f"host{os.environ['RANK']}"
    dist.init_process_group("gloo")
    lines = ["| | ms a rank and step | rank 0 over the median |", "|---|---:|---:|"]
    for engine in ("fsdp2", "aliquot"):
        seconds = processor_seconds(engine)
        lines.append(
            f"| {engine} | {1e3 * seconds.mean():.0f} | {seconds[0] / seconds.median():.2f} |"
        )
    if dist.get_rank() == 0:
        print("\n".join(lines))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
