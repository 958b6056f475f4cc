"""Finds the cases in a folder that is laid out as for nnU-Net or the Decathlon."""

from __future__ import annotations

import json
import re
import sys
import zlib
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from segmentation.nifti import Scan

SUFFIX = re.compile(r"\.nii(\.gz)?$", re.IGNORECASE)
CHANNEL = re.compile(r"(.+)_(\d{4})")


class Case(NamedTuple):
    name: str
    images: list[Scan]
    labels: Scan | None

    @property
    def channels(self) -> int:
        return sum(image.channels for image in self.images)


class Dataset(NamedTuple):
    cases: list[Case]
    #: The name of each label id, where a dataset.json lists them.
    names: dict[int, str] | None = None
    ignore: int | None = None


def listed(names: Collection[object]) -> str:
    first = ", ".join(map(str, list(names)[:5]))
    return first + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def open_case(name: str, images: list[Path], labels: Path | None) -> Case:
    case = Case(name, list(map(Scan, images)), Scan(labels) if labels else None)
    for other in filter(None, [*case.images[1:], case.labels]):
        case.images[0].check_same_grid(other)
    if case.labels and case.labels.channels > 1:
        sys.exit(f"{labels} has {case.labels.channels} channels; labels must be one volume of ids")
    return case


def nifti_files(folder: Path) -> dict[str, Path]:
    """By name. Hidden files, such as macOS's ._case.nii.gz, and other formats are passed over."""
    try:
        paths = sorted(folder.iterdir())
    except OSError as error:
        sys.exit(f"cannot list {folder}: {error.strerror}")
    files: dict[str, Path] = {}
    for path in paths:
        if SUFFIX.search(path.name) and not path.name.startswith("."):
            other = files.setdefault(SUFFIX.sub("", path.name), path)
            if other != path:
                sys.exit(f"{other} and {path} have one name; remove one")
    if not files:
        sys.exit(f"{folder} has no .nii or .nii.gz files; convert other formats to NIfTI")
    return files


def group_channels(files: dict[str, Path], labelled: Collection[str] = ()) -> dict[str, list[Path]]:
    """Each case's files. Four last digits number a channel, unless they number the cases."""
    numbered = {name: match for name in files if (match := CHANNEL.fullmatch(name))}
    has_first = any(name.endswith("_0000") for name in numbered)
    if not has_first or any(name in labelled for name in numbered):
        return {name: [path] for name, path in files.items()}
    cases: dict[str, list[Path]] = {}
    for name, path in sorted(files.items()):
        case, channel = numbered[name].groups() if name in numbered else (name, "0")
        paths = cases.setdefault(case, [])
        if int(channel) < len(paths):
            sys.exit(f"{paths[0]} and {path} are both the first channel of {case}; remove one")
        if int(channel) > len(paths):
            sys.exit(f"{path.parent} has {path.name}, but no {case}_{len(paths):04}; add it")
        paths.append(path)
    return cases


def read_label_names(path: Path) -> dict[int, str] | None:
    """nnU-Net 2 maps a name to an id, or to a region's ids; the Decathlon maps an id to a name."""
    if not path.exists():
        return None
    try:
        names = {0: "background"}
        for key, value in json.loads(path.read_bytes())["labels"].items():
            if key.isdecimal() and isinstance(value, str):
                key, value = value, key
            ids = list(map(int, value if isinstance(value, list) else [value]))
            names = dict.fromkeys(ids, "") | names | ({ids[0]: key} if len(ids) == 1 else {})
    except (OSError, ValueError, OverflowError) as error:
        sys.exit(f"cannot read {path}: {error}")
    except (KeyError, TypeError, AttributeError):
        sys.exit(f'{path} needs an entry like "labels": {{"background": 0, "liver": 1}}')
    return names


def from_folder(folder: Path) -> Dataset:
    if not (folder / "imagesTr").is_dir() or not (folder / "labelsTr").is_dir():
        sys.exit(f"--data {folder} must be a folder that has imagesTr and labelsTr in it")
    labels = nifti_files(folder / "labelsTr")
    images = group_channels(nifti_files(folder / "imagesTr"), labels)
    if missing := sorted(images.keys() - labels.keys()):
        sys.exit(
            f"{folder / 'labelsTr'} has no labels for {listed(missing)}; "
            "add them, or move those images to imagesTs"
        )
    if missing := sorted(labels.keys() - images.keys()):
        sys.exit(
            f"{folder / 'imagesTr'} has no image for {listed(missing)}; "
            "add it, or remove the labels"
        )
    names = read_label_names(folder / "dataset.json")
    ignore = next((each for each, name in (names or {}).items() if name == "ignore"), None)
    return Dataset([open_case(name, images[name], labels[name]) for name in labels], names, ignore)


def from_files(images: list[Path], labels: list[Path]) -> Dataset:
    names = [SUFFIX.sub("", path.name) for path in images]
    if len(set(names)) < len(names):  # As in a/ct.nii and b/ct.nii.
        names = [f"{index}-{name}" for index, name in enumerate(names, 1)]
    return Dataset(list(map(open_case, names, ([path] for path in images), labels)))


def unlabelled(path: Path) -> list[Case]:
    """The cases of a folder, or of one file."""
    files = nifti_files(path) if path.is_dir() else {SUFFIX.sub("", path.name): path}
    return [open_case(name, paths, None) for name, paths in group_channels(files).items()]


def check_channels(cases: list[Case], channels: int, owner: str) -> None:
    for case in cases:
        if case.channels != channels:
            sys.exit(
                f"case {case.name} has {case.channels} channels, but {owner} has {channels}; "
                "every case needs the same channels, in the same order"
            )


def choose_held_out(names: list[str], request: list[str]) -> list[str]:
    """`request` is names, or one fraction. A fraction picks the same cases in every run."""
    if unknown := [name for name in request if name not in names]:
        if len(request) > 1 or not re.fullmatch(r"0|0?\.\d+", request[0]):
            sys.exit(
                f"--hold-out names {listed(unknown)}, but the cases are {listed(names)}; "
                "give some of those, or a fraction below 1"
            )
        fraction = float(request[0])
        count = min(max(round(fraction * len(names)), fraction > 0), len(names) - 1)
        request = sorted(names, key=lambda name: zlib.crc32(name.encode(errors="replace")))[:count]
    if set(request) == set(names):
        sys.exit("--hold-out names every case; leave one to train on")
    return sorted(set(request))
