"""The options of `prepare` that `aliquot run` was given, which override the script's."""

import contextlib
import json
import os
from collections.abc import Mapping
from typing import Any

VARIABLE = "ALIQUOT_OPTIONS"
# Names a file of the launcher's, which a rank removes once it has prepared a model.
IDLE_VARIABLE = "ALIQUOT_IDLE_FILE"
# The options that say where weights lie and how they compute.
_OF_WEIGHTS = (
    *("stage", "precision", "device", "offload", "offload_dir", "shard_within", "host_copy"),
    *("compress", "transport", "unit_bytes", "timeout", "tensor", "context"),
)


def given() -> dict[str, Any]:
    return dict(json.loads(os.environ.get(VARIABLE, "{}")))


def set_default(name: str, value: object) -> None:
    os.environ[VARIABLE] = json.dumps({name: value} | given())


def of_weights(options: Mapping[str, Any]) -> dict[str, Any]:
    """Those that also suit another model, which is not trained, such as a reference."""
    frozen = {name: options[name] for name in _OF_WEIGHTS if name in options}
    if frozen.get("offload") != "disk":
        frozen.pop("offload_dir", None)
    return frozen


def over(options: Mapping[str, Any], trained: bool = True) -> dict[str, Any]:
    return dict(options) | (given() if trained else of_weights(given()))


def tell_launcher() -> None:
    with contextlib.suppress(KeyError, OSError):
        os.remove(os.environ.pop(IDLE_VARIABLE))
