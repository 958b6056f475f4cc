"""An optimizer's part of a checkpoint: its settings, and state that the engine does not hold."""

from __future__ import annotations

from typing import Any

import torch

from . import _document, _engine
from ._engine import Error
from ._optimizer import _parameters, _Sharded, _StateInEngine

# The checkpoint knows parameters by their names in the model, so their order may change.
_MEMBERS = ("params", "param_names")


def _settings(optimizer: _Sharded, unowned: dict[Any, Any]) -> dict[str, Any]:
    """Its state_dict without the parameters' state. `unowned` is the state of no parameter."""
    settings = optimizer._plain_state_dict(unowned)
    # What is not data, such as a function, is as the program that resumes sets it.
    settings["param_groups"] = [
        {name: v for name, v in group.items() if name not in _MEMBERS and _document.is_plain(v)}
        for group in settings["param_groups"]
    ]
    return settings


def export(optimizer: _Sharded) -> _engine.OptimizerState:
    """Collective."""
    optimizer._take_changed_state()
    prepared, name = optimizer._prepared, type(optimizer).__name__
    result = _engine.OptimizerState(optimizer._describe())
    state = optimizer.state if optimizer._algorithm is None else {}
    unowned = {key: value for key, value in state.items() if not isinstance(key, torch.Tensor)}
    settings = _settings(optimizer, unowned)
    result.settings = _document.encode(settings, f"{name}.state_dict()")
    for place, tensor in result.settings.tensors:
        if prepared.optimizer_divided and tensor.numel() > 1 and "param_groups" not in place:
            raise Error(
                f"{name} keeps a tensor outside any parameter's state ({place}), of which each "
                "rank has its own; keep it in self.state[parameter], or use stage=0"
            )
    result.states = [
        _document.encode(
            state.get(parameter, {}) if prepared.runtime.owns(parameter) else {},
            f"{name}.state[...]",
        )
        for parameter in _parameters(optimizer)
    ]
    return result


def _beside(parameter: torch.Tensor, value: Any) -> Any:
    """Counters stay on the CPU, as torch's optimizers keep them."""
    if isinstance(value, torch.Tensor):
        wide = parameter.dtype == torch.float64 and value.is_floating_point()
        counter = value.dim() == 0 and parameter.dim() > 0
        return value if counter else value.to(parameter.device, torch.float64 if wide else None)
    if isinstance(value, dict):
        value.update({key: _beside(parameter, item) for key, item in value.items()})
    elif isinstance(value, list | tuple):
        return type(value)(_beside(parameter, item) for item in value)
    return value


def restore(optimizer: _Sharded, saved: _engine.OptimizerState) -> None:
    settings = _document.decode(saved.settings)
    current = optimizer._plain_state_dict({})
    groups = zip(current["param_groups"], settings["param_groups"], strict=True)
    optimizer._load_settings(current | settings | {"param_groups": [a | b for a, b in groups]})
    if optimizer._algorithm is not None:
        optimizer.state = _StateInEngine()  # type: ignore[assignment]
        return
    optimizer.state.update(settings.get("state", {}))
    for parameter, document in zip(_parameters(optimizer), saved.states, strict=True):
        entry = {k: v for k, v in _document.decode(document).items() if v is not _document.ABSENT}
        if type(entry.get("step")) is int and type(optimizer).__module__.startswith("torch.optim"):
            entry["step"] = torch.tensor(float(entry["step"]))  # The engine's kernels counted it.
        if entry:
            optimizer.state[parameter] = _beside(parameter, entry)
    optimizer._count_state()
