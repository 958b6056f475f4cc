"""Installs the last commit as users do, each way into a new environment, and trains there.

It compiles the engine, so this is not part of `make test`. The paths are the same each way, so that
ccache serves all but the first.
"""

from __future__ import annotations

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WAYS = ("archive", "wheel", "git")
JOB = """
import aliquot.deepspeed as deepspeed, importlib.resources as resources, torch

model = torch.nn.Linear(8, 1)
engine, *_ = deepspeed.initialize(model=model, config="ds.json")
x, losses = torch.randn(4, 8), []
for _ in range(30):
    losses.append(engine.backward((engine(x) - 1).square().mean()).item())
    engine.step()
engine.save_checkpoint("run")
assert losses[-1] < losses[0] / 2, losses
assert all((resources.files("aliquot") / name).is_file() for name in ("py.typed", "_engine.pyi"))
"""
CONFIG = """{
  "train_batch_size": 8, "zero_optimization": {"stage": 3},
  "optimizer": {"type": "Adam", "params": {"lr": 0.05}},  // a comment
}"""


def check(way: str, torch: str, folder: Path) -> None:
    tools = folder / "env" / "bin"
    env = {name: value for name, value in os.environ.items() if name != "VIRTUAL_ENV"}
    env["SKBUILD_BUILD_DIR"] = "build"

    def run(*command: str | Path) -> str:
        return subprocess.run(
            command, cwd=folder, env=env, check=True, text=True, stdout=subprocess.PIPE
        ).stdout

    def torch_now() -> str:
        return run(tools / "python", "-c", "import torch; print(torch.__version__)")

    run(sys.executable, "-m", "venv", "env")
    run(tools / "pip", "install", "--quiet", "--no-compile", torch, "build")
    before = torch_now()
    source: str | Path = f"git+{ROOT.as_uri()}"
    if way != "git":
        run("git", "clone", "--quiet", ROOT, "source")
        run(tools / "python", "-m", "build", "--sdist", "--outdir", "dist", "source")
        (source,) = folder.glob("dist/*.tar.gz")
    if way == "wheel":
        run(tools / "pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", "dist", source)
        (source,) = folder.glob("dist/*.whl")
    run(tools / "pip", "install", "--quiet", source)
    if torch_now() != before:
        sys.exit(f"{way}: the install replaced torch {before}")
    (folder / "job.py").write_text(JOB)
    (folder / "ds.json").write_text(CONFIG)
    run(tools / "aliquot", "run", "--num_gpus", "2", "job.py")
    print(f"{way}:", run(tools / "aliquot", "merge", "run", "model.safetensors"), end="")
    print(run(tools / "aliquot", "--version"), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ways", nargs="*", default=WAYS, help=", ".join(WAYS))
    parser.add_argument("--torch", required=True, help="what the user has, as torch==2.11.0")
    arguments = parser.parse_args()
    if unknown := set(arguments.ways) - set(WAYS):
        parser.error(f"{unknown.pop()} is none of {', '.join(WAYS)}")
    with tempfile.TemporaryDirectory() as parent:
        folder = Path(parent, "user")
        for way in arguments.ways:
            folder.mkdir()
            check(way, arguments.torch, folder)
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
