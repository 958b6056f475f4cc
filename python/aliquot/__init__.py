"""Train PyTorch models that are too big for one device, to the weights that plain PyTorch gives.

model, optimizer = aliquot.prepare(model, optimizer, stage=3, precision="bf16")
"""

from . import _torch_check  # noqa: F401  (must come before anything loads the engine)
from ._api import (
    Layout,
    Stats,
    cmake_prefix_path,
    eval_step,
    full_grad,
    full_state_dict,
    gathered,
    grad_norm,
    layout,
    stats,
    train_step,
)
from ._checkpoint import load, save, wait_for_save
from ._empty import empty_weights
from ._engine import Error, OptionError
from ._lamb import Lamb
from ._prepare import prepare

__all__ = [
    "Error",
    "Lamb",
    "Layout",
    "OptionError",
    "Stats",
    "cmake_prefix_path",
    "empty_weights",
    "eval_step",
    "full_grad",
    "full_state_dict",
    "gathered",
    "grad_norm",
    "layout",
    "load",
    "prepare",
    "save",
    "stats",
    "train_step",
    "wait_for_save",
]
