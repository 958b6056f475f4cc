"""The `optimizer` and `scheduler` sections: a type, and the params that it is called with."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .._engine import OptionError
from . import _values, lr_schedules
from .ops import adam, lamb, lion

_READERS: dict[str, _values.Reader] = {
    "betas": _values.betas,
    "warmup_type": _values.one_of("log", "linear"),
    **dict.fromkeys(("lr", "eps", "weight_decay", "momentum"), _values.number),
    **dict.fromkeys(("warmup_num_steps", "total_num_steps"), _values.size),
    **dict.fromkeys(("adam_w_mode", "torch_adam", "bias_correction", "amsgrad"), _values.flag),
}
_NO_DEFAULT = ("lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps")


def must_be_given(path: str) -> bool:
    """Whether "auto" would be meant for a value that the default is unlikely to be."""
    return path.partition(".params.")[2] in _NO_DEFAULT


def _adam(
    params: Any,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float | None = None,
    adam_w_mode: bool = True,
    torch_adam: bool = False,
    bias_correction: bool = True,
    amsgrad: bool = False,
    maximize: bool = False,
    # The last four only choose among kernels.
    fused: bool | None = None,
    foreach: bool | None = None,
    set_grad_none: bool = True,
    fp32_optimizer_states: bool = True,
) -> torch.optim.Optimizer:
    if weight_decay is None:
        weight_decay = 0.01 if torch_adam and adam_w_mode else 0.0
    optimizer = adam.FusedAdam(
        params, lr, bias_correction, betas, eps, adam_w_mode, weight_decay, amsgrad
    )
    for group in optimizer.param_groups:
        group["maximize"] = group["maximize"] or maximize
    return optimizer


def _classes(module: Any, base: type) -> dict[str, Callable[..., Any]]:
    public = (each for each in inspect.getmembers(module, inspect.isclass) if each[0][0] != "_")
    return {name: kind for name, kind in public if issubclass(kind, base) and kind is not base}


@dataclass(frozen=True)
class Kind:
    """The optimizers or the schedulers that a config may name."""

    section: str
    own: dict[str, Callable[..., Any] | None]
    """DeepSpeed's names, in any case. None for one that Aliquot lacks."""
    torch: dict[str, Callable[..., Any]]

    def _find(self, name: str) -> Callable[..., Any] | None:
        for own, maker in self.own.items():
            if own.lower() == name.lower():
                return maker
        if name in self.torch:
            return self.torch[name]
        real = _values.meant(name, [*self.torch, *self.own])
        advice = f"did you mean '{real}'?" if real else "it must be DeepSpeed's or torch's"
        raise OptionError(f"{self.section}.type is {name!r:.80}; {advice}")

    def check(self, name: str, given: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """The params in their one form, and what training would refuse."""
        maker = self._find(name)
        if maker is None:
            return {}, [f"{self.section}.type: there is no {name}; pass an optimizer of your own"]
        _, *accepted = inspect.signature(maker).parameters
        checked = {}
        for key, value in given.items():
            path = f"{self.section}.params.{key}"
            if key == "max_grad_norm":
                raise OptionError(f"{path} belongs at the top, as gradient_clipping")
            if key not in accepted:
                real = _values.meant(key, accepted)
                advice = f"did you mean '{real}'?" if real else f"it takes {', '.join(accepted)}"
                raise OptionError(f"{name} has no {path:.100}; {advice}")
            read = _READERS.get(key, _values.anything)
            if value is not None:
                checked[key] = value if value == "auto" else read(path, value)
        needed = ("bias_correction", "fp32_optimizer_states") if maker is _adam else ()
        off = [f"{self.section}.params.{key}" for key in needed if checked.get(key) is False]
        return checked, [f"{path}: for Adam it must be true" for path in off]

    def make(self, name: str, first: Any, given: dict[str, Any]) -> Any:
        maker = self._find(name)
        assert maker is not None
        if unset := [key for key, value in given.items() if value == "auto"]:
            raise OptionError(
                f'{self.section}.params.{unset[0]} is "auto", which only a Trainer fills in; '
                "give a number"
            )
        if name.lower() == "adamw":
            given = given | {"adam_w_mode": True}
        try:
            return maker(first, **given)
        except (TypeError, ValueError) as error:
            raise OptionError(f"cannot make the {self.section} {name}: {error}") from None


_LACKED = ("Muon", "OneBitAdam", "ZeroOneAdam", "OneBitLamb", "MuAdam", "MuAdamW", "MuSGD")
OPTIMIZER = Kind(
    "optimizer",
    {
        "Adam": _adam,
        "AdamW": _adam,
        "Adagrad": torch.optim.Adagrad,
        "Lamb": lamb.FusedLamb,
        "Lion": lion.FusedLion,
        **dict.fromkeys(_LACKED),
    },
    _classes(torch.optim, torch.optim.Optimizer),
)
SCHEDULER = Kind(
    "scheduler",
    {name: getattr(lr_schedules, name) for name in lr_schedules.__all__},
    _classes(torch.optim.lr_scheduler, torch.optim.lr_scheduler.LRScheduler),
)
