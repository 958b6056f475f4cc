"""What each option that saves traffic or memory costs in held-out loss, beside the exact run.

Each rank calls itself a host. All train a small byte-level GPT-2 on Python's own documentation.
"""

from __future__ import annotations

import argparse
import os
import statistics
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import nn

import aliquot

LENGTH, ROWS, HELD_OUT_ROWS = 64, 8, 512
SETTINGS: list[dict[str, Any]] = [
    {},
    {"compress": "weights"},
    {"compress": "gradients"},
    {"compress": "both"},
    {"average_every": 4},
    {"average_every": 16},
    {"staleness": 1},
    {"staleness": 4},
    {"moments": "8bit"},
    {"max_grad_norm": None},
    {"max_grad_norm": None, "update_in_backward": True},
]


def loss_fn(model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    loss: torch.Tensor = model(tokens, labels=tokens).loss
    return loss


def train(options: dict[str, Any], seed: int, steps: int) -> tuple[float, float]:
    """The held-out loss, and the bytes between hosts for a parameter and step."""
    text = torch.tensor(list("".join(topics.values()).encode()))
    rows = text[: len(text) // LENGTH * LENGTH].view(-1, LENGTH)
    rows = rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))]
    held_out, rows = rows[:HELD_OUT_ROWS], rows[HELD_OUT_ROWS:]

    def build() -> nn.Module:
        sizes = {"vocab_size": 256, "n_positions": LENGTH, "n_embd": 64, "n_layer": 2, "n_head": 4}
        quiet = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "use_cache": False}
        model: nn.Module = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **quiet))
        return model

    torch.manual_seed(seed)
    model = build()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, steps, cycle_momentum=False)
    aliquot.prepare(model, optimizer, **{"max_grad_norm": 1.0, "unit_bytes": "64KiB"} | options)
    torch.manual_seed(seed * dist.get_world_size() + dist.get_rank())
    sent = -aliquot.stats(model).bytes_between_hosts
    for _ in range(steps):
        loss_fn(model, rows[torch.randint(len(rows), (ROWS,))]).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    dist.barrier()
    total = torch.tensor(sent + aliquot.stats(model).bytes_between_hosts)
    dist.all_reduce(total)

    plain = build()
    plain.load_state_dict(aliquot.full_state_dict(model))
    with torch.no_grad():
        loss = loss_fn(plain, held_out).item()
    return loss, total.item() / steps / sum(each.numel() for each in plain.parameters())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--only", help="the rows that have this option, and the exact one")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    dist.init_process_group("gloo")
    os.environ["ALIQUOT_HOST"] = str(dist.get_rank())
    if dist.get_rank() == 0:
        print("| | held-out loss | lowest, highest | bytes between hosts |\n|---|---:|---:|---:|")
    for options in SETTINGS:
        if options and arguments.only and arguments.only not in options:
            continue
        runs = [train(options, seed, arguments.steps) for seed in range(arguments.seeds)]
        losses, sent = zip(*runs, strict=True)
        name = ", ".join(f"`{key}={value!r}`" for key, value in options.items()) or "exact"
        if dist.get_rank() == 0:
            print(
                f"| {name} | {statistics.mean(losses):.3f} | {min(losses):.3f}, {max(losses):.3f} "
                f"| {statistics.mean(sent):.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
