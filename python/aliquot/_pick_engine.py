"""Makes `aliquot._engine` the build of the engine that fits the installed torch.

A torch is known by its version and its commit. PyTorch's CPU and CUDA builds of a release share
both. Those of conda or a vendor may have the version, with other headers or another pybind11.
"""

import re
import sys
from collections.abc import Mapping
from pathlib import Path

import torch

from . import _built_with


def pick(version: str, commit: str, engines: Mapping[str, tuple[str, str]]) -> str:
    public = version.partition("+")[0]
    found = f"torch {version} is installed"
    remedy = (
        "Build Aliquot for it from its source folder, archive or git URL: "
        "pip install --no-deps --no-cache-dir --force-reinstall SOURCE"
    )
    if public in engines:
        wanted, engine = engines[public]
        if commit == wanted:
            return engine
        found = f"another build of {found} (its commit is {commit[:10]}, not {wanted[:10]})"
    elif releases := [each for each in engines if re.fullmatch(r"[\d.]+", each)]:
        remedy += f"\nOr change torch: pip install torch=={releases[-1]}"
    raise ImportError(
        f"Aliquot was built against torch {', '.join(engines)}, but {found}.\n{remedy}"
    )


TORCH = pick(str(torch.__version__), torch.version.git_version, _built_with.ENGINES)
sys.modules[__package__].__path__.append(
    str(Path(_built_with.__file__).parent / "_engines" / TORCH)
)
