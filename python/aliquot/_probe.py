"""Finds out whether an optimizer that the engine does not know can be divided among ranks.

Each rank will give it gradients for only the parameters that the rank owns. That is right only if
no parameter's update depends on another's gradient, so a miniature copy is run both ways.
"""

from __future__ import annotations

import copy
import inspect
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

from ._engine import OptionError, is_deferred

_STEPS = 3
_SIDE = 4


@dataclass(frozen=True)
class Habits:
    """What its step does besides updating."""

    clears_gradients: bool = False
    clears_to_none: bool = False


class _CommunicatesError(Exception):
    pass


class _NoCollectives(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise _CommunicatesError
        return func(*args, **(kwargs or {}))


def _shrink_tensors(value: object, memo: dict[int, Any], seen: set[int]) -> None:
    if id(value) in seen:
        return
    seen.add(id(value))
    if isinstance(value, torch.Tensor):
        corner = value.detach()[(slice(_SIDE),) * value.dim()]
        # Its real values would cost its whole initialisation.
        corner = (
            torch.ones_like(corner, device="cpu") if is_deferred(value) else corner.cpu().clone()
        )
        small = corner.float() if corner.dtype in (torch.bfloat16, torch.float16) else corner
        if isinstance(value, torch.nn.Parameter):
            small = torch.nn.Parameter(small, value.requires_grad)
            vars(small).update(vars(value))
        memo[id(value)] = small
    elif isinstance(value, dict):
        for item in (*value.keys(), *value.values()):
            _shrink_tensors(item, memo, seen)
    elif isinstance(value, list | tuple | set):
        for item in value:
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
    return small


def _run(optimizer: Optimizer, kept: slice) -> list[torch.Tensor]:
    """Steps a miniature in which only the `kept` parameters have gradients, and gives them all."""
    small = _miniature(optimizer)
    parameters = [p for group in small.param_groups for p in group["params"] if p.requires_grad]
    for group in small.param_groups:
        if group.get("lr") == 0:  # as a warm-up schedule leaves it
            group["lr"] = group.get("initial_lr", 1e-3)
    numbers = torch.Generator().manual_seed(0)
    gradients = [100 * torch.randn(p.shape, generator=numbers, dtype=p.dtype) for p in parameters]
    with torch.random.fork_rng(devices=[]), _NoCollectives():
        for step in range(_STEPS):
            for parameter, gradient in zip(parameters[kept], gradients[kept], strict=True):
                parameter.grad = gradient + step
            small.step()
    return parameters


def _needs_closure(optimizer: Optimizer) -> bool:
    arguments = inspect.signature(type(optimizer).step).parameters.values()
    ordinary = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return sum(each.kind == ordinary and each.default is each.empty for each in arguments) > 1


def _is_separable(optimizer: Optimizer, together: list[torch.Tensor]) -> bool:
    for kept in (slice(0, None, 2), slice(1, None, 2)):
        try:
            apart = _run(optimizer, kept)
        except Exception:
            return False
        for one, other in zip(together[kept], apart[kept], strict=True):
            if not torch.allclose(one, other, rtol=1e-6, atol=0, equal_nan=True):
                return False
    return True


def examine(optimizer: Optimizer, divided: bool) -> Habits:
    """Raises OptionError if the optimizer cannot work, or cannot be `divided` among ranks."""
    name = type(optimizer).__name__
    closure = OptionError(
        f"{name} needs a closure, or another argument, to step; an optimizer that evaluates the "
        "model during its step cannot be sharded, so use one that steps on gradients alone"
    )
    if _needs_closure(optimizer):
        raise closure
    if type(optimizer).__module__.startswith("torch.optim."):
        return Habits()
    try:
        together = _run(optimizer, slice(None))
    except _CommunicatesError:
        raise OptionError(
            f"{name} communicates between ranks itself, which is Aliquot's work; use its "
            "single-process form"
        ) from None
    except Exception as error:
        if "closure" in str(error).lower() or "'NoneType' object is not callable" in str(error):
            raise closure from error
        warnings.warn(
            f"Aliquot could not try {name} on small tensors ({error!r}), and assumes that it "
            "updates each parameter from that parameter's gradient alone; if not, use stage=0",
            stacklevel=4,
        )
        return Habits()
    if divided and not _is_separable(optimizer, together):
        raise OptionError(
            f"{name}'s update of a parameter depends on other parameters' gradients or on random "
            "numbers, so its state cannot be divided among ranks; use stage=0"
        )
    cleared = bool(together) and all(p.grad is None or not p.grad.any() for p in together)
    return Habits(cleared, all(p.grad is None for p in together))
