"""Frozen weights that a library has quantised, and so keeps as several tensors.

Those tensors are the weight's *parts*, and the engine has each as a frozen parameter. The library's
code calls operators on them, which gather them. All else that describes the weight is its
*settings*. No library is imported here.
"""

import abc
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch._compile import _disable_dynamo

from .. import _engine

Named = list[tuple[str, torch.Tensor]]
Settings = dict[str, Any]


class Quantised(abc.ABC):
    """One weight. A method's `name` is the weight's, in the model or in its state_dict."""

    def __init__(self, weight: torch.Tensor) -> None:
        self.weight: Any = weight

    @abc.abstractmethod
    def parts(self, name: str) -> Named:
        """The first has the codes. They are named as the library's own files have them."""

    def settings(self) -> Settings:
        """Its floats depend on the weight's values, and the rest on how it is laid out."""
        return {}

    def settings_name(self, name: str) -> str | None:
        """The entry of a file that has the settings, as JSON."""
        return None

    def set_floats(self, floats: Mapping[str, float]) -> None:
        """Changes those of its settings."""
        vars(self.weight).update(floats)

    @abc.abstractmethod
    def move_rest(self, device: torch.device) -> None:
        """Moves all that is not a part."""

    def misfit(self, settings: Mapping[str, Any]) -> str | None:
        """How a weight with those settings is laid out otherwise, if it is."""
        for key, own in self.settings().items():
            theirs = settings.get(key)
            if theirs != own and not (isinstance(own, float) and isinstance(theirs, float)):
                return f"{key}={theirs!r}, where this model has {own!r}"
        return None

    def adopt(self, settings: Mapping[str, Any]) -> None:
        own = self.settings()
        self.set_floats({key: settings[key] for key in own if isinstance(own[key], float)})


def _inner_tensors(wrapper: Any) -> dict[str, torch.Tensor]:
    if hasattr(wrapper, "__tensor_flatten__"):
        found = {name: getattr(wrapper, name) for name in wrapper.__tensor_flatten__()[0]}
    else:
        found = vars(wrapper)
    return {name: value for name, value in found.items() if isinstance(value, torch.Tensor)}


def is_wrapper(value: object) -> bool:
    """Whether it is a subclass with no data but the tensors inside it, the same on every rank."""
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return False
    if not torch._C._dispatch_keys(value).has(torch._C.DispatchKey.Python):
        return False
    if any(kind.__module__.startswith("torch.distributed") for kind in type(value).__mro__):
        return False
    with torch._C.DisableTorchFunctionSubclass():
        return bool(_inner_tensors(value)) and not value.is_nested and value.data_ptr() == 0


@functools.cache
def _intercept_dispatch(kind: Any) -> None:
    """Torch hides the operators inside `__torch_dispatch__` from all above it, the engine too."""
    plain = vars(kind)["__torch_dispatch__"]

    def dispatch(cls: type, *given: Any, **named: Any) -> Any:
        return _engine.call_intercepted(lambda: plain.__get__(None, cls)(*given, **named))

    kind.__torch_dispatch__ = classmethod(_disable_dynamo(dispatch))


def _shallow_copy(wrapper: torch.Tensor, device: torch.device) -> Any:
    copy = torch.Tensor._make_wrapper_subclass(
        type(wrapper), wrapper.shape, wrapper.stride(), dtype=wrapper.dtype, device=device
    )
    vars(copy).update(vars(wrapper), _is_param=False)
    return copy


def rebuilt(tensor: Any, replace: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
    """`replace(tensor)`; or for a wrapper, a new one around what that gives for its parts."""
    if not is_wrapper(tensor):
        return replace(tensor)
    inner = {name: rebuilt(each, replace) for name, each in _inner_tensors(tensor).items()}
    if hasattr(tensor, "__tensor_flatten__"):
        context = tensor.__tensor_flatten__()[1]
        copy = type(tensor).__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())
    else:
        copy = _shallow_copy(tensor, next(iter(inner.values())).device)
        vars(copy).update(inner)
    assert isinstance(copy, torch.Tensor)
    return copy


def _as_json(value: object) -> object:
    """None unless it is a number, a string or a sequence of whole numbers."""
    if isinstance(value, list | tuple):
        return list(value) if all(type(each) is int for each in value) else None
    return value if type(value) in (bool, int, float, str) else None


class Wrapper(Quantised):
    """A tensor subclass around plain tensors or other wrappers, as torchao's are."""

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__(weight)
        for _, wrapper in self._wrappers():
            kinds = type(wrapper).__mro__
            _intercept_dispatch(next(each for each in kinds if "__torch_dispatch__" in vars(each)))

    def _wrappers(self) -> list[tuple[str, Any]]:
        """This one and those inside it, each with the start of its attributes' names."""
        found = [("", self.weight)]
        for path, wrapper in found:
            inner = _inner_tensors(wrapper).items()
            found += [(f"{path}{name}_", each) for name, each in inner if is_wrapper(each)]
        return found

    def _places(self) -> Iterator[tuple[str, Any, str, torch.Tensor]]:
        for path, wrapper in self._wrappers():
            for attribute, tensor in _inner_tensors(wrapper).items():
                if not is_wrapper(tensor):
                    yield path + attribute, wrapper, attribute, tensor

    @staticmethod
    def _beside(name: str, path: str) -> str:
        module, dot, own = name.rpartition(".")
        return f"{module}{dot}_{own}_{path}"

    def parts(self, name: str) -> Named:
        return [(self._beside(name, path), tensor) for path, _, _, tensor in self._places()]

    def restore_parts(self, parts: Mapping[str, torch.Tensor]) -> None:
        """Undoes `Module.to`, which leaves other objects on the same memory. Takes `parts("")`."""
        for path, wrapper, attribute, tensor in list(self._places()):
            earlier = parts.get(self._beside("", path), tensor)
            if earlier is not tensor and earlier.untyped_storage() is tensor.untyped_storage():
                setattr(wrapper, attribute, earlier)

    def _plain_attributes(self) -> Iterator[tuple[str, Any, str]]:
        for path, wrapper in self._wrappers():
            for attribute, value in vars(wrapper).items():
                # Torch and Transformers keep flags of their own on a parameter.
                is_flag = attribute.startswith("_") and isinstance(value, bool)
                if not is_flag and _as_json(value) is not None:
                    yield path + attribute, wrapper, attribute

    def settings(self) -> Settings:
        found = self._plain_attributes()
        own = {key: _as_json(getattr(wrapper, attribute)) for key, wrapper, attribute in found}
        return own | {"class": type(self.weight).__name__, "shape": list(self.weight.shape)}

    def settings_name(self, name: str) -> str:
        return self._beside(name, "settings")

    def set_floats(self, floats: Mapping[str, float]) -> None:
        for key, wrapper, attribute in list(self._plain_attributes()):
            if key in floats:
                setattr(wrapper, attribute, floats[key])

    def move_rest(self, device: torch.device) -> None:
        for _, wrapper in self._wrappers():
            if wrapper.device != device:
                with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableTorchDispatch():
                    wrapper.data = _shallow_copy(wrapper, device)


def plain_tensors(name: str, tensor: torch.Tensor) -> Named:
    """A wrapper's parts, or any other tensor itself."""
    return Wrapper(tensor).parts(name) if is_wrapper(tensor) else [(name, tensor)]


class FourBits(Quantised):
    """bitsandbytes' `Params4bit`."""

    def parts(self, name: str) -> Named:
        state = self.weight.quant_state
        nested = [(f"{name}.nested_absmax", state.state2.absmax)] if state.nested else []
        return [(name, self.weight), (f"{name}.absmax", state.absmax), *nested]

    def settings(self) -> Settings:
        state = self.weight.quant_state
        own = {"shape": list(state.shape), "blocksize": state.blocksize}
        return own | ({"nested_offset": float(state.offset)} if state.nested else {})

    def settings_name(self, name: str) -> str:
        return f"{name}.quant_state.bitsandbytes__{self.weight.quant_state.quant_type}"

    def set_floats(self, floats: Mapping[str, float]) -> None:
        if (state := self.weight.quant_state).nested:
            state.offset = state.offset.new_tensor(floats["nested_offset"])

    def move_rest(self, device: torch.device) -> None:
        state = self.weight.quant_state
        state.code = state.code.to(device)
        if state.nested:
            state.offset, state.state2.code = state.offset.to(device), state.state2.code.to(device)


class EightBits(Quantised):
    """bitsandbytes' `Int8Params`. The first forward pass moves its tensors to the layer's state."""

    def __init__(self, weight: torch.Tensor, layer: nn.Module) -> None:
        super().__init__(weight)
        self._holders: list[Any] = [weight, *filter(None, [getattr(layer, "state", None)])]

    def parts(self, name: str) -> Named:
        scales = next(each.SCB for each in self._holders if each.SCB is not None)
        return [(name, self.weight), (name.removesuffix("weight") + "SCB", scales)]

    def move_rest(self, device: torch.device) -> None:
        """`CB` is the codes again, and each forward pass assigns it to the weight."""
        for each in self._holders:
            if each.CB is not None:
                each.CB = self.weight.data


def is_bitsandbytes(value: object, *kinds: str) -> bool:
    library = sys.modules.get("bitsandbytes.nn")
    return library is not None and isinstance(value, tuple(getattr(library, k) for k in kinds))


def recognise(weight: Any, layer: nn.Module) -> Quantised | None:
    if type(weight) is nn.Parameter:
        return None
    if is_bitsandbytes(weight, "Params4bit") and weight.quant_state is not None:
        return FourBits(weight)
    if is_bitsandbytes(weight, "Int8Params") and weight.dtype == torch.int8:
        holders = weight, getattr(layer, "state", None)
        has_scales = any(getattr(each, "SCB", None) is not None for each in holders)
        return EightBits(weight, layer) if has_scales else None
    return Wrapper(weight) if is_wrapper(weight) else None


def in_model(model: nn.Module) -> dict[int, Quantised]:
    """By the id of the parameter."""
    return {
        id(weight): found
        for layer in model.modules()
        for weight in layer.parameters(recurse=False)
        if (found := recognise(weight, layer)) is not None
    }


def parameters_of(model: nn.Module) -> Named:
    """The engine's parameters: the model's under all their names, quantised ones in parts."""
    quantised = in_model(model)
    return [
        part
        for name, each in model.named_parameters(remove_duplicate=False)
        for part in (quantised[id(each)].parts(name) if id(each) in quantised else [(name, each)])
    ]
