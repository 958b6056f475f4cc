"""Generated cases, for trying the program with no data."""

from __future__ import annotations

from pathlib import Path

import nibabel
import numpy as np

from segmentation.dataset import Dataset, open_case

# The name, Hounsfield units, centre and radii of each label's ellipsoid. The liver and the kidney
# look alike, and differ in shape and place.
PARTS = [
    ("background", -60, (0, 0, 0), (0.92, 0.72, 9)),
    ("liver", 90, (0.38, 0.15, -0.1), (0.4, 0.38, 0.6)),
    ("lung", -750, (-0.42, 0.22, 0.3), (0.28, 0.3, 0.6)),
    ("kidney", 90, (-0.48, -0.33, -0.1), (0.2, 0.17, 0.35)),
    ("spine", 600, (0, -0.45, 0), (0.17, 0.17, 9)),
]


def write_phantom(size: int, seed: int, image_path: Path, labels_path: Path) -> None:
    """A noisy trunk, whose parts are moved and scaled a little."""
    random = np.random.default_rng(seed)
    axis = np.linspace(-1, 1, size, dtype=np.float32)
    image, labels = np.full((size,) * 3, -1000, np.int16), np.zeros((size,) * 3, np.uint8)
    for label, (_, density, centre, radii) in enumerate(PARTS):
        x, y, z = (
            ((axis - mid - random.uniform(-0.03, 0.03)) / radius / random.uniform(0.95, 1.05)) ** 2
            for mid, radius in zip(centre, radii, strict=True)
        )
        inside = x[:, None, None] + y[:, None] < 1 - z
        image[inside], labels[inside] = density, label
    for plane in image:
        plane += random.normal(0, 80, plane.shape).astype(np.int16)
    nibabel.save(nibabel.Nifti1Image(image, np.eye(4)), image_path)
    nibabel.save(nibabel.Nifti1Image(labels, np.eye(4)), labels_path)


def phantoms(size: int, folder: Path) -> Dataset:
    cases = []
    for seed in (1, 2):
        image, labels = folder / f"image{seed}.nii", folder / f"labels{seed}.nii"
        write_phantom(size, seed, image, labels)
        cases.append(open_case(f"phantom{seed}", [image], labels))
    return Dataset(cases, {label: part[0] for label, part in enumerate(PARTS)})
