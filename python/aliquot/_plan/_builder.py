"""Builds a plan's model and its reference, and describes them to the engine as `prepare` would."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn

from .._core import _example, _model, _quantised, _tensor
from .._engine import OptionError
from .._training._quantised_layers import QuantisedLayers, finish_quantising
from ._models import Source, source_of
from ._tuning import Tuning

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


class _Made(NamedTuple):
    model: nn.Module
    example: _example.Example
    layers: QuantisedLayers

    def tensors(self) -> tuple[_model.Named, _model.Named, set[str]]:
        parameters = _quantised.parameters_of(self.model)
        buffers = _model.Buffers(self.model).current()
        return parameters, buffers, self.layers.packed_names(parameters)

    def runner(self) -> Callable[[], torch.Tensor]:
        return self.layers.following(_example.runner(self.model, self.example))


def _count_quantised(model: nn.Module) -> tuple[int, int]:
    """How many weights are quantised, and how many elements their parts have."""
    found = _quantised.in_model(model).values()
    weights = sum(math.prod(each.settings().get("shape", each.weight.shape)) for each in found)
    return weights, sum(part.numel() for each in found for _, part in each.parts(""))


def _is_copy(ref_model: object) -> bool:
    return ref_model is True or (isinstance(ref_model, str) and ref_model == "copy")


class Builder(contextlib.ExitStack):
    """When its block ends, a model that was there before the plan is as it was."""

    def __init__(
        self, micro_batch: int | None, sequence: int | None, tuning: Tuning, ref_model: object
    ) -> None:
        super().__init__()
        self._sizes, self._tuning = (micro_batch, sequence), tuning
        self._ref_model = None if ref_model is False else ref_model
        # The rows of the last source's example.
        self.micro_batch = 1

    def source(self, model: object) -> tuple[Callable[[str], Any], str, int | None]:
        own = source_of(model, *self._sizes, self._tuning)
        self.micro_batch = own.micro_batch
        reference = own if _is_copy(self._ref_model) else None
        if reference is None and self._ref_model is not None:
            reference = self._other_reference(own)
        name = own.name.encode(errors="replace").decode()
        return functools.partial(self._describe, own, reference), name, own.sequence

    def _other_reference(self, own: Source) -> Source:
        try:
            tuning = Tuning(trained=False)
            return source_of(self._ref_model, own.micro_batch, own.sequence, tuning)
        except OptionError as error:
            raise OptionError(f"ref_model: {error}") from error

    def _make(self, source: Source, precision: str) -> _Made:
        built = source.build(_DTYPES[precision])
        if not isinstance(built, tuple | list) or len(built) != 2:
            raise OptionError(
                f"{source.name} returned a {type(built).__name__}; it must return the model and "
                "its example: model, (loss_fn, micro_batch)"
            )
        model = built[0]
        _model.check_model(model)
        finish_quantising(model, torch.device("cpu"))
        layers = QuantisedLayers(model)
        layers.adapt([], self)
        return _Made(model, _example.as_example(built[1]), layers)

    def _describe(self, source: Source, reference: Source | None, precision: str) -> Any:
        self.close()  # A search is done with the last model.
        own = self._make(source, precision)
        described = own.tensors(), _tensor.hints(own.model)
        counts, run = _count_quantised(own.model), own.runner()
        if reference is None:
            return *described, run, *counts, False, None

        adapters_off = getattr(own.model, "disable_adapter", None) if reference is source else None
        other = own if adapters_off else self._make(reference, precision)
        shared = set(map(id, own.model.parameters())) & set(map(id, other.model.parameters()))
        if other is not own and shared:
            raise OptionError(
                f"ref_model: {reference.name} gave parameters that the trained model has; it must "
                "build a new model each time that it is called"
            )
        run_other = other.runner()

        # In DPO's order, which takes the more memory: the model's activations are held meanwhile.
        def run_both() -> torch.Tensor:
            loss = run()
            with torch.no_grad(), (adapters_off or contextlib.nullcontext)():
                run_other()
            return loss

        return *described, run_both, *counts, True, None if other is own else other.tensors()
