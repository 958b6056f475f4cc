"""Consecutive ranks that share each batch, in libraries that count every rank apart."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any

import torch
from torch.utils.data import IterableDataset
from torch.utils.weak import WeakIdKeyDictionary

from .._core._attributes import replaced
from .._core._options import read_options
from .._core._patching import wrap
from .._engine import Error, OptionError

_for_metrics = ContextVar("for_metrics", default=False)


def context_in(options: Mapping[str, Any], ranks: int) -> int:
    """How many of a job's `ranks` share each sample under these options of `prepare`."""
    context = read_options({"context": options.get("context")}).context
    if ranks % context:
        raise OptionError(f"context={context} does not divide the job's {ranks} ranks")
    return context


def refuse_generating(trainer: Any, option: str) -> None:
    if hasattr(trainer.args, "num_generations"):
        raise OptionError(
            f"{option} needs ranks to share each batch, and this trainer has each rank generate "
            "its own; remove it, and use --stage 3 or --memory"
        )


def refuse_gathered_rows(tensors: Iterable[torch.Tensor]) -> None:
    """For those that a loss gathers from all ranks, as a contrastive one does its embeddings."""
    if not _for_metrics.get() and any(x.is_floating_point() and x.dim() > 1 for x in tensors):
        raise Error(
            "the loss gathers rows from all ranks, and under context= it would get each several "
            "times; use accelerator.gather_for_metrics, or leave context= out"
        )


def gather_each_row_once(
    sharing: int, accelerator: Any, plain: Callable[..., Any], *given: Any, **named: Any
) -> Any:
    """Calls `plain`, which is accelerate's `gather_for_metrics`."""
    if sharing == 1:
        return plain(*given, **named)
    import accelerate

    gather, gather_object = accelerator.gather, accelerate.accelerator.gather_object

    def of_first_ranks(all_ranks: Any) -> Any:
        return all_ranks.unflatten(0, (accelerator.num_processes, -1))[::sharing].flatten(0, 1)

    def tensors(own: Any) -> Any:
        return accelerate.utils.recursively_apply(of_first_ranks, gather(own))

    def objects(own: Any) -> Any:
        return gather_object([] if accelerator.process_index % sharing else own)

    with contextlib.ExitStack() as undo:
        undo.callback(_for_metrics.reset, _for_metrics.set(True))
        undo.enter_context(replaced(accelerator, gather=tensors))
        undo.enter_context(replaced(accelerate.accelerator, gather_object=objects))
        return plain(*given, **named)


class _Dispatching:
    """accelerate's state, as a loader that deals out rank 0's batches is to see it."""

    def __init__(self, state: Any, sharing: int, plain_slice: Callable[..., Any]) -> None:
        self.device, self.process_index = state.device, state.process_index
        self.num_processes = state.num_processes // sharing
        self._part, self._plain_slice = state.process_index // sharing, plain_slice

    def own_rows(self, batch: Any, rows: slice, **named: Any) -> Any:
        """`rows` counts by the rank, unless it is for the batch's first rows."""
        count = rows.stop - rows.start
        own = slice(self._part * count, (self._part + 1) * count) if rows.start else rows
        return self._plain_slice(batch, own, **named | {"process_index": self._part})


@functools.cache
def _sharing_by_dataset() -> Any:
    """Resuming makes a new dispatching loader of the same dataset."""
    from accelerate.data_loader import DataLoaderDispatcher

    known: Any = WeakIdKeyDictionary()

    def init(
        plain: Callable[..., None], loader: Any, dataset: Any, *more: Any, **named: Any
    ) -> None:
        sharing = known.get(dataset, 1)
        plain(loader, dataset, *more, **named)
        if sharing > 1:
            loader.state = _Dispatching(loader.state, sharing, loader.slice_fn)
            loader.slice_fn = loader.state.own_rows

    wrap(DataLoaderDispatcher, "__init__", init)
    return known


def prepare_loader(
    sharing: int,
    accelerator: Any,
    plain: Callable[..., Any],
    data_loader: Any,
    *more: Any,
    **named: Any,
) -> Any:
    """Calls `plain`, which is accelerate's `prepare_data_loader`."""
    if sharing == 1:
        return plain(data_loader, *more, **named)
    import accelerate

    inner, part = accelerate.accelerator.prepare_data_loader, accelerator.process_index // sharing
    # A Trainer seeds a loader's workers by their rank, and a collator may be random.
    if "rank" in (seeding := getattr(data_loader.worker_init_fn, "keywords", {})):
        seeding["rank"] = part
    own = {"num_processes": accelerator.num_processes // sharing, "process_index": part}

    def by_parts(*given: Any, **settings: Any) -> Any:
        return inner(*given, **settings | own | {"torch_device_mesh": None})

    if isinstance(data_loader.dataset, IterableDataset) or accelerator.dispatch_batches:
        _sharing_by_dataset()[data_loader.dataset] = sharing
    with replaced(accelerate.accelerator, prepare_data_loader=by_parts):
        return plain(data_loader, *more, **named)
