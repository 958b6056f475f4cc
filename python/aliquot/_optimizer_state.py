"""An optimizer's part of a checkpoint: its settings, and state that the engine does not hold."""

from __future__ import annotations

from typing import Any

import torch

from . import _document, _engine
from ._engine import Error
from ._optimizer import _Sharded, _StateInEngine, parameters_of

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
        for parameter in parameters_of(optimizer)
    ]
    return result


def _beside(parameter: torch.Tensor, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        wide = parameter.dtype == torch.float64 and value.is_floating_point()
        return value.to(parameter.device, torch.float64 if wide else None)
    if isinstance(value, dict):
        value.update({key: _beside(parameter, item) for key, item in value.items()})
    elif isinstance(value, list | tuple):
        return type(value)(_beside(parameter, item) for item in value)
    return value


def _place(entry: dict[Any, Any], parameter: torch.Tensor, group: dict[str, Any]) -> Any:
    """As torch's optimizers keep it: single numbers on the CPU, unless a kernel reads them."""
    on_device = group.get("fused") or group.get("capturable")
    placed = {}
    for name, value in entry.items():
        if (
            isinstance(value, torch.Tensor)
            and value.dim() == 0
            and (parameter.dim() > 0 or name == "step")
        ):
            placed[name] = value.to(parameter.device) if on_device else value
        elif value is not _document.ABSENT:
            placed[name] = _beside(parameter, value)
    return placed


def decode(saved: _engine.OptimizerState) -> tuple[dict[Any, Any], list[dict[Any, Any]]]:
    """The arguments of `restore`."""
    return _document.decode(saved.settings), list(map(_document.decode, saved.states))


def restore(optimizer: _Sharded, settings: dict[Any, Any], states: list[dict[Any, Any]]) -> None:
    current = optimizer._plain_state_dict({})
    groups = zip(current["param_groups"], settings["param_groups"], strict=True)
    optimizer._load_settings(current | settings | {"param_groups": [a | b for a, b in groups]})
    if optimizer._algorithm is not None:
        optimizer.state = _StateInEngine()  # type: ignore[assignment]
        return
    optimizer.state.update(settings.get("state", {}))
    members = [(p, group) for group in optimizer.param_groups for p in group["params"]]
    for (parameter, group), entry in zip(members, states, strict=True):
        if type(entry.get("step")) is int and type(optimizer).__module__.startswith("torch.optim"):
            entry["step"] = torch.tensor(float(entry["step"]))  # The engine's kernels counted it.
        if placed := _place(entry, parameter, group):
            optimizer.state[parameter] = placed
    optimizer._count_state()
