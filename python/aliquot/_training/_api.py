"""The calls on a prepared model."""

import contextlib
import copy
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from .. import _engine
from .._core import _quantised
from .._core._batches import data_in
from .._core._example import read_loss
from .._core._model import Prepared, always, find, has_gradient
from .._core._pipeline import leave, naming_the_line
from .._engine import Error
from .._optim import _optimizer

_Model = TypeVar("_Model", bound=nn.Module)
_Batch = TypeVar("_Batch")

cmake_prefix_path = str(Path(_engine.__file__).parent)
"""For CMAKE_PREFIX_PATH, so that a C++ project can `find_package(Aliquot)`."""


@dataclass(frozen=True)
class Layout:
    """This rank's mesh coordinates. Give it part `data_rank` of `data_size` of the data."""

    data_rank: int
    data_size: int
    pipeline_rank: int
    pipeline_size: int
    tensor_rank: int
    tensor_size: int
    context_rank: int = 0
    context_size: int = 1
    expert_rank: int = 0
    expert_size: int = 1


@dataclass(frozen=True)
class Stats:
    """What this rank's engine holds and has done. docs/reference.md describes each field."""

    transport: str
    hosts: int
    memory: dict[str, dict[str, int]]
    predicted: dict[str, int]
    predicted_peak_bytes: int
    peak_bytes: int
    peak_activation_bytes: int
    divided_operators: int
    undivided_operators: int
    peak_tiled_bytes: int
    gathering_operators: list[str]
    plan: str
    data_parallel: dict[str, int]
    gathered_bytes: int
    peak_gathered_bytes: int
    bytes_sent: int
    bytes_within_host: int
    bytes_between_hosts: int
    bytes_received: int
    collectives: int
    disk_bytes_read: int
    disk_bytes_written: int
    seconds: dict[str, float]
    steps: int
    skipped_steps: int
    loss_scale: float
    grad_norm: float | None
    clipped_grad_norm: float | None


def layout(model: nn.Module) -> Layout:
    """This rank's coordinates among the ranks that train `model`."""
    return Layout(*find(model).runtime.layout())


def stats(model: nn.Module) -> Stats:
    """Memory by kind and tier, predicted and real peak, traffic, time by phase, and steps."""
    return Stats(**find(model).runtime.stats())


def train_step(
    model: _Model,
    optimizer: Optimizer | Sequence[Optimizer],
    loss_fn: Callable[[_Model, _Batch], Any],
    micro_batches: Iterable[_Batch],
) -> float:
    """Run one whole step, and return the mean loss over all ranks. All ranks call it.

    `loss_fn(model, batch)` returns a mean loss, and then every micro-batch of every rank weighs
    the same; or `(sum, count)`, and then the gradient is that of all sums over all counts. Ranks
    may have different numbers of micro-batches, or none. Gradients are cleared before and after.
    """
    prepared = find(model)
    drivers = _optimizer.adopted_drivers(prepared, optimizer)
    if not drivers:
        raise Error("train_step needs the optimizer that was prepared with this model")
    prepared.follow_changes()
    prepared.stepped_by = [weakref.ref(each.optimizer) for each in drivers]
    work = _work(prepared, model, loss_fn, micro_batches)
    return prepared.runtime.train_step(work, prepared.step)


def eval_step(
    model: _Model, loss_fn: Callable[[_Model, _Batch], Any], micro_batches: Iterable[_Batch]
) -> float:
    """As `train_step`, with forward passes alone and no gradients. All ranks call it.

    It leaves `model.training` as it is. In a pipeline `loss_fn` runs to its end only on the last
    stage, which is where it can collect predictions.
    """
    prepared = find(model)
    work = _work(prepared, model, loss_fn, micro_batches)
    return prepared.drain("aliquot.eval_step()").eval_step(work)


def _work(
    prepared: Prepared, model: _Model, loss_fn: Callable[..., Any], micro_batches: Iterable[Any]
) -> _engine.StepInput:
    if isinstance(micro_batches, torch.Tensor) or hasattr(micro_batches, "keys"):
        raise Error(
            f"micro_batches is a {type(micro_batches).__name__}; it must be a list of batches, "
            "such as [batch]"
        )
    batches = list(micro_batches)

    def loss_of(index: int) -> tuple[torch.Tensor, float | None]:
        with naming_the_line(Error):
            return read_loss(loss_fn(model, batches[index]))

    at = layout(model)
    data = data_in(batches) if at.pipeline_size * at.tensor_size * at.context_size > 1 else []
    return _engine.StepInput(len(batches), loss_of, leave, data, prepared.buffers.current)


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """A copy of the plain model's `state_dict`: whole, in master precision, on the CPU.

    All ranks call it, and all get the same. Tied names share one tensor.
    """
    find(model).follow_changes(always)
    prepared = find(model)
    runtime = prepared.drain("aliquot.full_state_dict()")
    prepared.restore_parts()
    entries = model.state_dict(keep_vars=True)
    tensors = {name: value for name, value in entries.items() if torch.is_tensor(value)}
    parts = [part for each in tensors.items() for part in _quantised.plain_tensors(*each)]
    wholes = zip(parts, runtime.full_state_dict(parts), strict=True)
    copies = {id(part): whole for (_, part), whole in wholes}
    for name, value in entries.items():
        if name in tensors:
            entries[name] = _quantised.rebuilt(value, lambda part: copies[id(part)])
        else:
            entries[name] = copy.deepcopy(value)
    return entries


@contextlib.contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """All the weights, unsharded at once: for C++ extensions, and on a model that is split.

    Any ranks may enter it. Writes are kept, and if all ranks enter, a write by one reaches them all
    when the block ends.
    """
    with gathered_only(find(model), None):
        yield


@contextlib.contextmanager
def gathered_only(prepared: Prepared, parameters: list[Any] | None) -> Iterator[None]:
    """`gathered`, which need not unshard the other parameters. None stands for all."""
    runtime = prepared.drain("aliquot.gathered()")
    if parameters is not None:
        prepared.restore_parts()
        parameters = [part for each in parameters for _, part in _quantised.plain_tensors("", each)]
    runtime.enter_gathered(parameters)
    try:
        yield
    except BaseException:
        runtime.leave_gathered(False)
        raise
    runtime.leave_gathered(True)


def untile(tensor: torch.Tensor) -> torch.Tensor:
    """Give a tiled tensor ordinary memory, whatever the budget, and return it.

    Another thread needs that, and so does a C++ extension that is not an operator. Other tensors
    stay as they are.
    """
    _engine.untile(tensor)
    return tensor


def grad_norm(model: nn.Module) -> float:
    """The global norm of the gradients, as they are now. All ranks call it."""
    find(model).follow_changes(has_gradient)
    return find(model).runtime.grad_norm()


def full_grad(model: nn.Module, name: str) -> torch.Tensor | None:
    """A copy of one parameter's whole gradient, or None if it has none. All ranks call it."""
    find(model).follow_changes(has_gradient)
    return find(model).runtime.full_grad(name)
