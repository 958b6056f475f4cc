"""How the example that segments whole volumes reads its data, and scores a prediction."""

import json

import nibabel
import numpy as np
import pytest
import torch
from scans import TURNED, scan, write

# isort: split
from segmentation import dataset, dice, network
from segmentation.nifti import Scan
from segmentation.volumes import IGNORED, Batch, Volume, find_classes

IMAGE, LABELS = scan((13, 9, 5))


def preprocess(data, folder):
    dataset.check_channels(data.cases, data.cases[0].channels, "the first")
    ids = list(find_classes(data))
    return ids, [Volume(case, ids, data.ignore, 8, folder / case.name) for case in data.cases]


def test_files_stored_in_different_orientations_line_up(tmp_path):
    turned = np.array([[0, -1, 0, 12], [1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]], float)
    data = dataset.from_files(
        [write(tmp_path / "image.nii", IMAGE[..., None])],
        [write(tmp_path / "labels.nii", LABELS[::-1].transpose(1, 0, 2), turned)],
    )
    ids, (volume,) = preprocess(data, tmp_path)
    assert ids == [0, 7, 1017]
    assert np.array_equal(np.array(ids)[volume.labels()[volume.inside]], LABELS)
    assert (volume.labels() != IGNORED).sum() == volume.sizes.sum() == LABELS.size
    image = volume.image()[0][volume.inside]
    assert np.corrcoef(image.ravel(), IMAGE.ravel())[0, 1] > 0.9999
    assert (image.mean(), image.std()) == pytest.approx((0, 1), abs=1e-5)


def test_the_layouts_of_nnunet_and_the_decathlon_give_the_same_case(tmp_path):
    channels = [IMAGE, IMAGE[::-1], 0 * IMAGE]
    for index, channel in enumerate(channels):
        write(tmp_path / f"nnunet/imagesTr/case_0003_{index:04}.nii.gz", channel, TURNED)
    write(tmp_path / "decathlon/imagesTr/case_0003.nii.gz", np.stack(channels, 3), TURNED)
    write(tmp_path / "itk/imagesTr/case_0003.nii", np.stack(channels, 3)[:, :, :, None], TURNED)
    decathlon = {"0": "background", "7": "bone", "1017": "lung"}
    nnunet = {"background": 0, "both": [7, 1017], "bone": 7, "lung": [1017]}
    images = []
    for layout, names in [("nnunet", nnunet), ("decathlon", decathlon), ("itk", decathlon)]:
        folder = tmp_path / layout
        write(folder / "labelsTr/case_0003.nii.gz", LABELS.astype(np.float32), TURNED)
        (folder / "dataset.json").write_text(json.dumps({"labels": names}), "utf-8-sig")
        for stray in ("imagesTr/._case_0003.nii.gz", "labelsTr/._a.nii.gz", "imagesTr/Thumbs.db"):
            (folder / stray).write_text("not a volume")
        data = dataset.from_folder(folder)
        assert find_classes(data) == {0: "background", 7: "bone", 1017: "lung"}
        images.append(preprocess(data, folder)[1][0].image())
    assert [channel.any() for channel in images[0]] == [True, True, False]
    assert np.array_equal(images[0], images[1]) and np.array_equal(images[0], images[2])


@pytest.mark.parametrize(
    ("images", "labels", "description", "message"),
    [
        ("a_0000 b_0000", "a", None, "no labels for b; add them"),
        ("a_0000", "a b", None, "no image for b"),
        ("a_0000 a_0002", "a", None, "but no a_0001"),
        ("a a_0000", "a", None, "both the first channel of a"),
        ("a_0000 a_0001 b_0000", "a b", None, "case b has 1 channels, but the first has 2"),
        ("a", "", None, "has imagesTr and labelsTr in it"),
        ("a", "a", '{"labels": {"bone": 7}}', "a.nii has the label 1017, which dataset.json"),
        ("a", "a", '{"labels": [0, 7]}', "needs an entry like"),
        ("a", "a", "{", "cannot read .*dataset.json"),
    ],
)
def test_unfit_folders_are_refused(images, labels, description, message, tmp_path):
    for folder, names, voxels in [("imagesTr", images, IMAGE), ("labelsTr", labels, LABELS)]:
        for name in names.split():
            write(tmp_path / folder / f"{name}.nii", voxels)
    if description:
        (tmp_path / "dataset.json").write_text(description)
    with pytest.raises(SystemExit, match=message):
        preprocess(dataset.from_folder(tmp_path), tmp_path)


@pytest.mark.parametrize(
    ("image", "labels", "spacing", "message"),
    [
        (IMAGE, np.stack([LABELS] * 2, 3), 1, "labels.nii has 2 channels"),
        (IMAGE[0], LABELS, 1, "must be 3D"),
        (IMAGE.astype(np.complex64), LABELS, 1, "must be real numbers"),
        (IMAGE, LABELS[1:], 1, r"has shape \(13, 9, 5\), but .*labels.nii \(12, 9, 5\)"),
        (IMAGE, LABELS, 2, "differ in spacing or position"),
        (IMAGE, LABELS / 2, 1, "not label ids"),
        (IMAGE, LABELS * np.nan, 1, "not label ids"),
        (LABELS, IMAGE, 1, "not label ids"),
        (IMAGE, np.arange(IMAGE.size, dtype="i2").reshape(IMAGE.shape), 1, "are they an image"),
        (IMAGE, 0 * LABELS, 1, "nothing to learn"),
        (IMAGE * np.nan, LABELS, 1, "is blank"),
    ],
)
def test_unfit_volumes_are_refused(image, labels, spacing, message, tmp_path):
    paths = (
        [write(tmp_path / "image.nii", image)],
        [write(tmp_path / "labels.nii", labels, np.diag([spacing, 1, 1, 1]))],
    )
    with pytest.raises(SystemExit, match=message):
        preprocess(dataset.from_files(*paths), tmp_path)


@pytest.mark.parametrize("name", ["cut.nii", "cut.nii.gz", "text.nii", "missing.nii"])
def test_unreadable_files_are_refused_by_name(name, tmp_path):
    for path in (write(tmp_path / each, IMAGE) for each in ("cut.nii", "cut.nii.gz")):
        path.write_bytes(path.read_bytes()[:-100])
    (tmp_path / "text.nii").write_text("not a volume")
    with pytest.raises(SystemExit, match=f"cannot read .*{name}"):
        list(Scan(tmp_path / name).planes())


@pytest.mark.parametrize("codes", [(1, 0), (0, 2), (1, 1), (0, 0)])
def test_labels_are_written_with_the_forms_of_the_input(codes, tmp_path):
    file = nibabel.Nifti1Image(IMAGE, TURNED)
    file.set_qform(TURNED, codes[0])
    file.set_sform(TURNED, codes[1])
    nibabel.save(file, tmp_path / "image.nii")
    image = Scan(tmp_path / "image.nii")
    labels = np.zeros(image.shape, np.int16)
    image.as_stored(labels)[:] = LABELS
    image.write_labels(labels, tmp_path / "labels.nii")
    given, written = (nibabel.load(tmp_path / name) for name in ("image.nii", "labels.nii"))
    assert np.array_equal(written.dataobj, LABELS) and np.allclose(written.affine, given.affine)
    assert (written.header["qform_code"], written.header["sform_code"]) == codes


def test_some_cases_are_held_out_and_never_all():
    names = list("abcdefghij")
    counts = [len(dataset.choose_held_out(names, [each])) for each in ("0", "0.01", ".3", "0.99")]
    assert counts == [0, 1, 3, 9]
    for request, message in [(names, "every case"), (["k"], "names k"), (["1.5"], "below 1")]:
        with pytest.raises(SystemExit, match=message):
            dataset.choose_held_out(names, request)


def test_ignored_voxels_count_in_neither_the_loss_nor_dice():
    labels = np.array([[[0, 1, 1, 1, IGNORED, IGNORED]]], np.uint8)
    prediction = np.array([[[1, 1, 1, 0, 1, 2]]], np.uint8)
    np.testing.assert_allclose(dice.dice_by_class(prediction, labels, 3), [2 / 3, np.nan])

    scores = torch.randn(1, 3, 1, 1, 6, requires_grad=True)
    batch = Batch(scores, torch.from_numpy(labels)[None, None], torch.tensor([1.0, 3, 0]))
    network.loss_fn(torch.nn.PReLU(), batch).backward()
    assert scores.grad[..., :4].all() and not scores.grad[..., 4:].any()


def test_a_perfect_prediction_has_no_loss_past_the_counts_of_fp32():
    labels = torch.zeros(1, 1, 300, 256, 256, dtype=torch.uint8)
    labels[..., :9, :9, :9] = 1
    perfect = torch.nn.PReLU(init=1.0).requires_grad_(False)
    scores = torch.cat([1 - labels, labels], 1).float().mul_(30)
    batch = Batch(scores, labels, labels.flatten().bincount().float())
    assert network.loss_fn(perfect, batch).item() == pytest.approx(0, abs=1e-6)
