"""Refuses to load the engine beside another torch than the one it was built against."""

import re

import torch

from ._built_with import TORCH

_installed = re.split(r"[^\d.]", torch.__version__)[0].rstrip(".")
if _installed != TORCH:
    raise ImportError(
        f"Aliquot was built against torch {TORCH}, but torch {torch.__version__} is installed. "
        "Build it again from its source folder, archive or git URL: "
        "pip install --no-deps --no-cache-dir --force-reinstall SOURCE"
    )
