"""nnU-Net's trainer, with the network's state sharded."""

from typing import Any, ClassVar

import torch
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

from . import _engine
from ._core import _job
from ._core._options import read_options
from ._training import _adapting
from ._training._prepare import prepare

__all__ = ["Trainer"]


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
        if launch.size > 1 and not torch.distributed.is_initialized():  # As under torchrun.
            if device.type == "cuda":
                torch.cuda.set_device(launch.rank)
            _job.make_process_group(device, read_options(self.options).timeout)
        super().__init__(plans, configuration, fold, dataset_json, device)
        if device.type == "cpu":  # nnU-Net takes several ranks to mean GPUs.
            self.device, self.grad_scaler = device, None

    def configure_optimizers(self) -> Any:
        """nnU-Net wraps the network next, which for a prepared one takes no memory."""
        optimizer, scheduler = super().configure_optimizers()
        prepare(self.network, optimizer, **self.options)
        return optimizer, scheduler
