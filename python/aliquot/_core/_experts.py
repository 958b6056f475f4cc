"""Sends a model's calls of its experts through the engine, which runs them at their own ranks."""

import contextlib
import dataclasses
import inspect
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from .. import _engine
from . import _model
from ._attributes import replaced

_Forward = Callable[..., Any]
_OF_ANY_MODULE = vars(nn.Module()).keys() - {"training"}


def own_plan(model: nn.Module) -> list[str]:
    """Patterns for the modules that a Transformers model's own plan names as experts."""
    return [
        f"{name}.{pattern}" if name else pattern
        for name, module in model.named_modules()
        if isinstance(plan := vars(module).get("_ep_plan"), dict)
        for pattern, style in plan.items()
        if style == "ep_dispatch_experts"
    ]


def _attributes(module: nn.Module) -> Iterator[tuple[str, object]]:
    """Of the module and those in it, but for what torch and this file have put there."""
    for part in module.modules():
        for key, value in vars(part).items():
            if key not in _OF_ANY_MODULE and key != "forward":
                yield key, value


def _state_of(module: nn.Module, *arguments: object) -> str:
    """All that a rank can tell another of what its result depends on, beside tensors."""

    def text(value: object) -> object:
        if value is None or isinstance(value, (bool, int, float, str)):
            return value
        return len(value) if isinstance(value, (list, tuple, dict)) else type(value).__name__

    return repr([*((key, text(x)) for key, x in _attributes(module)), *map(text, arguments)])


def _why_tied_to_rank(module: nn.Module) -> str | None:
    """What one rank's copy of the module has that another's does not stand for."""
    if any(torch.is_tensor(value) for _, value in _attributes(module)):
        return "it has tensors that are neither parameters nor buffers"
    if module.training and next(module.buffers(), None) is not None:
        return "it has buffers, which are each rank's own"
    inner = [part for part in module.modules() if part is not module]
    hooks = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    if any(getattr(part, kind) for part in inner for kind in hooks):
        return "modules in it have hooks, which are to see this rank's tokens"
    return None


class _Wrapper:
    """Stands for a module's `forward`. In a copy of the model, it only calls that."""

    def __init__(self, module: nn.Module, name: str) -> None:
        self._module = weakref.ref(module)
        self._name = name
        self._own: _Forward | None = vars(module).get("forward")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_module": self._module()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _module=weakref.ref(state["_module"]))

    @property
    def module(self) -> nn.Module:
        module = self._module()
        assert module is not None
        return module

    @property
    def __wrapped__(self) -> _Forward:
        return self._own or type(self.module).forward.__get__(self.module)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not _model.is_prepared(self.module):
            return self.__wrapped__(*args, **kwargs)
        return self.run(_model.find(self.module).runtime, args, kwargs)

    def run(self, runtime: _engine.Runtime, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def stay(self, why: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        warnings.warn(
            f"the weights of '{self._name}' travel in place of its tokens, as {why}", stacklevel=2
        )
        return self.__wrapped__(*args, **kwargs)


class _Stacked(_Wrapper):
    """For a module that is called with tokens, their experts' numbers and the weights of those."""

    def __init__(
        self, module: nn.Module, name: str, count: int, stacks: list[torch.Tensor]
    ) -> None:
        super().__init__(module, name)
        self._count = count
        names = {id(each): key for key, each in module.named_parameters()}
        self._stacks = [names[id(each)] for each in stacks]

    def run(self, runtime: _engine.Runtime, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        leaves, structure = tree_flatten((args, kwargs))
        places = [i for i, each in enumerate(leaves) if torch.is_tensor(each)]
        # The tokens come first, and either of the other two next.
        places[1:] = sorted(places[1:], key=lambda i: leaves[i].is_floating_point())
        if [leaves[i].is_floating_point() for i in places] != [True, False, True]:
            form = "it is not called with tokens, their experts' numbers and weights for those"
            return self.stay(form, args, kwargs)
        if not set(self._stacks) <= dict(self.module.named_parameters()).keys():
            return self.stay("they are parametrized, as by LoRA", args, kwargs)
        if why := _why_tied_to_rank(self.module) or self._why_not_narrowed():
            return self.stay(why, args, kwargs)

        def run_some(first: int, end: int, slices: list[torch.Tensor], *routed: Any) -> Any:
            given = dict(zip(places, routed, strict=True))
            own = tree_unflatten([given.get(i, each) for i, each in enumerate(leaves)], structure)
            top_k = leaves[places[1]].shape[-1]
            with self._narrowed(first, end, slices, top_k) if slices else contextlib.nullcontext():
                return self.__wrapped__(*own[0], **own[1])

        tokens, experts, weights = (leaves[i] for i in places)
        state = _state_of(self.module, *(x for x in leaves if not torch.is_tensor(x)))
        return runtime.run_stacked(self._name, tokens, experts, weights, run_some, state)

    def _why_not_narrowed(self) -> str | None:
        """A home numbers its experts from 0, and only the stacked parameters follow that."""
        others = [x for key, x in self.module.named_parameters() if key not in self._stacks]
        tables = [x for _, x in _attributes(self.module) if isinstance(x, (list, tuple, dict))]
        counted: list[Any] = [*tables, *(part._modules for part in self.module.modules())]
        counted += [each for each in self.module.buffers() if each.dim()]
        if others or any(len(each) == self._count for each in counted):
            return "it has more than stacked parameters, such as a layer or a value for each expert"
        return None

    @contextlib.contextmanager
    def _narrowed(
        self, first: int, end: int, slices: list[torch.Tensor], top_k: int
    ) -> Iterator[None]:
        """Makes the module one of those experts alone, of which each token has one."""
        sizes = {}
        for key, value in vars(self.module).items():
            if type(value) is int and value == top_k and ("top" in key or "per_tok" in key):
                sizes[key] = 1
            elif (
                type(value) is int and value == self._count and "expert" in key and "dim" not in key
            ):
                sizes[key] = end - first
        with contextlib.ExitStack() as undo:
            undo.enter_context(replaced(self.module, **sizes))
            for key, value in zip(self._stacks, slices, strict=True):
                path, _, last = key.rpartition(".")
                table: dict[str, Any] = self.module.get_submodule(path)._parameters
                undo.callback(table.__setitem__, last, table[last])
                table[last] = value
            yield


class _Running(threading.local):
    """By name of a list of experts: the pass of the module that is calling them."""

    def __init__(self) -> None:
        self.passes: dict[tuple[int, str], _engine.ListedPass] = {}


_running = _Running()


class _Listed(_Wrapper):
    """For one of a list of experts."""

    def __init__(self, module: nn.Module, name: str, index: int) -> None:
        super().__init__(module, name)
        self._index = index

    def run(self, runtime: _engine.Runtime, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        running = _running.passes.get((id(runtime), self._name))
        if running is None:
            return self.__wrapped__(*args, **kwargs)
        if kwargs or len(args) != 1 or not torch.is_tensor(args[0]):
            return self.stay("an expert is not called with one tensor", args, kwargs)
        if why := _why_tied_to_rank(self.module):
            return self.stay(f"an expert cannot be run elsewhere: {why}", args, kwargs)
        return running.call(self._index, args[0], _state_of(self.module))

    def serve(self, tokens: torch.Tensor, state: str) -> Any:
        """None if the caller is to run its own copy."""
        if _why_tied_to_rank(self.module) or _state_of(self.module) != state:
            return None
        before = [(part, dict(vars(part))) for part in self.module.modules()]
        result = self.__wrapped__(tokens)
        if _state_of(self.module) == state:
            return result
        for part, attributes in before:
            vars(part).clear()
            vars(part).update(attributes)
        return None


def _map_floats(result: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Also changes, in place, the fields of dataclasses that torch cannot flatten."""

    def of_leaf(leaf: Any) -> Any:
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            for field in dataclasses.fields(leaf):
                object.__setattr__(leaf, field.name, _map_floats(getattr(leaf, field.name), change))
        return change(leaf) if torch.is_tensor(leaf) and leaf.is_floating_point() else leaf

    return tree_map(of_leaf, result)


class _Caller(_Wrapper):
    """For the module whose `forward` calls a list's experts."""

    def __init__(self, module: nn.Module, name: str, experts: list[_Listed]) -> None:
        super().__init__(module, name)
        self._experts = experts

    def run(self, runtime: _engine.Runtime, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        key = id(runtime), self._name
        running = _running.passes[key] = runtime.listed_pass(
            self._name, self._run_expert, self._serve
        )
        try:
            result = self.__wrapped__(*args, **kwargs)
        finally:
            del _running.passes[key]
        own: list[torch.Tensor] = []
        _map_floats(result, lambda each: own.append(each) or each)  # type: ignore[func-returns-value]
        tied = iter(running.finish(own))
        return _map_floats(result, lambda _: next(tied))

    def _run_expert(self, index: int, tokens: torch.Tensor) -> torch.Tensor:
        result = self._experts[index].__wrapped__(tokens)
        if not torch.is_tensor(result):
            raise _engine.Error(
                f"expert {index} of '{self._name}' gave a {type(result).__name__}; under experts= "
                "each must give one tensor"
            )
        return result

    def _serve(self, index: int, tokens: torch.Tensor, state: str) -> torch.Tensor | None:
        """Of any other result, the caller's own copy raises."""
        result = self._experts[index].serve(tokens, state)
        return result if torch.is_tensor(result) else None


def _unwrap(module: nn.Module) -> None:
    while isinstance(wrapper := vars(module).get("forward"), _Wrapper):
        del module.forward
        if wrapper._own is not None:
            vars(module)["forward"] = wrapper._own


def _caller_of(model: nn.Module, name: str) -> nn.Module:
    """The list's own module if that has a `forward`, or else the nearest above it that has."""
    module = model.get_submodule(name)
    while name and inspect.getattr_static(type(module), "forward") is nn.Module.forward:
        name = name.rpartition(".")[0]
        module = model.get_submodule(name)
    return module


def attach(model: nn.Module, runtime: _engine.Runtime, undo: contextlib.ExitStack) -> None:
    """Whenever the model has been sharded."""

    def wrap(wrapper: _Wrapper) -> None:
        vars(wrapper.module)["forward"] = wrapper
        undo.callback(_unwrap, wrapper.module)

    found = runtime.expert_modules()
    for module in model.modules() if found else ():
        _unwrap(module)
    for each, parameters in found:
        if not each.children:
            wrap(_Stacked(model.get_submodule(each.name), each.name, each.count, parameters))
            continue
        children = map(model.get_submodule, each.children)
        experts = [_Listed(child, each.name, index) for index, child in enumerate(children)]
        for wrapper in (*experts, _Caller(_caller_of(model, each.name), each.name, experts)):
            wrap(wrapper)
