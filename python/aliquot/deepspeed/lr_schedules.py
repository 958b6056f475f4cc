"""DeepSpeed's learning-rate schedules, with its arguments and its values.

`last_batch_iteration` is -1 during the first optimizer step, so a warm-up spends its first two
steps at its lowest rate.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from . import _values

__all__ = ["LRRangeTest", "OneCycle", "WarmupCosineLR", "WarmupDecayLR", "WarmupLR"]
VALID_LR_SCHEDULES = list(__all__)

_Rates = float | Sequence[float]


def _by_group(optimizer: Optimizer, name: str, value: _Rates) -> list[float]:
    groups = len(optimizer.param_groups)
    values = list(value) if isinstance(value, list | tuple) else [value] * groups
    if len(values) != groups:
        raise ValueError(f"{name} has {len(values)} values, and the optimizer {groups} groups")
    return [_values.number(name, each) for each in values]


def _between(low: list[float], high: list[float], part: float) -> list[float]:
    return [a + (b - a) * part for a, b in zip(low, high, strict=True)]


def _rates_of(optimizer: Optimizer) -> list[float]:
    return [float(group["lr"]) for group in optimizer.param_groups]


class _Schedule:
    def __init__(self, optimizer: Optimizer, last_batch_iteration: int) -> None:
        """A subclass calls this last, as it sets the first rates."""
        self.optimizer = optimizer
        self.last_batch_iteration = last_batch_iteration
        if last_batch_iteration == -1:
            self._apply()

    def _apply(self) -> None:
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            if torch.is_tensor(group["lr"]):
                group["lr"].fill_(rate)
            else:
                group["lr"] = rate

    def get_lr(self) -> list[float]:
        """Each group's rate at `last_batch_iteration`."""
        raise NotImplementedError

    def get_last_lr(self) -> list[float]:
        """The rates that the next optimizer step will use."""
        return _rates_of(self.optimizer)

    def step(self, last_batch_iteration: int | None = None) -> None:
        """Moves on by one step, or to the one given."""
        if last_batch_iteration is None:
            last_batch_iteration = self.last_batch_iteration + 1
        self.last_batch_iteration = last_batch_iteration
        self._apply()

    def state_dict(self) -> dict[str, Any]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, sd: dict[str, Any]) -> None:
        self.last_batch_iteration = sd["last_batch_iteration"]


class _Warmup:
    def __init__(self, steps: int, shape: str) -> None:
        self.steps = max(2, int(_values.size("warmup_num_steps", steps)))
        self._linear = _values.one_of("log", "linear")("warmup_type", shape) == "linear"

    def part(self, at: int) -> float:
        """How much of the warm-up is done, from 0 to 1."""
        at = max(at, 0)
        return min(1.0, at / self.steps if self._linear else math.log(at + 1, self.steps))


class WarmupLR(_Schedule):
    """Rises to `warmup_max_lr`, by default the optimizer's rate, and stays there."""

    def __init__(
        self,
        optimizer: Optimizer,
        warmup_min_lr: _Rates = 0.0,
        warmup_max_lr: _Rates | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        highest = _rates_of(optimizer) if warmup_max_lr is None else warmup_max_lr
        self._low = _by_group(optimizer, "warmup_min_lr", warmup_min_lr)
        self._high = _by_group(optimizer, "warmup_max_lr", highest)
        self._warmup = _Warmup(warmup_num_steps, warmup_type)
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        return _between(self._low, self._high, self._warmup.part(self.last_batch_iteration))


class WarmupDecayLR(WarmupLR):
    """Rises, and then falls in a line to `warmup_min_lr` at `total_num_steps`."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_lr: _Rates = 0.0,
        warmup_max_lr: _Rates | None = 0.001,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps: int = _values.size("total_num_steps", total_num_steps)
        warmup = (warmup_min_lr, warmup_max_lr, warmup_num_steps, warmup_type)
        super().__init__(optimizer, *warmup, last_batch_iteration)

    def get_lr(self) -> list[float]:
        if self.last_batch_iteration < self._warmup.steps:
            return super().get_lr()
        left = max(0, self.total_num_steps - self.last_batch_iteration)
        falling = max(1, self.total_num_steps - self._warmup.steps)
        return _between(self._low, self._high, left / falling)


class WarmupCosineLR(_Schedule):
    """Rises to the optimizer's rate, and then falls along a cosine to `cos_min_ratio` of it."""

    def __init__(
        self,
        optimizer: Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps: int = _values.size("total_num_steps", total_num_steps)
        self._warmup = _Warmup(warmup_num_steps, warmup_type)
        self._first = _values.number("warmup_min_ratio", warmup_min_ratio)
        self._last = _values.number("cos_min_ratio", cos_min_ratio)
        self._high = _rates_of(optimizer)
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        at, rising = self.last_batch_iteration, self._warmup.steps
        if at < rising:
            floor, part = self._first if at >= 0 else 0.0, self._warmup.part(at)
        else:
            gone = min(1.0, (at + 1 - rising) / max(1, self.total_num_steps - rising))
            floor, part = self._last, (1 + math.cos(math.pi * gone)) / 2
        return _between([floor * rate for rate in self._high], self._high, part)


class LRRangeTest(_Schedule):
    """Adds `step_rate` times the first rate every `step_size` steps, smoothly or in stairs."""

    def __init__(
        self,
        optimizer: Optimizer,
        lr_range_test_min_lr: _Rates = 1e-3,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
        last_batch_iteration: int = -1,
    ) -> None:
        self._low = _by_group(optimizer, "lr_range_test_min_lr", lr_range_test_min_lr)
        self._size = _values.count("lr_range_test_step_size", lr_range_test_step_size)
        self._growth = _values.number("lr_range_test_step_rate", lr_range_test_step_rate)
        self._stairs = _values.flag("lr_range_test_staircase", lr_range_test_staircase)
        super().__init__(optimizer, last_batch_iteration)

    def get_lr(self) -> list[float]:
        periods = (self.last_batch_iteration + 1) / self._size
        factor = 1 + self._growth * (math.floor(periods) if self._stairs else periods)
        return [rate * factor for rate in self._low]


class OneCycle(_Schedule):
    """Rises, falls and then decays. Adam's first beta does the opposite; its second is 0.99."""

    def __init__(
        self,
        optimizer: Optimizer,
        cycle_min_lr: _Rates,
        cycle_max_lr: _Rates,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: _Rates = 0.8,
        cycle_max_mom: _Rates = 0.9,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: int = -1,
    ) -> None:
        self._low = _by_group(optimizer, "cycle_min_lr", cycle_min_lr)
        self._high = _by_group(optimizer, "cycle_max_lr", cycle_max_lr)
        self._low_beta = _by_group(optimizer, "cycle_min_mom", cycle_min_mom)
        self._high_beta = _by_group(optimizer, "cycle_max_mom", cycle_max_mom)
        self._rising: int = _values.count("cycle_first_step_size", cycle_first_step_size)
        self._falling = self._rising if cycle_second_step_size is None else cycle_second_step_size
        self._stairs_up, second = cycle_first_stair_count, cycle_second_stair_count
        self._stairs_down = self._stairs_up if second is None else second
        self._decay_steps = decay_step_size
        self._rate_decay, self._beta_decay = decay_lr_rate, decay_mom_rate
        cycles = _values.flag("cycle_momentum", cycle_momentum)
        self._betas = cycles and "betas" in optimizer.defaults
        super().__init__(optimizer, last_batch_iteration)

    def _height(self) -> float:
        """From 0 at both ends of the cycle to 1 at its top."""
        at = (self.last_batch_iteration + 1) % (self._rising + self._falling)
        if at <= self._rising:
            climbed, side, stairs = at, self._rising, self._stairs_up
        else:
            side, stairs = self._falling, self._stairs_down
            climbed = self._rising + side - at
        return (climbed * stairs // side) / stairs if stairs > 0 else climbed / side

    def _decay(self, rate: float) -> float:
        after = max(0, self.last_batch_iteration + 1 - self._rising - self._falling)
        return 1 + rate * after / self._decay_steps if self._decay_steps else 1.0

    def _in_cycle(self) -> bool:
        return self.last_batch_iteration < self._rising + self._falling

    def get_lr(self) -> list[float]:
        if self._in_cycle():
            return _between(self._low, self._high, self._height())
        return [rate / self._decay(self._rate_decay) for rate in self._low]

    def _apply(self) -> None:
        super()._apply()
        if self.last_batch_iteration < 0:
            firsts = self._low_beta
        elif self._in_cycle():
            firsts = _between(self._high_beta, self._low_beta, self._height())
        else:
            firsts = [beta * self._decay(self._beta_decay) for beta in self._high_beta]
        for group, first in zip(self.optimizer.param_groups, firsts, strict=True):
            if self._betas:
                group["betas"] = (first, 0.99)
