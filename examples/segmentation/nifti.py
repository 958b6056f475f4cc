"""Reads and writes NIfTI files. Reading goes a plane at a time, so it takes no copy of a volume."""

from __future__ import annotations

import contextlib
import math
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel import orientations
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError, SpatialImage
from numpy.typing import NDArray

Array = NDArray[Any]


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (
        OSError,
        EOFError,
        ValueError,
        zlib.error,
        ImageFileError,
        HeaderDataError,
        nibabel.OrientationError,
    ) as error:
        sys.exit(f"cannot read {path}: {error}")


class Scan:
    """A file's header. `shape`, `affine` and `spacing` are in RAS order, however it is stored:
    the axes run to the right, the front and the top of the body."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path):
            file: Any = nibabel.load(path)
            if not isinstance(file, SpatialImage):
                sys.exit(f"{path} is not a NIfTI volume")
            # ITK puts the channels of a vector image in the fifth dimension.
            if len(file.shape) < 3 or sum(side > 1 for side in file.shape[3:]) > 1:
                sys.exit(f"{path} has shape {file.shape}; it must be 3D, or 4D with channels last")
            if (kind := file.get_data_dtype()).kind not in "iuf":
                sys.exit(f"{path} has voxels of type {kind}; they must be real numbers")
            self._file: Any = file
            self._axes = orientations.io_orientation(file.affine)
            if np.isnan(self._axes).any():
                sys.exit(f"{path} has an axis of no length in its affine; repair its header")
        self.channels = math.prod(file.shape[3:])
        self.shape = tuple(int(file.shape[axis]) for axis in self._axes[:, 0].argsort())
        self.affine = file.affine @ orientations.inv_ornt_aff(self._axes, file.shape[:3])
        self.spacing = tuple(np.linalg.norm(self.affine[:3, :3], axis=0).tolist())

    def planes(self, channel: int = 0) -> Iterator[Array]:
        """Along the last axis of `as_stored`."""
        shape = self._file.shape
        rest = [channel if side > 1 else 0 for side in shape[3:]]
        with reading(self.path):
            # Otherwise each plane would decompress the file from its start.
            file: Any = nibabel.load(self.path, keep_file_open=True)
            for z in range(shape[2]):
                yield file.dataobj[(slice(None), slice(None), z, *rest)]

    def as_stored(self, voxels: Array) -> Array:
        """A view of a volume in RAS order, in the file's order."""
        back = orientations.ornt_transform(orientations.axcodes2ornt("RAS"), self._axes)
        view: Array = orientations.apply_orientation(voxels, back)
        return view

    def check_same_grid(self, other: Scan) -> None:
        if self.shape != other.shape:
            sys.exit(
                f"{self.path} has shape {self.shape}, but {other.path} {other.shape}; "
                "resample the second to the first"
            )
        if not np.allclose(self.affine, other.affine, atol=min(self.spacing) / 100):
            sys.exit(f"{self.path} and {other.path} differ in spacing or position; resample one")

    def write_labels(self, labels: Array, path: Path) -> None:
        """Saves a volume in RAS order with this file's orientation, affine and units."""
        header = self._file.header
        kind = nibabel.Nifti2Image if isinstance(header, nibabel.Nifti2Header) else None
        file = (kind or nibabel.Nifti1Image)(self.as_stored(labels), self._file.affine)
        if isinstance(header, nibabel.Nifti1Header):  # Viewers differ in which form they read.
            file.set_qform(*header.get_qform(coded=True))
            file.set_sform(*header.get_sform(coded=True))
            file.header["xyzt_units"] = header["xyzt_units"]
        try:
            nibabel.save(file, path)
        except OSError as error:
            sys.exit(f"cannot write {path}: {error.strerror}")
