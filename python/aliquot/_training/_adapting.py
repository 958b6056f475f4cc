"""What the adapters to DeepSpeed's interface, Transformers and Lightning have in common."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .. import _engine
from .._core import _quantised
from .._engine import OptionError
from .._optim._walk import parameters_of
from ._api import stats

_LOCAL_RANKS = ("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")

in_own_trainer = ContextVar("in_own_trainer", default=False)
"""While `aliquot.transformers.Trainer` makes itself, or its Accelerator."""


@contextlib.contextmanager
def as_own_trainer() -> Iterator[None]:
    token = in_own_trainer.set(True)
    try:
        yield
    finally:
        in_own_trainer.reset(token)


def local_rank() -> int:
    return int(next((os.environ[name] for name in _LOCAL_RANKS if name in os.environ), 0))


def accelerator() -> torch.device | None:
    if os.environ.get("DS_ACCELERATOR") == "cpu":
        return None
    return torch.accelerator.current_accelerator(check_available=True)


def take_device() -> torch.device:
    """This rank's device, which becomes the current one."""
    if (kind := accelerator()) is None:
        return torch.device("cpu")
    # A scheduler may show each rank only its own.
    index = local_rank() if torch.accelerator.device_count() > 1 else 0
    torch.accelerator.set_device_index(index)
    return torch.device(kind.type, index)


def is_empty(model: nn.Module) -> bool:
    return any(_engine.is_deferred(each) for _, each in _quantised.parameters_of(model))


def read_own_options(given: object) -> dict[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        kind = type(given).__name__
        raise OptionError(f"aliquot is a {kind}; it must be a dict of prepare's options")
    return dict(given or {})


def refuse_split_models(options: Mapping[str, Any], loop: str) -> None:
    for name in ("pipeline", "tensor"):
        if options.get(name) not in (None, 1):
            raise OptionError(
                f"{name}={options[name]!r} needs several ranks to share each batch, and {loop} "
                "gives each its own; use a ZeRO stage, or your own loop with aliquot.train_step"
            )


def refuse_partitioned(model: nn.Module) -> None:
    if any(hasattr(each, "ds_id") for each in model.parameters()):
        raise OptionError(
            "DeepSpeed itself has already partitioned this model; start the script with aliquot run"
        )


def is_fp16(options: Mapping[str, Any]) -> bool:
    return options["precision"] in ("fp16", torch.float16)


def is_bf16(options: Mapping[str, Any]) -> bool:
    return options["precision"] in ("bf16", torch.bfloat16)


def drop_other_gradients(model: nn.Module, optimizer: Optimizer) -> None:
    """So that the norm that is clipped is that of the optimizer's parameters."""
    own = set(map(id, parameters_of(optimizer)))
    for parameter in model.parameters():
        if id(parameter) not in own:
            parameter.grad = None


class Skips:
    """Tells whether the engine has skipped a step. `happened` waits for the device."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._seen = 0

    def before_step(self) -> None:
        self._seen = stats(self._model).skipped_steps

    def happened(self) -> bool:
        return stats(self._model).skipped_steps > self._seen


def wrap_method(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """This object's method becomes `wrapper`, whose first argument is the method as it was."""
    setattr(owner, name, functools.partial(wrapper, getattr(owner, name)))


def copy_to_cpu(tensor: torch.Tensor) -> torch.Tensor:
    """All-gathers a sharded weight only for this copy, and without the other ranks' programs."""
    return _quantised.rebuilt(tensor, lambda part: part.detach().to("cpu", copy=True))
