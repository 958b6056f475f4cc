"""`aliquot plan`."""

import argparse
import contextlib
import re
import sys
from typing import Any

from .._engine import OptionError
from .._plan import _figures
from .._plan._plan import KEYWORDS, plan

_DEVICES = "v100, a100-40gb, a100-80gb (the default), h100, h200, l4, l40s, rtx-4090, cpu"
_TUNING = "fine-tuning (TRL's spelling, as in --lora_r, works too)"
# How a flag is read, by its metavar. Any other takes one string.
_READING: dict[str | None, dict[str, Any]] = {
    None: {"action": "store_true"},
    "N": {"type": int},
    "P": {"type": float},
    "MODULE": {"nargs": "+"},
    "MODEL": {"nargs": "?", "const": "copy"},
}
# By group: each flag's metavar, of which None is a switch, and its help.
_FLAGS: dict[str, dict[str, tuple[str | None, str]]] = {
    "the question": {
        "parameters": ("COUNT", "in place of MODEL: a Transformer of this size, as 7.5B or 7.5e9"),
        "largest": (None, "in place of MODEL: find the largest Transformer that fits"),
        "fewest": (None, "in place of --ranks: find the fewest on which the model fits"),
    },
    "the training": {
        "batch": ("N", "rows of a step over all ranks; by default one micro-batch a rank"),
        "micro_batch": ("N", "rows of one pass; 1 by default"),
        "sequence": ("N", "tokens a row; 2048 by default, or the model's longest"),
        "precision": ("NAME", "bf16 (the default), fp16 or fp32"),
        "optimizer_floats": ("N", "fp32 values of state a parameter; Adam's 2 by default"),
        "classic": (None, "count the ZeRO paper's 16 bytes a parameter in place of 14"),
    },
    _TUNING: {
        "lora_r": ("N", "the rank of LoRA's adapters, which alone are trained"),
        "lora_target_modules": ("MODULE", "names, or all-linear; by default PEFT's for the model"),
        "lora_modules_to_save": ("MODULE", "those to train whole beside the adapters"),
        "lora_dropout": ("P", "0 by default"),
        "half_adapters": (None, "the adapters are in --precision, and not in PEFT's fp32"),
        "load_in_4bit": (None, "the base is quantised to 4 bits by bitsandbytes"),
        "load_in_8bit": (None, "or to 8 bits"),
        "use_bnb_nested_quant": (None, "the scales of a 4-bit base are quantised too"),
        "ref_model": (
            "MODEL",
            "a frozen reference, as in DPO and GRPO; or copy, the default, for the model itself, "
            "which with LoRA is its base with the adapters off",
        ),
    },
    "the cluster (each figure replaces the preset's)": {
        "device": ("PRESET", f"{_DEVICES}; or here, which measures this machine"),
        "ranks": ("N", "in all"),
        "ranks_per_host": ("N", "8 by default, or all on a CPU"),
        "device_memory": ("SIZE", "of a rank, as 80GiB"),
        "host_memory": ("SIZE", "of a host"),
        "disk_space": ("SIZE", "of a host; no limit by default"),
        "flops": ("RATE", "what a rank's matmuls reach, as 200T"),
        "memory_bandwidth": ("RATE", "of a rank's device, as 1600GB/s"),
        "within_host": ("RATE", "from a rank to the others of its host"),
        "between_hosts": ("RATE", "from a host to the others, as 25GB/s or 200Gbit/s"),
        "to_host": ("RATE", "from a device to its host's memory"),
        "to_disk": ("RATE", "from a host to its disk; without one, no disk is used"),
        "offload_dir": ("FOLDER", "for the call to name; with --device here, its disk is measured"),
    },
    "the layout (what is left out is searched)": {
        "stage": ("N", "0 to 3"),
        "pipeline": ("N", "stages"),
        "tensor": ("N", "ranks that shard each layer"),
        "context": ("N", "ranks that share each sample"),
        "experts": ("N", "ranks that divide a layer's experts; 1 shards them like other weights"),
        "offload": ("WHAT", "none, optimizer-host, host, optimizer-disk or disk"),
        "activations": ("HOW", "keep, recompute or swap"),
        "schedule": ("NAME", "1f1b (the default; not searched), gpipe, interleaved, zero-bubble"),
    },
    "the output": {
        "json": (None, "print all layouts as data, in place of the table"),
        "report": ("FILE", "write the first layout's pictures as an HTML page"),
        "trace": ("FILE", "write its timeline as JSON for Perfetto"),
    },
}


def _flag(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def add_arguments(command: argparse.ArgumentParser) -> None:
    command.set_defaults(run=_run)
    command.allow_abbrev = False
    command.add_argument(
        "model",
        metavar="MODEL",
        nargs="?",
        help="a count such as 7.5B; a Hugging Face name, folder or config.json; or "
        "FILE.py:FUNCTION, which returns model, (loss_fn, micro_batch)",
    )
    for title, flags in _FLAGS.items():
        group = command.add_argument_group(title)
        for name, (metavar, summary) in flags.items():
            reading: dict[str, Any] = _READING.get(metavar, {}) | (
                {"metavar": metavar} if metavar else {}
            )
            group.add_argument(_flag(name), help=summary, **reading)
            if title == _TUNING:
                group.add_argument(f"--{name}", help=argparse.SUPPRESS, **reading)
    command.add_argument(
        "--tensor-plan",
        metavar="PATTERN=STYLE",
        action="append",
        help="an entry of prepare's tensor_plan, as '*.fc1=column'; may be repeated",
    )
    command.add_argument(
        "--expert-modules",
        metavar="PATTERN",
        action="append",
        help="an entry of prepare's expert_modules; may be repeated",
    )


def _run(arguments: argparse.Namespace) -> bytes:
    given = vars(arguments)
    options = {name: given[name] for name in KEYWORDS}
    if arguments.tensor_plan:
        options["tensor_plan"] = dict(each.partition("=")[::2] for each in arguments.tensor_plan)
    model = arguments.model
    if arguments.parameters is not None:
        if model is not None:
            raise OptionError("give MODEL or --parameters, and not both")
        model = _figures.count("parameters", arguments.parameters)
    # What the model's own code prints must not end up in the JSON.
    try:
        with contextlib.redirect_stdout(sys.stderr):
            made = plan(model, **options)
    except OptionError as error:
        keywords = "|".join(name for name in options if "_" in name)
        text = re.sub(rf"(?<![\w/'])({keywords})\b", lambda found: _flag(found[0]), str(error))
        raise OptionError(text) from None
    return (made.json if arguments.json else made.text).encode()
