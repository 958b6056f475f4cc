"""What `aliquot.plan` says of several models under many layouts, beside what they then take.

For two ranks of one thread. Each figure is what was planned, over what was measured.
"""

from __future__ import annotations

import argparse
import contextlib
import ctypes
import functools
import gc
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from largest import reset_peak, status
from torch import nn

import aliquot

Built = tuple[nn.Module, tuple[Callable[[Any, Any], torch.Tensor], torch.Tensor]]


def next_word(model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    loss: torch.Tensor = model(tokens, labels=tokens).loss
    return loss


def llama(scale: int) -> Built:
    """Mostly model state."""
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=1024 * scale,
        hidden_size=128 * scale,
        intermediate_size=352 * scale,
        num_hidden_layers=2 + scale,
        num_attention_heads=8,
        num_key_value_heads=4,
        use_cache=False,
    )
    tokens = torch.randint(config.vocab_size, (1, 256))
    return transformers.LlamaForCausalLM(config), (next_word, tokens)


def lora(scale: int, bits: int | None = None) -> Built:
    """That Llama in bf16 or quantised, with PEFT's fp32 adapters on every linear layer."""
    import peft
    import transformers

    base: Any
    base, example = llama(scale)
    four = {"load_in_4bit": True, "bnb_4bit_compute_dtype": torch.bfloat16}
    four |= {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
    settings: dict[int, dict[str, Any]] = {4: four, 8: {"load_in_8bit": True}}
    base = type(base).from_pretrained(
        None,
        config=base.config,
        state_dict=base.state_dict(),
        dtype=torch.bfloat16,
        quantization_config=transformers.BitsAndBytesConfig(**settings[bits]) if bits else None,
        device_map="cpu",
    )
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules="all-linear"))
    return model.train(), example


def gpt2(scale: int) -> Built:
    """Mostly activations, with dropout and a tied head."""
    import transformers

    sizes = {"vocab_size": 1024 * scale, "n_embd": 64 * scale, "n_layer": 4, "n_head": 4}
    sizes |= {"n_positions": 256, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(**sizes, use_cache=False)
    tokens = torch.randint(config.vocab_size, (2, 64 * scale))
    return transformers.GPT2LMHeadModel(config), (next_word, tokens)


def unet(scale: int) -> Built:
    """In 3D, with skip connections."""
    from monai.networks.nets import BasicUNet

    def loss_fn(model: nn.Module, volume: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(model(volume).float(), volume)

    model = BasicUNet(out_channels=1, features=[4 * scale * each for each in (1, 1, 2, 4, 8, 1)])
    return model, (loss_fn, torch.randn(2, 1, 32, 32, 32))


MODELS: dict[str, Callable[[int], Built]] = {"llama": llama, "gpt2": gpt2, "unet": unet}
MODELS |= {"lora": lora}
MODELS |= {f"lora-{bits}bit": functools.partial(lora, bits=bits) for bits in (4, 8)}
CASES: list[tuple[str, dict[str, Any]]] = [
    ("llama", {"stage": 0}),
    ("llama", {"stage": 1, "precision": "bf16", "batch": 4}),
    ("llama", {"stage": 2}),
    ("llama", {"stage": 3, "precision": "bf16"}),
    ("llama", {"stage": 3, "offload": "disk"}),
    ("llama", {"pipeline": 2, "batch": 4}),
    ("llama", {"tensor": 2}),
    ("gpt2", {"stage": 3}),
    ("gpt2", {"stage": 1, "activations": "recompute"}),
    ("gpt2", {"pipeline": 2, "batch": 4}),
    ("gpt2", {"pipeline": 2, "batch": 4, "schedule": "gpipe", "activations": "recompute"}),
    ("gpt2", {"pipeline": 2, "batch": 4, "schedule": "zero-bubble"}),
    ("gpt2", {"tensor": 2}),
    ("unet", {"stage": 0}),
    ("unet", {"stage": 3, "activations": "recompute"}),
    ("unet", {"stage": 2, "offload": "optimizer-disk"}),
    ("unet", {"pipeline": 2, "batch": 4}),
]
HALF = {"precision": "bf16"}
TUNING_CASES: list[tuple[str, dict[str, Any]]] = [
    ("lora-4bit", HALF | {"stage": 3, "offload": "disk", "ref_model": "copy"}),
    ("llama", {"stage": 3, "offload": "disk", "ref_model": "copy"}),
    ("llama", {"stage": 3, "ref_model": "copy"}),
    ("llama", HALF | {"stage": 2, "ref_model": "copy"}),
    ("lora", HALF | {"stage": 3}),
    ("lora", HALF | {"stage": 1, "activations": "recompute", "ref_model": "copy"}),
    ("lora", HALF | {"tensor": 2}),
    ("lora", HALF | {"pipeline": 2, "batch": 4}),
    ("lora-4bit", HALF | {"stage": 3}),
    ("lora-4bit", HALF | {"stage": 2, "activations": "recompute"}),
    ("lora-4bit", HALF | {"pipeline": 2, "batch": 4}),
    ("lora-8bit", HALF | {"stage": 3}),
    ("lora-8bit", HALF | {"stage": 0, "activations": "recompute"}),
]
PLAIN: dict[str, Any] = {"precision": "fp32", "stage": 3, "pipeline": 1, "tensor": 1}
PLAIN |= {"offload": "none", "activations": "keep"}


class Measured(NamedTuple):
    """The figures of the rank that takes the most; traffic is a rank's mean."""

    peak_bytes: int
    process_bytes: int
    traffic: dict[str, float]
    collectives: float
    seconds: float


def forecast(build: Callable[[], Built], **options: Any) -> aliquot.Forecast:
    """Collective. One rank plans, so that the other does not disturb its timings."""
    layouts: list[Any] = [None]
    if dist.get_rank() == 0:
        layouts = aliquot.plan(build, ranks=dist.get_world_size(), **PLAIN | options).layouts[:1]
    dist.broadcast_object_list(layouts)
    first: aliquot.Forecast = layouts[0]
    return first


def resident_bytes(field: str) -> int:
    """With this rank's share of shared memory."""
    shared = status("RssShmem")
    return status(field) - shared + shared // dist.get_world_size()


def traffic_of(model: nn.Module) -> torch.Tensor:
    stats = aliquot.stats(model)
    disk = stats.disk_bytes_read + stats.disk_bytes_written
    return torch.tensor(
        [stats.bytes_within_host, stats.bytes_between_hosts, disk, stats.collectives]
    )


def loss_with_reference(reference: Any, model: Any, tokens: torch.Tensor) -> torch.Tensor:
    """With no `reference`, that is the model with its adapters off."""
    loss = next_word(model, tokens)
    with torch.no_grad(), contextlib.nullcontext() if reference else model.disable_adapter():
        fixed = next_word(reference or model, tokens)
    return nn.functional.softplus(loss - fixed)


def measure(
    build: Callable[[], Built], layout: aliquot.Forecast, steps: int, with_reference: bool = False
) -> Measured:
    """Collective."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    before = resident_bytes("VmRSS")
    torch.manual_seed(0)
    model, (loss_fn, batch) = build()
    reference = None
    if layout.reference_options is not None:
        reference, _ = aliquot.prepare(build()[0].eval(), **layout.reference_options)
    if with_reference:
        loss_fn = functools.partial(loss_with_reference, reference)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    aliquot.prepare(model, optimizer, example=(loss_fn, batch), **layout.options)

    def step() -> float:
        start = time.perf_counter()
        aliquot.train_step(model, optimizer, loss_fn, [batch] * layout.micro_batches)
        return time.perf_counter() - start

    reset_peak()
    seconds = [step() for _ in range(2 + steps)][-max(steps, 1) :]
    process = torch.tensor(resident_bytes("VmHWM") - before)
    dist.barrier()
    models = [model, *filter(None, [reference])]
    traffic = -torch.stack([traffic_of(each) for each in models]).sum(0)
    with aliquot.record(model) as peaks:
        step()
    traffic += torch.stack([traffic_of(each) for each in models]).sum(0)
    # A recording leaves out the other model's weights and buffers, which are there all the time.
    tiers = aliquot.stats(reference).memory if reference else {}
    held = sum(sum(kinds.values()) for tier, kinds in tiers.items() if tier != "disk")
    dist.all_reduce(traffic)
    dist.all_reduce(process, dist.ReduceOp.MAX)
    *means, collectives = (traffic / dist.get_world_size()).tolist()
    return Measured(
        max(peak.bytes for peak in peaks) + held,
        int(process),
        dict(zip(("within_host", "between_hosts", "disk"), means, strict=True)),
        collectives,
        statistics.median(seconds),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=", ".join(MODELS))
    parser.add_argument("--folder", required=True, help="on the disk to offload to")
    arguments = parser.parse_args()
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        print("| | layout | MiB | planned | process | MiB moved | planned | s/step | planned |")
        print("|---|---|" + "---:|" * 7)
    for name, options in CASES + TUNING_CASES:
        if name not in arguments.models:
            continue
        build = functools.partial(MODELS[name], 4)
        disk = {"offload_dir": arguments.folder} if "offload" in options else {}
        planned = forecast(build, device="here", **options, **disk)
        real = measure(build, planned, 5, "ref_model" in options)
        moved = sum(real.traffic.values())
        cells = [
            name,
            ", ".join(f"{key}={value}" for key, value in options.items()),
            f"{real.peak_bytes / 2**20:.0f}",
            f"{planned.peak.bytes / real.peak_bytes:.2f}",
            f"{real.process_bytes / 2**20:.0f}",
            f"{moved / 2**20:.1f}",
            f"{sum(planned.traffic.values()) / moved:.3f}",
            f"{real.seconds:.2f}",
            f"{planned.seconds / real.seconds:.2f}",
        ]
        if dist.get_rank() == 0:
            print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
