"""Makes the mean of the ranks' losses under a Trainer the loss of one process with all their rows.

A loss may have terms of four kinds, and nothing says beforehand which:

- a mean over rows needs nothing, but in a loader's last batch, where ranks differ in rows;
- a sum over `num_items_in_batch` is right if that count is the ranks' mean;
- a cross-entropy that is a mean over labels is weighted by this rank's share of all the labels;
- a loss function's plain sum is multiplied by the ranks.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from inspect import signature
from typing import Any

import torch
import torch.distributed as dist
from torch.overrides import TorchFunctionMode

from .._core._attributes import replaced
from .._engine import Error
from .._training._adapting import wrap_method
from ._batches import Part, parts_of, remember_last_rows
from ._compiled import watching
from ._counts import IGNORED, Count, LabelCounts, Labels
from ._terms import LossTerms, is_collective

_Method = Callable[..., Any]


class _LocalCount(TorchFunctionMode):
    """A count that is already over the ranks would be added up a second time."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_collective(func):
            raise Error(
                "this Trainer's _get_num_items_in_batch counts over the ranks, which Aliquot does "
                "itself; gather there only `if self.args.average_tokens_across_devices`"
            )
        return func(*args, **kwargs or {})


class GlobalLoss:
    """Wraps one Trainer's steps, on several ranks.

    It wraps the object's methods, and so also what a subclass has in their place.
    """

    def __init__(self, trainer: Any, one_pass: bool, sharing: int) -> None:
        """`one_pass`: a step may not have one more backward pass for a loader's last batch.

        `sharing` consecutive ranks have each batch.
        """
        self._trainer, self._one_pass, self._sharing = trainer, one_pass, sharing
        # Training counts the labels of a step's batches first, and a collator may be random.
        self._counted: tuple[Any, list[Part]] = (None, [])
        self._parts: list[Part] = []
        self._terms: LossTerms | None = None
        self._loader: Any = None
        self._items: Any = None
        self._watch: contextlib.ExitStack | None = None
        wrap_method(trainer, "get_batch_samples", self._get_batch_samples)
        wrap_method(trainer, "_get_num_items_in_batch", self._count)
        wrap_method(trainer, "training_step", self._training_step)
        wrap_method(trainer, "prediction_step", self._prediction_step)
        wrap_method(trainer, "compute_loss_context_manager", self._loss_context)
        wrap_method(trainer, "compute_loss", self._compute_loss)

    def attach(self, accelerator: Any) -> None:
        """A search of hyperparameters gives the Trainer a new one for each trial."""
        wrap_method(accelerator, "backward", self._backward)
        wrap_method(accelerator, "prepare_data_loader", self._prepare_loader)

    def _prepare_loader(self, plain: _Method, *given: Any, **named: Any) -> Any:
        return remember_last_rows(plain(*given, **named))

    def _get_batch_samples(
        self, plain: _Method, epoch_iterator: Iterator[Any], *more: Any, **named: Any
    ) -> Any:
        """Accelerate forgets a loader that is asked for more batches than it has."""

        def batches() -> Iterator[Any]:
            for batch in epoch_iterator:
                self._loader = self._trainer.accelerator.gradient_state.active_dataloader
                yield batch

        with replaced(self, _loader=None):
            return plain(batches(), *more, **named)

    def _count(self, plain: _Method, batch_samples: list[Any], device: torch.device) -> Any:
        """The ranks' mean. Transformers then need not multiply the whole loss by their number."""
        accelerator, parts = self._trainer.accelerator, self._parts
        if not parts and batch_samples:
            *earlier, last = batch_samples
            loader = accelerator.gradient_state.active_dataloader
            loader = loader if self._loader is None else self._loader
            self._counted = last, parts_of(last, loader, accelerator, self._sharing, self._one_pass)
            parts = [*map(Part, earlier), *self._counted[1]]
        with _LocalCount():
            counts = [plain([part.inputs], device) for part in parts]
        if not counts or any(count is None for count in counts):
            return None
        own = sum(count * (part.weight > 0) for count, part in zip(counts, parts, strict=True))
        total = accelerator.reduce(torch.as_tensor(own, device=device), "sum")
        mean = total / accelerator.num_processes
        if self._terms is None:
            self._items = mean
        return self._for_part(mean, Count.ITEMS_IN_BATCH)

    def _for_part(self, count: Any, kind: Count) -> Any:
        """A sum over this count does not change with the part's weight."""
        if count is None or self._terms is None:
            return count
        count = count * (self._terms.weight or 1)
        self._terms.origins.add_count(count, kind)
        return count

    def _labels_of(self, inputs: Any) -> Labels:
        names = dict.fromkeys(("labels", "shift_labels", *self._trainer.label_names))
        found = {name: inputs.get(name) for name in names} if isinstance(inputs, Mapping) else {}
        return {
            name: labels.to("cpu", torch.long, copy=True)
            for name, labels in found.items()
            if isinstance(labels, torch.Tensor) and labels.dim() and not labels.is_floating_point()
        }

    def _run(self, parts: list[Part], step: _Method) -> list[Any]:
        """Collective. The results of `step(inputs)` for each part."""
        own = [self._labels_of(part.inputs) for part in parts]
        by_rank: list[Any] = [[]] * dist.get_world_size()
        if any(own):
            real = [labels for labels, part in zip(own, parts, strict=True) if part.weight]
            dist.all_gather_object(by_rank, real)
        everyones = [labels for each in by_rank for labels in each]
        expects_sum = self._trainer.compute_loss_func is not None
        results = []
        with replaced(self, _parts=parts, _terms=None, _watch=None):
            for labels, part in zip(own, parts, strict=True):
                self._terms = LossTerms(
                    LabelCounts(labels, everyones), part.weight, expects_sum, self._sharing
                )
                self._watch = contextlib.ExitStack()
                with self._weighted_smoother(self._terms), self._watch:
                    results.append(step(part.inputs))
        return results

    def _weighted_smoother(self, terms: LossTerms) -> contextlib.AbstractContextManager[None]:
        """Given no count, Transformers' label smoother takes its own mean over the labels."""
        plain = self._trainer.label_smoother

        def smooth(outputs: Any, labels: Any, shift_labels: bool = False, **named: Any) -> Any:
            loss = plain(outputs, labels, shift_labels=shift_labels, **named)
            if named.get("num_items_in_batch") is not None:
                return loss
            targets = labels[..., 1:] if shift_labels else labels
            return terms.add_mean(loss, targets, IGNORED, None)

        return replaced(self._trainer, label_smoother=plain and smooth)

    def _corrected(self, loss: Any) -> Any:
        return loss if self._terms is None else self._terms.corrected(loss)

    def _weighted(self, loss: Any) -> Any:
        loss = self._corrected(loss)
        if loss is None or self._terms is None or self._terms.weight == 1:
            return loss
        return (loss if self._terms.weight else loss.nan_to_num()) * self._terms.weight

    def _backward(self, plain: _Method, loss: torch.Tensor, **named: Any) -> None:
        plain(self._weighted(loss), **named)

    @contextlib.contextmanager
    def _loss_context(self, plain: _Method) -> Iterator[None]:
        """Watches until the step ends, as a step of a subclass's may go on to scale the loss."""
        if self._watch is not None and self._terms is not None:
            self._watch.enter_context(watching(self._trainer.model, self._terms))
            self._watch = None
        with plain():
            yield

    def _compute_loss(self, plain: _Method, *given: Any, **named: Any) -> Any:
        evaluating = self._terms is not None and not self._trainer.model.training
        uncounted = len(given) == 2 and "num_items_in_batch" not in named
        if evaluating and uncounted and "num_items_in_batch" in signature(plain).parameters:
            # An evaluation that gives no count may get a mean over this rank's labels.
            trainer = self._trainer
            named["num_items_in_batch"] = trainer._get_num_items_in_batch([], trainer.args.device)
        result = plain(*given, **named)
        if isinstance(result, tuple):
            return (self._corrected(result[0]), *result[1:])
        return self._corrected(result)

    def _training_step(
        self, plain: _Method, model: Any, inputs: Any, num_items_in_batch: Any = None
    ) -> Any:
        kind = Count.ITEMS_IN_BATCH if num_items_in_batch is self._items else Count.ALL_RANKS

        def step(part: Any) -> Any:
            return self._weighted(plain(model, part, self._for_part(num_items_in_batch, kind)))

        batch, parts = self._counted
        return sum(self._run(parts if inputs is batch else [Part(inputs)], step))

    def _prediction_step(
        self,
        plain: _Method,
        model: Any,
        inputs: Any,
        prediction_loss_only: bool,
        *more: Any,
        **named: Any,
    ) -> Any:
        """Predictions are of the batch as it came, as the Trainer drops the repeated ones."""
        accelerator = self._trainer.accelerator
        loader = accelerator.gradient_state.active_dataloader
        parts = parts_of(inputs, loader, accelerator, self._sharing, one_pass=False)

        def whole(part: Any) -> Any:
            loss, *rest = plain(model, part, prediction_loss_only, *more, **named)
            return self._corrected(loss), *rest

        def part_loss(part: Any) -> Any:
            return self._weighted(plain(model, part, True, *more, **named)[0])

        ((loss, *rest),) = self._run([Part(inputs)], whole)
        if loss is not None and parts[0].inputs is not inputs:
            loss = sum(self._run(parts, part_loss))
        return (None if loss is None else accelerator.reduce(loss.float(), "mean"), *rest)
