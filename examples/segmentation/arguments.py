"""The command line."""

from __future__ import annotations

import argparse
import math
from pathlib import Path
from typing import Any

PHANTOM_SIZES = {"unet": 96, "dilated": 48}  # Either takes about a second a step on two cores.


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def make_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    files: dict[str, Any] = {"type": Path, "nargs": "+", "action": "extend", "metavar": "NIFTI"}
    folder: dict[str, Any] = {"type": Path, "metavar": "FOLDER"}

    add = parser.add_argument_group("data (default: two generated phantoms)").add_argument
    add("--data", **folder, help="with imagesTr and labelsTr, as for nnU-Net or the Decathlon")
    add("--image", **files, default=[], help="in place of --data: a 3D or 4D file for each case")
    add("--labels", **files, default=[], help="one for each image; 0 is background")
    add("--ignore-label", type=int, metavar="ID", help="is left out of the loss and of Dice")
    add(
        "--hold-out",
        nargs="+",
        metavar="CASE",
        help="names of cases to validate on, or a fraction (default: 0.2 of --data)",
    )
    add("--size", type=positive, help="voxels a side of the phantoms")

    add = parser.add_argument_group("training").add_argument
    add("--network", choices=list(PHANTOM_SIZES), default="unet")
    add("--width", type=positive, default=16, help="channels of the first layer")
    add("--steps", type=positive, default=100, help="each on one volume")
    add("--lr", type=float, default=5e-3)
    add("--validate-every", type=positive, metavar="STEPS", help="default: only at the end")
    add("--checkpoints", **folder, help="save here, and resume from here")
    add("--save-every", type=positive, default=20, metavar="STEPS")

    add = parser.add_argument_group("memory").add_argument
    add("--memory", default="1GiB", help="the budget, or none (default: %(default)s)")
    add(
        "--offload-dir",
        **folder,
        help="for tiles and preprocessed cases (default: the working directory)",
    )

    add = parser.add_argument_group("results").add_argument
    add("--predictions", **folder, help="write a NIfTI file here for each case that is scored")
    add(
        "--predict",
        type=Path,
        metavar="IMAGES",
        help="do not train: segment this file or folder with the network in --checkpoints",
    )
    add("--picture", type=Path, default=Path("segment3d.png"), metavar="PNG")
    return parser


def parse_arguments(description: str) -> argparse.Namespace:
    parser = make_parser(description)
    arguments = parser.parse_args()
    if sum(map(bool, (arguments.data, arguments.image, arguments.predict))) > 1:
        parser.error("give only one of --data, --image and --predict")
    if len(arguments.image) != len(arguments.labels):
        parser.error(
            f"--image names {len(arguments.image)} files and --labels {len(arguments.labels)}; "
            "each image needs its labels"
        )
    if arguments.predict and not (arguments.checkpoints and arguments.predictions):
        parser.error("--predict needs --checkpoints to read and --predictions to write")
    if arguments.ignore_label == 0:
        parser.error("--ignore-label cannot be 0, which is the background")
    arguments.size = arguments.size or PHANTOM_SIZES[arguments.network]
    if arguments.size < 8:
        parser.error("--size must be at least 8")
    if not 0 < arguments.lr < math.inf:
        parser.error("--lr must be above 0")
    if arguments.picture.is_dir() or not arguments.picture.parent.is_dir():
        parser.error(f"--picture {arguments.picture} is not a file in a folder that exists")
    return arguments
