"""The host's time for a step, which limits a GPU whose kernels are short.

A Llama that is deep and so narrow that its arithmetic is negligible trains on one rank, prepared
and plain in turns. The figures are medians of the turns' times, and of their ratios.
"""

from __future__ import annotations

import argparse
import copy
import statistics
import time

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import aliquot

WARM_UP = 5


def time_step(
    model: nn.Module, optimizer: torch.optim.Optimizer, tokens: torch.Tensor
) -> tuple[float, float]:
    """Seconds for forward and backward, and for the whole step."""
    start = time.perf_counter()
    model(tokens, labels=tokens).loss.backward()
    passes = time.perf_counter() - start
    optimizer.step()
    optimizer.zero_grad()
    return passes, time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=8)
    parser.add_argument("--stage", type=int, default=3)
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()

    torch.set_num_threads(1)
    config = LlamaConfig(
        vocab_size=256,
        hidden_size=arguments.width,
        intermediate_size=2 * arguments.width,
        num_hidden_layers=arguments.layers,
        num_attention_heads=4,
        use_cache=False,
    )
    plain = LlamaForCausalLM(config)
    model = copy.deepcopy(plain)
    tokens = torch.randint(config.vocab_size, (1, arguments.tokens))
    optimizer = torch.optim.AdamW(plain.parameters(), lr=1e-5, fused=True)
    prepared = aliquot.prepare(
        model, torch.optim.AdamW(model.parameters(), lr=1e-5), stage=arguments.stage
    )

    # Both run on this thread, as threads differ by several percent in their heap and their core.
    intercept_key = torch._C.DispatchKeySet(torch._C._dispatch_key_parse("DeferredInit"))
    turns = []
    for _ in range(WARM_UP + arguments.steps):
        with torch._C._ExcludeDispatchKeyGuard(intercept_key):
            without_engine = time_step(plain, optimizer, tokens)
        turns.append((without_engine, time_step(*prepared, tokens)))
    del turns[:WARM_UP]
    print("| | Plain, ms | Aliquot, ms | Ratio |\n|---|---|---|---|")
    for column, name in enumerate(("Forward and backward", "With fused AdamW's step")):
        pairs = [(bare[column], ours[column]) for bare, ours in turns]
        bare_ms, ours_ms = (1e3 * statistics.median(each) for each in zip(*pairs, strict=True))
        ratio = statistics.median(ours / bare for bare, ours in pairs)
        print(f"| {name} | {bare_ms:.1f} | {ours_ms:.1f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
