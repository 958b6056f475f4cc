"""Shards a prepared model again, once it has gained parameters or reshaped some."""

import contextlib
from typing import Any

import torch

from .. import _engine
from .._core import _device, _example, _job, _model
from .._core._model import Prepared
from .._core._options import read_options
from .._engine import Error
from .._optim._walk import parameters_of
from ._quantised_layers import QuantisedLayers

# Weights are not read twice, and an example is not kept.
_USED_ONCE = ("weights", "weights_ignore", "example")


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

    def __call__(self, prepared: Prepared, change: str) -> None:
        """Collective."""
        self._refuse_fixed_layouts(change)
        if (model := prepared.model()) is None:
            raise Error(f"{change} after the prepared model was freed; keep the model")
        settings, optimizers = read_options(self._options), prepared.live_optimizers()
        prepared.restore_parts()
        parameters = [
            (name, each)
            for name, each in _model.parameters_of(model, optimizers)
            if _model.owner_of(each) in (None, prepared)
        ]
        reshaped = set(map(id, prepared.runtime.reshaped()))
        drivers = [each._driver for each in optimizers]
        states = [
            driver.leave(
                [
                    p
                    for p in parameters_of(each)
                    if id(p) in prepared.names and id(p) not in reshaped
                ]
            )
            for each, driver in zip(optimizers, drivers, strict=True)
        ]
        job = _job.join(self._device, settings)

        def on_sharded(runtime: _engine.Runtime) -> _engine.ExampleSpec | None:
            prepared.track(runtime, model, parameters)
            _model.register(model, prepared, contextlib.ExitStack())
            while drivers:
                drivers.pop(0).rejoin(states.pop(0))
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
                [each.describe() for each in drivers],
                _engine.WeightHints([]),
                None,
                None,
                self._device,
                QuantisedLayers(model).packed_names(parameters),
                settings,
                on_sharded,
                prepared.runtime,
            )
