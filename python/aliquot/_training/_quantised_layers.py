"""What `prepare` does for quantised layers, beyond giving their weights' parts to the engine."""

import contextlib
import json
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .. import _engine
from .._core import _quantised
from .._core._quantised import Named, is_bitsandbytes
from .._engine import OptionError
from ._empty import empty_weights


def _is_waiting(weight: Any) -> bool:
    if is_bitsandbytes(weight, "Params4bit"):
        return not weight.bnb_quantized
    is_eight = is_bitsandbytes(weight, "Int8Params") and not weight.has_fp16_weights
    return is_eight and bool(weight.is_floating_point())


def _quantise_on(device: torch.device, weight: torch.Tensor, layer: nn.Module) -> None:
    """Leaves nothing large on that device."""
    home, deferred = weight.device, _engine.is_deferred(weight)
    with empty_weights() if deferred else contextlib.nullcontext():
        weight.to(device)
        if (found := _quantised.recognise(weight, layer)) is None:
            return
        parts = [part for _, part in found.parts("")]
        if deferred:
            _engine.defer_together(parts)
            return
        for part in parts:
            part.data = part.data.to(home)
        found.move_rest(home)


def finish_quantising(model: nn.Module, device: torch.device) -> None:
    """bitsandbytes quantises in `model.to(device)`, whose place `prepare` takes."""
    for layer in model.modules():
        for weight in layer.parameters(recurse=False):
            if _is_waiting(weight) and not weight.is_meta:
                _quantise_on(device, weight, layer)
            if getattr(getattr(weight, "quant_state", None), "packing_format_for_cpu", False):
                layer.state_dict()  # Puts the codes back in their usual order.


def _cast_bias(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """The layer would cast its bias in place, and a sharded parameter keeps its dtype."""
    dtype = getattr(layer, "compute_dtype", None) or (args[0] if args else kwargs["x"]).dtype
    if (bias := layer._parameters.get("bias")) is not None and bias.dtype != dtype:
        vars(layer)["bias"] = bias.to(dtype)


def _uncast_bias(layer: nn.Module, *_: object) -> None:
    vars(layer).pop("bias", None)


class QuantisedLayers:
    """A model's quantised weights, during one `prepare`."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        found = _quantised.in_model(model)
        named = model.named_parameters()
        self._weights = {name: found[id(each)] for name, each in named if id(each) in found}
        for name, each in self._weights.items():
            if each.weight.requires_grad:
                raise OptionError(
                    f"parameter '{name}' is a {type(each.weight).__name__}, a special kind of "
                    "tensor that can be sharded only if it is frozen; call requires_grad_(False) "
                    "on it, and train adapters such as LoRA's"
                )

    def packed_names(self, parameters: Named) -> set[str]:
        """Libraries mark quantised weights by their class, and may keep the codes in any dtype."""
        parts = {id(part) for each in self._weights.values() for _, part in each.parts("")}
        plain = (nn.Parameter, torch.Tensor)
        return {
            name
            for name, each in parameters
            if not each.requires_grad
            and (id(each) in parts or type(each) not in plain or hasattr(each, "quant_state"))
        }

    def adapt(self, optimizers: Sequence[Optimizer], undo: contextlib.ExitStack) -> None:
        """Stops the layers from rewriting their parameters, and has optimizers hold no wrapper."""
        undo.callback(self.follow_parts)
        for layer in self._model.modules():
            if not is_bitsandbytes(layer, "Linear4bit", "Linear8bitLt"):
                continue
            # In eval mode it would replace its codes by others, of another shape.
            if vars(layer).get("support_avx512bf16_for_cpu"):
                vars(layer)["support_avx512bf16_for_cpu"] = False
                undo.callback(setattr, layer, "support_avx512bf16_for_cpu", True)
            if layer.bias is not None:
                undo.enter_context(layer.register_forward_pre_hook(_cast_bias, with_kwargs=True))
                undo.enter_context(layer.register_forward_hook(_uncast_bias, always_call=True))
        codes = {id(each.weight): each.parts("")[0][1] for each in self._weights.values()}
        for held in (group["params"] for each in optimizers for group in each.param_groups):
            undo.callback(held.__setitem__, slice(None), list(held))
            held[:] = [codes.get(id(each), each) for each in held]

    def follow_parts(self) -> None:
        """Whenever the engine may have moved the parts."""
        for each in self._weights.values():
            each.move_rest(each.parts("")[0][1].device)

    def following(self, run: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
        def follow_and_run() -> torch.Tensor:
            self.follow_parts()
            return run()

        return follow_and_run

    def share_settings(self, runtime: _engine.Runtime) -> None:
        """Collective. Every rank has rank 0's parts, and needs the numbers that go with them."""
        if not self._weights:
            return
        own = json.dumps({name: each.settings() for name, each in self._weights.items()})
        first, *others = map(json.loads, runtime.all_gather("prepare()", own.encode(), False))
        for name, each in self._weights.items():
            for settings in (first, *others):
                if misfit := each.misfit(settings[name]):
                    raise OptionError(f"on another rank '{name}' is quantised with {misfit}")
            each.adopt(first[name])
