"""`deepspeed.utils.zero_to_fp32`, for Aliquot's checkpoints and for DeepSpeed's."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .. import _engine
from .._checkpoint import _zero_checkpoint


def get_fp32_state_dict_from_zero_checkpoint(
    checkpoint_dir: Any, tag: Any = None, *, lazy_mode: bool = False
) -> dict[str, torch.Tensor]:
    """All the weights that the checkpoint holds, whole, on the CPU."""
    path = _zero_checkpoint.follow_latest(os.fsencode(Path(checkpoint_dir, str(tag or ""))))
    theirs = _zero_checkpoint.read(path).files if _zero_checkpoint.is_one(path) else None
    sources = _engine.WeightSources(path, theirs)
    tensors = ((name, sources.read(name)) for name in sources.names())
    halves = (torch.bfloat16, torch.float16)
    return {name: each.float() if each.dtype in halves else each for name, each in tensors}


def load_state_dict_from_zero_checkpoint(
    model: nn.Module, checkpoint_dir: Any, tag: Any = None
) -> nn.Module:
    """Moves a model that is not prepared to the CPU, and loads those weights into it."""
    weights = get_fp32_state_dict_from_zero_checkpoint(checkpoint_dir, tag)
    model.cpu().load_state_dict(weights, strict=False)
    return model
