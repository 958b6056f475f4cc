"""DeepSpeed's pipeline engine, over `aliquot.train_step`."""

import datetime
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map_only

from .._core._options import read_options
from .._engine import Error, OptionError
from .._training._api import eval_step, layout, train_step
from ._layers import LayerSpec, PipelineModule, TiedLayerSpec
from .engine import DeepSpeedEngine
from .utils import RepeatingLoader

__all__ = ["LayerSpec", "PipelineEngine", "PipelineModule", "TiedLayerSpec"]


class PipelineEngine(DeepSpeedEngine):
    """Made by `initialize`, of a `PipelineModule`. A batch is a pair (inputs, labels)."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        at = layout(self.module)
        # Partials, as lambdas cannot be pickled.
        self.grid = self.mpu = SimpleNamespace(
            get_data_parallel_rank=partial(int, at.data_rank),
            get_data_parallel_world_size=partial(int, at.data_size),
            get_pipe_parallel_rank=partial(int, at.pipeline_rank),
            get_pipe_parallel_world_size=partial(int, at.pipeline_size),
            get_stage_id=partial(int, at.pipeline_rank),
        )
        self.stage_id, self.num_stages = at.pipeline_rank, at.pipeline_size
        self.data_iterator: Iterator[Any] | None = None
        self._batch_fn: Callable[[Any], Any] | None = None
        self._outputs: Any = None

        places: list[Any] = [None] * self.world_size
        dist.all_gather_object(places, (at.data_rank, at.pipeline_rank))
        timeout = datetime.timedelta(seconds=read_options(self._options).timeout)
        pipelines = [[r for r, p in enumerate(places) if p[0] == d] for d in range(at.data_size)]
        self._group: Any = dist.new_subgroups_by_enumeration(pipelines, timeout, "gloo")[0]
        self._ends = [places.index((at.data_rank, stage)) for stage in (0, self.num_stages - 1)]

    def _layout_options(self, module: Any) -> dict[str, Any]:
        interval = self._config.get("pipeline.activation_checkpoint_interval")
        recompute = interval or module.activation_checkpoint_interval
        options = {"pipeline": module.num_stages, "cuts": module._cuts or None}
        return options | ({"activations": "recompute"} if recompute else {})

    def _watch_accumulation(self) -> None:
        """`train_batch` runs the whole loop."""

    @property
    def micro_batches(self) -> int:
        return self.gradient_accumulation_steps()

    def is_first_stage(self) -> bool:
        return self.stage_id == 0

    def is_last_stage(self) -> bool:
        return self.stage_id == self.num_stages - 1

    def set_dataloader(self, loader: Iterable[Any]) -> None:
        """What `train_batch` reads when it is given nothing."""
        self.training_dataloader, self.data_iterator = loader, iter(loader)

    def set_dataiterator(self, iterator: Iterator[Any]) -> None:
        """As `set_dataloader`, from an iterator."""
        self.training_dataloader, self.data_iterator = None, iterator

    def set_batch_fn(self, fn: Callable[[Any], Any]) -> None:
        """Makes (inputs, labels) of what the iterator gives."""
        self._batch_fn = fn

    def _set_training_data(self, dataset: Any) -> None:
        loader = self.deepspeed_io(dataset, data_sampler=self._sampler(dataset, shuffle=False))
        self.set_dataloader(RepeatingLoader(loader))

    def _read(self, source: Iterator[Any] | None, count: int) -> list[Any] | None:
        """None if the data has run out."""
        if source is None:
            raise Error("the first and last stages need data_iter, or training_data in initialize")
        batches = [batch for _, batch in zip(range(count), source, strict=False)]
        if self._batch_fn is not None:
            batches = list(map(self._batch_fn, batches))
        on_cpu = tree_map_only(torch.Tensor, lambda x: x.detach().to("cpu", copy=True), batches)
        return list(on_cpu) if len(batches) == count else None

    def _take_batches(self, source: Iterator[Any] | None, count: int) -> list[Any]:
        """As in DeepSpeed, inputs are the first stage's and labels the last's; all need both."""
        own = self._read(source, count) if self.is_first_stage() or self.is_last_stage() else None
        parts = []
        for index, rank in enumerate(self._ends):
            mine = own is not None and rank == self.global_rank
            items = [batch[index] for batch in own or ()] if mine else None
            # A tuple, as DeepSpeed makes one of the list that a loader collates.
            box = [items and [tuple(x) if isinstance(x, list) else x for x in items]]
            dist.broadcast_object_list(box, rank, self._group)
            parts.append(box[0])
        if parts[0] is None or parts[1] is None:
            raise StopIteration(f"the data ran out before {count} micro-batches")
        batches = list(zip(parts[0], parts[1], strict=True))
        return list(tree_map_only(torch.Tensor, lambda x: x.to(self.device), batches))

    def _loss(self, module: Any, batch: Any) -> Any:
        outputs = super().forward(batch[0])
        if not module.training:
            self._outputs = outputs
        return outputs if module.loss_fn is None else module.loss_fn(outputs, batch[1])

    def train_batch(self, data_iter: Iterator[Any] | None = None) -> torch.Tensor:
        """One whole step on the next micro-batches. Every rank gets the mean loss."""
        self._require_optimizer()
        if data_iter is not None:
            self.set_dataiterator(data_iter)
        batches = self._take_batches(self.data_iterator, self.micro_batches)
        self.module.train()
        self._skips.before_step()
        loss = train_step(self.module, self.optimizer, self._loss, batches)
        self._after_update(None)
        self.micro_steps += len(batches)
        return torch.tensor(loss, device=self.device)

    def eval_batch(
        self,
        data_iter: Iterator[Any] | None,
        return_logits: bool = False,
        compute_loss: bool = True,
        reduce_output: str | None = "avg",
        bcast_loss: bool = True,
        num_micro_batches: int | None = None,
    ) -> Any:
        """The mean loss; with `return_logits`, also the last stage's last outputs, or None."""
        if not compute_loss or reduce_output != "avg":
            raise OptionError(
                "eval_batch gives only the mean loss; collect other results in the loss_fn of "
                "aliquot.eval_step(engine.module, ...)"
            )
        batches = self._take_batches(data_iter, num_micro_batches or self.micro_batches)
        self.module.eval()
        loss = torch.tensor(eval_step(self.module, self._loss, batches), device=self.device)
        outputs, self._outputs = self._outputs if self.is_last_stage() else None, None
        return (loss, outputs) if return_logits else loss

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Error("a pipeline runs whole steps; call train_batch() or eval_batch()")

    forward = backward = step = _refuse
