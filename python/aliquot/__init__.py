"""Train PyTorch models that are too big for one device, to the weights that plain PyTorch gives.

model, optimizer = aliquot.prepare(model, optimizer, stage=3, precision="bf16")
"""

from . import _pick_engine  # noqa: F401  (must come before anything imports the engine)
from ._checkpoint._save_load import load, save, save_if_preempted, wait_for_save
from ._core import _higher_order  # noqa: F401
from ._engine import Error, OptionError
from ._optim._lamb import Lamb
from ._plan._plan import Forecast, Plan, plan
from ._training._api import (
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
    untile,
)
from ._training._empty import empty_weights
from ._training._prepare import prepare
from ._training._record import Peak, record

__all__ = [
    "Error",
    "Forecast",
    "Lamb",
    "Layout",
    "OptionError",
    "Peak",
    "Plan",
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
    "plan",
    "prepare",
    "record",
    "save",
    "save_if_preempted",
    "stats",
    "train_step",
    "untile",
    "wait_for_save",
]
