"""Has `safetensors.torch.save_file`, and so `save_pretrained`, take one weight at a time.

The library asks for all tensors' memory before it writes any.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from .. import _engine
from .._core._patching import when_imported, wrap
from .._engine import Absence

# By module: the name that it has the function under.
_NAMES = {
    "safetensors.torch": "save_file",
    "transformers.modeling_utils": "safe_save_file",
    "accelerate.utils.other": "safe_save_file",
    "peft.peft_model": "safe_save_file",
}


def _has_no_memory(tensor: torch.Tensor) -> bool:
    absence = _engine.absence_of(tensor)
    return absence == Absence.DEFERRED or (
        absence == Absence.WEIGHT and _engine.is_locked_weight(tensor)
    )


def _save_file(
    plain: Callable[..., None], tensors: Any, filename: Any, metadata: Any = None
) -> None:
    values = list(tensors.values()) if isinstance(tensors, dict) else []
    dense = all(torch.is_tensor(each) and each.layout == torch.strided for each in values)
    if dense and any(map(_has_no_memory, values)):
        _engine.write_safetensors(sorted(tensors.items()), metadata or {}, os.fsencode(filename))
    else:
        plain(tensors, filename, metadata)


def _stand_in(name: str, module: object) -> None:
    if hasattr(module, name):
        wrap(module, name, _save_file)


@functools.cache
def stream_from_now_on() -> None:
    for module, name in _NAMES.items():
        when_imported(module, functools.partial(_stand_in, name))
