"""`plan`, its options and its result."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from .. import _engine
from .._core import _options
from .._engine import OptionError
from .._training._record import Peak, report_files
from . import _figures, _tuning
from ._builder import Builder
from ._models import is_count


@dataclass(frozen=True)
class Forecast:
    """What one layout would take. docs/planning.md describes each field."""

    stage: int
    pipeline: int
    tensor: int
    context: int
    experts: int
    offload: str
    activations: str
    data_size: int
    micro_batches: int
    peak: Peak
    host_bytes: int
    disk_bytes: int
    tile_bytes: int
    tiled_bytes: int
    traffic: dict[str, int]
    collectives: int
    bubble: float
    seconds: float
    fits: bool
    options: dict[str, Any]
    reference_options: dict[str, Any] | None
    call: str


@dataclass(frozen=True)
class Plan:
    """Layouts that fit come first, from the quickest. As a string it is the table."""

    parameters: int
    trained_parameters: int
    quantised_parameters: int
    cluster: dict[str, Any]
    model_state_bytes: dict[int, int]
    layouts: list[Forecast] = field(repr=False)
    text: str = field(repr=False)
    json: str = field(repr=False)

    def __str__(self) -> str:
        return self.text


def _positive(name: str, value: object) -> int:
    count = _options.read_whole_number(name, value, 2**30)
    if count < 1:
        raise OptionError(f"{name}={value!r} is not at least 1")
    return count


_Readers = dict[str, Callable[[str, object], object]]
_RATES = ("memory_bandwidth", "within_host", "between_hosts", "to_host", "to_disk")
_OF_PREPARE = ("stage", "precision", "pipeline", "tensor", "context", "experts", "activations")
_NOT_SEARCHED = ("schedule", "tensor_plan", "expert_modules", "offload_dir")

CLUSTER: _Readers = {
    "device": lambda name, value: _options.read_text(name, value).lower(),
    "ranks": _positive,
    "ranks_per_host": _positive,
    **dict.fromkeys(("device_memory", "host_memory", "disk_space"), _figures.size),
    "flops": _figures.flops,
    **dict.fromkeys(_RATES, _figures.rate),
}
SETTINGS: _Readers = {
    **dict.fromkeys(("batch", "micro_batch", "sequence"), _positive),
    **{name: _options.READERS[name] for name in (*_OF_PREPARE, *_NOT_SEARCHED)},
    "offload": _options.read_text,
    "optimizer_floats": _options.read_count,
    "classic": _options.read_flag,
    "fewest": _options.read_flag,
}
KEYWORDS = [*CLUSTER, *SETTINGS, *_tuning.READERS, "ref_model", "largest", "report", "trace"]


def _read(given: dict[str, Any]) -> tuple[_engine.Cluster, _engine.PlanOptions]:
    cluster, settings = _engine.Cluster(), _engine.PlanOptions()
    settings.files = report_files(given.pop("report", None), given.pop("trace", None))
    for name, value in given.items():
        if name not in CLUSTER and name not in SETTINGS:
            nearest = _engine.nearest(name, KEYWORDS)
            raise OptionError(f"plan has no option '{name}'; the nearest is '{nearest}'")
        if value is not None:
            target = cluster if name in CLUSTER else settings
            setattr(target, name, (CLUSTER | SETTINGS)[name](name, value))
    return cluster, settings


def plan(model: object = None, *, largest: bool = False, **options: Any) -> Plan:
    """Say what each way of training a model on a cluster would take, before any weight exists.

    Args:
        model: A count of parameters (`"7.5B"`, `7.5e9`); a Hugging Face name, folder,
            `config.json` or configuration; or a function, or `"file.py:function"`, that returns
            `model, (loss_fn, micro_batch)`.
        largest: In place of a model: find the largest Transformer that fits.

    Keyword Args:
        fewest: In place of `ranks`: find the fewest on which the model fits.
        batch, micro_batch, sequence: Rows of a step over all ranks, rows of a pass, and tokens a
            row. A function is given the last two if it has arguments of those names.
        lora_r, lora_target_modules, lora_modules_to_save, lora_dropout: Add PEFT's LoRA to a count
            or a Hugging Face model. A function adds its own.
        half_adapters: The adapters are in the plan's precision, and not in PEFT's fp32.
        load_in_4bit, load_in_8bit, use_bnb_nested_quant: Quantise that base with bitsandbytes.
        ref_model: A frozen model that runs each micro-batch too, as in DPO and GRPO: any `model`,
            or True or "copy" for this one, which with PEFT is its base with the adapters off.
        device: A preset, such as "h100" or "cpu"; or "here", which measures this machine.
        ranks, ranks_per_host, device_memory, host_memory, disk_space, flops, memory_bandwidth,
            within_host, between_hosts, to_host, to_disk: Each replaces the preset's figure.
        stage, pipeline, tensor, activations: As for `prepare`. Those left out are searched.
            Tiling is tried where nothing else fits, unless `activations` is given.
        context, experts: Likewise. `context` is tried if the batch is too small for all ranks, or
            nothing fits without tiling. `experts=1` shards experts like other weights.
        offload: Searched likewise: "none", "optimizer-host", "host", "optimizer-disk" or "disk".
        precision, schedule, tensor_plan, expert_modules, offload_dir: As for `prepare`; bf16 by
            default.
        optimizer_floats: fp32 values of optimizer state a parameter; Adam's 2 by default.
        classic: Count the ZeRO paper's 16 bytes a parameter in place of 14.
        report, trace: Files for the first layout's pictures, as for `record`.

    Raises:
        OptionError: An option or the model cannot be taken.
    """
    given = dict(options)
    tuning, ref_model = _tuning.read(given), given.pop("ref_model", None)
    cluster, settings = _read(given)
    if _options.read_flag("largest", largest) == (model is not None):
        raise OptionError("plan needs either a model or largest, and not both")
    rows = None if options.get("micro_batch") is None else settings.micro_batch
    plain = tuning == _tuning.Tuning() and (ref_model is None or ref_model is False)
    with Builder(rows, settings.sequence, tuning, ref_model) as builder:
        if model is None and plain:
            made = _engine.plan_largest(cluster, settings)
        elif model is None:
            least = tuning.least_bytes()
            made = _engine.plan_largest_built(builder.source, least, cluster, settings)
        elif is_count(model) and plain:
            made = _engine.plan_size(_figures.count("parameters", model), cluster, settings)
        else:
            source = builder.source(model)
            settings.micro_batch = builder.micro_batch
            made = _engine.plan_built(source, cluster, settings)
    data = json.loads(made.json)
    return Plan(
        data["parameters"],
        data["trained_parameters"],
        data["quantised_parameters"],
        data["cluster"],
        {int(stage): count for stage, count in data["model_state_bytes"].items()},
        [Forecast(**each | {"peak": Peak(**each["peak"])}) for each in data["layouts"]],
        made.text,
        made.json,
    )
