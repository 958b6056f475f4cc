"""The workloads, and one training step under each engine. All compute in the workload's dtype,
keep fp32 AdamW state and clip gradients to 1, unless their names say otherwise."""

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
# By the words that may follow "aliquot-STAGE" in an engine's name.
ALIQUOT_OPTIONS: dict[str, dict[str, Any]] = {
    "c10d": {"transport": "c10d"},
    "copy": {"host_copy": True},
    "hybrid": {"shard_within": "host"},
    "overlap": {"overlap_param_gather": True},
    "compress": {"compress": "both"},
    "8bit": {"moments": "8bit"},
    "early": {"update_in_backward": True, "max_grad_norm": None},
    "clip": {"max_grad_norm": None},
}


@dataclass
class Workload:
    model: Any
    blocks: list[torch.nn.Module]
    tokens_per_rank: int
    dtype: torch.dtype = torch.bfloat16


def build(name: str) -> Workload:
    if name == "llama":
        sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16}
        config = LlamaConfig(vocab_size=4096, num_hidden_layers=24, use_cache=False, **sizes)
        llama = LlamaForCausalLM(config)
        return Workload(llama, list(llama.model.layers), 64)
    if name == "large-llama":
        sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_attention_heads": 16}
        config = LlamaConfig(vocab_size=32000, num_hidden_layers=24, use_cache=False, **sizes)
        llama = LlamaForCausalLM(config)
        return Workload(llama, list(llama.model.layers), 2048)
    if name == "small-llama":
        sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_attention_heads": 6}
        config = LlamaConfig(vocab_size=2048, num_hidden_layers=12, use_cache=False, **sizes)
        llama = LlamaForCausalLM(config)
        return Workload(llama, list(llama.model.layers), 704, torch.float32)
    dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0)
    gpt2 = GPT2LMHeadModel(GPT2Config(use_cache=False, **dropout))
    return Workload(gpt2, list(gpt2.transformer.h), 256)


def import_library(engine: str) -> None:
    """Apart from `make_step`, so that a library's own size is not counted as the job's memory."""
    if (library := engine.split("-")[0]) in ("aliquot", "deepspeed"):
        importlib.import_module(library)


def widen_products() -> object:
    """While the result lives, every model of this thread has Aliquot's half-precision matmuls."""
    import aliquot

    return aliquot.prepare(torch.nn.Linear(1, 1), None, precision="bf16")


def adamw(model: torch.nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.01, fused=True)


def _loop(model: Any, finish: Callable[[], object], autocast: bool = False) -> Step:
    def step(tokens: torch.Tensor) -> torch.Tensor:
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=autocast):
            loss: torch.Tensor = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        finish()
        model.zero_grad()
        return loss

    return step


def _clip_and_step(model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> Callable[[], None]:
    def finish() -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()

    return finish


def _deepspeed(model: torch.nn.Module, stage: int, half: bool) -> Step:
    import deepspeed

    # Its default buckets are larger than these models, and would only add to its memory.
    bucket = 10_000_000
    zero = {"stage": stage, "reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
    if stage == 3:
        zero["stage3_prefetch_bucket_size"] = bucket
        zero["stage3_max_live_parameters"] = 2 * bucket
        zero["stage3_max_reuse_distance"] = 0
    config = {
        "bf16": {"enabled": half},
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
    mesh = init_device_mesh(workload.model.device.type, (dist.get_world_size(),))
    for module in [*workload.blocks, workload.model]:
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(workload.dtype))
    return workload.model


def make_step(engine: str, workload: Workload) -> Step:
    model, half = workload.model, workload.dtype == torch.bfloat16
    library, *details = engine.removesuffix("-compiled").split("-")
    for block in workload.blocks if engine.endswith("-compiled") else ():
        block.compile()
    if library == "bare":
        return _loop(model.to(workload.dtype), lambda: None)
    if library == "ddp":
        replica = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
        return _loop(replica, _clip_and_step(model, adamw(model)), autocast=half)
    if library == "fsdp2":
        return _loop(shard_with_fsdp2(workload), _clip_and_step(model, adamw(model)))
    if library == "deepspeed":
        return _deepspeed(model, int(details[0]), half)

    import aliquot

    options: dict[str, Any] = {"max_grad_norm": 1.0}
    for detail in details[1:]:
        options |= ALIQUOT_OPTIONS[detail]
    _, optimizer = aliquot.prepare(
        model,
        adamw(model),
        stage=int(details[0]),
        precision="bf16" if half else "fp32",
        **options,
    )
    return _loop(model, _clip_and_step(model, optimizer) if "clip" in details else optimizer.step)
