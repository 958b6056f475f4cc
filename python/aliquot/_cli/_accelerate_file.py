"""Reads the YAML file and the flags of `accelerate launch`."""

import argparse
import os
from collections.abc import Callable
from typing import Any

from .._core import _text
from .._engine import OptionError, nearest

MOST_KIB = 256
# The variable that accelerate reads each key of deepspeed_config from.
_VARIABLES = {
    "deepspeed_config_file": "ACCELERATE_DEEPSPEED_CONFIG_FILE",
    "deepspeed_moe_layer_cls_names": "ACCELERATE_DEEPSPEED_MOE_LAYER_CLS_NAMES",
    "gradient_accumulation_steps": "ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
    "gradient_clipping": "ACCELERATE_GRADIENT_CLIPPING",
    "offload_optimizer_device": "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE",
    "offload_optimizer_nvme_path": "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_NVME_PATH",
    "offload_param_device": "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_DEVICE",
    "offload_param_nvme_path": "ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_NVME_PATH",
    "zero3_init_flag": "ACCELERATE_DEEPSPEED_ZERO3_INIT",
    "zero3_save_16bit_model": "ACCELERATE_DEEPSPEED_ZERO3_SAVE_16BIT_MODEL",
    "zero_stage": "ACCELERATE_DEEPSPEED_ZERO_STAGE",
}
_HOST_FLAGS = {
    "deepspeed_hostfile": "hostfile",
    "deepspeed_inclusion_filter": "include",
    "deepspeed_exclusion_filter": "exclude",
}
_KEYS = [
    *("command_file", "commands", "compute_environment", "debug", "deepspeed_config"),
    *(
        "distributed_type",
        "downcast_bf16",
        "dynamo_backend",
        "dynamo_config",
        "enable_cpu_affinity",
    ),
    *("fp16", "fp8_config", "fsdp_config", "gpu_ids", "ipex_config", "machine_rank"),
    *("main_process_ip", "main_process_port", "main_training_function", "megatron_lm_config"),
    *("mixed_precision", "mpirun_config", "num_machines", "num_processes", "parallelism_config"),
    *("rdzv_backend", "same_network", "tpu_env", "tpu_name", "tpu_use_cluster", "tpu_use_sudo"),
    *("tpu_vm", "tpu_zone", "use_cpu"),
]
_TIERS, _SWITCH = ("none", "cpu", "nvme"), ("true", "false")
_CHOICES = {
    "deepspeed_multinode_launcher": ("standard", "pdsh", "nossh"),
    "offload_optimizer_device": _TIERS,
    "offload_param_device": _TIERS,
    "zero3_init_flag": _SWITCH,
    "zero3_save_16bit_model": _SWITCH,
    "zero_stage": ("0", "1", "2", "3"),
}
_FLAGS = ("num_processes", "mixed_precision", "gpu_ids", "dynamo_backend")
_FSDP_STAGES = {"NO_SHARD": 0, "SHARD_GRAD_OP": 2, "HYBRID_SHARD_ZERO2": 2, "FALSE": 2}


def _section(value: object, name: str, keys: list[str] | None = None) -> dict[str, Any]:
    if not isinstance(value, dict | None):
        raise OptionError(f"{name} must be lines like `key: value`")
    entries = {str(key): each for key, each in (value or {}).items() if each is not None}
    for key in entries if keys else ():
        if key not in (keys or ()):
            raise OptionError(
                f"{name} has no key {key!r:.80}; the nearest is '{nearest(key, keys or [])}'"
            )
    return entries


def _parse(text: str) -> dict[str, Any]:
    import yaml

    try:
        parsed = yaml.safe_load(text.replace("\N{NO-BREAK SPACE}", " "))  # As web pages have.
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise OptionError(f"it is not YAML: {error}") from None
    if isinstance(parsed, dict) and "zero_optimization" in parsed:
        raise OptionError(
            "it is a DeepSpeed config; give that to the script, or as deepspeed_config_file"
        )
    if not (entries := _section(parsed, "accelerate's config", _KEYS)):
        raise OptionError("it is empty")
    return entries


def _text_of(name: str, value: object) -> str:
    if not isinstance(value, str | int | float) or "\0" in str(value):
        raise OptionError(f"{name} must be one word or number")
    return str(value).lower() if isinstance(value, bool) else str(value)


def _number(entries: dict[str, Any], key: str, default: int, least: int) -> int:
    text = _text_of(key, entries.get(key, default))
    if key in entries and not (text.isdecimal() and least <= int(text) < 2**20):
        raise OptionError(f"{key} is {text!r:.80}; it must be a whole number from {least}")
    return int(text)


def _take_hosts(
    entries: dict[str, Any], deepspeed: dict[str, Any], flags: argparse.Namespace
) -> None:
    """The command's own flags come first."""
    unset = {name for name, value in vars(flags).items() if value in (-1, "", None)}
    nodes = flags.num_nodes if flags.num_nodes > 0 else _number(entries, "num_machines", 1, 1)
    found: dict[str, Any] = {
        flag: _text_of(key, deepspeed[key]) for key, flag in _HOST_FLAGS.items() if key in deepspeed
    }
    if not found.keys() & {"include", "exclude"} and unset >= {"include", "exclude", "num_gpus"}:
        ranks = _number(entries, "num_processes", -1, 1)
        if ranks > 0 and ranks % nodes:
            raise OptionError(f"num_machines is {nodes}, which does not divide {ranks} processes")
        found["num_gpus"] = ranks // nodes if ranks > 0 else -1
    if nodes > 1:
        over_ssh = "hostfile" in found or "hostfile" not in unset
        standard = deepspeed.get("deepspeed_multinode_launcher") in ("standard", "nossh")
        flags.no_ssh = flags.no_ssh or standard or not over_ssh
        if (
            flags.no_ssh
            and "node_rank" in unset
            and entries.get("rdzv_backend", "static") != "static"
        ):
            raise OptionError("machines are numbered by hand here; give each its --machine_rank")
        found["node_rank"] = _number(entries, "machine_rank", -1, 0)
        found["master_addr"] = _text_of("main_process_ip", entries.get("main_process_ip", ""))
        found["master_port"] = _number(entries, "main_process_port", -1, 0) or -1
        if not found.keys() & {"include", "exclude"}:
            found["num_nodes"] = nodes
    vars(flags).update({name: value for name, value in found.items() if name in unset})
    flags.no_local_rank = True


def _options_for_fsdp(fsdp: dict[str, Any]) -> dict[str, Any]:
    fsdp = {key.removeprefix("fsdp_"): value for key, value in fsdp.items()}
    how = str(fsdp.get("sharding_strategy", fsdp.get("reshard_after_forward"))).upper()
    wanted = {
        "shard_within": how.startswith("HYBRID") and "host",
        "offload": fsdp.get("offload_params") is True and "host",
        "activations": fsdp.get("activation_checkpointing") is True and "recompute",
    }
    return {"stage": _FSDP_STAGES.get(how, 3)} | {name: on for name, on in wanted.items() if on}


def _read(
    entries: dict[str, Any], flags: argparse.Namespace
) -> tuple[dict[str, str], dict[str, Any]]:
    kind = _text_of("distributed_type", entries.get("distributed_type", "NO")).upper()
    if kind not in ("DEEPSPEED", "FSDP", "NO", "FALSE") and not kind.startswith("MULTI_"):
        raise OptionError(f"distributed_type is {kind!r:.80}; make it DEEPSPEED")
    for key in ("parallelism_config", "megatron_lm_config", "fp8_config"):
        if entries.get(key):
            raise OptionError(
                f"Aliquot does not take {key}; remove it. It has --tensor, --context, --experts "
                "and --memory"
            )
    precision = _text_of("mixed_precision", entries.get("mixed_precision", "no")).lower()
    precision = {"false": "no"}.get(precision, "fp16" if entries.get("fp16") is True else precision)
    if precision not in ("no", "bf16", "fp16"):
        raise OptionError(f"mixed_precision is {precision!r:.80}; it must be 'no', bf16 or fp16")
    keys = [*_VARIABLES, *_HOST_FLAGS, "deepspeed_multinode_launcher"]
    deepspeed = _section(entries.get("deepspeed_config"), "deepspeed_config", keys)
    for key in sorted(deepspeed.keys() & _CHOICES.keys()):
        deepspeed[key] = _text_of(key, deepspeed[key]).lower()
        if deepspeed[key] not in _CHOICES[key]:
            choices = ", ".join(_CHOICES[key])
            raise OptionError(f"{key} is {deepspeed[key]!r:.80}; it must be one of {choices}")
    _take_hosts(entries, deepspeed, flags)

    variables = {"ACCELERATE_MIXED_PRECISION": precision}
    if flags.gradient_accumulation_steps:
        variables[_VARIABLES["gradient_accumulation_steps"]] = flags.gradient_accumulation_steps
    if kind == "DEEPSPEED":
        variables["ACCELERATE_USE_DEEPSPEED"] = "true"
        variables |= {
            _VARIABLES[k]: _text_of(k, v) for k, v in deepspeed.items() if k in _VARIABLES
        }
        # accelerate refuses those that contradict a deepspeed_config_file.
        variables["ACCELERATE_CONFIG_DS_FIELDS"] = ",".join(deepspeed)
    dynamo = _section(entries.get("dynamo_config"), "dynamo_config")
    dynamo |= {key: entries[key] for key in entries.keys() & {"dynamo_backend"}}
    variables |= {
        f"ACCELERATE_{k.upper()}": _text_of(k, v) for k, v in dynamo.items() if k.isidentifier()
    }
    if variables.get("ACCELERATE_DYNAMO_BACKEND") == "false":
        variables["ACCELERATE_DYNAMO_BACKEND"] = "no"
    # A script may import from the current folder.
    variables["PYTHONPATH"] = ":".join(filter(None, [os.environ.get("PYTHONPATH"), os.getcwd()]))
    if entries.get("use_cpu") is True or kind == "MULTI_CPU":
        variables["DS_ACCELERATOR"] = "cpu"
    if (gpus := _text_of("gpu_ids", entries.get("gpu_ids", "all"))) != "all":
        variables["CUDA_VISIBLE_DEVICES"] = gpus
    fsdp = _section(entries.get("fsdp_config"), "fsdp_config")
    return variables, _options_for_fsdp(fsdp) if kind == "FSDP" else {}


def add_arguments(add: Callable[..., None]) -> None:
    """`add` is like a parser's `add_argument`."""
    add("--config_file", metavar="FILE", help="accelerate's YAML file, whose keys are flags too")
    for name in ("use_deepspeed", "multi_gpu"):
        add(f"--{name}", action="store_const", const=True, help=argparse.SUPPRESS)
    for name in (*_FLAGS, *_VARIABLES):
        add(f"--{name}", help=argparse.SUPPRESS)


def _with_flags(entries: dict[str, Any], flags: argparse.Namespace) -> dict[str, Any]:
    given = {name: value for name, value in vars(flags).items() if value is not None}
    entries = entries | {name: given[name] for name in _FLAGS if name in given}
    if deepspeed := {name: given[name] for name in _VARIABLES if name in given}:
        written = _section(entries.get("deepspeed_config"), "deepspeed_config")
        entries["deepspeed_config"] = written | deepspeed
    if flags.use_deepspeed or deepspeed.keys() & {"zero_stage", "deepspeed_config_file"}:
        entries["distributed_type"] = "DEEPSPEED"
    elif flags.multi_gpu:
        entries["distributed_type"] = "MULTI_GPU"
    return entries


def read(flags: argparse.Namespace) -> tuple[dict[str, str], dict[str, Any]]:
    """Fills in the flags that are unset, and gives the ranks' variables and `prepare`'s options."""
    path = flags.config_file
    text = None if path is None else _text.read(os.path.expanduser(path), MOST_KIB)
    try:
        entries = _with_flags({} if text is None else _parse(text), flags)
        return _read(entries, flags) if entries else ({}, {})
    except OptionError as error:
        raise OptionError(f"{path}: {error}" if path else str(error)) from None
