"""Chooses how an unfused optimizer, one that the engine has no kernel for, is run.

Torch's own classes are known to update each parameter apart from the others. Any other is exact
both traced (see `_dataflow`) and whole. A dry run on a miniature only tells whether tracing
would save anything, and finds the optimizers that cannot work at all.
"""

import copy
import functools
import inspect
import operator
import re
import warnings
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from .. import _engine
from .._core import _random_state
from .._engine import Algorithm, Materialization, OptionError, Paging, is_deferred
from ._dataflow import CommunicatesError, DataFlow, NoCollectives, is_owned
from ._operators import eagerly
from ._residence import Residence
from ._side_effects import restoring_class_attributes, uses_other_objects
from ._unfused_call import Uses
from ._walk import is_generator, parameters_of, storage_of, tensors_in, walk

_STEPS = 3
_SIDE = 4
_UNFOLLOWED = "its step uses tensors in ways that cannot be followed"
_INDEPENDENT = operator.attrgetter(
    *("ASGD", "Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Muon", "NAdam"),
    *("RAdam", "RMSprop", "Rprop", "SGD", "SparseAdam"),
)(torch.optim)


@dataclass(frozen=True)
class StepTraits:
    """How an optimizer's step is run: by the fused kernel of `algorithm`, or else unfused."""

    materialization: Materialization = Materialization.OWNED
    why_whole: str = ""
    # No dry run has shown that it calls no collectives.
    may_communicate: bool = False
    # Where its parameters were before `prepare`.
    device: torch.device | None = None
    algorithm: Algorithm | None = None
    paging: Paging = Paging.BY_USE
    # The entries of the state that the dry run left.
    sample: list[Any] = field(default_factory=list)


def replaced_step(optimizer: Optimizer) -> Any:
    """The `step` that the program has set on this object, or None. A scheduler's does not count."""
    step: Any = vars(optimizer).get("step")
    file = getattr(getattr(step, "__code__", None), "co_filename", None)
    by_scheduler = file == torch.optim.lr_scheduler.__file__
    return None if by_scheduler and step.__wrapped__ is type(optimizer).step else step


def has_own_format(optimizer_class: type[Optimizer]) -> bool:
    return optimizer_class.state_dict is not Optimizer.state_dict


def _shrink_tensors(value: object, memo: dict[int, Any], seen: set[int]) -> None:
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        part = value.detach()[(slice(_SIDE),) * value.dim()]
        # Its real values would cost its whole initialisation.
        part = torch.ones_like(part, device="cpu") if is_deferred(value) else part.cpu().clone()
        small = part.float() if part.dtype in (torch.bfloat16, torch.float16) else part
        if isinstance(value, torch.nn.Parameter):
            small = torch.nn.Parameter(small, value.requires_grad)
            vars(small).update(vars(value))
        memo[id(value)] = small
    elif isinstance(value, dict | list | tuple | set):
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            _shrink_tensors(item, memo, seen)
    elif isinstance(value, Optimizer | torch.nn.Module):
        _shrink_tensors(vars(value), memo, seen)


def _miniature(optimizer: Optimizer) -> Optimizer:
    small = object.__new__(type(optimizer))
    memo: dict[int, Any] = {id(optimizer): small}
    _shrink_tensors(optimizer, memo, set())
    for name, value in vars(optimizer).items():
        if name != "step":
            hooks = name.startswith("_optimizer_") and name.endswith("_hooks")
            vars(small)[name] = type(value)() if hooks else copy.deepcopy(value, memo)
    for group in small.param_groups:
        if group.get("lr") == 0:  # as a warm-up schedule leaves it
            group["lr"] = group.get("initial_lr", 1e-3)
    return small


def _try_steps(optimizer: Optimizer, flow: DataFlow | None) -> Optimizer:
    """Gives the miniature."""
    small = _miniature(optimizer)
    parameters = [each for each in parameters_of(small) if each.requires_grad]
    generator = torch.Generator().manual_seed(0)
    with (
        _random_state.preserved(),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(),
        restoring_class_attributes(optimizer),
    ):
        warnings.simplefilter("ignore")
        for _ in range(_STEPS):
            for p in parameters:
                p.grad = torch.randn(p.shape, generator=generator, dtype=p.dtype)
            if flow is not None:
                flow.end(small)
                flow.begin(parameters)
            with eagerly(flow or NoCollectives()), Uses(flow, Residence()):
                # A schedule-free optimizer steps only in this mode.
                getattr(small, "train", lambda: None)()
                small.step()
            if flow is not None:
                flow.end(small)
    return small


def _obstacle_to_tracing(optimizer: Optimizer, untraced: Optimizer) -> str:
    """Steps a miniature as the rank that owns every parameter, and as one that owns none."""
    if has_own_format(type(optimizer)):
        return "it has a state_dict of its own"
    if any(is_generator(found.value) for found in walk(optimizer)):
        return "it draws random numbers"
    sent: list[torch.Tensor] = []

    def send(_parameter: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
        sent.append(_engine.copy_storage(tensor))
        return sent[-1]

    owner = DataFlow(lambda _: True, send)
    try:
        traced = _try_steps(optimizer, owner)
        pairs = zip(parameters_of(traced), parameters_of(untraced), strict=True)
        in_containers = set(map(id, tree_leaves(list(traced.state.values()))))
        if any(is_owned(v) and id(v) not in in_containers for v, *_ in tensors_in(traced)):
            return "its state has tensors inside other objects"
        if owner.drew:
            return "it draws random numbers"
        if not all(torch.allclose(one, other, 0, 0, equal_nan=True) for one, other in pairs):
            return "two dry runs of its step gave different weights"
        if owner.crossed:
            return "its step needs more than scalars on every rank"
        received = iter(sent)
        _try_steps(optimizer, DataFlow(lambda _: False, lambda *_: next(received)))
    except Exception:
        return _UNFOLLOWED
    return ""


def _entries_of(miniature: Optimizer) -> list[Any]:
    state = getattr(miniature, "state", None)
    return list(state.values()) if isinstance(state, dict) else []


def examine(optimizer: Optimizer, sharded: bool) -> StepTraits:
    """Raises OptionError if the optimizer cannot work. `sharded`: whether its state should be."""
    kind = type(optimizer)
    closure = OptionError(
        f"{kind.__name__} needs a closure, or another argument, to step; an optimizer that "
        "evaluates the model during its step cannot be sharded, so use one that steps on "
        "gradients alone"
    )
    arguments = inspect.signature(kind.step).parameters.values()
    required = [each.kind for each in arguments if each.default is each.empty]
    if required.count(inspect.Parameter.POSITIONAL_OR_KEYWORD) > 1:  # The first is `self`.
        raise closure
    device = next((each.device for each in parameters_of(optimizer)), None)
    whole = functools.partial(StepTraits, Materialization.WHOLE, device=device)
    if replaced_step(optimizer) is not None:
        return whole("its step was replaced before aliquot.prepare")
    if kind in _INDEPENDENT or kind.__module__.startswith("aliquot.deepspeed.ops."):
        return StepTraits()
    storages = set(map(storage_of, parameters_of(optimizer)))
    if any(storage_of(found.value) in storages for found in tensors_in(optimizer)):
        raise OptionError(
            f"{kind.__name__} holds a view of a parameter, which cannot follow it into the shards; "
            "hold the parameter itself, or a clone"
        )
    if uses_other_objects(optimizer):
        return whole("its code uses other objects of the program", may_communicate=True)
    try:
        untraced = _try_steps(optimizer, None)
    except CommunicatesError as error:
        raise OptionError(f"{kind.__name__} {error.why}") from None
    except Exception as error:
        wanted = re.search(r"(?i:closure)|'NoneType' object is not callable", str(error))
        # Sharpness-aware optimizers also step in two calls, with the second pass in between.
        if wanted and not hasattr(optimizer, "second_step"):
            raise closure from error
        # Perhaps it has a kernel for accelerators alone, which reads memory with no operator.
        return whole(
            "a dry run of its step on small tensors failed",
            may_communicate=True,
            paging=Paging.BY_CALL,
        )
    sample = _entries_of(untraced)
    if not sharded:
        return whole(sample=sample)
    obstacle = _obstacle_to_tracing(optimizer, untraced)
    if not obstacle:
        return StepTraits(Materialization.TRACED, device=device, sample=sample)
    paging = Paging.BY_CALL if obstacle == _UNFOLLOWED else Paging.BY_USE
    return whole(obstacle, paging=paging, sample=sample)
