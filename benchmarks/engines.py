"""The workloads, and one training step under each engine. All compute in bf16, keep fp32 AdamW
state and clip gradients to 1."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

Step = Callable[[torch.Tensor], torch.Tensor]


@dataclass
class Workload:
    model: Any
    blocks: list[torch.nn.Module]
    tokens_per_rank: int


def build(name: str) -> Workload:
    if name == "llama":
        sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16}
        config = LlamaConfig(vocab_size=4096, num_hidden_layers=24, use_cache=False, **sizes)
        llama = LlamaForCausalLM(config)
        return Workload(llama, list(llama.model.layers), 64)
    dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0)
    gpt2 = GPT2LMHeadModel(GPT2Config(use_cache=False, **dropout))
    return Workload(gpt2, list(gpt2.transformer.h), 256)


def import_library(engine: str) -> None:
    """Apart from `make_step`, so that a library's own size is not counted as the job's memory."""
    if (library := engine.split("-")[0]) in ("aliquot", "deepspeed"):
        importlib.import_module(library)


def adamw(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.01, fused=True)


def _loop(model: Any, finish: Callable[[], object], autocast: bool = False) -> Step:
    def step(tokens: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss: torch.Tensor = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        finish()
        model.zero_grad()
        return loss

    return step


def _clip_and_step(model: torch.nn.Module) -> Callable[[], None]:
    optimizer = adamw(model)

    def finish() -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return finish


def _deepspeed(model: torch.nn.Module, stage: int) -> Step:
    import deepspeed

    # Its default buckets are larger than these models, and would only add to its memory.
    bucket = 10_000_000
    zero = {"stage": stage, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
    if stage == 3:
        zero["stage3_prefetch_bucket_size"] = bucket
        zero["stage3_max_live_parameters"] = 2 * bucket
        zero["stage3_max_reuse_distance"] = 0
    config = {
        "bf16": {"enabled": True},
        "gradient_clipping": 1.0,
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": zero,
    }
    engine = deepspeed.initialize(model=model, optimizer=adamw(model), config=config)[0]

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss: torch.Tensor = engine(input_ids=tokens, labels=tokens).loss
        engine.backward(loss)
        engine.step()
        return loss

    return step


def shard_with_fsdp2(workload: Workload) -> Any:
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*workload.blocks, workload.model]:
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    return workload.model


def make_step(engine: str, workload: Workload) -> Step:
    model = workload.model
    library, *details = engine.split("-")
    if library == "bare":
        return _loop(model.to(torch.bfloat16), lambda: None)
    if library == "ddp":
        replica = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        return _loop(replica, _clip_and_step(model), autocast=True)
    if library == "fsdp2":
        return _loop(shard_with_fsdp2(workload), _clip_and_step(model))
    if library == "deepspeed":
        return _deepspeed(model, int(details[0]))

    import aliquot

    _, optimizer = aliquot.prepare(
        model,
        adamw(model),
        stage=int(details[0]),
        transport="c10d" if "c10d" in details else "auto",
        precision="bf16",
        max_grad_norm=1.0,
    )
    return _loop(model, optimizer.step)
