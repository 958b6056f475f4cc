"""nnU-Net's trainer, with the network's state sharded."""

import contextlib
import itertools
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from . import _engine
from ._core import _job
from ._core._attributes import replaced
from ._core._options import read_options
from ._training import _adapting
from ._training._api import gathered
from ._training._prepare import prepare
from ._training._shared_batches import context_in

__all__ = ["Trainer"]


def _in_turns(loader: Iterator[Any], group: Any) -> Iterator[Any]:
    """The same batches on all ranks of `group`, each of which loads its share of them."""
    for source in itertools.cycle(dist.get_process_group_ranks(group)):
        batch = [next(loader) if source == dist.get_rank() else None]
        dist.broadcast_object_list(batch, source, group)
        yield batch[0]


class Trainer(nnUNetTrainer):  # type: ignore[misc]
    """Its loop, checkpoints and validation are nnU-Net's own.

    nnU-Net finds a trainer by its name, so derive one from this, and give it `options`: those of
    `aliquot.prepare`, but for `pipeline` and `tensor`. Put it first among the bases to combine it
    with another of nnU-Net's trainers.
    """

    options: ClassVar[dict[str, Any]] = {}

    # nnU-Net records the arguments by this signature.
    def __init__(
        self,
        plans: dict[str, Any],
        configuration: str,
        fold: int,
        dataset_json: dict[str, Any],
        device: torch.device = torch.device("cuda"),  # noqa: B008
    ) -> None:
        _adapting.refuse_split_models(self.options, "nnU-Net")
        launch = _engine.Launch()
        if launch.size > 1 and not dist.is_initialized():  # As under torchrun.
            if device.type == "cuda":
                torch.cuda.set_device(launch.rank)
            _job.make_process_group(device, read_options(self.options).timeout)
        self._context = context_in(
            self.options, dist.get_world_size() if dist.is_initialized() else 1
        )
        super().__init__(plans, configuration, fold, dataset_json, device)
        if device.type == "cpu":  # nnU-Net takes several ranks to mean GPUs.
            self.device, self.grad_scaler = device, None

    def configure_optimizers(self) -> Any:
        """nnU-Net wraps the network next, which for a prepared one takes no memory."""
        optimizer, scheduler = super().configure_optimizers()
        prepare(self.network, optimizer, **self.options)
        return optimizer, scheduler

    def _set_batch_size_and_oversample(self) -> None:
        """The ranks that share each sample count as one."""
        groups = SimpleNamespace(
            get_world_size=lambda: dist.get_world_size() // self._context,
            get_rank=lambda: dist.get_rank() // self._context,
        )
        with replaced(sys.modules[nnUNetTrainer.__module__], dist=groups):
            super()._set_batch_size_and_oversample()

    def initialize(self) -> None:
        super().initialize()
        # A Dice over the batch sums over all ranks, and so has each sample several times.
        for part in self.loss.modules() if self._context > 1 else ():
            if vars(part).get("ddp") and vars(part).get("batch_dice"):
                part.smooth *= self._context

    def on_train_start(self) -> None:
        super().on_train_start()
        self._loaders: tuple[Any, Any] = self.dataloader_train, self.dataloader_val
        if self._context > 1:
            group = dist.new_subgroups(self._context, backend="gloo")[0]
            shared = [_in_turns(each, group) for each in self._loaders]
            self.dataloader_train: Any = shared[0]
            self.dataloader_val: Any = shared[1]

    def on_train_end(self) -> None:
        """nnU-Net ends the workers of the loaders that it knows."""
        self.dataloader_train, self.dataloader_val = self._loaders
        super().on_train_end()

    def perform_actual_validation(self, save_probabilities: bool = False) -> None:
        """Each rank predicts other cases, so they cannot share them."""
        network: Any = getattr(self.network, "module", self.network)
        with gathered(network) if self._context > 1 else contextlib.nullcontext():
            super().perform_actual_validation(save_probabilities)
