"""The example that segments whole volumes, run as its users run it."""

import json
import re
import shutil

import nibabel
import numpy as np
import pytest
from PIL import Image
from processes import ROOT, Job
from scans import TURNED, scan, write

PROGRAM = ROOT / "examples" / "segment3d.py"


def run(folder, *arguments, code=0):
    own = ["--picture", folder / "slice.png", "--offload-dir", folder / "scratch"]
    with Job(1, [PROGRAM, *arguments, *own]) as job:
        assert job.wait(0) == code, job.output(0)
        assert not any((folder / "scratch").iterdir())
        return job.output(0)


def figures(name, output):
    return [float(each.replace(",", "")) for each in re.findall(rf"{name} ([\d,.]+)", output)]


def voxels(path):
    return np.asarray(nibabel.load(path).dataobj)


def test_a_unet_learns_volumes_of_odd_sizes_with_sparse_ids(tmp_path):
    arguments = ["--memory", "none", "--width", 8, "--steps", 80, "--lr", 0.02]
    for index, shape in enumerate([(13, 9, 5), (11, 18, 7)]):
        for flag, volume in zip(("image", "labels"), scan(shape), strict=True):
            arguments += [f"--{flag}", write(tmp_path / f"{flag}{index}.nii.gz", volume)]
    output = run(tmp_path, *arguments)
    assert "3 classes; volumes: 2, up to 11x18x7 voxels" in output
    first, *_, last = figures("loss", output)
    dice = figures("Dice", output)
    assert last < first / 4 and len(dice) == 2 and min(dice) > 0.9

    with Image.open(tmp_path / "slice.png") as picture:
        panels = np.split(np.asarray(picture), 3, axis=1)
    plain, labels, prediction = (panel[..., 0] != panel[..., 2] for panel in panels)
    assert not plain.any() and labels.mean() > 0.2
    assert (labels == prediction).mean() > 0.9


def test_a_folder_is_learnt_resumed_and_predicted(tmp_path):
    data, saves = tmp_path / "data", tmp_path / "run" / "saves"
    for name, shape in {"a": (13, 9, 5), "b": (11, 12, 7), "c": (12, 10, 6)}.items():
        image, labels = scan(shape)
        write(data / f"imagesTr/{name}_0000.nii.gz", image.clip(min=-60), TURNED)
        write(data / f"imagesTr/{name}_0001.nii.gz", image.clip(max=60), TURNED)
        labels[:, 2] = 2000
        write(data / f"labelsTr/{name}.nii.gz", labels, TURNED)
    names = {"background": 0, "bone": 7, "lung": 1017, "ignore": 2000}
    (data / "dataset.json").write_text(json.dumps({"labels": names}))
    common = ["--memory", "200MiB", "--checkpoints", saves.parent, "--predictions"]
    training = ["--data", data, "--network", "dilated", "--width", 8, "--steps", 40, "--lr", 0.02]

    output = run(tmp_path, *common, tmp_path / "first", *training, "--hold-out", "c")
    assert "2 channels, 3 classes; volumes: 2" in output and "the peak should be" in output
    assert min(figures("7 bone +1 ", output) + figures("1017 lung +1 ", output)) > 0.8
    (written,) = (tmp_path / "first").iterdir()
    assert written.name == "c.nii.gz" and np.allclose(nibabel.load(written).affine, TURNED)
    assert (voxels(written) == scan((12, 10, 6))[1]).mean() > 0.9

    shutil.rmtree(saves / "save-000002")
    again = run(tmp_path, *common, tmp_path / "again", *training, "--validate-every", 10)
    assert "after step 20" in again and "30/40  held-out Dice" in again
    assert figures("loss", again)[-4:] == figures("loss", output)[-4:]

    run(tmp_path, *common, tmp_path / "later", "--predict", data / "imagesTr")
    assert np.array_equal(voxels(tmp_path / "later/c.nii.gz"), voxels(written))
    assert voxels(tmp_path / "later/b.nii.gz").shape == (11, 12, 7)

    refusal = run(tmp_path, *common, tmp_path / "again", *training, "--width", 4, code=1)
    assert "has width 8, and this one 4" in refusal
    refusal = run(tmp_path, *common, data / "labelsTr", *training, code=1)
    assert "could be overwritten" in refusal


@pytest.mark.slow
def test_a_volume_that_needs_more_than_the_budget_is_trained_and_validated_within_it(tmp_path):
    output = run(tmp_path, "--size", 93, "--steps", 1, "--memory", "144MiB")
    (peak,), (plain,) = figures("peak memory:", output), figures("plain PyTorch:", output)
    assert 50 < peak <= 144 < plain / 2
    assert "(held out)" in output and "operators divided, 0 not" in output
