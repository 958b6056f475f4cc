"""`plan`, its options and its result."""

import json
import numbers
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _engine
from .._core import _example, _model, _options, _quantised, _tensor
from .._engine import OptionError
from .._training._record import Peak, report_files
from . import _figures
from ._models import source_of


@dataclass(frozen=True)
class Forecast:
    """What one layout would take. docs/planning.md describes each field."""

    stage: int
    pipeline: int
    tensor: int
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
    bubble: float
    seconds: float
    fits: bool
    options: dict[str, Any]
    call: str


@dataclass(frozen=True)
class Plan:
    """Layouts that fit come first, from the quickest. As a string it is the table."""

    parameters: int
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
_OF_PREPARE = ("stage", "precision", "pipeline", "tensor", "activations", "schedule")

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
    **{name: _options.READERS[name] for name in (*_OF_PREPARE, "tensor_plan", "offload_dir")},
    "offload": _options.read_text,
    "optimizer_floats": _options.read_count,
    "classic": _options.read_flag,
    "fewest": _options.read_flag,
}


def _read(given: dict[str, Any]) -> tuple[_engine.Cluster, _engine.PlanOptions]:
    cluster, settings = _engine.Cluster(), _engine.PlanOptions()
    settings.files = report_files(given.pop("report", None), given.pop("trace", None))
    for name, value in given.items():
        if name not in CLUSTER and name not in SETTINGS:
            nearest = _engine.nearest(name, [*CLUSTER, *SETTINGS, "largest", "report", "trace"])
            raise OptionError(f"plan has no option '{name}'; the nearest is '{nearest}'")
        if value is not None:
            target = cluster if name in CLUSTER else settings
            setattr(target, name, (CLUSTER | SETTINGS)[name](name, value))
    return cluster, settings


def _describe(
    build: Callable[[], Any], name: str
) -> tuple[_model.Named, _model.Named, _engine.TensorHints, Callable[[], torch.Tensor]]:
    built = build()
    if not isinstance(built, tuple | list) or len(built) != 2:
        raise OptionError(
            f"{name} returned a {type(built).__name__}; it must return the model and its example: "
            "model, (loss_fn, micro_batch)"
        )
    model = built[0]
    _model.check_model(model)
    example = _example.runner(model, _example.as_example(built[1]))
    parameters = _quantised.parameters_of(model)
    return parameters, _model.Buffers(model).current(), _tensor.hints(model), example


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
        device: A preset, such as "h100" or "cpu"; or "here", which measures this machine.
        ranks, ranks_per_host, device_memory, host_memory, disk_space, flops, memory_bandwidth,
            within_host, between_hosts, to_host, to_disk: Each replaces the preset's figure.
        stage, pipeline, tensor, activations: As for `prepare`. Those left out are searched.
            Tiling is tried where nothing else fits, unless `activations` is given.
        offload: Searched likewise: "none", "optimizer-host", "host", "optimizer-disk" or "disk".
        precision, schedule, tensor_plan, offload_dir: As for `prepare`; bf16 by default.
        optimizer_floats: fp32 values of optimizer state a parameter; Adam's 2 by default.
        classic: Count the ZeRO paper's 16 bytes a parameter in place of 14.
        report, trace: Files for the first layout's pictures, as for `record`.

    Raises:
        OptionError: An option or the model cannot be taken.
    """
    cluster, settings = _read(dict(options))
    if _options.read_flag("largest", largest) == (model is not None):
        raise OptionError("plan needs either a model or largest, and not both")
    if model is None:
        made = _engine.plan_largest(cluster, settings)
    elif isinstance(model, numbers.Real) or (isinstance(model, str) and _figures.is_count(model)):
        made = _engine.plan_size(_figures.count("parameters", model), cluster, settings)
    else:
        given = None if options.get("micro_batch") is None else settings.micro_batch
        build, name, settings.micro_batch, sequence = source_of(model, given, settings.sequence)
        name = name.encode(errors="replace").decode()
        made = _engine.plan_built(lambda: _describe(build, name), name, sequence, cluster, settings)
    data = json.loads(made.json)
    return Plan(
        data["parameters"],
        data["cluster"],
        {int(stage): count for stage, count in data["model_state_bytes"].items()},
        [Forecast(**each | {"peak": Peak(**each["peak"])}) for each in data["layouts"]],
        made.text,
        made.json,
    )
