"""Lion, of Chen et al., 2023."""

from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from ._each import EachParameter


class FusedLion(EachParameter):
    """Moves each weight by `lr`, against the sign of a mix of its gradient and their mean."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def _update(self, weight: torch.Tensor, grad: torch.Tensor, group: dict[str, Any]) -> None:
        (beta1, beta2), mean = group["betas"], self._moment(weight, "exp_avg")
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(mean.lerp(grad, 1 - beta1).sign_(), alpha=group["lr"])
        mean.lerp_(grad, 1 - beta2)
