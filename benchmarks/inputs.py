"""The longest sequence and the largest volume that train on one rank under one memory cap.

The sequence is for Llama 3 at a sixteenth of its width, and the volume for nnU-Net's architecture
with Dice and cross-entropy. Each trial is a new process that trains for one step. It passes if the
kernel's high-water mark of its resident memory, above what it held before, is within the cap.
Aliquot has no limit but time and the disk, so it is tried once, at `--times` the checkpointed size.
"""

from __future__ import annotations

import argparse
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
from largest import MIB, Trial, reset_peak, search, status
from torch import nn
from torch.utils.checkpoint import checkpoint

import aliquot

VOCABULARY, CHUNK = 8016, 128
# A volume is so many slabs of 8 x 64 x 64 voxels.
SLAB = (8, 64, 64)
ENGINES = {
    "sequence": ("plain", "checkpointed", "checkpointed, chunked loss"),
    "volume": ("plain", "checkpointed"),
}
Loss = Callable[[Any, Any], torch.Tensor]


def chunked_loss(model: Any, ids: torch.Tensor) -> torch.Tensor:
    def part(hidden: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(model.lm_head(hidden), labels, reduction="sum")

    hidden = model.model(ids).last_hidden_state[0, :-1]
    pairs = zip(hidden.split(CHUNK), ids[0, 1:].split(CHUNK), strict=True)
    sums = [checkpoint(part, *pair, use_reentrant=False) for pair in pairs]
    return torch.stack(sums).sum() / len(hidden)


def language_model(engine: str) -> tuple[nn.Module, Loss]:
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"vocab_size": VOCABULARY, "hidden_size": 256, "intermediate_size": 896}
    sizes |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = LlamaConfig.from_dict(sizes | {"max_position_embeddings": 2**20, "use_cache": False})
    model = AutoModelForCausalLM.from_config(config).train()
    if engine.startswith("checkpointed"):
        model.gradient_checkpointing_enable()
    return model, chunked_loss if "chunked" in engine else lambda own, x: own(x, labels=x).loss


def unet(engine: str) -> tuple[nn.Module, Loss]:
    from monai.losses import DiceCELoss
    from monai.networks.nets import DynUNet

    model = DynUNet(3, 1, 3, [3] * 4, [1, 2, 2, 2], [2] * 3, filters=[8, 16, 32, 64])
    blocks = (model.input_block, *model.downsamples, model.bottleneck, *model.upsamples)
    for block in blocks if engine == "checkpointed" else ():
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    loss = DiceCELoss(to_onehot_y=True, softmax=True)
    return model, lambda own, batch: loss(own(batch[0]), batch[1])


def batch_of(workload: str, size: int) -> Any:
    if workload == "sequence":
        return torch.randint(VOCABULARY, (1, size))
    volume = torch.randn(1, 1, size * SLAB[0], *SLAB[1:])
    return volume, (volume > 0).to(torch.uint8) + (volume > 1)


def train(workload: str, engine: str, cap: int, folder: str, size: int) -> Trial | None:
    """For the engine "smallest", the peak is the smallest budget that `prepare` names."""
    build = language_model if workload == "sequence" else unet
    model, loss_fn = build(engine)
    loss_fn(model, batch_of(workload, 2)).backward()  # This loads the libraries.
    torch.optim.SGD(model.parameters())
    batch = batch_of(workload, size)
    del model
    before = reset_peak()
    model, loss_fn = build(engine)
    optimizer = torch.optim.SGD(model.parameters())
    if engine == "aliquot":
        aliquot.prepare(model, optimizer, memory=cap, offload_dir=folder)
    if engine == "smallest":
        try:
            aliquot.prepare(
                model, optimizer, memory=1, offload_dir=folder, example=(loss_fn, batch)
            )
        except aliquot.OptionError as refusal:
            return Trial(size, 0, int(re.findall(r"would do is (\d+)", str(refusal))[0]) * MIB, 0)
    start = time.perf_counter()
    loss_fn(model, batch).backward()
    optimizer.step()
    seconds, peak = time.perf_counter() - start, status("VmHWM") - before
    return Trial(size, 0, peak, seconds) if peak <= cap else None


def train_apart(*arguments: Any) -> Trial | None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(train, *arguments).result()


def compare(workload: str, cap: int, times: int, folder: str) -> None:
    def attempt(engine: str, size: int) -> Trial:
        trial = train_apart(workload, engine, cap, folder, size)
        if trial is None:
            raise SystemExit(f"{engine} passed the cap on a {workload} of size {size}")
        return trial

    rows: dict[str, Trial] = {}
    size = 1024 if workload == "sequence" else 8
    for engine in ENGINES[workload]:
        best = search(partial(train_apart, workload, engine, cap, folder), size, 2**30)
        if best is None:
            raise SystemExit(f"{engine}: no {workload} fits the cap")
        rows[engine], size = best, best.blocks
    base = rows["checkpointed"].blocks
    rows["aliquot"] = attempt("aliquot", times * base)
    unit = 1 if workload == "sequence" else SLAB[0] * SLAB[1] * SLAB[2]
    for engine, row in rows.items():
        print(
            f"| {workload} | {engine} | {row.blocks * unit:,} | {row.blocks / base:.1f} "
            f"| {row.peak / MIB:.0f} | {row.seconds:.1f} |",
            flush=True,
        )
    small, large = (attempt("smallest", each * base).peak // MIB for each in (1, 10))
    print(f"{workload}: the smallest budget is {small} MiB at 1x, and {large} at 10x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(ENGINES))
    parser.add_argument("--cap", type=int, default=256, help="in MiB")
    parser.add_argument("--times", type=int, default=32)
    parser.add_argument("--folder", default=".", help="on the disk to offload to")
    arguments = parser.parse_args()
    print("| input | engine | tokens or voxels | x checkpointed | peak, MiB | s/step |")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        for workload in [arguments.only] if arguments.only else ENGINES:
            compare(workload, arguments.cap * MIB, arguments.times, folder)


if __name__ == "__main__":
    main()
