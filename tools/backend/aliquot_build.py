"""The build back end: scikit-build-core, against the torch of the environment being installed into.

An installer hides that environment from a build, and would fetch the newest torch for it.
"""

from __future__ import annotations

import importlib.util
import os
import site
import sys
from pathlib import Path
from typing import Any

from scikit_build_core import build as backend

_Settings = dict[str, Any] | None


def users_torch() -> Path | None:
    # pip runs a build in the user's own interpreter. uv makes another, and leaves the variables.
    folders = [site.getusersitepackages()] if sys.prefix == sys.base_prefix else []
    folders += site.getsitepackages()
    prefixes = (os.environ.get(name) for name in ("VIRTUAL_ENV", "CONDA_PREFIX"))
    folders += site.getsitepackages([prefix for prefix in prefixes if prefix][:1])
    found = (Path(folder, "torch") for folder in folders)
    return next((each for each in found if (each / "version.py").is_file()), None)


def _torch_to_fetch() -> list[str]:
    return [] if importlib.util.find_spec("torch") or users_torch() else ["torch>=2.11"]


def _with_torch(settings: _Settings) -> _Settings:
    hidden = None if importlib.util.find_spec("torch") else users_torch()
    own = {} if hidden is None else {"cmake.define.ALIQUOT_TORCH_DIR": str(hidden)}
    return own | (settings or {})


def get_requires_for_build_wheel(config_settings: _Settings = None) -> list[str]:
    return backend.get_requires_for_build_wheel(config_settings) + _torch_to_fetch()


def get_requires_for_build_editable(config_settings: _Settings = None) -> list[str]:
    return backend.get_requires_for_build_editable(config_settings) + _torch_to_fetch()


def build_wheel(
    wheel_directory: str, config_settings: _Settings = None, metadata_directory: str | None = None
) -> str:
    return backend.build_wheel(wheel_directory, _with_torch(config_settings), metadata_directory)


def build_editable(
    wheel_directory: str, config_settings: _Settings = None, metadata_directory: str | None = None
) -> str:
    return backend.build_editable(wheel_directory, _with_torch(config_settings), metadata_directory)


def __getattr__(name: str) -> Any:
    return getattr(backend, name)
