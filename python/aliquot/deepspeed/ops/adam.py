"""DeepSpeed's Adams, which give torch's Adam or AdamW, for the engine's fused kernels."""

import torch
from torch.optim.optimizer import ParamsT

from ..._engine import OptionError


def FusedAdam(
    params: ParamsT,
    lr: float = 1e-3,
    bias_correction: bool = True,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    adam_w_mode: bool = True,
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    set_grad_none: bool = True,
) -> torch.optim.Optimizer:
    """AdamW unless `adam_w_mode` is off, and with no weight decay by default."""
    if not bias_correction:
        raise OptionError("Aliquot has no Adam without bias correction")
    kind = torch.optim.AdamW if adam_w_mode else torch.optim.Adam
    return kind(params, lr, (betas[0], betas[1]), eps, weight_decay, amsgrad)


def DeepSpeedCPUAdam(
    model_params: ParamsT,
    lr: float = 1e-3,
    bias_correction: bool = True,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    adamw_mode: bool = True,
) -> torch.optim.Optimizer:
    """As `FusedAdam`; the config says whether its state is offloaded."""
    return FusedAdam(
        model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad
    )
