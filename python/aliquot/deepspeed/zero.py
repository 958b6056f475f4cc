"""Building a model that is too big to build, and reading its whole parameters."""

import contextlib
import enum
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from .. import _engine
from .._core import _model
from .._training._api import gathered_only
from .._training._empty import empty_weights


class ZeroParamStatus(enum.Enum):
    """For code that first asks whether a parameter has a `ds_status`, as none has."""

    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


def register_external_parameter(module: nn.Module, parameter: torch.Tensor) -> None:
    """Changes nothing: a weight works outside its module."""


@contextlib.contextmanager
def Init(module: nn.Module | None = None, *, enabled: bool = True, **_: Any) -> Iterator[None]:
    """`aliquot.empty_weights()`. The other arguments are needless: `initialize` places shards."""
    with empty_weights() if enabled and module is None else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def GatheredParameters(
    params: torch.Tensor | Iterable[torch.Tensor | None] | None,
    modifier_rank: int | None = None,
    fwd_module: nn.Module | None = None,
    enabled: bool = True,
) -> Iterator[None]:
    """`aliquot.gathered` for some parameters. What any rank writes is kept, and reaches all."""
    given = [params] if params is None or isinstance(params, torch.Tensor) else list(params)
    by_owner: dict[Any, list[torch.Tensor]] = defaultdict(list)
    for parameter in given if enabled else ():
        if parameter is not None:
            by_owner[_model.owner_of(parameter)].append(parameter)
    # initialize starts every rank from rank 0's weights, so only another's need sending.
    unprepared = by_owner.pop(None, [])
    sent = unprepared if modifier_rank and dist.is_initialized() else []
    for parameter in sent:
        _engine.make_real(parameter)
    with contextlib.ExitStack() as stack:
        for prepared, parameters in by_owner.items():
            # A rollout asks for the whole model only to be quick: weights work without.
            needless = modifier_rank is None and not prepared.runtime.can_hold(parameters)
            stack.enter_context(gathered_only(prepared, [] if needless else parameters))
        yield
    for parameter in sent:
        dist.broadcast(parameter.detach(), modifier_rank)
