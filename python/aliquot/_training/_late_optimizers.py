"""An optimizer that is made after `prepare` is prepared at its first step.

Its own step would know nothing of master weights, the loss scale or `max_grad_norm`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._compile import _disable_dynamo
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from .._core import _model
from .._core._attributes import replaced
from .._core._patching import wrap
from .._optim import _optimizer
from .._optim._drivers import HALVES
from .._optim._walk import parameters_of


def _models_of(optimizer: Optimizer) -> list[_model.Prepared]:
    """The trained models that it has parameters of, unless it is a part of one's optimizer."""
    models = [] if _optimizer.is_prepared(optimizer) else _model.all_prepared()
    if any(each._driver.is_running for model in models for each in model.live_optimizers()):
        return []
    return [each for each in models if _optimizer.is_late(optimizer, each)]


@_disable_dynamo
def _first_step(optimizer: Any, closure: Callable[[], Any] | None = None) -> Any:
    # GradScaler has left these to an optimizer that was made with fused=True.
    if getattr(optimizer, "found_inf", None):
        return None
    if (scale := getattr(optimizer, "grad_scale", None)) is not None:
        torch._foreach_div_([p.grad for p in parameters_of(optimizer) if p.grad is not None], scale)
    used = dict.fromkeys(vars(optimizer).keys() & {"grad_scale", "found_inf"})
    with replaced(optimizer, **used):
        return optimizer._driver.step(closure)


@_disable_dynamo
def _before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
    if _optimizer.is_prepared(optimizer):
        return None
    if not (models := _models_of(optimizer)):
        _model.follow_changes_of(parameters_of(optimizer))
        return None
    idle = object.__new__(type(optimizer))
    _optimizer.adopt_late(optimizer, models)
    # The plain step is under way. It is given no parameters, and takes the real step as a closure.
    vars(idle).update(defaults=optimizer.defaults, param_groups=[], state={})
    idle._warned_capturable_if_run_uncaptured = True
    return (idle,), {"closure": functools.partial(_first_step, optimizer, *args[1:], **kwargs)}


def _load_unrounded(load: Callable[..., None], optimizer: Optimizer, state_dict: Any) -> None:
    """Torch rounds the state to the parameters' half precision, where the engine's is fp32."""
    load(optimizer, state_dict)
    if not _models_of(optimizer):
        return
    keys = (key for group in state_dict["param_groups"] for key in group["params"])
    for key, parameter in zip(keys, parameters_of(optimizer), strict=False):
        for name, saved in state_dict["state"].get(key, {}).items():
            loaded = optimizer.state.get(parameter, {}).get(name)
            if not torch.is_tensor(loaded) or loaded.dtype not in HALVES:
                continue
            if torch.equal(saved.to(loaded), loaded):  # A hook may have changed it.
                optimizer.state[parameter][name] = saved.to(loaded.device, copy=True)


@functools.cache
def adopt_from_now_on() -> None:
    register_optimizer_step_pre_hook(_before_step)
    wrap(Optimizer, "load_state_dict", _load_unrounded)
