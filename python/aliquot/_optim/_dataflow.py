"""Shards any optimizer's work over the ranks by following its data flow as it runs.

Every rank runs all of the optimizer's Python, over all parameters, so its counters, sums and
branches are those of one process. Only tensors are sharded. A storage is either *owned* by a
parameter, and has data only on the rank that owns that parameter, or *replicated* on all ranks.

An operator whose owned arguments have one owner runs on that owner's rank, and elsewhere gives
placeholders. Any other operator, such as `item()` or a sum over two parameters, first has its
arguments broadcast, and then runs on every rank. No decision depends on the rank, so all ranks make
the same broadcasts in the same order.
"""

import collections
import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

from .. import _engine
from .._core._batches import tensors_among
from .._engine import Error
from ._operators import (
    is_composite,
    is_over_lists,
    one_at_a_time,
    written_arguments,
    written_places,
)
from ._walk import is_dense, parameters_of, storage_of, tensors_in

# A storage's attribute: the id of its parameter, or _REPLICATED. Without it the storage is
# replicated too, but may be the program's, and must keep its data.
_MARK = "_aliquot_owner"
_REPLICATED = 0


class CommunicatesError(Error):
    why = "communicates between ranks itself, which is Aliquot's work; use its single-process form"

    def __init__(self) -> None:
        super().__init__(f"this optimizer {self.why}")


class NoCollectives(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in op.namespace:
            raise CommunicatesError
        return op(*args, **(kwargs or {}))


class _OpTraits(NamedTuple):
    # The positions and names of the arguments that the operator writes.
    written: tuple[tuple[int, str], ...]
    view: bool
    random: bool
    # The operator fails on some data. Optimizers catch that, so all ranks must see it.
    may_fail: bool
    # One rank can run the operator for all, as it gives only tensors.
    local: bool


@functools.cache
def _op_traits(op: Any) -> _OpTraits:
    schema, name = op._schema, op.overloadpacket.__name__
    written = written_places(op)
    restrides = torch.Tag.inplace_view in op.tags
    resizes = name.startswith(("resize", "set_"))
    random = torch.Tag.nondeterministic_seeded in op.tags
    may_fail = name != "linalg_vector_norm" and bool(re.search("linalg|cholesky|assert", name))
    gives_tensors = all(str(each.type) in ("Tensor", "List[Tensor]") for each in schema.returns)
    returns_fit = len(schema.returns) in (0, len(written)) if written else bool(schema.returns)
    view = op.is_view or name == "_unsafe_view" or (restrides and not resizes)
    for_all_ranks = random or resizes or (may_fail and written)
    local = op.namespace == "aten" and gives_tensors and returns_fit and not for_all_ranks
    return _OpTraits(written, view, random, may_fail, local)


def _mark(tensor: torch.Tensor) -> int | None:
    return getattr(tensor.untyped_storage(), _MARK, None) if is_dense(tensor) else None


def is_owned(tensor: torch.Tensor) -> bool:
    return bool(_mark(tensor))


def _is_scalar(tensor: torch.Tensor) -> bool:
    return tensor.untyped_storage().nbytes() <= tensor.element_size()


def _describe(value: Any) -> Any:
    """What can decide a result's shape, hashable. Floats cannot, and change at every step."""
    if isinstance(value, torch.Tensor):
        return torch.Tensor, value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return list, *map(_describe, value)
    if isinstance(value, torch.device):
        return torch.device, torch.device("meta")
    return type(value), 1.0 if isinstance(value, float) else value


def _as_meta(description: Any) -> Any:
    kind, *parts = description
    if kind is torch.Tensor:
        return torch.empty_strided(parts[0], parts[1], dtype=parts[2], device="meta")
    return list(map(_as_meta, parts)) if kind is list else parts[0]


@functools.lru_cache(maxsize=8192)
def _predict(op: Any, args: Any, names: tuple[str, ...], values: Any) -> Any:
    """The results as meta tensors, or None if their shapes depend on data."""
    try:
        results = op(*_as_meta(args), **dict(zip(names, _as_meta(values), strict=True)))
    except Exception:
        return None
    metas = tensors_among([results])
    dense = all(each.layout == torch.strided and each.storage_offset() == 0 for each in metas)
    return results if dense else None


def _laid_out_as(meta: torch.Tensor, tensor: torch.Tensor) -> torch.Tensor:
    """A storage is broadcast as bytes, so it must lie as its placeholders do."""
    if (tensor.shape, tensor.dtype) != (meta.shape, meta.dtype):
        raise Error(f"a result of {meta.dtype}{list(meta.shape)} was due, and not this one")
    same_bytes = tensor.untyped_storage().nbytes() == meta.untyped_storage().nbytes()
    if tensor.stride() == meta.stride() and same_bytes and _mark(tensor) is None:
        return tensor
    copy = torch.empty_strided(meta.shape, meta.stride(), dtype=meta.dtype, device=tensor.device)
    return copy.copy_(tensor)


class DataFlow(TorchDispatchMode):
    """`owns` says whether a parameter is this rank's. `broadcast` is collective, and gives the
    bytes of a tensor's storage as the owner of a parameter has them. `release` makes a tensor a
    placeholder."""

    def __init__(
        self,
        owns: Callable[[torch.Tensor], bool],
        broadcast: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
        release: Callable[[torch.Tensor], None] = _engine.release_storage,
    ) -> None:
        super().__init__()
        self._owns, self._broadcast, self._release = owns, broadcast, release
        self._owners: dict[int, tuple[torch.Tensor, bool]] = {}
        # Whether more than scalars have been broadcast, and random numbers drawn.
        self.crossed = False
        self.drew = False
        # What an operator raised on this rank alone.
        self.failure: Exception | None = None

    def _owner(self, parameter: torch.Tensor) -> int:
        if id(parameter) not in self._owners:
            self._owners[id(parameter)] = parameter, self._owns(parameter)
        return id(parameter)

    def _give(self, tensor: torch.Tensor, owner: int) -> torch.Tensor:
        if not self._owners[owner][1]:
            self._release(tensor)
        setattr(tensor.untyped_storage(), _MARK, owner)
        return tensor

    def has_data(self, tensor: torch.Tensor) -> bool:
        owner = _mark(tensor)
        return not owner or self._owners[owner][1]

    def own_copy(self, tensor: torch.Tensor, parameter: torch.Tensor) -> torch.Tensor:
        """Owned by `parameter`. Only its owner reads `tensor`, and others may pass a meta one."""
        owner, meta = self._owner(parameter), torch.empty_like(tensor, device="meta")
        if not self._owners[owner][1]:
            return self._give(_engine.placeholder(meta, parameter.device), owner)
        return self._give(torch.empty_like(tensor, device=parameter.device).copy_(tensor), owner)

    def fetch(self, tensor: torch.Tensor) -> torch.Tensor:
        """Collective for an owned tensor, of which it gives a CPU copy. Any other is returned."""
        if not (owner := _mark(tensor)):
            return tensor
        parameter, _ = self._owners[owner]
        values = self._broadcast(parameter, tensor).to("cpu", copy=True).view(tensor.dtype)
        return values.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def replicate(self, tensor: torch.Tensor) -> None:
        """Collective, if it is owned."""
        if not (owner := _mark(tensor)):
            return
        parameter, here = self._owners[owner]
        values = self._broadcast(parameter, tensor)
        if not here:
            _engine.fill_storage(tensor, values)
        setattr(tensor.untyped_storage(), _MARK, _REPLICATED)
        self.crossed = self.crossed or not _is_scalar(tensor)

    def begin(self, materialized: list[torch.Tensor]) -> None:
        """`materialized` are the parameters that hold a master weight or its placeholder."""
        self.failure = None
        for parameter in materialized:
            for tensor in (parameter, parameter.grad):
                if is_dense(tensor):
                    self._give(tensor, self._owner(parameter))

    def end(self, optimizer: Optimizer) -> None:
        """Collective. Afterwards each parameter's owner has its weight, its gradient and its
        state, and all ranks have whatever else the optimizer holds."""
        if self.failure is not None:
            raise Error(
                f"{type(optimizer).__name__} went on after an operator failed, which only the rank "
                "that ran it saw; use stage=0 without pipeline="
            ) from self.failure
        found = tensors_in(optimizer)
        places = [(each.value, each.parameter) for each in found]
        places += [(t, p) for p in parameters_of(optimizer) for t in (p, p.grad) if t is not None]
        homes = collections.defaultdict(set)
        for tensor, home in places:
            if _mark(tensor) != id(home):
                self.replicate(tensor)
            homes[storage_of(tensor)].add(id(home))

        mentions = collections.Counter(id(each.value) for each in found)
        for tensor, container, key, home, _ in found:
            shared = len(homes[storage_of(tensor)]) > 1
            if home is None or shared or _is_scalar(tensor) or is_owned(tensor):
                continue
            if _mark(tensor) == _REPLICATED:
                self._give(tensor, self._owner(home))
            elif (
                type(tensor) is torch.Tensor
                and tensor.device == home.device
                and isinstance(container, dict | list)
                and mentions[id(tensor)] == 1
                and not _engine.has_views(tensor)
            ):
                container[key] = self.own_copy(tensor.detach(), home)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "c10d" in op.namespace:
            raise CommunicatesError
        if is_composite(op):
            with self:
                return op.decompose(*args, **kwargs)
        if is_over_lists(op) and any(map(is_owned, tensors_among(args))):
            return one_at_a_time(self._run, op, args, kwargs)
        return self._run(op, args, kwargs)

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        traits = _op_traits(op)
        if traits.view:
            return op(*args, **kwargs)
        tensors = list(tensors_among((*args, *kwargs.values())))
        if len(set(filter(None, map(_mark, tensors)))) > 1:
            for tensor in tensors:
                if is_owned(tensor) and _is_scalar(tensor):
                    self.replicate(tensor)
        owners = set(filter(None, map(_mark, tensors)))
        if len(owners) == 1 and traits.local and all(map(is_dense, tensors)):
            result = self._run_on_owner(owners.pop(), op, args, kwargs, tensors)
            if result is not NotImplemented:
                return result

        for tensor in tensors:
            self.replicate(tensor)
        self.drew = self.drew or traits.random
        result = op(*args, **kwargs)
        if not traits.written and op.namespace == "aten":
            for tensor in tensors_among([result]):
                if is_dense(tensor) and not _engine.has_views(tensor):
                    setattr(tensor.untyped_storage(), _MARK, _REPLICATED)
        return result

    def _run_on_owner(
        self, owner: int, op: Any, args: Any, kwargs: dict[str, Any], tensors: list[torch.Tensor]
    ) -> Any:
        """NotImplemented if all ranks must run it."""
        places = _op_traits(op).written
        targets = written_arguments(op, args, kwargs)
        written = list(tensors_among(targets))
        # A scalar may be a sum over parameters, or for the program to read.
        if not all(
            _mark(each) == owner or (_mark(each) == _REPLICATED and not _is_scalar(each))
            for each in written
        ):
            return NotImplemented
        in_place = bool(places) and places[0][0] == 0
        predicted: Any = None
        metas = []
        if not in_place:
            predicted = _predict(op, _describe(args), (*kwargs,), _describe([*kwargs.values()]))
            metas = list(tensors_among([predicted]))
            resized = written and [m.shape for m in metas] != [each.shape for each in written]
            if predicted is None or resized:
                return NotImplemented

        (parameter, here), may_fail = self._owners[owner], _op_traits(op).may_fail
        results, failed = [], False
        if here:
            try:
                real = tensors_among([op(*args, **kwargs)])
                results = [] if places else list(map(_laid_out_as, metas, real))
            except Exception as error:
                if not may_fail:
                    self.failure = error
                    raise
                failed = True
        if may_fail and self._broadcast(parameter, torch.tensor(failed)).any():
            return NotImplemented
        if not here and not places:
            devices = (each.device for each in tensors if not each.is_cpu)
            device = kwargs.get("device") or next(devices, tensors[0].device)
            results = [_engine.placeholder(meta, device) for meta in metas]
        for tensor in (*written, *results):
            if _mark(tensor) != owner:
                self._give(tensor, owner)
        if not places:
            return results[0] if isinstance(predicted, torch.Tensor) else type(predicted)(results)
        return (None, targets[0], tuple(targets))[min(len(op._schema.returns), 2)]
