"""Train a 3D segmentation network on whole volumes, with no patching, within a memory budget.

python examples/segment3d.py
python examples/segment3d.py --data Dataset009_Spleen --memory 2GiB --steps 5000 --checkpoints run
python examples/segment3d.py --predict imagesTs --checkpoints run --predictions out
python examples/segment3d.py --image a.nii b.nii --labels a_seg.nii b_seg.nii --network dilated

docs/imaging.md is the manual.
"""

from __future__ import annotations

import io
import math
import os
import random
import signal
import sys
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from segmentation import dataset, dice, network, runs
from segmentation.arguments import parse_arguments
from segmentation.dataset import Case, Dataset
from segmentation.footprint import Footprint, mebibytes, plain_bytes
from segmentation.nifti import Array
from segmentation.phantom import phantoms
from segmentation.picture import draw
from segmentation.runs import Setup
from segmentation.volumes import Volume, find_classes
from torch import nn

import aliquot

REPORTS = 10
SECONDS_BETWEEN_REPORTS = 60
TERMINATED = 143


def scratch_folder(parent: Path | None) -> tempfile.TemporaryDirectory[str]:
    parent = parent or Path.cwd()  # Not the system's temporary folder, which may be in memory.
    try:
        parent.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix="offload-", dir=parent)
    except OSError as error:
        sys.exit(f"cannot make a folder in {parent}: {error.strerror}; give another --offload-dir")


def make_predictions_folder(folder: Path, cases: list[Case]) -> None:
    scans = (scan for case in cases for scan in [*case.images, case.labels] if scan)
    if folder.resolve() in {scan.path.parent.resolve() for scan in scans}:
        sys.exit(f"--predictions {folder} has the inputs, which could be overwritten; give another")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        sys.exit(f"cannot make the folder {folder}: {error.strerror}")


def find_dataset(arguments: Namespace, scratch: Path) -> Dataset:
    if arguments.data:
        data = dataset.from_folder(arguments.data)
    elif arguments.image:
        data = dataset.from_files(arguments.image, arguments.labels)
    else:
        data = phantoms(arguments.size, scratch)
    if arguments.ignore_label is not None:
        if data.ignore not in (None, arguments.ignore_label):
            sys.exit(f"dataset.json has the ignore label {data.ignore}; leave out --ignore-label")
        data = data._replace(ignore=arguments.ignore_label)
    dataset.check_channels(data.cases, data.cases[0].channels, f"case {data.cases[0].name}")
    return data


def find_setup(arguments: Namespace, cases: list[Case], ids: list[int]) -> Setup:
    saved = arguments.checkpoints and runs.read_setup(arguments.checkpoints)
    if saved and not arguments.hold_out:  # Even if cases have been added since.
        held_out = saved.held_out
    else:
        request = arguments.hold_out or ["0" if arguments.image else "0.2"]
        held_out = dataset.choose_held_out([case.name for case in cases], request)
    setup = Setup(arguments.network, arguments.width, cases[0].channels, ids, held_out)
    if arguments.checkpoints:
        runs.record_setup(arguments.checkpoints, setup)
    return setup


def budget(arguments: Namespace, scratch: Path) -> dict[str, Any]:
    if arguments.memory.lower() == "none":
        return {}
    return {"memory": arguments.memory, "offload_dir": scratch}


def train(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    volumes: list[Volume],
    validate: Callable[[int], None],
    arguments: Namespace,
) -> None:
    """A step's case and learning rate depend on its number alone, so a run resumes exactly."""
    steps, done = arguments.steps, 0
    saves = arguments.checkpoints and runs.saves(arguments.checkpoints)
    if saves and (extra := aliquot.load(saves, model, optimizer, missing_ok=True)):
        done = extra["step"]
        print(f"resumed from {arguments.checkpoints} after step {done}", flush=True)
    since, losses = time.perf_counter(), []
    for step in range(done + 1, steps + 1):
        epoch, index = divmod(step - 1, len(volumes))
        volume = random.Random(epoch).sample(volumes, len(volumes))[index]
        optimizer.param_groups[0]["lr"] = arguments.lr * min(1, 3 * (1 - (step - 1) / steps))
        loss = network.loss_fn(model.train(), volume.batch())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
        del loss  # Its graph may hold the case.

        seconds = time.perf_counter() - since
        due = step in (done + 1, steps) or step % math.ceil(steps / REPORTS) == 0
        if due or seconds > SECONDS_BETWEEN_REPORTS:
            mean, each = sum(losses) / len(losses), seconds / len(losses)
            print(f"step {step:4}/{steps}  loss {mean:.3f}  {each:.2f} s a step", flush=True)
            since, losses = time.perf_counter(), []
        if saves and aliquot.save_if_preempted(saves, model, optimizer, {"step": step}, keep=2):
            print(f"saved after step {step}; run the same command to resume")
            sys.exit(TERMINATED)
        if saves and (step % arguments.save_every == 0 or step == steps):
            aliquot.save(saves, model, optimizer, {"step": step}, keep=2)
        if arguments.validate_every and step % arguments.validate_every == 0 and step < steps:
            validate(step)


def segment(model: nn.Module, volume: Volume, ids: list[int], folder: Path | None) -> Array:
    """Each voxel's class. With a `folder`, it also writes their label ids there."""
    classes = network.predict(model, volume.image())[volume.inside]
    if folder:
        labels = np.array(ids, np.min_scalar_type(ids[-1]))[classes]
        volume.case.images[0].write_labels(labels, folder / f"{volume.case.name}.nii.gz")
    return classes


def score(
    model: nn.Module,
    volume: Volume,
    ids: list[int],
    folder: Path | None = None,
    picture: Path | None = None,
) -> Array:
    prediction = segment(model, volume, ids, folder)
    labels = volume.labels()[volume.inside]
    if picture:
        draw(volume, labels, prediction, picture)
    return dice.dice_by_class(prediction, labels, len(ids))


def run_training(arguments: Namespace, scratch: Path) -> None:
    data = find_dataset(arguments, scratch)
    if arguments.predictions:
        make_predictions_folder(arguments.predictions, data.cases)
    print(f"preprocessing {len(data.cases)} cases", flush=True)
    classes = find_classes(data)
    ids = list(classes)
    setup = find_setup(arguments, data.cases, ids)
    volumes = [
        Volume(case, ids, data.ignore, network.MULTIPLES[setup.network], scratch / str(index))
        for index, case in enumerate(data.cases)
    ]
    training = [each for each in volumes if each.case.name not in setup.held_out]
    held_out = [each for each in volumes if each.case.name in setup.held_out]
    if not any(each.sizes[1:].any() for each in training):
        sys.exit("only held-out cases have labels other than 0; give another --hold-out")
    if arguments.validate_every and not held_out:
        sys.exit("--validate-every needs cases to validate on; give --hold-out")
    largest = max(training, key=lambda each: math.prod(each.case.images[0].shape))

    build = network.builder(setup.network, setup.width, setup.channels, len(ids))
    footprint = Footprint()
    model = build()
    optimizer = torch.optim.AdamW(model.parameters(), lr=arguments.lr)
    print(
        f"{setup.network}: {sum(p.numel() for p in model.parameters()):,} parameters, "
        f"{setup.channels} channels, {len(ids)} classes; volumes: {len(training)}, "
        f"up to {'x'.join(map(str, largest.case.images[0].shape))} voxels; "
        f"held out: {dataset.listed(setup.held_out) or 'none'}",
        flush=True,
    )
    # The example is read after the model is built, so the budget has room for a case.
    model, optimizer = aliquot.prepare(
        model,
        optimizer,
        device="auto",
        example=(network.loss_fn, largest.batch()),
        **budget(arguments, scratch),
    )

    def validate(step: int) -> None:
        mean = dice.overall([score(model, volume, ids) for volume in held_out])
        print(f"step {step:4}/{arguments.steps}  held-out Dice {mean:.3f}", flush=True)

    train(model, optimizer, training, validate, arguments)
    scores: list[Array] = []
    for volume in held_out or training:
        picture = None if scores else arguments.picture
        scores.append(score(model, volume, ids, arguments.predictions, picture))
        kind = "held out" if held_out else "trained on"
        print(f"Dice {dice.mean(scores[-1]):.3f} on {volume.case.name} ({kind})", flush=True)
    print(f"\n{dice.table(scores, classes)}\n")
    print("wrote", *filter(None, [arguments.picture, arguments.predictions]))

    peak = footprint.peak(model)
    print(f"peak memory: {mebibytes(peak)}, measured, with --memory {arguments.memory}")
    if (stats := aliquot.stats(model)).divided_operators:
        plain = plain_bytes(build, largest)
        print(
            f"plain PyTorch: {mebibytes(plain)} for a step, by aliquot.plan, which is "
            f"{plain / peak:.1f} times as much\n"
            f"tiles: up to {mebibytes(stats.peak_tiled_bytes)} in memory and offloaded; "
            f"{stats.divided_operators:,} operators divided, {stats.undivided_operators:,} not"
        )


def run_prediction(arguments: Namespace, scratch: Path) -> None:
    setup = runs.read_setup(arguments.checkpoints)
    if setup is None:
        sys.exit(f"{arguments.checkpoints} has no checkpoint; train with it as --checkpoints first")
    cases = dataset.unlabelled(arguments.predict)
    dataset.check_channels(cases, setup.channels, f"the network in {arguments.checkpoints}")
    make_predictions_folder(arguments.predictions, cases)
    ids = setup.label_ids
    build = network.builder(setup.network, setup.width, setup.channels, len(ids))
    footprint = Footprint()
    model, _ = aliquot.prepare(build(), None, device="auto", **budget(arguments, scratch))
    aliquot.load(runs.saves(arguments.checkpoints), model)
    for case in cases:
        volume = Volume(case, ids, None, network.MULTIPLES[setup.network], scratch / "case")
        segment(model, volume, ids, arguments.predictions)
        print(f"wrote {arguments.predictions / case.name}.nii.gz", flush=True)
    peak = mebibytes(footprint.peak(model))
    print(f"peak memory: {peak}, measured, with --memory {arguments.memory}")


def main() -> None:
    arguments = parse_arguments(__doc__)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        sys.exit("this program runs on one rank; start it with python")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may not fit the terminal's encoding.
        sys.stdout.reconfigure(errors="replace")
    torch.manual_seed(0)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(TERMINATED))  # To remove the scratch folder.
    with scratch_folder(arguments.offload_dir) as scratch:
        try:
            (run_prediction if arguments.predict else run_training)(arguments, Path(scratch))
        except aliquot.Error as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
