"""The networks, their loss and their predictions. All is plain PyTorch, on whole volumes."""

from __future__ import annotations

import importlib
from collections.abc import Callable

import torch
from torch import nn

from segmentation.nifti import Array
from segmentation.volumes import IGNORED, Batch

LEVELS = 4
DILATIONS = (1, 2, 4, 8, 16, 1)
#: What the sides of each network's input must be multiples of.
MULTIPLES = {"unet": 2 ** (LEVELS - 1), "dilated": 1}
SPACE = (0, 2, 3, 4)


def builder(kind: str, width: int, channels: int, classes: int) -> Callable[[], nn.Module]:
    """Imports what training needs now, as a budget counts from when it is built."""
    importlib.import_module("torch._dynamo")  # Or the first optimizer would: over 100 MiB.
    if kind == "dilated":
        return lambda: dilated(width, channels, classes)
    from monai.networks.nets import UNet  # It takes seconds.

    widths = [width * 2**level for level in range(LEVELS)]
    # Its last layer is bare, so one more gives the classes from features at full resolution.
    return lambda: nn.Sequential(
        UNet(3, channels, width, widths, strides=[2] * (LEVELS - 1)),
        nn.PReLU(),
        nn.Conv3d(width, classes, 1),
    )


def dilated(width: int, channels: int, classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for index, dilation in enumerate(DILATIONS):
        layers += [
            nn.Conv3d(width if index else channels, width, 3, padding=dilation, dilation=dilation),
            nn.GroupNorm(width, width),
            nn.ReLU(inplace=True),
        ]
    return nn.Sequential(*layers, nn.Conv3d(width, classes, 1))


def loss_fn(model: nn.Module, batch: Batch) -> torch.Tensor:
    """Weighted cross-entropy and Dice, so that small organs count, over voxels not ignored."""
    device = next(model.parameters()).device
    image, labels, sizes = (each.to(device) for each in batch)
    logs: torch.Tensor = model(image).log_softmax(1)
    classes = torch.arange(len(sizes), dtype=torch.uint8, device=device).view(-1, 1, 1, 1)
    right = labels == classes
    chances = logs.exp()
    overlap = (chances * right).sum(SPACE)
    dice = (2 * overlap + 1) / (sizes + (chances * (labels != IGNORED)).sum(SPACE) + 1)
    weights = (sizes + 1).rsqrt()
    return 1 - dice.mean() - (weights * (logs * right).sum(SPACE)).sum() / (weights * sizes).sum()


@torch.no_grad()
def predict(model: nn.Module, image: Array) -> Array:
    """Each voxel's class. Only these bytes are ever whole; the scores may exist only as tiles."""
    scores = model.eval()(torch.from_numpy(image)[None].to(next(model.parameters()).device))
    classes: Array = scores.argmax(1).to(torch.uint8).cpu().numpy()[0]
    return classes
