"""Activation checkpointing, which is torch's."""

from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint


def checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    """Call `function`, and call it again in backward in place of keeping its activations."""
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False)


def configure(*_: Any, **__: Any) -> None:
    """Accepted, as none of its settings changes a result. `activations="swap"` offloads."""


def is_configured() -> bool:
    """Always: there is nothing to set."""
    return True
