"""Finds where it would show that an unfused optimizer is given copies of the gradients.

Its writes to a copy do not reach the shards, and a copy that it keeps does not follow them. Neither
matters in the usual loop, which drops the gradients before it makes more.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from .._core._batches import tensors_among
from .._core._model import Prepared
from ._inputs import checksum, version_of
from ._walk import is_dense, storage_of, tensors_in

# An attribute of a placeholder gradient's storage.
_ZEROINGS = "_aliquot_zeroings"
_REWRITTEN = (
    "the optimizer has changed the gradient of '{}', which has not been cleared since, and such "
    "changes do not reach the shards; change gradients only in the call that steps on them, and "
    "call optimizer.zero_grad() after it"
)
_KEPT = (
    "the optimizer has kept the .grad of '{}', which was not set to None afterwards, and the "
    "tensor that it kept cannot follow the shards; keep a clone, or call "
    "zero_grad(set_to_none=True) after each step"
)


def _zeroings(placeholder: torch.Tensor) -> int:
    return getattr(placeholder.untyped_storage(), _ZEROINGS, 0)


class _PlaceholderGrad(torch.Tensor):
    """A `.grad` without data that counts its zeroings. Its version misses those through `.data`."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            for each in (each for each in tensors_among(args) if isinstance(each, cls)):
                if getattr(func, "__name__", "") in ("zero_", "_foreach_zero_"):
                    setattr(each.untyped_storage(), _ZEROINGS, _zeroings(each) + 1)
                elif type(result) is torch.Tensor and storage_of(result) == storage_of(each):
                    result.__class__ = cls
        return result


@dataclass
class _Record:
    parameter: torch.Tensor
    rewritten: bool = False
    # The storage of the copy that the optimizer has kept, or 0.
    kept: int = 0
    # `parameter.grad` after the call. It has the same storage until it is set to None, and
    # zeroing is the only write that it allows.
    placeholder: torch.Tensor | None = None
    zeroings: int = 0


def _fingerprint(gradient: torch.Tensor) -> tuple[int, int, str]:
    values = gradient._values() if gradient.is_sparse else gradient
    return id(gradient), version_of(gradient), checksum(values)


class LostGradients:
    """Each rank follows the parameters that it owns."""

    def __init__(self, prepared: Prepared) -> None:
        self._prepared = prepared
        self._records: dict[int, _Record] = {}
        self._materialized: list[tuple[torch.Tensor, torch.Tensor, tuple[int, int, str]]] = []

    def before_call(self, optimizer: Optimizer) -> None:
        """Forgets what the program's clearing has made harmless."""
        keeps = any(record.kept for record in self._records.values())
        held = {storage_of(each.value) for each in tensors_in(optimizer)} if keeps else set()
        for key, record in list(self._records.items()):
            if record.placeholder is not None:
                gradient = record.parameter.grad
                dropped = gradient is None or storage_of(gradient) != storage_of(record.placeholder)
                zeroed = _zeroings(record.placeholder) != record.zeroings
                record.rewritten = record.rewritten and not (dropped or zeroed)
                if record.kept not in held or (dropped and not zeroed):
                    record.kept = 0
            if record.placeholder is None or not (record.rewritten or record.kept):
                del self._records[key]

    def note_zero_grad(self) -> None:
        for record in self._records.values():
            record.rewritten = False

    def complaints(self) -> dict[str, str]:
        """By parameter, why the optimizer must not use its gradient."""
        names = self._prepared.names
        return {
            names[key]: (_REWRITTEN if record.rewritten else _KEPT).format(names[key])
            for key, record in self._records.items()
        }

    def begin(self, materialized: list[torch.Tensor]) -> None:
        owns = self._prepared.runtime.owns
        pairs = ((p, p.grad) for p in materialized if p.grad is not None and owns(p))
        self._materialized = [(p, grad, _fingerprint(grad)) for p, grad in pairs]

    def end(self, optimizer: Optimizer) -> None:
        """While the parameters are still materialized."""
        held = {storage_of(each.value) for each in tensors_in(optimizer)}
        for parameter, _, before in self._materialized:
            if (gradient := parameter.grad) is None:
                continue
            record = self._records.get(id(parameter), _Record(parameter))
            if _fingerprint(gradient) != before:
                # The engine does follow a zeroing.
                record.rewritten = bool(gradient._nnz() if gradient.is_sparse else gradient.any())
            if is_dense(gradient) and storage_of(gradient) in held:
                record.kept = storage_of(gradient)
            if record.rewritten or record.kept:
                self._records[id(parameter)] = record
            else:
                self._records.pop(id(parameter), None)

    def release(self) -> None:
        """Lets go of the materialized gradients."""
        self._materialized = []

    def after_call(self) -> None:
        for record in self._records.values():
            if record.placeholder is None and (placeholder := record.parameter.grad) is not None:
                placeholder.__class__ = _PlaceholderGrad
                record.placeholder, record.zeroings = placeholder, _zeroings(placeholder)
