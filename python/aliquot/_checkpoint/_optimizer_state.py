"""An optimizer's part of a checkpoint: its settings, and state that the engine does not hold.

State in torch's usual form is saved by parameter, each by its owner. An optimizer with a
`state_dict` of its own runs whole, and rank 0 saves what that gives, among the settings.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.optim import Optimizer

from .. import _engine
from .._core._model import plain_name
from .._engine import Error, OptionError
from .._optim._drivers import Driver, all_gather
from .._optim._objects import is_plain_class, map_tensors, reachable
from .._optim._traits import StepTraits, has_own_format
from .._optim._walk import is_shardable, parameters_of
from . import _document, _object_document
from ._classes import known_classes
from ._object_document import Vocabulary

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


def _vocabulary(driver: Driver) -> Vocabulary:
    shown = map(type, reachable(driver.traits.sample))
    parameters = dict(zip(_names(driver), parameters_of(driver.optimizer), strict=True))
    classes = known_classes(driver.plain, set(shown))
    return Vocabulary(classes, parameters, driver.optimizer.param_groups)


def _refuse_shared_objects(name: str, entries: list[Any]) -> None:
    """Each entry is saved apart, so each would resume with a copy of its own."""
    seen: set[int] = set()
    for entry in entries:
        for each in reachable(entry):
            if is_plain_class(type(each)) and id(each) in seen:
                raise Error(
                    f"{name}.state has one {type(each).__name__} under several parameters, whose "
                    f"states a checkpoint holds apart; {_object_document.REMEDY}"
                )
            seen.add(id(each))


def refuse_unsaveable(optimizer: Optimizer, traits: StepTraits) -> None:
    """For `prepare`, by the dry run's state."""
    kind = type(optimizer)
    if not traits.sample or has_own_format(kind):
        return
    classes = known_classes(kind, set(map(type, reachable(traits.sample))))
    parameters = {str(index): each for index, each in enumerate(parameters_of(optimizer))}
    vocabulary = Vocabulary(classes, parameters, optimizer.param_groups)
    try:
        for entry in traits.sample:
            _object_document.encode({"...": entry}, f"{kind.__name__}.state", vocabulary)
        _refuse_shared_objects(kind.__name__, traits.sample)
    except Error as error:
        raise OptionError(f"no checkpoint could hold this optimizer: {error}") from None


def export(driver: Driver) -> _engine.OptimizerState:
    name = driver.plain.__name__
    result = _engine.OptimizerState(driver.describe())
    state: dict[Any, Any] = {}
    vocabulary, readable = _vocabulary(driver), driver.residence.readable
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
    result.settings = _object_document.encode(
        readable(settings), f"{name}.state_dict()", vocabulary
    )
    owns, parameters = driver.prepared.runtime.owns, parameters_of(driver.optimizer)
    entries: list[Any] = [state.get(each, {}) if owns(each) else {} for each in parameters]
    result.states = [
        _object_document.encode(readable(entry), f"{name}.state[...]", vocabulary)
        for entry in entries
    ]
    _refuse_shared_objects(name, list(state.values()))
    return result


def read(
    driver: Driver, saved: _engine.OptimizerState
) -> tuple[dict[Any, Any], list[dict[Any, Any]]]:
    """The last two arguments of `restore`. Changes nothing."""
    vocabulary = _vocabulary(driver)
    states = [_object_document.decode(each, vocabulary) for each in saved.states]
    return _object_document.decode(saved.settings, vocabulary), states


def _place(
    entry: dict[Any, Any], parameter: torch.Tensor, group: dict[str, Any], driver: Driver
) -> Any:
    """As torch's optimizers keep it: scalars on the CPU, unless a kernel reads them."""
    scalars = {
        id(value)
        for name, value in entry.items()
        if isinstance(value, torch.Tensor) and value.dim() == 0
        if parameter.dim() > 0 or name == "step"
    }

    def beside(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_meta:
            return tensor
        if id(tensor) in scalars:
            on_device = group.get("fused") or group.get("capturable")
            return tensor.to(parameter.device) if on_device else tensor
        fp64 = parameter.dtype == torch.float64 and tensor.is_floating_point()
        return tensor.to(parameter.device, torch.float64 if fp64 else None)

    present = {name: value for name, value in entry.items() if value is not _document.ABSENT}
    return map_tensors(beside, present, only=lambda each: id(each) not in driver.prepared.names)


def _with_outlines(driver: Driver, states: list[dict[Any, Any]]) -> list[dict[Any, Any]]:
    """Collective. The owners describe the tensors that the other ranks have not read."""
    vocabulary, owns = _vocabulary(driver), driver.prepared.runtime.owns
    own = {}
    for index, parameter in enumerate(parameters_of(driver.optimizer)):
        if owns(parameter):
            outline = map_tensors(
                lambda tensor: torch.empty_like(tensor, device="meta"),
                states[index],
                only=lambda each: is_shardable(each) and id(each) not in driver.prepared.names,
            )
            document = _object_document.encode(outline, "the state", vocabulary)
            own[index] = document.json, document.tensors
    result = list(states)
    for of_rank in all_gather(driver.prepared, "aliquot.load()", own):
        for index in of_rank.keys() - own.keys():
            result[index] = _object_document.decode(_engine.Document(*of_rank[index]), vocabulary)
    return result


def restore(driver: Driver, settings: dict[Any, Any], states: list[dict[Any, Any]]) -> None:
    if _OWN_FORMAT in settings:
        return _restore_own_format(driver, settings)
    current = driver.plain_state_dict({})
    groups = zip(current["param_groups"], settings["param_groups"], strict=True)
    merged = current | settings | {"param_groups": [a | b for a, b in groups]}
    if driver.traits.materialization == _engine.Materialization.TRACED:
        states = _with_outlines(driver, states)
    state = dict(settings.get("state", {}))
    members = [(p, group) for group in driver.optimizer.param_groups for p in group["params"]]
    # There are no `states` where the engine holds them.
    for (parameter, group), entry in zip(members, states, strict=False):
        if type(entry.get("step")) is int and driver.plain.__module__.startswith("torch.optim"):
            entry["step"] = torch.tensor(float(entry["step"]))  # The engine's kernels counted it.
        with driver.residence.paging():
            if placed := _place(entry, parameter, group, driver):
                state[parameter] = placed
        entry.clear()
    return driver.resume(merged, state)
