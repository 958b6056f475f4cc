"""Preprocesses each case once, to files, so that only the case in use is in memory."""

from __future__ import annotations

import math
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from segmentation.dataset import Case, Dataset, listed
from segmentation.nifti import Array, Scan

#: The class of padding and of the ignore label. Real classes are below it.
IGNORED = 255
PERCENTILE_SAMPLES = 2**18


class Batch(NamedTuple):
    """One padded volume in RAS order."""

    image: torch.Tensor
    #: uint8 classes, with a channel dimension of 1.
    labels: torch.Tensor
    #: How many voxels each class has.
    sizes: torch.Tensor


def ids_in(labels: Scan, ignore: int | None) -> set[int]:
    ids: set[int] = set()
    for plane in labels.planes():
        values = np.unique(plane)
        for value in values[values != ignore].tolist():
            if not (-0.01 < value < 2**31 and abs(value - round(value)) < 0.01):
                sys.exit(
                    f"{labels.path} has values such as {value:g} that are not label ids: whole "
                    "numbers, from 0. Resample labels by nearest neighbour, and give "
                    "--ignore-label for an id that marks unlabelled voxels"
                )
            ids.add(round(value))
        if len(ids) > IGNORED:
            sys.exit(f"{labels.path} has over {IGNORED} values; are they an image?")
    return ids


def find_classes(dataset: Dataset) -> dict[int, str]:
    """The id and name of each class, in order. Ids may have gaps, and classes have none."""
    found: set[int] = set()
    for labels in filter(None, (case.labels for case in dataset.cases)):
        ids = ids_in(labels, dataset.ignore) - {dataset.ignore}
        if dataset.names and (unknown := sorted(ids - dataset.names.keys())):
            sys.exit(
                f"{labels.path} has the label {listed(unknown)}, which dataset.json does not "
                "list; add it there, or give it as --ignore-label"
            )
        found |= ids
    if not found - {0}:
        sys.exit("the labels are all 0 or ignored, so there is nothing to learn")
    names = dataset.names or dict.fromkeys(found | {0}, "")
    if len(names.keys() - {dataset.ignore}) > IGNORED:
        sys.exit(f"the labels have {len(names)} ids, over {IGNORED}; merge some classes")
    return {each: names[each] for each in sorted(names) if each != dataset.ignore}


def normalize(voxels: Array) -> bool:
    """In place, to mean 0 and deviation 1, with outliers such as metal or a scanner's fill value
    clipped. Returns False for a blank volume, which becomes zeros."""
    known = (plane[np.isfinite(plane)] for plane in voxels)
    ranges = [(values.min(), values.max()) for values in known if values.size]
    if not ranges or np.min(ranges) == np.max(ranges):
        voxels[:] = 0
        return False
    low = np.min(ranges)
    for plane in voxels:
        plane[~np.isfinite(plane)] = low
    step = math.ceil((voxels.size / PERCENTILE_SAMPLES) ** (1 / 3))
    inner = np.percentile(voxels[::step, ::step, ::step], [0.5, 99.5]).tolist()
    if inner[0] < inner[1]:
        voxels.clip(*inner, out=voxels)
    voxels -= float(voxels.mean(dtype=np.float64))
    squares = sum(np.square(plane, dtype=np.float64).sum() for plane in voxels)
    voxels /= math.sqrt(squares / voxels.size)
    return True


class Volume:
    """A case in files that start with `stem`. It is padded at its far ends to a `multiple`, and
    to at least two voxels a side at the network's coarsest level."""

    def __init__(
        self, case: Case, ids: list[int], ignore: int | None, multiple: int, stem: Path
    ) -> None:
        self.case = case
        shape = case.images[0].shape
        self.padded = tuple(max(side + -side % multiple, 2 * multiple) for side in shape)
        #: Crops the padding.
        self.inside = tuple(map(slice, shape))
        self.sizes = np.zeros(len(ids), np.int64)
        self._image, self._labels = stem.with_suffix(".image"), stem.with_suffix(".labels")
        try:
            self._write_image()
            if case.labels:
                self._write_labels(case.labels, np.array(ids), ignore)
        except OSError as error:
            sys.exit(f"cannot write in {stem.parent}: {error}; give an --offload-dir with room")

    def image(self) -> Array:
        return np.fromfile(self._image, np.float32).reshape(-1, *self.padded)

    def labels(self) -> Array:
        return np.fromfile(self._labels, np.uint8).reshape(self.padded)

    def batch(self) -> Batch:
        arrays = self.image()[None], self.labels()[None, None], self.sizes.astype(np.float32)
        return Batch(*map(torch.from_numpy, arrays))

    def _write_image(self) -> None:
        voxels, varied = np.zeros(self.padded, np.float32), False
        with self._image.open("wb") as file:
            for scan in self.case.images:
                stored = scan.as_stored(voxels[self.inside])
                for channel in range(scan.channels):
                    for z, plane in enumerate(scan.planes(channel)):
                        stored[:, :, z] = plane
                    varied |= normalize(voxels[self.inside])
                    voxels.tofile(file)
        if not varied:  # One blank channel is the usual stand-in for a missing sequence.
            sys.exit(f"{self.case.images[0].path} is blank; remove that case")

    def _write_labels(self, scan: Scan, ids: Array, ignore: int | None) -> None:
        voxels = np.full(self.padded, IGNORED, np.uint8)
        stored = scan.as_stored(voxels[self.inside])
        for z, plane in enumerate(scan.planes()):
            values = plane.round()
            classes = np.where(values == ignore, IGNORED, ids.searchsorted(values))
            self.sizes += np.bincount(classes.ravel(), minlength=len(ids))[: len(ids)]
            stored[:, :, z] = classes
        if not self.sizes.any():
            sys.exit(f"{scan.path} has only the ignore label; remove that case")
        voxels.tofile(self._labels)
