"""Lightning's and Fabric's `DeepSpeedStrategy`, on CPU ranks too, which they refuse."""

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


def _accumulate_in_lightning(plain: Callable[..., None], strategy: Any) -> None:
    """The engine would divide the loss a second time, and not step on an epoch's last batches."""
    plain(strategy)
    strategy.config["gradient_accumulation_steps"] = 1
    strategy.config.pop("train_batch_size", None)


def adapt_trainer(module: Any) -> None:
    adapt(module)
    module.DeepSpeedStrategy.handles_gradient_accumulation = False
    wrap(module.DeepSpeedStrategy, "_format_config", _accumulate_in_lightning)


def adapt_summary(module: Any) -> None:
    """It would ask each parameter for its `ds_numel`."""
    module.DeepSpeedSummary = module.ModelSummary
