"""Refuses to load the engine beside another torch than the one it was built against."""

import re

import torch

from ._built_with import TORCH

_installed = re.split(r"[^\d.]", torch.__version__)[0].rstrip(".")
if _installed != TORCH:
    raise ImportError(
        f"Aliquot was built against torch {TORCH}, but torch {torch.__version__} is installed. "
        "Build it again, in its source folder: pip install scikit-build-core && "
        "pip install --no-build-isolation --no-deps --force-reinstall ."
    )
