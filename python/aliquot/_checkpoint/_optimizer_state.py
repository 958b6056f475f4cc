"""An optimizer's part of a checkpoint: its settings, and state that the engine does not hold.

State in torch's usual form is saved by parameter, each by its owner. An optimizer with a
`state_dict` of its own runs whole, and rank 0 saves what that gives, among the settings.
"""

from collections.abc import Callable
from typing import Any

import torch

from .. import _engine
from .._core._model import plain_name
from .._engine import Error
from .._optim._drivers import Driver
from .._optim._traits import has_own_format
from .._optim._walk import parameters_of
from . import _document

# The checkpoint knows parameters by their names in the model, so their order may change.
_MEMBERS = ("params", "param_names")
_OWN_FORMAT = "own_state_dict"
# With an index, it stands for a parameter that a state_dict holds as a key or a value.
_PARAMETER = "aliquot.parameter"


def _data_of(group: dict[str, Any]) -> dict[str, Any]:
    """What is not data, such as a function, is as the program that resumes sets it."""
    return {name: value for name, value in group.items() if _document.is_plain(value)}


def _replaced(value: Any, replace: Callable[[Any], Any]) -> Any:
    if (other := replace(value)) is not value:
        return other
    if isinstance(value, dict):
        return {_replaced(key, replace): _replaced(item, replace) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_replaced(item, replace) for item in value)
    return value


def _with_groups(saved: Any, current: Any, join: Callable[[Any, Any], Any]) -> Any:
    """`saved`, with each parameter group in it joined to the one at the same place in `current`."""
    if not isinstance(saved, dict) or not isinstance(current, dict):
        return saved
    return {
        key: list(map(join, value, current[key]))
        if key == "param_groups" and key in current
        else _with_groups(value, current.get(key), join)
        for key, value in saved.items()
    }


def _names(driver: Driver) -> list[str]:
    names = driver.prepared.names
    return [plain_name(names[id(each)]) for each in parameters_of(driver.optimizer)]


def _in_own_format(driver: Driver) -> dict[str, Any]:
    markers = {id(p): (_PARAMETER, i) for i, p in enumerate(parameters_of(driver.optimizer))}
    saved = _replaced(driver.state_dict(), lambda value: markers.get(id(value), value))
    saved = _with_groups(saved, saved, lambda group, _: _data_of(group))
    return {_OWN_FORMAT: saved, "parameters": _names(driver)}


def _restore_own_format(driver: Driver, settings: dict[Any, Any]) -> None:
    if settings["parameters"] != _names(driver):
        raise Error(
            f"{driver.plain.__name__} has a state_dict of its own, which knows parameters by their "
            "order, and that has changed; give it the parameters in the order of the saved run"
        )
    parameters = parameters_of(driver.optimizer)

    def revive(value: Any) -> Any:
        marker = type(value) is tuple and len(value) == 2 and isinstance(value[0], str)
        return parameters[value[1]] if marker and value[0] == _PARAMETER else value

    saved = _replaced(settings[_OWN_FORMAT], revive)
    driver.load_state_dict(_with_groups(saved, driver.state_dict(), lambda old, new: new | old))


def export(driver: Driver) -> _engine.OptimizerState:
    name = driver.plain.__name__
    result = _engine.OptimizerState(driver.describe())
    state: dict[Any, Any] = {}
    if has_own_format(driver.plain):
        settings = _in_own_format(driver)
    else:
        state = driver.own_state()
        unowned = {key: value for key, value in state.items() if not isinstance(key, torch.Tensor)}
        settings = driver.plain_state_dict(unowned)
        settings["param_groups"] = [
            {key: value for key, value in _data_of(group).items() if key not in _MEMBERS}
            for group in settings["param_groups"]
        ]
    result.settings = _document.encode(settings, f"{name}.state_dict()")
    owns, parameters = driver.prepared.runtime.owns, parameters_of(driver.optimizer)
    entries: list[Any] = [state.get(each, {}) if owns(each) else {} for each in parameters]
    result.states = [_document.encode(entry, f"{name}.state[...]") for entry in entries]
    return result


def _beside(parameter: torch.Tensor, value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        fp64 = parameter.dtype == torch.float64 and value.is_floating_point()
        return value.to(parameter.device, torch.float64 if fp64 else None)
    if isinstance(value, dict):
        value.update({key: _beside(parameter, item) for key, item in value.items()})
    elif isinstance(value, list | tuple):
        return type(value)(_beside(parameter, item) for item in value)
    return value


def _place(entry: dict[Any, Any], parameter: torch.Tensor, group: dict[str, Any]) -> Any:
    """As torch's optimizers keep it: scalars on the CPU, unless a kernel reads them."""
    on_device = group.get("fused") or group.get("capturable")
    placed = {}
    for name, value in entry.items():
        scalar = isinstance(value, torch.Tensor) and value.dim() == 0
        if scalar and (parameter.dim() > 0 or name == "step"):
            placed[name] = value.to(parameter.device) if on_device else value
        elif value is not _document.ABSENT:
            placed[name] = _beside(parameter, value)
    return placed


def restore(driver: Driver, settings: dict[Any, Any], states: list[dict[Any, Any]]) -> None:
    if _OWN_FORMAT in settings:
        return _restore_own_format(driver, settings)
    current = driver.plain_state_dict({})
    groups = zip(current["param_groups"], settings["param_groups"], strict=True)
    merged = current | settings | {"param_groups": [a | b for a, b in groups]}
    state = dict(settings.get("state", {}))
    members = [(p, group) for group in driver.optimizer.param_groups for p in group["params"]]
    # There are no `states` where the engine holds them.
    for (parameter, group), entry in zip(members, states, strict=False):
        if type(entry.get("step")) is int and driver.plain.__module__.startswith("torch.optim"):
            entry["step"] = torch.tensor(float(entry["step"]))  # The engine's kernels counted it.
        if placed := _place(entry, parameter, group):
            state[parameter] = placed
        entry.clear()
    return driver.resume(merged, state)
