"""Makes every name under `deepspeed` import: at its other homes, and where Aliquot lacks it.

Libraries import much that a given run never uses, so a name that is lacking raises only when used.
"""

import functools
import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from .._engine import Error

_ROOT = __name__.rpartition(".")[0]
# DeepSpeed's other modules, and the one here that has their names.
_HOMES = {
    "accelerator.real_accelerator": "accelerator",
    "checkpoint.utils": "utils",
    "comm.comm": "comm",
    "ops.adam.cpu_adam": "ops.adam",
    "ops.adam.fused_adam": "ops.adam",
    "pipe.module": "pipe",
    "runtime.activation_checkpointing.checkpointing": "checkpointing",
    "runtime.dataloader": "utils",
    "runtime.engine": "engine",
    "runtime.lr_schedules": "lr_schedules",
    "runtime.pipe": "pipe",
    "runtime.pipe.engine": "pipe",
    "runtime.pipe.module": "pipe",
    "runtime.utils": "utils",
    "runtime.zero": "zero",
    "runtime.zero.partition_parameters": "zero",
    "utils.logging": "utils",
    "utils.tensor_fragment": "utils",
    "utils.z3_leaf_module": "utils",
    "utils.zero_to_fp32": "_zero_to_fp32",
}
# By a part of the name.
_REMEDIES = {
    "inference": "run the model as it is, or after aliquot.prepare(model) if it is too large",
    "moe": "train the model's own experts, as Transformers has them, with experts=",
    "sequence": "a long sequence fits on one rank with `aliquot run --memory`",
    "profiling": "use torch.profiler, or aliquot.record",
    "estimate_zero": "use `aliquot plan`",
    "safe_set": "write to the parameter, or to its .grad, as in plain PyTorch",
    "safe_get": "read the parameter, its .grad or optimizer.state, as in plain PyTorch",
    "ops": "use one of torch's optimizers or operators",
}
_REMEDY = "remove that use, or start the script with DeepSpeed's own launcher"


def _refuse(name: str) -> NoReturn:
    remedy = next((text for part, text in _REMEDIES.items() if part in name), _REMEDY)
    raise Error(f"Aliquot has no deepspeed{name.removeprefix(_ROOT)}; {remedy}")


class _Lacking(type):
    """A class, so that it serves as a base, in an annotation and in `isinstance`."""

    _stands_for: str

    def __getattr__(cls, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return _lacking(f"{cls._stands_for}.{name}")

    def __call__(cls, *_: Any, **__: Any) -> NoReturn:
        _refuse(cls._stands_for)

    # It may stand for a constant.
    __bool__ = __iter__ = __getitem__ = __contains__ = __index__ = __float__ = __call__
    __str__ = __lt__ = __gt__ = __le__ = __ge__ = __call__


@functools.cache
def _lacking(name: str) -> Any:
    return _Lacking(name.rpartition(".")[2], (), {"_stands_for": name})


class _OtherModule(ModuleType):
    """`from module import _private` takes the name for a module's, and it may then be called."""

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        _refuse(self.__name__)


def _attribute(module: str, fallback: Any, name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module '{module}' has no attribute '{name}'")
    if hasattr(fallback, name):
        return getattr(fallback, name)
    whole = f"{module}.{name}"
    if any(f"{_ROOT}.{each}.".startswith(f"{whole}.") for each in _HOMES):
        return importlib.import_module(whole)
    return _lacking(whole)


def complete(module: ModuleType, fallback: object = None) -> None:
    """Gives the module the names of `fallback`, and then all other names and submodules."""
    vars(module).setdefault("__path__", [])
    vars(module)["__getattr__"] = functools.partial(_attribute, module.__name__, fallback)


class OtherModules:
    """The last finder and loader, for the modules under `aliquot.deepspeed` that are no files."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name.startswith(f"{_ROOT}.") else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return _OtherModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        if home := _HOMES.get(module.__name__.removeprefix(f"{_ROOT}.")):
            names = vars(importlib.import_module(f"{_ROOT}.{home}")).items()
            vars(module).update(each for each in names if not each[0].startswith("_"))
        complete(module)


def complete_package(fallbacks: dict[ModuleType, object]) -> None:
    """Once the package's public modules are imported."""
    for name, module in list(sys.modules.items()):
        if f"{name}.".startswith(f"{_ROOT}.") and "._" not in name:
            complete(module, fallbacks.get(module))
    sys.meta_path.append(OtherModules())
