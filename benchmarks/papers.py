"""The planner's simulations of three results of the ZeRO and GPipe papers. Nothing is trained."""

from __future__ import annotations

from typing import Any

import transformers

import aliquot

# Hosts of 16 V100s with 800 Gbit/s between them, and 16 bytes a parameter.
ZERO: dict[str, Any] = {"device": "v100", "ranks_per_host": 16, "between_hosts": "800Gbit/s"}
ZERO |= {"device_memory": "32GB", "classic": True, "sequence": 1024, "offload": "none"}


def trillion() -> None:
    print("| 1T on 1,024 | state, GB | peak, GB | fits | s/step |\n|---|---:|---:|---|---:|")
    layouts: dict[str, dict[str, Any]] = {
        "stage 3 alone": {"pipeline": 1, "tensor": 1, "activations": "keep"},
        "with recomputing": {"pipeline": 1, "tensor": 1, "activations": "recompute"},
        "and tensor=16": {"pipeline": 1, "tensor": 16, "activations": "recompute"},
    }
    for name, options in layouts.items():
        plan = aliquot.plan("1T", ranks=1024, stage=3, **ZERO, **options)
        row = plan.layouts[0]
        print(
            f"| {name} | {plan.model_state_bytes[3] / 1e9:.1f} | {row.peak.bytes / 1e9:.1f} "
            f"| {'yes' if row.fits else 'no'} | {row.seconds:.0f} |"
        )


def largest() -> None:
    print("| largest on 128 | keeping | recomputing |\n|---|---:|---:|")
    for stage in (0, 2, 3):
        options = ZERO | {"ranks": 128, "pipeline": 1, "tensor": 1, "stage": stage}
        sizes = [
            aliquot.plan(largest=True, activations=activations, **options).parameters / 1e9
            for activations in ("keep", "recompute")
        ]
        print(f"| stage {stage} | {sizes[0]:.3g}B | {sizes[1]:.3g}B |")


def gpipe() -> None:
    sizes = {"vocab_size": 32_000, "n_embd": 2048, "n_layer": 48, "n_head": 32}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False)

    def seconds(stages: int, count: int, **cluster: Any) -> float:
        plan = aliquot.plan(
            config,
            device="v100",
            ranks=stages,
            pipeline=stages,
            schedule="gpipe",
            activations="recompute",
            offload="none",
            batch=32,
            micro_batch=32 // count,
            **cluster,
        )
        return plan.layouts[0].seconds

    print("| GPipe | K=2 | 4 | 8 |\n|---|---:|---:|---:|")
    rows = {f"M={count}": [seconds(k, count) for k in (2, 4, 8)] for count in (1, 4, 32)}
    slow = [seconds(k, 32, precision="fp32", within_host="12GB/s") for k in (2, 4, 8)]
    for name, row in (*rows.items(), ("M=32, PCIe", slow)):
        first = slow[0] if row is slow else rows["M=1"][0]
        print("|", " | ".join([name, *(f"{first / each:.2f}" for each in row)]), "|")


if __name__ == "__main__":
    for table in (trillion, largest, gpipe):
        table()
        print(flush=True)
