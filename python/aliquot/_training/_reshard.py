"""Shards a prepared model again, once it has gained parameters or reshaped some."""

import contextlib
from typing import Any

import torch
from torch.optim import Optimizer

from .. import _engine
from .._core import _device, _example, _job, _model, _tensor
from .._core._model import Prepared
from .._core._options import read_options
from .._engine import Error
from .._optim import _drivers, _optimizer
from .._optim._walk import storage_of
from ._attach import attach
from ._quantised_layers import QuantisedLayers, finish_quantising

# Weights are not read twice, and an example is not kept.
_USED_ONCE = ("weights", "weights_ignore", "example")


def _unshare(prepared: Prepared, parameters: _model.Named) -> None:
    """Copies new data that are a view of a weight which is going, as `weight_norm` leaves them."""
    staying, new = set(), []
    for name, each in parameters:
        if _engine.absence_of(each) != _engine.Absence.WEIGHT:
            continue
        if not prepared.is_settled(each):
            new.append(each)
        # An optimizer often keeps a parameter that has left the model.
        elif _model.is_in_model(name) or not _model.is_in_model(prepared.names[id(each)]):
            staying.add(storage_of(each))
    for each in new:
        if storage_of(each) not in staying:
            each.data = each.data.clone()


class Resharder:
    """What `prepare` was given and found, which still holds. It keeps no part of the model."""

    def __init__(self, options: dict[str, Any], device: torch.device, held: int) -> None:
        self._options = {name: value for name, value in options.items() if name not in _USED_ONCE}
        self._device, self._held = device, held

    def _refuse_fixed_layouts(self, change: str) -> None:
        fixed = [
            name for name in ("pipeline", "tensor") if self._options.get(name) not in (None, 1)
        ]
        fixed += [n for n in ("average_every", "staleness") if self._options.get(n) is not None]
        for name in fixed:
            raise Error(
                f"{change} after aliquot.prepare, and with {name}= a model cannot be sharded "
                "again; change it before aliquot.prepare"
            )

    def __call__(self, prepared: Prepared, change: str, joining: Optimizer | None) -> None:
        """Collective."""
        self._refuse_fixed_layouts(change)
        if joining is not None and self._options.get("update_in_backward"):
            raise Error(
                f"{change} after aliquot.prepare, and with update_in_backward= the first one has "
                "already used the gradients; give it to aliquot.prepare"
            )
        if (model := prepared.model()) is None:
            raise Error(f"{change} after the prepared model was freed; keep the model")
        settings = read_options(self._options)
        new = [
            (each, _optimizer.examine(each, prepared.optimizer_sharded))
            for each in filter(None, [joining])
        ]
        staying: list[Any] = (
            _optimizer.beside(joining, prepared) if joining else prepared.live_optimizers()
        )
        optimizers = staying + [each for each, _ in new]
        prepared.restore_parts()
        finish_quantising(model, self._device)
        parameters = [
            (name, each)
            # The optimizer that is to take the others may be yet to step.
            for name, each in _model.parameters_of(
                model, optimizers, prepared.outside if joining else ()
            )
            if _model.owner_of(each) in (None, prepared)
        ]
        _unshare(prepared, parameters)
        quantised = QuantisedLayers(model)
        quantised.adapt(optimizers, contextlib.ExitStack())
        drivers = [each._driver for each in staying]
        states = [each.leave() for each in drivers]
        owners = {key for key, owner in prepared.moment_owners.items() if owner() in drivers}
        job = _job.join(self._device, settings)

        def on_sharded(runtime: _engine.Runtime) -> _engine.ExampleSpec | None:
            quantised.follow_parts()
            quantised.share_settings(runtime)
            prepared.track(runtime, model, parameters)
            attach(model, prepared, contextlib.ExitStack())
            while drivers:
                drivers.pop(0).rejoin(states.pop(0))
            for each, traits in new:
                for old in prepared.live_optimizers():
                    if old not in staying:
                        _optimizer.retire(old)
                _optimizer.adopt(each, prepared, traits)
            if settings.memory is None:
                return None
            return profiling.enter_context(_example.describe(model, None, self._held))

        if settings.device is not None:
            _device.move_buffers(model, self._device, contextlib.ExitStack())
        with contextlib.ExitStack() as profiling:
            _engine.prepare(
                job.group,
                job.store,
                job.device_group,
                parameters,
                _model.Buffers(model).current(),
                [each.describe() for each in drivers]
                + [_drivers.describe(each, traits, each.step) for each, traits in new],
                _engine.WeightHints([]),
                _tensor.hints(model) if settings.experts else None,
                None,
                self._device,
                quantised.packed_names(parameters),
                settings,
                on_sharded,
                prepared.runtime,
                {name for name, each in parameters if id(each) not in owners},
            )
