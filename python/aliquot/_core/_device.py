"""What `device=` does to a model's buffers and inputs. The engine moves the parameters."""

import contextlib
import itertools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import tree_leaves, tree_map

from .. import _engine


def home_of(model: nn.Module) -> torch.device:
    first = next(itertools.chain(model.parameters(), model.buffers()), None)
    return torch.device("cpu") if first is None or first.is_meta else first.device


def select(model: nn.Module, settings: _engine.Options) -> torch.device:
    rank = dist.get_rank() if dist.is_initialized() else _engine.Launch().rank
    return _engine.select_device(settings.device, home_of(model), rank)


def _is_packed(value: object) -> bool:
    return isinstance(value, PackedSequence)


def _move_inputs(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """As DistributedDataParallel and FSDP2 do. A 0-dimensional tensor works from the CPU."""
    device = home_of(model)

    def is_elsewhere(leaf: Any) -> bool:
        data = leaf.data if _is_packed(leaf) else leaf
        return isinstance(data, torch.Tensor) and data.dim() > 0 and data.device != device

    def move(value: Any) -> Any:
        # The model may change a container that it is given, such as a cache.
        if not any(map(is_elsewhere, tree_leaves(value, _is_packed))):
            return value
        return tree_map(lambda x: x.to(device) if is_elsewhere(x) else x, value, is_leaf=_is_packed)

    return tuple(map(move, args)), {name: move(value) for name, value in kwargs.items()}


def move_buffers(model: nn.Module, to: torch.device, undo: contextlib.ExitStack) -> None:
    for buffer in model.buffers():
        if buffer.device != to:
            undo.callback(setattr, buffer, "data", buffer.data)
            buffer.data = buffer.data.to(to)


def move_buffers_and_inputs(model: nn.Module, to: torch.device, undo: contextlib.ExitStack) -> None:
    move_buffers(model, to, undo)
    if to.type != "cpu":
        with contextlib.suppress(RuntimeError):  # A scripted module takes no hooks.
            hook = model.register_forward_pre_hook(_move_inputs, prepend=True, with_kwargs=True)
            undo.callback(hook.remove)
