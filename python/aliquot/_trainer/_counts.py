"""What a Trainer's loss may be divided by: the ranks' labels, and the program's own counts."""

from collections.abc import Iterator
from enum import IntEnum, auto
from typing import Any, NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .._core._batches import tensors_among

IGNORED = -100
Labels = dict[str, torch.Tensor]


def denominator(targets: torch.Tensor, ignored: int, classes: torch.Tensor | None) -> float:
    """What a mean cross-entropy divides by. `classes` has their weights."""
    counted = targets[(targets != ignored) & (targets != IGNORED)].long()
    return float(len(counted) if classes is None else classes.cpu()[counted].double().sum())


class LabelCounts:
    """The labels of one part of a batch, beside those of all ranks' parts."""

    def __init__(self, own: Labels, everyones: list[Labels]) -> None:
        self._own, self._everyones = own, everyones
        self.rows = {len(labels) for labels in own.values()}

    def candidates(self, shift: int) -> Iterator[tuple[str, int, torch.Tensor]]:
        """What models make their targets of, the likeliest first: a name, a shift and labels."""
        for by in dict.fromkeys((shift, 0, 1)):
            for name, labels in self._own.items():
                yield name, by, labels[..., by:]

    def total(
        self, name: str, shift: int, ignored: int = IGNORED, classes: torch.Tensor | None = None
    ) -> float:
        """What one process's mean would divide by."""
        others = (each[name][..., shift:] for each in self._everyones if name in each)
        return sum(denominator(each, ignored, classes) for each in others)

    def differ(self) -> bool:
        """Whether some part has more labels a row than another."""

        def by_row(name: str) -> set[float]:
            parts = (each[name] for each in self._everyones if name in each)
            return {denominator(labels, IGNORED, None) / len(labels) for labels in parts}

        return any(len(by_row(name)) > 1 for name in self._own)


class Count(IntEnum):
    """What a number counts. One that is made of several is the greatest of them."""

    NOTHING = 0
    OWN = auto()
    ALL_RANKS = auto()
    ITEMS_IN_BATCH = auto()


class Origin(NamedTuple):
    """The history of a tensor made of integer tensors alone, as targets, masks and counts are."""

    counts: Count = Count.NOTHING
    one_row: bool = False
    shift: int = 0


class Origins:
    """Follows calls on integer tensors, to know which of their results are counts."""

    def __init__(self) -> None:
        self._origins: Any = WeakIdKeyDictionary()
        self._numbers: dict[float, Origin] = {}  # Counts that were read as Python's numbers.

    def of(self, value: Any) -> Origin:
        if isinstance(value, torch.Tensor):
            return self._origins.get(value) or Origin()
        return self._numbers.get(value, Origin())

    def has(self, tensor: torch.Tensor) -> bool:
        return tensor in self._origins or not tensor.is_floating_point()

    def forget(self, tensor: torch.Tensor) -> None:
        self._origins.pop(tensor, None)

    def add_count(self, count: Any, kind: Count) -> None:
        if isinstance(count, torch.Tensor):
            self._origins[count] = Origin(kind)

    def follow(self, name: str, args: Any, given: list[Any], result: Any) -> None:
        count, one_row, shift = map(max, zip(*map(self.of, given), strict=True))
        if name in ("sum", "count_nonzero"):
            count = max(count, Count.OWN)
        elif name == "getitem":
            first, last = (args[1][0], args[1][-1]) if type(args[1]) is tuple else (args[1],) * 2
            narrow = isinstance(first, slice) and None not in (first.start, first.stop)
            row = type(first) is int or (narrow and len(result) == 1)
            one_row |= row and args[0].dim() > 1
            shift = self.of(args[0]).shift
            if isinstance(last, slice) and type(last.start) is int and last.stop is None:
                shift += max(last.start, 0)
        elif name in ("unbind", "split", "chunk") and given[0].dim() > 1:
            one_row |= len(result) == len(given[0])
        if count and type(result) in (int, float) and name in ("item", "int", "float"):
            self._numbers[result] = Origin(count, one_row, shift)
        for each in tensors_among([result]):
            is_mask = each.dtype is torch.bool
            self._origins[each] = Origin(Count.NOTHING if is_mask else count, one_row, shift)
