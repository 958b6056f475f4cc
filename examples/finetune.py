"""Fine-tune a causal language model on a text file, with its state sharded over the ranks.

torchrun --standalone --nproc-per-node gpu examples/finetune.py  # without a GPU, a number
torchrun --standalone --nproc-per-node 2 examples/finetune.py --model gpt2 --text book.txt
python examples/finetune.py --from-scratch
python examples/finetune.py --checkpoints runs/first  # run it again to resume
python examples/finetune.py --from-scratch --sequence 16384 --batch 1 \\
    --memory 128MiB --offload-dir .
"""

from __future__ import annotations

import argparse
import io
import json
import math
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import huggingface_hub
import torch
import torch.distributed as dist
import transformers

import aliquot

HELD_OUT_WINDOWS = 16
REPORTS = 5


@dataclass
class Codec:
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def has_fast_bf16() -> bool:
    """On a CPU with only AVX2, torch's bf16 matmuls are many times slower than its fp32 ones."""
    return torch.accelerator.is_available() or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    source.add_argument(
        "--from-scratch", action="store_true", help="a small model of bytes; downloads nothing"
    )
    parser.add_argument("--text", type=Path, help="default: Python's own documentation")
    parser.add_argument("--stage", type=int, choices=range(4), default=3)
    parser.add_argument(
        "--precision", choices=["bf16", "fp16", "fp32"], help="default: bf16, if the device has it"
    )
    parser.add_argument("--steps", type=positive, help="default: what takes about two minutes")
    parser.add_argument("--batch", type=positive, default=2, help="windows a rank and step")
    parser.add_argument(
        "--sequence", "--length", type=positive, default=128, help="tokens a window"
    )
    parser.add_argument("--memory", help="a rank's budget, such as 2GiB; default: none")
    parser.add_argument(
        "--offload-dir", type=Path, metavar="FOLDER", help="for what --memory has no room for"
    )
    parser.add_argument("--lr", type=float, help="default: 1e-4, or 2e-3 from scratch")
    parser.add_argument("--prompt", help="default: the start of the held-out text")
    parser.add_argument(
        "--checkpoints", type=Path, metavar="FOLDER", help="save here, and resume from here"
    )
    parser.add_argument("--save-every", type=positive, default=20, metavar="STEPS")
    arguments = parser.parse_args()
    if arguments.sequence < 2:
        parser.error("--sequence must be at least 2")
    if arguments.memory and arguments.memory.lower() == "none":
        arguments.memory = None
    if arguments.offload_dir and not arguments.memory:
        parser.error("--offload-dir is used only under a budget; give --memory too")
    arguments.precision = arguments.precision or ("bf16" if has_fast_bf16() else "fp32")
    pretrained_steps = 80 if has_fast_bf16() else 20
    arguments.steps = arguments.steps or (400 if arguments.from_scratch else pretrained_steps)
    if arguments.lr is None:
        arguments.lr = 2e-3 if arguments.from_scratch else 1e-4
    return arguments


def python_documentation() -> str:
    """The prose of the topics that `help()` shows, without tables, code or repeats."""
    paragraphs = (part for topic in topics.values() for part in topic.split("\n\n"))
    prose = (part for part in paragraphs if part[:1].isupper() and part.endswith("."))
    return "\n".join(dict.fromkeys(" ".join(part.split()) for part in prose))


def read_text(path: Path | None) -> str:
    """Takes UTF-8, 16 or 32, with or without a byte-order mark, and any line ends."""
    if path is None:
        return python_documentation()
    try:
        data = path.read_bytes()
        text = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except OSError as error:
        sys.exit(f"cannot read {path}: {error.strerror}")
    except UnicodeError as error:
        sys.exit(f"{path} is not a text file in Unicode ({error}); save it as UTF-8")
    if "\0" in text:
        sys.exit(f"{path} is not a text file; save it as UTF-8")
    return text


def find_weights(name: str) -> Path | None:
    """The folder that has the model's safetensors files, downloaded if need be."""
    folder = Path(name)
    if not folder.is_dir():
        files = ["model*.safetensors", "model.safetensors.index.json"]
        folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=files))
    return folder if any(folder.glob("*.safetensors")) else None


def load_model(arguments: argparse.Namespace) -> tuple[Any, Codec, Path | None]:
    """A model without weights, its codec, and the folder that has the weights."""
    if arguments.from_scratch:
        config = transformers.LlamaConfig(
            vocab_size=256,
            hidden_size=128,
            intermediate_size=384,
            num_hidden_layers=4,
            num_attention_heads=4,
            max_position_embeddings=max(arguments.sequence, 256),
            eos_token_id=None,
        )
        codec = Codec(
            lambda text: list(text.encode()), lambda ids: bytes(ids).decode(errors="replace")
        )
        with aliquot.empty_weights():
            return transformers.LlamaForCausalLM(config), codec, None
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
        config = transformers.AutoConfig.from_pretrained(arguments.model)
        folder = find_weights(arguments.model)
        with aliquot.empty_weights():
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        if folder is None:  # Pickled weights have to be loaded whole.
            model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load {arguments.model}: {error}\n--from-scratch needs no download.")
    codec = Codec(lambda text: tokenizer.encode(text, add_special_tokens=False), tokenizer.decode)
    return model, codec, folder


def split_text(tokens: list[int], length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Tokens to train on, and whole windows from the end that are held out."""
    if len(tokens) < 2 * length:
        sys.exit(f"the text has {len(tokens)} tokens; --sequence {length} needs {2 * length}")
    held = length * max(1, min(HELD_OUT_WINDOWS, len(tokens) // length // 10))
    return torch.tensor(tokens[:-held]), torch.tensor(tokens[-held:]).view(-1, length)


def loss_fn(model: Any, windows: torch.Tensor) -> torch.Tensor:
    """Keeps neither the logits nor a cache of keys and values, which grow with the sequence."""
    windows = windows.to(model.device)
    loss: torch.Tensor = model(windows, labels=windows, use_cache=False).loss
    return loss


@torch.no_grad()
def held_out_loss(model: Any, windows: torch.Tensor) -> float:
    place = aliquot.layout(model)
    model.eval()
    total = torch.zeros(())
    for window in windows[place.data_rank :: place.data_size, None]:
        total += loss_fn(model, window).cpu()
    model.train()
    dist.all_reduce(total)
    return total.item() / len(windows)


def memory_table(stats: aliquot.Stats) -> str:
    # A save from a GPU also takes some of the host's memory.
    held = stats.memory.get("device") or stats.memory["host"]
    rows = [
        (kind, held[kind], stats.data_parallel[kind])
        for kind in ("weights", "master", "gradients", "optimizer", "buffers")
    ]
    rows.append(("total", sum(held.values()), sum(stats.data_parallel.values())))
    lines = [f"{'MiB a rank':12}{'Aliquot':>9}{'plain data parallelism':>24}"]
    lines += [f"{kind:12}{ours / 2**20:9.1f}{plain / 2**20:24.1f}" for kind, ours, plain in rows]
    if stats.divided_operators:
        lines.append(
            f"{stats.divided_operators:,} operators were divided into tiles, which took up to "
            f"{stats.peak_tiled_bytes / 2**20:,.0f} MiB in memory and offloaded"
        )
    return "\n".join(lines)


def generate(model: Any, prompt: list[int], positions: int) -> list[int]:
    ids = torch.tensor([prompt[-positions // 2 :]], device=model.device)
    output = model.eval().generate(
        ids,
        attention_mask=torch.ones_like(ids),
        max_new_tokens=min(80, positions // 2),
        do_sample=True,
        temperature=0.7,
        no_repeat_ngram_size=6,
    )
    return list(output[0].tolist())


def main() -> None:
    arguments = parse_arguments()
    if isinstance(sys.stdout, io.TextIOWrapper):  # A sample may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="replace")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    text = read_text(arguments.text)
    model, codec, weights = load_model(arguments)
    positions = getattr(model.config, "max_position_embeddings", None) or 2 * arguments.sequence
    if arguments.sequence > positions:
        sys.exit(f"--sequence {arguments.sequence} is more than the model's {positions} positions")
    training, held_out = split_text(codec.encode(text), arguments.sequence)

    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.lr)
    windows = training.unfold(0, arguments.sequence, 1)
    try:
        model, optimizer = aliquot.prepare(
            model,
            optimizer,
            device="auto",
            stage=arguments.stage,
            precision=arguments.precision,
            max_grad_norm=1.0,
            weights=weights,
            memory=arguments.memory,
            offload_dir=arguments.offload_dir,
            example=(loss_fn, windows[:1].repeat(arguments.batch, 1)),
        )
    except aliquot.OptionError as error:
        sys.exit(str(error))
    steps = arguments.steps
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (1 + steps // 10), 1 - 0.9 * step / steps)
    )
    place = aliquot.layout(model)
    torch.manual_seed(1 + place.data_rank)
    done = 0
    if arguments.checkpoints and (
        extra := aliquot.load(arguments.checkpoints, model, optimizer, missing_ok=True)
    ):
        done = extra["step"]
        scheduler.load_state_dict(extra["scheduler"])

    def say(line: str) -> None:
        if place.data_rank == 0:
            print(line, flush=True)

    say(
        f"{model.num_parameters() / 1e6:.1f}M parameters, {len(training):,} tokens; ranks: "
        f"{place.data_size}, stage {arguments.stage}, {arguments.precision} on "
        f"{model.device.type}, transport: {aliquot.stats(model).transport}"
    )
    if not has_fast_bf16():
        say("This CPU has no instructions for bf16, which is slow on it; the default is fp32.")
    if done:
        say(f"resumed from {arguments.checkpoints}")
    say(f"step {done:4}/{steps}  held-out loss {held_out_loss(model, held_out):.3f}")
    seconds = 0.0
    for step in range(done + 1, steps + 1):
        start = time.perf_counter()
        batch = windows[torch.randint(len(windows), (arguments.batch,))]
        loss = loss_fn(model, batch)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        scheduler.step()
        seconds += time.perf_counter() - start

        speed = f"{(step - done) * batch.numel() * place.data_size / seconds:,.0f} tokens/s"
        if step % math.ceil(steps / REPORTS) == 0 or step == steps:
            score = held_out_loss(model, held_out)
            say(f"step {step:4}/{steps}  held-out loss {score:.3f}  {speed}")
        elif step % math.ceil(steps / REPORTS / 3) == 0:
            say(f"step {step:4}/{steps}  training loss {loss.item():.3f}  {speed}")
        if arguments.checkpoints and (step % arguments.save_every == 0 or step == steps):
            extra = {"step": step, "scheduler": scheduler.state_dict()}
            # A save in the background takes a copy of the state, which a budget does not cover.
            path = aliquot.save(
                arguments.checkpoints,
                model,
                optimizer,
                extra,
                keep=2,
                background=not arguments.memory,
            )
            say(f"saving {path}")

    aliquot.wait_for_save(model)
    say("\n" + memory_table(aliquot.stats(model)))
    if place.data_rank == 0:
        prompt = codec.encode(arguments.prompt) if arguments.prompt else held_out[0, :12].tolist()
        say("\nSample:\n" + codec.decode(generate(model, prompt, positions)))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
