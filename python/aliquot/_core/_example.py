"""Runs `example=` for the engine to measure, and leaves no trace of that in Python's objects."""

import contextlib
import copy
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import _engine
from .._engine import Error, OptionError
from . import _random_state
from ._batches import tensors_in
from ._device import home_of
from ._pipeline import leave, naming_the_line
from ._quantised import parameters_of


class Example(NamedTuple):
    loss_fn: Callable[[Any, Any], Any]
    micro_batch: Any


def as_example(value: object) -> Example:
    wanted = "a pair (loss_fn, micro_batch), where loss_fn(model, micro_batch) is the loss"
    if not isinstance(value, tuple | list):
        raise OptionError(f"example is a {type(value).__name__}; it must be {wanted}")
    if len(value) != 2:
        raise OptionError(f"example has {len(value)} items; it must be {wanted}")
    if not callable(value[0]):
        raise OptionError(f"example begins with a {type(value[0]).__name__}; it must be {wanted}")
    return Example(*value)


def read_loss(result: object) -> tuple[torch.Tensor, float | None]:
    if isinstance(result, torch.Tensor):
        return result, None
    if isinstance(result, tuple | list) and len(result) == 2 and torch.is_tensor(result[0]):
        with contextlib.suppress(TypeError, ValueError, RuntimeError):
            count = result[1]
            return result[0], float(count.detach() if torch.is_tensor(count) else count)
    raise Error(
        f"loss_fn returned a {type(result).__name__}; it must return a mean loss as a tensor, or "
        "(sum, count) with a number for the count"
    )


# What the process held when each module was given its first parameter.
_held_when_built: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()


def _is_key(module: nn.Module) -> bool:
    return type(module).__hash__ is object.__hash__


def _note_building(module: nn.Module, _name: str, _parameter: object) -> None:
    if not torch.compiler.is_compiling() and _is_key(module) and module not in _held_when_built:
        _held_when_built[module] = _engine.resident_bytes()


nn.modules.module.register_module_parameter_registration_hook(_note_building)


def _data_of(example: Example | None) -> list[torch.Tensor]:
    return list(tensors_in(example.micro_batch)) if example else []


def held_before(model: nn.Module, example: Example | None, device: torch.device) -> int:
    """What the process held before the model was built, or else an estimate of that."""
    moves = device != home_of(model)
    own = [*(each for _, each in parameters_of(model)), *model.buffers()]
    tensors = [torch.empty(0, device=device)] if moves else own
    tensors += _data_of(example)
    owners = [each for each in model.modules() if next(each.parameters(False), None) is not None]
    seen = [_held_when_built[each] for each in owners if _is_key(each) and each in _held_when_built]
    if moves or not seen or not tensors[0].is_cpu:
        return _engine.held_before(tensors)
    # The others are copies, or were built before this package was imported.
    return min(seen) if len(seen) == len(owners) else min(*seen, _engine.held_before(tensors))


def _containers_in(value: object, depth: int = 3) -> Iterator[Any]:
    if type(value) in (dict, OrderedDict, defaultdict, list, set, deque):
        container: Any = value
        yield container
        if depth > 1:
            for item in container.values() if isinstance(container, dict) else container:
                yield from _containers_in(item, depth - 1)


@contextlib.contextmanager
def _leaving_no_trace(model: nn.Module) -> Iterator[None]:
    """The engine puts back what is in tensors, and torch's random state."""
    found = (each for module in model.modules() for each in _containers_in(vars(module)))
    containers = [(each, copy.copy(each)) for each in found]
    try:
        with _random_state.preserved():
            yield
    finally:
        for container, before in containers:
            container.clear()
            (container.update if isinstance(container, dict | set) else container.extend)(before)


def runner(model: nn.Module, example: Example) -> Callable[[], torch.Tensor]:
    """A function that gives the example's loss, for the engine to call as often as it must."""

    def loss() -> torch.Tensor:
        with _leaving_no_trace(model), naming_the_line(OptionError):
            # from_pretrained gives a model in eval mode, whose dropout would go unmeasured.
            for module in [] if model.training else model.modules():
                if not isinstance(module, nn.modules.batchnorm._NormBase):
                    vars(module)["training"] = True
            try:
                return read_loss(example.loss_fn(model, example.micro_batch))[0]
            except Exception as error:
                if sys.version_info >= (3, 11):
                    error.add_note("Aliquot was running example= as loss_fn(model, micro_batch)")
                raise

    return loss


@contextlib.contextmanager
def describe(model: nn.Module, example: Example | None, held: int) -> Iterator[_engine.ExampleSpec]:
    """What the engine needs, inside the block, to profile the example for the `memory` budget."""
    output_bytes = [0]

    def count_outputs(_model: nn.Module, _inputs: object, outputs: object) -> None:
        unique = {id(tensor): tensor for tensor in tensors_in(outputs)}.values()
        whole = (each for each in unique if not _engine.is_tiled(each))
        output_bytes.append(sum(each.numel() * each.element_size() for each in whole))

    def take_output_bytes() -> int:
        most = max(output_bytes)
        output_bytes[:] = [0]
        return most

    with contextlib.ExitStack() as hooks:
        with contextlib.suppress(RuntimeError):  # A scripted module takes no hooks.
            hooks.enter_context(model.register_forward_hook(count_outputs))
        data = [*_data_of(example), *model.buffers()]
        yield _engine.ExampleSpec(leave, take_output_bytes, held, data)
