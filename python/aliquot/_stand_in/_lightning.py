"""Has Lightning's and Fabric's `DeepSpeedStrategy` train as their other strategies do."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from .._core import _launch_options
from .._core._attributes import replaced
from .._core._patching import wrap
from .._engine import OptionError
from .._training._adapting import refuse_split_models, tear_down_around_module
from .._training._prepare_again import may_be_trained


def _set_up_environment(module: Any, plain: Callable[..., None], strategy: Any) -> None:
    """On CPU ranks too, which it refuses."""
    refuse_split_models(_launch_options.given(), "Lightning")
    if _launch_options.given().get("context", 1) > 1:
        raise OptionError(
            "Lightning's DeepSpeedStrategy gives each rank its own batch; for --context, use "
            "aliquot.lightning.Strategy"
        )
    if strategy.root_device.type != "cpu":
        return plain(strategy)
    os.environ["DS_ACCELERATOR"] = "cpu"
    lenient = {"CUDAAccelerator": object, "_validate_device_index_selection": lambda _: None}
    with replaced(module, **lenient):
        plain(strategy)


def _clip_only_if_asked(plain: Callable[..., None], strategy: Any) -> None:
    strategy.config.setdefault("gradient_clipping", 0)
    plain(strategy)


def _accumulate_in_lightning(plain: Callable[..., None], strategy: Any) -> None:
    """The engine would divide the loss a second time, and not step on an epoch's last batches."""
    plain(strategy)
    strategy.config["gradient_accumulation_steps"] = 1
    strategy.config.pop("train_batch_size", None)


def _set_up(plain: Callable[..., None], strategy: Any, trainer: Any) -> None:
    if trainer.state.fn == "validate":
        may_be_trained.add(strategy.lightning_module)
    plain(strategy, trainer)


def adapt_fabric(module: Any) -> None:
    strategy = module.DeepSpeedStrategy
    wrap(strategy, "setup_environment", functools.partial(_set_up_environment, module))
    wrap(strategy, "_format_config", _clip_only_if_asked)


def adapt_trainer(module: Any) -> None:
    adapt_fabric(module)
    strategy = module.DeepSpeedStrategy
    strategy.handles_gradient_accumulation = False
    wrap(strategy, "_format_config", _accumulate_in_lightning)
    wrap(strategy, "setup", _set_up)
    strategy.teardown = tear_down_around_module
    # It is meant for DeepSpeed's hooks, and takes the program's and Aliquot's too.
    module.remove_module_hooks = lambda _: None
    # DeepSpeed's ignores the Trainer's and the module's calls.
    plugins = sys.modules[module.__name__.replace("strategies.deepspeed", "plugins.precision")]
    del plugins.DeepSpeedPrecision.clip_gradients


def adapt_summary(module: Any) -> None:
    """It would ask each parameter for its `ds_numel`."""
    module.DeepSpeedSummary = module.ModelSummary
