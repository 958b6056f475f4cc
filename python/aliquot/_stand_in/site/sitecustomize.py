"""Python runs this as a rank starts, since `aliquot run` has put its folder first on the path.

It imports neither torch nor Aliquot, as a script may have variables to set before those.
"""

import importlib
import importlib.machinery
import importlib.metadata
import importlib.util
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

_HERE = Path(__file__).parent
# By the module that it waits for: a function of `aliquot._stand_in`, which is given that module.
_ADAPTERS = {
    "accelerate": "_accelerate.adapt",
    "transformers.modeling_utils": "_transformers.adapt_models",
    "transformers.integrations.deepspeed": "_transformers.adapt_config",
    "transformers.trainer": "_transformers.adapt_trainer",
    "lightning.pytorch.strategies.deepspeed": "_lightning.adapt_trainer",
    "lightning.pytorch.utilities.model_summary.model_summary_deepspeed": "_lightning.adapt_summary",
    "pytorch_lightning.utilities.model_summary.model_summary_deepspeed": "_lightning.adapt_summary",
    "lightning.fabric.strategies.deepspeed": "_lightning.adapt",
    "pytorch_lightning.strategies.deepspeed": "_lightning.adapt_trainer",
    "lightning_fabric.strategies.deepspeed": "_lightning.adapt",
}


class _Distribution(importlib.metadata.Distribution):
    """Libraries ask this whether DeepSpeed is installed, and in which version."""

    def read_text(self, filename: str) -> str | None:
        version = runpy.run_path(str(_HERE.parents[1] / "deepspeed" / "_version.py"))["VERSION"]
        fields = f"Metadata-Version: 2.1\nName: deepspeed\nVersion: {version}\n"
        return fields if filename == "METADATA" else None

    def locate_file(self, path: Any) -> Any:
        return _HERE / path


class _DeepSpeed:
    """The finder and loader by which each module of `deepspeed` is that of `aliquot.deepspeed`."""

    def find_spec(self, name: str, *_: object) -> importlib.machinery.ModuleSpec | None:
        ours = name.partition(".")[0] == "deepspeed"
        return importlib.machinery.ModuleSpec(name, self, is_package=True) if ours else None  # type: ignore[arg-type]

    def create_module(self, _spec: object) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(f"aliquot.{module.__name__}")

    def find_distributions(self, context: Any = None) -> Iterator[_Distribution]:
        if (getattr(context, "name", None) or "deepspeed").lower() == "deepspeed":
            yield _Distribution()


def _adapt(module: ModuleType) -> None:
    adapter, function = _ADAPTERS[module.__name__].split(".")
    getattr(importlib.import_module(f"aliquot._stand_in.{adapter}"), function)(module)


def stand_in() -> None:
    sys.meta_path.insert(0, _DeepSpeed())
    when_imported = runpy.run_path(str(_HERE.parents[1] / "_core" / "_patching.py"))[
        "when_imported"
    ]
    for name in _ADAPTERS:
        when_imported(name, _adapt)


def _run_the_hidden_one() -> None:
    """The machine may have a sitecustomize of its own."""
    rest = [each for each in sys.path if Path(each) != _HERE]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", rest)
    if spec is not None and spec.loader is not None:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


# Another Python that a script starts may lack Aliquot.
if __name__ == "sitecustomize":
    if importlib.util.find_spec("aliquot") is not None:
        stand_in()
    _run_the_hidden_one()
