"""Lets Lightning's and Fabric's `DeepSpeedStrategy` run on CPU ranks, which they refuse."""

import os
from collections.abc import Callable
from typing import Any

from .._core import _launch_options
from .._core._patching import wrap
from .._training._adapting import refuse_split_models


def adapt(module: Any) -> None:
    def set_up(plain: Callable[..., None], strategy: Any) -> None:
        refuse_split_models(_launch_options.given(), "Lightning")
        if strategy.root_device.type != "cpu":
            return plain(strategy)
        os.environ["DS_ACCELERATOR"] = "cpu"
        strategy.accelerator.setup_device(strategy.root_device)
        module.reset_seed()
        (getattr(strategy, "set_world_ranks", None) or strategy._set_world_ranks)()
        strategy._init_deepspeed_distributed()

    wrap(module.DeepSpeedStrategy, "setup_environment", set_up)
