"""Gives an accelerate loop the steps that it has without DeepSpeed.

With DeepSpeed, accelerate clips by the config and steps inside `backward`, and the loop's own
`clip_grad_norm_`, `step` and `zero_grad` do nothing.
"""

import math
from collections.abc import Callable
from typing import Any

import torch

from .._core._patching import wrap
from .._engine import Error
from .._optim._walk import parameters_of
from ..deepspeed._snapshots import as_views

_ATTRIBUTE = "_aliquot_steps"
_UNDIVIDED = "_aliquot_leaves_losses_undivided"
_MOST_PASSES_BEFORE_A_STEP = 1000


class _Steps:
    """One engine's. `default_limit` clips a step for which neither config nor loop has a limit."""

    def __init__(self, engine: Any, default_limit: float | None) -> None:
        self._engine, self._default_limit = engine, default_limit
        self._is_due = self._is_clipped = self._has_stepped = False
        self._passes = 0

    def backward(self, loss: torch.Tensor, ends_step: bool, **named: Any) -> None:
        self._engine.set_gradient_accumulation_boundary(ends_step)
        self._engine.backward(loss, **named)
        self._is_due = ends_step
        self._passes += ends_step
        if self._passes > _MOST_PASSES_BEFORE_A_STEP:
            self.require_a_step()

    def require_a_step(self) -> None:
        if self._passes and not self._has_stepped and not self._engine.global_steps:
            raise Error(
                "the loop has not called optimizer.step(), so nothing has been trained; call it "
                "after accelerator.backward, as without DeepSpeed"
            )

    def clip_grad_norm(self, parameters: Any, limit: float, order: float) -> Any:
        self._is_clipped = self._is_clipped or math.isfinite(limit)
        if (limit, order) == (self._engine.gradient_clipping(), 2):
            limit = math.inf  # The step clips, in the pass that updates.
        if math.isinf(limit) and not self._engine.shows_gradients():
            return self._engine.get_global_grad_norm()
        return torch.nn.utils.clip_grad_norm_(parameters, limit, order)

    def clip_grad_value(self, parameters: Any, limit: float) -> None:
        self._is_clipped = True
        torch.nn.utils.clip_grad_value_(parameters, limit)

    def _has_step_to_take(self, ends_step: bool) -> bool:
        """The loop may have called the loss's own `backward`."""
        has_gradients = (each.grad is not None for each in parameters_of(self._engine.optimizer))
        return self._is_due or (ends_step and any(has_gradients))

    def step(self, ends_step: bool) -> None:
        self._has_stepped = True
        if not self._has_step_to_take(ends_step):
            return
        if self._default_limit and not self._is_clipped and not self._engine.gradient_clipping():
            self.clip_grad_norm(parameters_of(self._engine.optimizer), self._default_limit, 2)
        self._is_due = self._is_clipped = False
        self._engine.set_gradient_accumulation_boundary(True)
        self._engine.step()

    def zero_grad(self, ends_step: bool) -> None:
        """A step clears the gradients itself, so this is for a loop that gives one up."""
        if self._has_step_to_take(ends_step and self._engine.gradient_accumulation_steps() == 1):
            self._engine.zero_grad()
        self._is_due = self._is_clipped = False


def leave_losses_undivided(accelerator: Any) -> None:
    """A Trainer divides them by the accumulation count itself."""
    setattr(accelerator, _UNDIVIDED, True)


def follow(accelerator: Any, engine: Any, optimizer: Any, default_limit: float | None) -> None:
    """`optimizer` is what `accelerator.prepare` has given for the engine's."""
    wrapper = accelerator.deepspeed_engine_wrapped
    if _steps_of(accelerator) is not None and wrapper.engine is not engine:
        raise Error("with DeepSpeed an Accelerator trains one model; make another for this one")
    steps = _Steps(engine, default_limit)
    # It stays with the first model that was prepared, which may be one that is not trained.
    vars(wrapper).update({"engine": engine, _ATTRIBUTE: steps})
    setattr(optimizer, _ATTRIBUTE, steps)


def _steps_of(accelerator: Any) -> _Steps | None:
    return getattr(getattr(accelerator, "deepspeed_engine_wrapped", None), _ATTRIBUTE, None)


def _backward(plain: Callable[..., None], accelerator: Any, loss: Any, **named: Any) -> None:
    if (steps := _steps_of(accelerator)) is not None:
        named.setdefault("scale_wrt_gas", not hasattr(accelerator, _UNDIVIDED))
        steps.backward(loss, accelerator.sync_gradients, **named)
    elif accelerator.deepspeed_plugin is not None:
        raise Error("give the model and its optimizer to one call of accelerator.prepare")
    else:
        plain(accelerator, loss, **named)


def _clip_grad_norm(
    plain: Callable[..., Any],
    accelerator: Any,
    parameters: Any,
    max_norm: float,
    norm_type: Any = 2,
) -> Any:
    if (steps := _steps_of(accelerator)) is None:
        return plain(accelerator, parameters, max_norm, norm_type)
    return steps.clip_grad_norm(parameters, max_norm, norm_type)


def _clip_grad_value(
    plain: Callable[..., None], accelerator: Any, parameters: Any, clip_value: float
) -> None:
    if (steps := _steps_of(accelerator)) is None:
        return plain(accelerator, parameters, clip_value)
    steps.clip_grad_value(parameters, clip_value)


def _get_state_dict(plain: Callable[..., Any], accelerator: Any, *given: Any, **named: Any) -> Any:
    if (steps := _steps_of(accelerator)) is not None:
        steps.require_a_step()
    with as_views():
        return plain(accelerator, *given, **named)


def _step(_plain: object, optimizer: Any, closure: object = None) -> None:
    if closure is not None:
        raise Error("under aliquot run, optimizer.step() takes no closure; call backward before it")
    getattr(optimizer, _ATTRIBUTE).step(optimizer.gradient_state.sync_gradients)


def _zero_grad(_plain: object, optimizer: Any, set_to_none: object = None) -> None:
    getattr(optimizer, _ATTRIBUTE).zero_grad(optimizer.gradient_state.sync_gradients)


def adapt(accelerator: type, optimizer: type) -> None:
    """`optimizer` is accelerate's wrapper of DeepSpeed's."""
    wrap(optimizer, "step", _step)
    wrap(optimizer, "zero_grad", _zero_grad)
    wrap(accelerator, "backward", _backward)
    wrap(accelerator, "clip_grad_norm_", _clip_grad_norm)
    wrap(accelerator, "clip_grad_value_", _clip_grad_value)
    wrap(accelerator, "get_state_dict", _get_state_dict)
