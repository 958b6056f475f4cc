"""Draws one slice of a case with its labels and its prediction."""

from __future__ import annotations

import colorsys
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from segmentation.nifti import Array
from segmentation.volumes import IGNORED, Volume

PANEL_PIXELS = 384
PALETTE = np.array([colorsys.hsv_to_rgb(n * 0.618 % 1, 0.9, 1) for n in range(IGNORED + 1)])


def variety(classes: Array) -> tuple[int, int]:
    foreground = classes[(classes != 0) & (classes != IGNORED)]
    return len(np.unique(foreground)), foreground.size


def draw(volume: Volume, labels: Array, prediction: Array, path: Path) -> None:
    """The first channel's axial slice with the most classes, as seen from the feet."""
    z = max(range(labels.shape[2]), key=lambda z: variety(labels[:, :, z]))
    plane = volume.image()[0][volume.inside][:, :, z]
    grey = ((plane - plane.min()) / (np.ptp(plane) + 1e-9))[..., None].repeat(3, 2)
    extent = np.multiply(plane.shape, volume.case.images[0].spacing[:2]).tolist()
    width, height = (max(1, round(PANEL_PIXELS * each / max(extent))) for each in extent)

    panels = {
        f"slice {z}": np.zeros(plane.shape, np.uint8),
        "labels": labels[:, :, z],
        "prediction": prediction[:, :, z],
    }
    picture = Image.new("RGB", (len(panels) * PANEL_PIXELS, height + 20))
    for index, (title, classes) in enumerate(panels.items()):
        bare = np.isin(classes, (0, IGNORED))[..., None]
        colours = np.where(bare, grey, 0.4 * grey + 0.6 * PALETTE[classes])
        pixels = (255 * colours).astype(np.uint8)[::-1, ::-1].swapaxes(0, 1)
        panel = Image.fromarray(pixels).resize((width, height), Image.Resampling.NEAREST)
        picture.paste(panel, (index * PANEL_PIXELS, 20))
        ImageDraw.Draw(picture).text((index * PANEL_PIXELS + 4, 4), title, fill="white")
    try:
        picture.save(path, "PNG")
    except OSError as error:
        sys.exit(f"cannot write {path}: {error.strerror}")
