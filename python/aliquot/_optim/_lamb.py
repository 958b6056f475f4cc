from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from .._engine import Error, OptionError


class Lamb(torch.optim.Optimizer):
    """LAMB, with an exact trust ratio for each tensor however it is sharded.

    The direction is Adam's, bias-corrected, plus `weight_decay` times the weight. Each tensor
    moves along it by `lr * |weight| / |direction|`, or by `lr` if either norm is zero. It must be
    passed to `aliquot.prepare` before it steps.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.0,
    ) -> None:
        settings = {"lr": lr, "eps": eps, "weight_decay": weight_decay}
        for name, value in settings.items():
            if not value >= 0:
                raise OptionError(f"{name}={value} must be 0 or more")
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise OptionError(f"betas={betas} must be two numbers from 0 to below 1")
        super().__init__(params, {**settings, "betas": betas})

    def step(self, closure: Any = None) -> Any:
        raise Error("aliquot.Lamb steps only after it has been passed to aliquot.prepare")
