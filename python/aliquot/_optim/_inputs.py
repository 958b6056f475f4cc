"""Every rank runs an unfused optimizer's code, so its inputs must be the same on all ranks."""

import collections
import hashlib
import numbers
from collections.abc import Iterable
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils.weak import WeakIdRef

from .._core._model import Prepared
from .._engine import Error
from ._dataflow import is_owned
from ._walk import is_dense, walk

# What messages call a value, and how many values before it are called the same.
_Place = tuple[str, int]


def version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def checksum(tensor: torch.Tensor) -> str:
    """Quick, and shows the writes through `.data` that the version does not count."""
    values = tensor.detach()
    if not (values.is_complex() or (values.is_floating_point() and values.itemsize > 1)):
        values = values.double()
    return repr((values.sum().item(), torch.linalg.vector_norm(values).item()))


def _digest(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        dense = value.detach().cpu().resolve_conj().clone(memory_format=torch.contiguous_format)
        value = dense.view(-1).view(torch.uint8).numpy()
    if isinstance(value, numbers.Number | str) or value is None:
        return repr(value)
    return f"an array with hash {hashlib.sha256(value.tobytes()).hexdigest()[:16]}"


def _stamp(value: Any, in_state: bool) -> Any:
    """Differs once the value has changed. The state is too large to be read for this."""
    if not isinstance(value, torch.Tensor):
        return _digest(value)
    large = in_state and value.numel() > 1
    return WeakIdRef(value), version_of(value), None if large else checksum(value)


class Inputs:
    """Compares across ranks what has changed between the optimizer's calls. What its own code made
    may differ harmlessly, as an `id`, a time or a GPU's rounding does."""

    def __init__(self, prepared: Prepared) -> None:
        self._prepared = prepared
        self._stamps: dict[_Place, Any] = {}

    def _is_comparable(self, value: Any) -> bool:
        if is_dense(value):
            return not (id(value) in self._prepared.names or value.is_meta or is_owned(value))
        return isinstance(value, numbers.Number | str) or hasattr(type(value), "tobytes")

    def _values(self, optimizer: Optimizer) -> dict[_Place, tuple[Any, bool]]:
        counts: collections.Counter[str] = collections.Counter()
        values = {}
        for found in walk(optimizer):
            if self._is_comparable(found.value):
                name = f"the optimizer's {found.name!r}"
                values[name, counts[name]] = found.value, found.parameter is not None
                counts[name] += 1
        return values

    def remember(self, optimizer: Optimizer) -> None:
        self._stamps = {place: _stamp(*each) for place, each in self._values(optimizer).items()}

    def changes(self, optimizer: Optimizer, arguments: Iterable[Any]) -> dict[_Place, str]:
        """What has changed since `remember`, and the scalars among a method's `arguments`."""
        values = self._values(optimizer)
        changed = {
            place: _digest(value)
            for place, (value, in_state) in values.items()
            if _stamp(value, in_state) != self._stamps.get(place)
        }
        changed |= dict.fromkeys(self._stamps.keys() - values.keys(), _digest(None))
        for index, value in enumerate(arguments):
            if is_dense(value) and value.numel() == 1 and self._is_comparable(value):
                changed["an argument", index] = _digest(value.item())
            elif isinstance(value, numbers.Number):
                changed["an argument", index] = _digest(value)
        return changed

    def require_same(
        self, optimizer: Optimizer, places: list[_Place], own: dict[_Place, str], call: str
    ) -> None:
        """Collective. `places` have changed on some rank, and `own` is this rank's `changes`."""
        # One rank may have written what the others had already.
        values = self._values(optimizer)
        digests = [own.get(each) or _digest(values.get(each, (None,))[0]) for each in places]
        of_ranks = self._prepared.all_gather_object(digests)
        for (name, _), first, *others in zip(places, *of_ranks, strict=True):
            if different := [each for each in others if each != first]:
                raise Error(
                    f"in {call}, {name} is {first} on one rank and {different[0]} on another, but "
                    "all ranks run the optimizer's code as one process; average the value with "
                    "torch.distributed.all_reduce first, or keep it elsewhere if the optimizer "
                    "does not read it"
                )
