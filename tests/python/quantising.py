"""Small models with quantised bases, made with the libraries themselves."""

import functools

import pytest
import torch
from reference import Scenario
from torch import nn
from torch.utils._pytree import tree_map


class Packed(torch.Tensor):
    """Codes and a scale, as plain attributes. Either may be a tensor, or another of these."""

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, device=codes.device)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.detach.default:
            return Packed(args[0].codes, args[0].scale)
        return func(*tree_map(unpacked, args), **(kwargs or {}))


def unpacked(value):
    return value.codes * unpacked(value.scale) if isinstance(value, Packed) else value


def pack(model):
    """The scales are in their turn codes, with a Python number for their scale."""
    for layer in (model.first, model.second):
        scales = layer.weight.detach().abs().amax(1, keepdim=True) / 127
        unit = float(scales.max()) / 100
        scales = Packed((scales / unit).ceil().to(torch.uint8), unit)
        codes = (layer.weight.detach() / unpacked(scales)).round().to(torch.int8)
        layer.weight = nn.Parameter(Packed(codes, scales), requires_grad=False)


def use_torchao(model):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    config = Int8WeightOnlyConfig(set_inductor_config=False)
    quantize_(model, config, lambda _, name: name in ("first", "second"))


def four_bits(*sizes, **settings):
    import bitsandbytes

    return bitsandbytes.nn.Linear4bit(*sizes, quant_type="nf4", **settings)


def eight_bits(*sizes):
    import bitsandbytes

    return bitsandbytes.nn.Linear8bitLt(*sizes, has_fp16_weights=False)


def move(model):
    model.to("cpu")


# How to make a layer, and then how to quantise the model.
KINDS = {
    "wrapper": (nn.Linear, pack),
    "torchao": (nn.Linear, use_torchao),
    "nf4": (functools.partial(four_bits, compress_statistics=False), move),
    "nested": (functools.partial(four_bits, quant_storage=torch.bfloat16), move),
    "int8": (eight_bits, move),
}


def some_pairs(ways):
    """Each kind with every other way; `--exhaustive` runs the rest."""
    pairs = [
        pytest.param(kind, way, marks=[pytest.mark.slow] * ((row + column) % 2))
        for row, kind in enumerate(KINDS)
        for column, way in enumerate(ways)
    ]
    return pytest.mark.parametrize(("kind", "way"), pairs)


class Network(nn.Module):
    def __init__(self, layer=nn.Linear, width=128):
        super().__init__()
        self.stem = nn.Linear(9, width)
        self.first = layer(width, 2 * width).requires_grad_(False)
        self.norm = nn.LayerNorm(2 * width)
        self.second = layer(2 * width, width).requires_grad_(False)
        self.head = nn.Linear(width, 2)

    def forward(self, x):
        return self.head(self.second(self.norm(self.first(self.stem(x)).tanh())).tanh())


def network(kind, weights=None, width=128):
    layer, quantise = KINDS[kind]
    model = Network(layer, width)
    if weights is not None:
        model.load_state_dict(weights)
    quantise(model)
    return model


def scenario(kind, **settings):
    defaults = {"steps": 2, "options": {"unit_bytes": 20_000}}
    return Scenario(functools.partial(network, kind), **defaults | settings)


def contents(value):
    """All that decides a state_dict's values, as plain tensors by name."""
    if isinstance(value, dict):
        inner = ((name, contents(each)) for name, each in value.items())
        return {f"{name}/{key}": x for name, each in inner for key, x in each.items()}
    if isinstance(value, Packed):
        return contents({"codes": value.codes, "scale": value.scale})
    if hasattr(value, "__tensor_flatten__"):
        return contents({name: getattr(value, name) for name in value.__tensor_flatten__()[0]})
    value = torch.as_tensor(value).detach()
    are_codes = value.dtype == torch.bfloat16 and value.shape[1:] == (1,)
    return {"": value.view(torch.int16) if are_codes else value}
