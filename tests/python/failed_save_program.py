"""`failed_save_program.py FOLDER ENDING`: a background save fills the disk, and it then ends."""

import contextlib
import multiprocessing
import resource
import sys
from pathlib import Path

import torch

import aliquot

folder, ending = Path(sys.argv[1]), sys.argv[2]


def main():
    model, _ = aliquot.prepare(torch.nn.Linear(2, 2))
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
    aliquot.save(folder / "run", model, extra={"large": torch.ones(100_000)}, background=True)
    if ending == "catch":
        with contextlib.suppress(aliquot.Error):
            aliquot.wait_for_save(model)
    elif ending.startswith("save"):
        path = aliquot.save(
            folder / ("run" if "again" in ending else "rescue"), model, background=True
        )
        assert (path / "manifest.json").exists()


if ending == "multiprocessing":
    rank = multiprocessing.get_context("fork").Process(target=main)
    rank.start()
    rank.join()
    sys.exit(rank.exitcode)
main()
