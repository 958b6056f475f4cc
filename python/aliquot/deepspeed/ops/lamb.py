"""DeepSpeed's variant of LAMB."""

import math
from typing import Any

import torch
from torch.optim.optimizer import ParamsT

from ._each import EachParameter


class FusedLamb(EachParameter):
    """Unlike `aliquot.Lamb`, it bounds the trust ratio, and corrects the bias outside it."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        *,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
    ) -> None:
        settings = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        flags = {"bias_correction": bias_correction, "eps_inside_sqrt": eps_inside_sqrt}
        super().__init__(params, settings | flags | {"bounds": (min_coeff, max_coeff)})

    def _update(self, weight: torch.Tensor, grad: torch.Tensor, group: dict[str, Any]) -> None:
        (beta1, beta2), eps = group["betas"], group["eps"]
        mean = self._moment(weight, "exp_avg").lerp_(grad, 1 - beta1)
        square = self._moment(weight, "exp_avg_sq").lerp_(grad.square(), 1 - beta2)
        step = self.state[weight]["step"] = self.state[weight].get("step", 0) + 1
        spread = (square + eps).sqrt_() if group["eps_inside_sqrt"] else square.sqrt().add_(eps)
        direction = (mean / spread).add_(weight, alpha=group["weight_decay"])
        own, other = weight.norm(), direction.norm()
        trust = torch.where((own > 0) & (other > 0), (own / other).clamp(*group["bounds"]), 1.0)
        bias = math.sqrt(1 - beta2**step) / (1 - beta1**step) if group["bias_correction"] else 1.0
        weight.sub_(direction.mul_(trust), alpha=group["lr"] * bias)
