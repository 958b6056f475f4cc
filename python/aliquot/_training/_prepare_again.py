"""DeepSpeed may be initialised twice with one model, as to evaluate it and then to train it."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from .._core import _model
from .._core._options import read_options
from .._engine import OptionError
from .._optim import _optimizer
from ._prepare import held_before, prepare_with
from ._reshard import Resharder


def prepare_or_reuse(
    model: nn.Module, optimizer: Optimizer | None, options: Mapping[str, Any]
) -> None:
    """Collective. A model without an optimizer computes as a trained copy of it would."""
    if not _model.is_prepared(model):
        frozen = model.named_parameters() if optimizer is None else ()
        prepare_with(model, optimizer, options, {name for name, p in frozen if p.requires_grad})
        return
    prepared = _model.find(model)
    if prepared.model() is not model:
        raise OptionError("this module is a part of a prepared model; initialize that one alone")
    if optimizer is None or optimizer in prepared.live_optimizers():
        return
    settings, device = read_options(options), options["device"]
    held = held_before(model, None, device, settings)
    was = prepared.reshard, prepared.trained, prepared.optimizer_sharded
    prepared.reshard, prepared.trained = Resharder(dict(options), device, held), True
    prepared.optimizer_sharded = _optimizer.is_sharded(settings)
    try:
        prepared.shard_again("initialize was called again with a new optimizer", optimizer)
    except BaseException:
        prepared.reshard, prepared.trained, prepared.optimizer_sharded = was
        raise
