"""A model as DeepSpeed's pipelines take it: a list of layers."""

import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from .._engine import OptionError
from .._training._empty import empty_weights


class LayerSpec:
    """A layer that is built later, with no memory for its parameters."""

    def __init__(self, typename: type[nn.Module], *module_args: Any, **module_kwargs: Any) -> None:
        self.typename, self.module_args, self.module_kwargs = typename, module_args, module_kwargs

    def build(self) -> nn.Module:
        return self.typename(*self.module_args, **self.module_kwargs)


class TiedLayerSpec(LayerSpec):
    """Layers with one `key` share `tied_weight_attr`. `forward_fn(module, x)` replaces the call."""

    def __init__(
        self,
        key: str,
        typename: type[nn.Module],
        *module_args: Any,
        forward_fn: Callable[[Any, Any], Any] | None = None,
        tied_weight_attr: str | Iterable[str] = ("weight",),
        **module_kwargs: Any,
    ) -> None:
        super().__init__(typename, *module_args, **module_kwargs)
        self.key, self.forward_fn = key, forward_fn
        self.tied_weight_attr = (
            [tied_weight_attr] if isinstance(tied_weight_attr, str) else list(tied_weight_attr)
        )


class PipelineModule(nn.Module):
    """Calls `layers` in turn: modules, functions or specs. Layer i is its submodule "i".

    Every rank has all the layers, and after `initialize` only its own stage's weights.
    """

    def __init__(
        self,
        layers: Iterable[Any],
        num_stages: int | None = None,
        topology: Any = None,
        loss_fn: Callable[[Any, Any], torch.Tensor] | None = None,
        seed_layers: bool = False,
        seed_fn: Callable[[int], Any] | None = None,
        base_seed: int = 1234,
        partition_method: str = "parameters",
        activation_checkpoint_interval: int = 0,
        activation_checkpoint_func: Any = None,
        checkpointable_layers: Any = None,
        dynamic_shape: bool = False,
    ) -> None:
        super().__init__()
        if topology is not None or num_stages is None or num_stages < 1:
            raise OptionError("a PipelineModule needs num_stages, of 1 or more, and no topology")
        self.num_stages = num_stages
        self.activation_checkpoint_interval = activation_checkpoint_interval
        self.tied_modules: dict[str, nn.Module] = {}
        self.forward_funcs: list[Callable[[Any], Any]] = []
        with empty_weights():
            for index, layer in enumerate(layers):
                if seed_layers:
                    (seed_fn or torch.manual_seed)(base_seed + index)
                self._add_layer(str(index), layer)
        self._cuts = self._choose_cuts(partition_method)
        self.loss_fn = loss_fn

    def _add_layer(self, name: str, layer: Any) -> None:
        call = None
        if isinstance(layer, TiedLayerSpec):
            layer, call = self._build_tied(layer), layer.forward_fn
        elif isinstance(layer, LayerSpec):
            layer = layer.build()
        if not callable(layer):
            raise OptionError(f"layer {name} is a {type(layer).__name__}, which cannot be called")
        if isinstance(layer, nn.Module):
            self.add_module(name, layer)
        self.forward_funcs.append(layer if call is None else functools.partial(call, layer))

    def _build_tied(self, spec: TiedLayerSpec) -> nn.Module:
        module = spec.build()
        first = self.tied_modules.setdefault(spec.key, module)
        if module is first:
            return module
        loose = [name for name, _ in module.named_parameters() if name not in spec.tied_weight_attr]
        if loose and type(module) is type(first):
            raise OptionError(
                f"the tied layer '{spec.key}' also has {', '.join(loose)}, which DeepSpeed ties "
                "only within a stage; add them to tied_weight_attr"
            )
        theirs = dict(first.named_parameters(remove_duplicate=False))
        own = dict(module.named_parameters(remove_duplicate=False))
        for name in spec.tied_weight_attr:
            if name not in theirs or name not in own or theirs[name].shape != own[name].shape:
                raise OptionError(f"the layers tied as '{spec.key}' need a '{name}' of one shape")
            holder, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(holder), attribute, theirs[name])
        return module

    def _choose_cuts(self, method: str) -> list[str]:
        """Each cut is at a layer with weights of its own. The choice changes no result."""
        sizes: Counter[str] = Counter()
        for name, parameter in self.named_parameters():
            sizes[name.partition(".")[0]] += parameter.numel()
        if len(sizes) < self.num_stages:
            raise OptionError(
                f"num_stages={self.num_stages}, but only {len(sizes)} layers have their own weights"
            )
        kind, _, pattern = method.lower().partition(":")
        if kind == "parameters":
            before = list(itertools.accumulate(sizes.values(), initial=0))
        elif kind == "uniform":
            before = [*map(int, sizes), len(self.forward_funcs)]
        elif kind == "type":
            kinds = (type(self.get_submodule(index)).__name__ for index in sizes)
            counted = (bool(re.search(pattern, each, re.IGNORECASE)) for each in kinds)
            before = list(itertools.accumulate(counted, initial=0))
        else:
            raise OptionError(
                f"partition_method={method!r}; it must be 'parameters', 'uniform' or 'type:NAME'"
            )
        starts = [0]
        for stage in range(1, self.num_stages):
            goal = before[-1] * stage / self.num_stages
            allowed = range(starts[-1] + 1, len(sizes) - (self.num_stages - stage) + 1)
            starts.append(min((abs(before[place] - goal), place) for place in allowed)[1])
        return [list(sizes)[place] for place in starts[1:]]

    def forward(self, forward_input: Any) -> Any:
        """The last layer's result. In a pipeline, only `train_batch` and `eval_batch` call it."""
        for layer in self.forward_funcs:
            forward_input = layer(forward_input)
        return forward_input
