"""nnU-Net's own trainer, on two ranks through `aliquot.nnunet`, equals its run in one process."""

import itertools
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from reference import Turn, rank, size

NAME = "Dataset001_Blobs"
DATASET = {"channel_names": {"0": "CT"}, "labels": {"background": 0, "one": 1, "two": 2}}
NETWORK = {
    "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
    "arch_kwargs": {
        "n_stages": 4,
        "features_per_stage": [2, 3, 4, 4],
        "conv_op": "torch.nn.Conv3d",
        "kernel_sizes": [[3, 3, 3]] * 4,
        "strides": [[1, 1, 1], [2, 2, 2], [2, 2, 2], [1, 1, 1]],
        "n_conv_per_stage": 1,
        "n_conv_per_stage_decoder": 1,
        "conv_bias": True,
        "norm_op": "torch.nn.InstanceNorm3d",
        "norm_op_kwargs": {"affine": True},
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    },
    "_kw_requires_import": ["conv_op", "norm_op", "nonlin"],
}
CONFIGURATION = {"data_identifier": "data", "batch_size": 2, "batch_dice": True}


def batches(ranks, first):
    for step in itertools.count(first):
        data = torch.cat([Turn(each, step).numbers(1, 1, 8, 8, 8) for each in ranks])
        labels = (data > 0).short() + (data > 1)
        yield {"data": data, "target": [labels[..., ::n, ::n, ::n] for n in (1, 2, 4)]}


def run(base, ranks, epochs, checkpoint=None, context=1):
    def own_turns(first):
        """Ranks that share samples take turns to load them."""
        return itertools.islice(batches(ranks, first), rank() % context, None, context)

    class Short(base):
        def _build_loss(self):
            loss = super()._build_loss()
            loss.weight_factors = (2 / 3, 1 / 3, 1e-6)  # The last is 0 in one process.
            return loss

        def get_dataloaders(self):
            return own_turns(3 * self.current_epoch), own_turns(100)

    configurations = {"3d": CONFIGURATION | {"architecture": NETWORK}}
    plans = {
        "dataset_name": NAME,
        "plans_name": f"{len(ranks)}-{context}",
        "continue_training": False,
    }
    torch.manual_seed(0)
    trainer = Short(
        plans | {"configurations": configurations}, "3d", 0, DATASET, torch.device("cpu")
    )
    trainer.num_iterations_per_epoch, trainer.num_val_iterations_per_epoch = 3, 1
    trainer.num_epochs, trainer.logger.plot_progress_png = epochs, lambda _: None
    if checkpoint:
        trainer.load_checkpoint(checkpoint)
    trainer.run_training()
    return os.path.join(trainer.output_folder, "checkpoint_final.pth")


def contents(path):
    saved = torch.load(path, weights_only=False)
    losses = [float(each) for each in saved["logging"]["train_losses"]]
    return saved["network_weights"], saved["optimizer_state"]["state"], losses


@pytest.mark.ranks(2)
@pytest.mark.parametrize("context", [1, 2])
def test_training_and_resuming(context):
    with tempfile.TemporaryDirectory() as own, mock.patch.dict(os.environ):
        dist.broadcast_object_list(shared := [own])
        (data := Path(own, NAME, "data")).mkdir(parents=True)
        (data / "case.b2nd").touch()
        (data.parent / "dataset_fingerprint.json").write_text(json.dumps({}))
        os.environ.update(nnUNet_preprocessed=own, nnUNet_results=own, nnUNet_n_proc_DA="0")
        from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

        import aliquot.nnunet

        class Sharded(aliquot.nnunet.Trainer):
            options = {"transport": "c10d", "unit_bytes": 1024, "context": context}  # noqa: RUF012

        with mock.patch.object(dist, "is_initialized", lambda: False):
            expected = run(nnUNetTrainer, range(size()), 2, run(nnUNetTrainer, range(size()), 1))
        os.environ["nnUNet_results"] = shared[0]  # noqa: SIM112
        rows = range(size()) if context > 1 else [rank()]
        first = run(Sharded, rows, 1, None, context)
        dist.barrier()
        got = run(Sharded, rows, 2, first, context)
        dist.barrier()
        torch.testing.assert_close(contents(got), contents(expected), atol=2e-4, rtol=1e-4)
        dist.barrier()
