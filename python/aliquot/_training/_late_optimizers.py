"""An optimizer that is made after `prepare` is prepared at its first step.

Its own step would know nothing of master weights, the loss scale or `max_grad_norm`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from .._core import _model
from .._engine import Error
from .._optim import _optimizer
from .._optim._walk import parameters_of


def _models_of(optimizer: Optimizer) -> list[_model.Prepared]:
    """The trained models that it has parameters of, unless it is a part of one's optimizer."""
    held, found = {id(each) for each in parameters_of(optimizer) if each.requires_grad}, []
    for prepared in _model.all_prepared():
        if any(each._driver.is_running for each in prepared.live_optimizers()):
            return []
        late = (id(each) for _, each in prepared.late_parameters())
        if prepared.trained and not (held.isdisjoint(prepared.names) and held.isdisjoint(late)):
            found.append(prepared)
    return found


def _first_step(optimizer: Any, closure: Callable[[], Any] | None = None) -> Any:
    # GradScaler has left these to an optimizer that was made with fused=True.
    if getattr(optimizer, "found_inf", None):
        return None
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:
        torch._foreach_div_([p.grad for p in parameters_of(optimizer) if p.grad is not None], scale)
    return optimizer._driver.step(closure)


def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or _optimizer.is_prepared(optimizer):
        return None
    if not (models := _models_of(optimizer)):
        _model.follow_changes_of(parameters_of(optimizer))
        return None
    plain = type(optimizer)
    if len(models) > 1 or not plain.__module__.startswith("torch.optim."):
        raise Error(
            f"this {plain.__name__} trains a prepared model, and was not given to aliquot.prepare; "
            "give it to that call. Only torch's own optimizers, each for one model, can come later"
        )
    models[0].shard_again("an optimizer was made", optimizer)
    # The plain step is under way. It is given no parameters, and takes the real step as a closure.
    idle = object.__new__(plain)
    vars(idle).update(defaults=optimizer.defaults, param_groups=[], state={})
    return (idle,), {"closure": functools.partial(_first_step, optimizer, *args[1:], **kwargs)}


@functools.cache
def adopt_from_now_on() -> None:
    register_optimizer_step_pre_hook(_before_step)
