"""Dice scores by class. A class that is in neither the labels nor the prediction has NaN."""

from __future__ import annotations

import numpy as np

from segmentation.nifti import Array
from segmentation.volumes import IGNORED


def dice_by_class(prediction: Array, labels: Array, classes: int) -> Array:
    """For all classes but the background, over the voxels that are not ignored."""
    both, either = np.zeros((2, classes), np.int64)
    for predicted, labelled in zip(prediction, labels, strict=True):  # bincount widens to int64.
        known = labelled != IGNORED
        both += np.bincount(labelled[predicted == labelled], minlength=classes)
        either += np.bincount(np.append(predicted[known], labelled[known]), minlength=classes)
    scores: Array = 2 * both / np.where(either > 0, either, np.nan)
    return scores[1:]


def mean(scores: Array) -> float:
    known = scores[~np.isnan(scores)]
    return float(known.mean()) if known.size else np.nan


def overall(scores: list[Array]) -> float:
    """The mean over classes of each class's mean over cases, as nnU-Net reports it."""
    return mean(np.array([mean(column) for column in np.transpose(scores)]))


def table(scores: list[Array], classes: dict[int, str]) -> str:
    """`scores` has a row for each case."""
    titles = [f"{label} {name}" for label, name in classes.items()][1:]
    width = max(map(len, [*titles, "label"]))
    lines = [f"{'label':{width}}  cases   Dice"]
    for title, column in zip(titles, np.transpose(scores), strict=True):
        count = np.count_nonzero(~np.isnan(column))
        lines.append(
            f"{title:{width}}  {count:5}  " + (f"{mean(column):.3f}" if count else "    -")
        )
    return "\n".join([*lines, f"{'mean':{width}}  {len(scores):5}  {overall(scores):.3f}"])
