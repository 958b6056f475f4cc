"""Small NIfTI files for the tests of examples/segment3d.py, whose package it makes importable."""

import sys

import nibabel
import numpy as np
from processes import ROOT

sys.path.append(str(ROOT / "examples"))

# Stored as anterior, inferior, left, with unequal spacing.
TURNED = np.array([[0, 0, -2, 30], [1.5, 0, 0, -7], [0, -3, 0, 11], [0, 0, 0, 1]])


def write(path, voxels, affine=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4) if affine is None else affine), path)
    return path


def scan(shape):
    """Soft tissue with a bone and a lung, and their sparse ids."""
    labels = np.zeros(shape, np.int16)
    labels[1:6, 1:5, 1:], labels[7:, 4:, :-1] = 7, 1017
    noise = np.random.default_rng(0).normal(0, 20, shape)
    return (noise + 900 * (labels == 7) - 800 * (labels == 1017)).astype(np.int16), labels
