"""Follows what torch's loss functions return on its way to a Trainer's loss.

Only at the end is it known what a term is: a mean may be multiplied by its count, and a sum
divided by one. Evaluation has no autograd graph to read that from, so the calls are watched.
"""

from __future__ import annotations

import inspect
import itertools
import math
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.nn import functional
from torch.utils.weak import WeakIdKeyDictionary

from .._core._batches import tensors_among
from .._engine import Error
from .._training._shared_batches import refuse_gathered_rows
from ._compiled import LossFinder
from ._counts import IGNORED, Count, LabelCounts, Origins, denominator

_Function = Callable[..., Any]

_CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda"}
_SHAPES = {"view", "view_as", "reshape", "flatten", "squeeze", "unsqueeze", "contiguous"}
_LINEAR = _CASTS | _SHAPES | {"clone", "detach", "neg", "nan_to_num", "sum", "mean", "getitem"}
_LINEAR |= {"expand", "repeat", "requires_grad"}
_MULTIPLIES = {"mul", "rmul", "imul", "multiply"}
_DIVIDES = {"div", "truediv", "itruediv", "divide", "true_divide"}
_SIGNS = {"add": (1, 1), "radd": (1, 1), "iadd": (1, 1)}
_SIGNS |= {"sub": (1, -1), "isub": (1, -1), "rsub": (-1, 1)}
_RANKS = {"num_processes", "world_size", "get_world_size"}


class _Kind(Enum):
    UNREDUCED = auto()
    SELECTED = auto()  # Unreduced, and indexed by a mask.
    SUM = auto()
    MEAN = auto()  # Over this part's labels.
    OVER_ITEMS = auto()  # Divided by num_items_in_batch.
    UNKNOWN = auto()  # A mean over something else, or a function of a mean.
    OTHER_SUM = auto()  # Of a tensor that no loss function gave, and not scaled or added to since.
    CORRECTED = auto()


class _Term(NamedTuple):
    """`value` is put off, as checkpointing must see the same calls in both of its passes."""

    kind: _Kind
    value: Callable[[], torch.Tensor] = lambda: torch.zeros(())
    own: float = 0  # What a mean divides by.
    total: float = 0  # What one process's mean would divide by.
    shift: int = 0
    times_ranks: bool = False
    ambiguous: bool = False  # As a sum: the number or term beside it may make it a mean, or not.
    without_graph: bool = False

    def then(self, function: _Function) -> _Term:
        return self._replace(value=lambda: function(self.value()))


def _term(kind: _Kind, tensor: torch.Tensor, **named: Any) -> _Term:
    copy = tensor.clone()  # `loss += ...` would change it.
    return _Term(kind, lambda: copy, without_graph=not torch.is_grad_enabled(), **named)


def _is_ranks(number: Any) -> bool:
    """Tells the number of ranks from an equal constant by the names in the calling function."""
    if type(number) is not int or number != dist.get_world_size():
        return False
    frame = inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith((__name__, "torch.")):
        frame = frame.f_back
    names = {*frame.f_code.co_names, *frame.f_code.co_varnames} if frame else set()
    return bool(names & _RANKS) and "average_tokens_across_devices" not in names


def _places(joined: torch.Tensor, parts: list[torch.Tensor]) -> list[_Function]:
    """For each part of a vector, what puts a tensor like it in its place among zeros."""
    ends = itertools.accumulate(part.numel() for part in parts)
    pads = [(end - part.numel(), len(joined) - end) for part, end in zip(parts, ends, strict=True)]
    return [lambda value, pad=pad: functional.pad(value.flatten(), pad) for pad in pads]


def is_collective(function: _Function) -> bool:
    return (getattr(function, "__module__", None) or "").startswith("torch.distributed")


class LossTerms(LossFinder):
    """The terms of the loss of one part of a batch, which will be multiplied by `weight`."""

    def __init__(self, labels: LabelCounts, weight: float, expects_sum: bool, sharing: int) -> None:
        """`expects_sum`: Transformers would add the ranks' losses up, and not average them.

        `sharing` ranks have this part, and `labels` counts it for each.
        """
        super().__init__()
        self._labels, self.weight, self._expects_sum = labels, weight, expects_sum
        self._sharing = sharing
        self._terms: Any = WeakIdKeyDictionary()
        self.origins = Origins()

    def add_mean(
        self, mean: torch.Tensor, targets: torch.Tensor, ignored: int, classes: torch.Tensor | None
    ) -> torch.Tensor:
        """Returns the mean, or 0 for one over no labels."""
        origin = self.origins.of(targets)
        if targets.is_floating_point() or origin.one_row:
            return mean
        flat = targets.flatten().cpu().long()
        if (own := denominator(flat, ignored, classes)) == 0:
            return mean.nan_to_num()
        kept = flat[flat != ignored]
        for name, shift, labels in self._labels.candidates(origin.shift):
            if torch.equal(labels[(labels != ignored) & (labels != IGNORED)], kept):
                total = self._labels.total(name, shift, ignored, classes)
                self._terms[mean] = [_term(_Kind.MEAN, mean, own=own, total=total)]
                return mean
        if len(flat) not in self._labels.rows:
            self._terms[mean] = [_Term(_Kind.UNKNOWN)]
        return mean

    def corrected(self, loss: Any) -> Any:
        """This part's share of one process's loss, times the ranks and over `weight`."""
        if not isinstance(loss, torch.Tensor) or loss not in self._terms:
            return loss
        result, scale = loss.clone(), dist.get_world_size() / (self.weight or 1)
        for term in self._terms[loss]:
            self._require_correctable(term, loss)
            if self.weight and term.kind in (_Kind.SUM, _Kind.MEAN):
                share = 1 / self._sharing if term.kind is _Kind.SUM else term.own / term.total
                result = result + term.value() * (share * scale - 1)
        kinds = {term.kind for term in self._terms[loss]}
        changed = kinds & {_Kind.SUM, _Kind.MEAN, _Kind.CORRECTED}
        self._terms[result] = [_Term(_Kind.CORRECTED)] if changed else []
        return result

    def _require_correctable(self, term: _Term, loss: torch.Tensor) -> None:
        unreachable = term.without_graph and loss.requires_grad
        if term.kind is _Kind.OVER_ITEMS and term.times_ranks:
            raise Error(
                "the loss is divided by num_items_in_batch and multiplied by the number of "
                "ranks, but under Aliquot that count is already the ranks' mean; multiply "
                "only `if self.args.average_tokens_across_devices`"
            )
        unclear_sum = term.kind is _Kind.SUM and (term.ambiguous or unreachable)
        if unclear_sum or (term.kind is _Kind.OTHER_SUM and self._expects_sum):
            raise Error(
                "the loss has a sum over this rank's rows that is multiplied by a number, added "
                "to another kind of term, or not the result of a torch loss function that "
                "autograd recorded, so it is not known whether the ranks' losses add up or "
                "average; divide that sum by num_items_in_batch or by the number of rows"
            )
        unclear_mean = term.kind is _Kind.UNKNOWN or (term.kind is _Kind.MEAN and unreachable)
        if unclear_mean and self._labels.differ():
            raise Error(
                "the ranks have different numbers of labels, and the loss has a mean that is "
                "not over the batch's labels, is made inside a custom Function or a reentrant "
                "checkpoint, or is not linear in such a mean, so the ranks' "
                "losses do not add up to that of one process; divide a sum by "
                "num_items_in_batch (which compute_loss_func is given), or compute a loss for "
                'each row with reduction="none" and take their mean'
            )

    def _as_mean(self, term: _Term, count: float, shift: int) -> _Term:
        """A sum that has been divided by a count of this part's."""
        for name, by, labels in self._labels.candidates(shift):
            own = denominator(labels, IGNORED, None)
            if math.isclose(count, own, abs_tol=1e-3) or (own, count) == (0, 1):
                total = self._labels.total(name, by) or 1
                return term._replace(kind=_Kind.MEAN, own=own, total=total)
        return _Term(_Kind.UNKNOWN)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return super().__torch_function__(func, types, args, kwargs)
        kwargs, name = kwargs or {}, getattr(func, "__name__", "").strip("_")
        if name in _DIVIDES and len(args) == 2 and self._is_empty_mean(*args):
            args = (args[0], args[1] + 1)
        if self._sharing > 1 and is_collective(func) and "gather" in name:
            refuse_gathered_rows(tensors_among(args))
        result = func(*args, **kwargs)
        given = list(tensors_among(args[:1] if name in _CASTS | _SHAPES else args))
        if is_collective(func):
            for each in given:
                if each.numel() <= dist.get_world_size() and each not in self._terms:
                    self.origins.add_count(each, Count.ALL_RANKS)
        elif given and all(map(self.origins.has, given)):
            self.origins.follow(name, args, given, result)
        elif isinstance(result, torch.Tensor) and result.is_floating_point():
            reduction = kwargs.get("reduction")
            if reduction == "mean" and func in (functional.cross_entropy, functional.nll_loss):
                return self.add_mean(result, args[1], kwargs["ignore_index"], kwargs["weight"])
            if reduction and given and isinstance(given[0], torch.nn.Parameter):
                return result  # A penalty on weights is the same on all ranks.
            if reduction == "sum":
                self._terms[result] = [_term(_Kind.SUM, result)]
            elif reduction == "none":
                self._terms[result] = [_Term(_Kind.UNREDUCED)]
            elif terms := self._follow_terms(func, name, args, kwargs, result):
                self._terms[result] = terms
            else:
                self._terms.pop(result, None)
        return result

    def _is_empty_mean(self, dividend: Any, count: Any) -> bool:
        if not isinstance(dividend, torch.Tensor) or dividend not in self._terms:
            return False
        return self.origins.of(count).counts is Count.OWN and not torch.as_tensor(count).any()

    def _follow_terms(
        self, func: _Function, name: str, args: Any, kwargs: Any, result: torch.Tensor
    ) -> list[_Term]:
        terms = self._terms_of
        self.origins.forget(result)  # After a call in place.
        found = [term for each in tensors_among(args) for term in terms(each)]
        binary = len(args) == 2 and not kwargs
        if binary and name in _MULTIPLIES | _DIVIDES and not (terms(args[0]) and terms(args[1])):
            if name in _MULTIPLIES or not terms(args[1]):
                factor = args[0] if terms(args[1]) else args[1]
                return self._scaled(found, factor, name in _DIVIDES)
        elif not found:
            return [_Term(_Kind.OTHER_SUM)] if name == "sum" and not result.dim() else []
        elif name in _SIGNS and len(args) == 2 and kwargs.keys() <= {"alpha"}:
            (first, second), alpha = _SIGNS[name], kwargs.get("alpha", 1)
            return self._combined(args, [lambda x: x * first, lambda x: x * second * alpha])
        elif name in ("stack", "cat") and result.dim() == 1:
            return self._combined(args[0], _places(result, args[0]))
        elif name in _LINEAR and args:
            mapped = (self._mapped(t, func, name, args, kwargs, result) for t in terms(args[0]))
            return [term for term in mapped if term]
        elif name.endswith("_like") or name.startswith("new_"):
            return []
        means = any(term.kind in (_Kind.MEAN, _Kind.UNKNOWN) for term in found)
        return [_Term(_Kind.UNKNOWN)] if means else []

    def _terms_of(self, value: Any) -> list[_Term]:
        return self._terms.get(value, []) if isinstance(value, torch.Tensor) else []

    def _combined(self, operands: Any, maps: list[_Function]) -> list[_Term]:
        """The terms of a sum of linear functions, one of each operand."""
        by_operand = [
            [term for term in self._terms_of(each) if term.kind is not _Kind.OTHER_SUM]
            for each in operands
        ]
        found = [term.then(f) for terms, f in zip(by_operand, maps, strict=True) for term in terms]
        if unreduced := [t for t in found if t.kind in (_Kind.UNREDUCED, _Kind.SELECTED)]:
            # Such a term stands for its whole tensor.
            means = any(term.kind in (_Kind.MEAN, _Kind.UNKNOWN) for term in found)
            ambiguous = any(term.ambiguous for term in unreduced)
            return [_Term(_Kind.UNKNOWN) if means else unreduced[0]._replace(ambiguous=ambiguous)]
        mixed = any(
            not terms and isinstance(each, torch.Tensor) and each.requires_grad
            for each, terms in zip(operands, by_operand, strict=True)
        )
        return [term._replace(ambiguous=term.ambiguous or mixed) for term in found]

    def _mapped(
        self, term: _Term, func: _Function, name: str, args: Any, kwargs: Any, result: torch.Tensor
    ) -> _Term | None:
        """After a linear function of one tensor."""
        before, *rest = args
        if term.kind in (_Kind.UNREDUCED, _Kind.SELECTED):
            if name == "sum" and not result.dim():
                return _term(_Kind.SUM, result, ambiguous=term.ambiguous)
            if name == "mean" and term.kind is _Kind.SELECTED and not result.dim():
                return self._as_mean(_term(_Kind.SUM, result), before.numel(), term.shift)
            masks = [each for each in tensors_among(rest) if each.dtype is torch.bool]
            if name == "getitem" and masks and not self.origins.of(masks[0]).one_row:
                return term._replace(kind=_Kind.SELECTED, shift=self.origins.of(masks[0]).shift)
            return None if name == "mean" else term
        if term.kind is _Kind.SUM and name == "mean" and before.dim():
            return None  # A mean of the rows' sums.
        if term.kind in (_Kind.SUM, _Kind.MEAN):
            return term.then(lambda value: func(value.clone(), *rest, **kwargs))
        return term

    def _scaled(self, terms: list[_Term], factor: Any, divides: bool) -> list[_Term]:
        origin, is_tensor = self.origins.of(factor), isinstance(factor, torch.Tensor)
        if origin.counts and is_tensor and any(each.kind is _Kind.CORRECTED for each in terms):
            raise Error(
                "the step scales what compute_loss returned by a count, but that loss is already "
                "weighted over the ranks; apply the count inside compute_loss"
            )
        if origin.counts is Count.ITEMS_IN_BATCH:
            return [_Term(_Kind.OVER_ITEMS, times_ranks=any(each.times_ranks for each in terms))]
        if not terms:
            return []
        if is_tensor and factor.numel() == 1:
            factor = factor.clone()
        times_ranks = not divides and _is_ranks(factor)
        own_count = origin.counts is Count.OWN and torch.as_tensor(factor).numel() == 1
        scaled = []
        for each in terms:
            term = each.then(lambda value: value / factor if divides else value * factor)
            term = term._replace(times_ranks=each.times_ranks or times_ranks)
            if term.kind in (_Kind.OVER_ITEMS, _Kind.CORRECTED):
                scaled.append(term)
            elif term.kind is _Kind.SUM and divides and own_count and not origin.one_row:
                scaled.append(self._as_mean(term, float(factor), origin.shift))
            elif term.kind is _Kind.MEAN and not divides and own_count and factor == term.own:
                scaled.append(term._replace(kind=_Kind.SUM))
            elif term.kind in (_Kind.MEAN, _Kind.UNKNOWN):
                # A program that scales by a count weighs the ranks itself.
                scaled += [] if origin.counts and is_tensor else [term]
            elif origin.counts or (divides and (is_tensor or term.kind is _Kind.SUM)):
                continue  # A mean over rows.
            elif term.kind is _Kind.OTHER_SUM:
                scaled += [] if divides or is_tensor else [term]
            else:
                # The number may have been divided by the rows.
                scaled.append(term._replace(ambiguous=term.ambiguous or not is_tensor))
        return scaled
