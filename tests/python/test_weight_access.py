"""Code that reads a weight's memory works on one that is sharded or offloaded."""

import copy
import io
import pickle
import tempfile

import pytest
import torch
from reference import Scenario, assert_same_weights, rank
from test_raw_kernels import by_pointer, floats_at
from torch import nn
from workloads import MIB

import aliquot

PLACES = {
    "shared": {},
    "fetched": {"transport": "c10d"},
    "offloaded": {"stage": 1, "offload": "disk", "offload_dir": tempfile.gettempdir()},
}


def read(weight):
    return torch.tensor(by_pointer(weight)).view(weight.shape)


def read_in_cpp(weight):
    """As an extension does: it calls no method of the tensor."""
    pointer = torch._C.TensorBase.data_ptr(weight)
    return torch.tensor(floats_at(pointer, weight.numel())).view(weight.shape)


class RawLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ read_in_cpp(weight).t()

    @staticmethod
    def backward(ctx, slope):
        x, weight = ctx.saved_tensors
        return slope @ read_in_cpp(weight), slope.t() @ x


raw_linear = RawLinear.apply


class ByModule(torch.autograd.Function):
    """Is not given the weight that it reads."""

    @staticmethod
    def forward(ctx, x, layer):
        ctx.layer = layer
        return x * read(layer.weight)

    @staticmethod
    def backward(ctx, slope):
        return slope * read(ctx.layer.weight), None


def raw_loss(model, turn):
    x = ByModule.apply(raw_linear(turn.numbers(6, 9), model[0].weight).tanh(), model[2])
    x = torch.utils.checkpoint.checkpoint(raw_linear, x, model[3].weight, use_reentrant=False)
    return model[5](x + read(model[3].bias)).square().mean()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("activations", ["keep", "recompute"])
def test_functions_that_read_weights(place, activations):
    Scenario(loss=raw_loss).check(activations=activations, **PLACES[place])


@pytest.mark.ranks(2)
def test_a_function_holds_its_weights_only_while_it_runs():
    def loss(model, turn):
        x = turn.numbers(6, 64)
        for layer in model:
            x = raw_linear(x, layer.weight).tanh()
        return x.square().sum()

    layers = lambda: nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(16)))  # noqa: E731
    model, _ = Scenario(layers, loss).check(transport="c10d", unit_bytes=64 * 64 * 4)
    assert aliquot.stats(model).peak_gathered_bytes <= 4 * 64 * 64 * 4


class Scaled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ read(weight)

    @staticmethod
    def backward(ctx, slope):
        x, weight = ctx.saved_tensors
        return slope @ read(weight).t(), x.t() @ slope


@pytest.mark.ranks(2)
@pytest.mark.parametrize("options", [{"memory": 200 * MIB}, {"tile_bytes": 4096}], ids=str)
def test_under_a_budget_and_where_weights_are_read_in_tiles(options, tmp_path):
    scenario = Scenario(
        lambda: nn.Linear(200, 200),
        lambda model, turn: Scaled.apply(turn.numbers(3, 200), model.weight).square().mean(),
    )
    model, _ = scenario.check(offload="disk", offload_dir=tmp_path, **options)
    torch.testing.assert_close(saved_and_loaded(model.state_dict()), aliquot.full_state_dict(model))


@pytest.mark.ranks(2)
def test_a_function_that_writes_a_weight_is_refused():
    class Doubling(torch.autograd.Function):
        @staticmethod
        def forward(_ctx, weight):
            by_pointer(weight)[:] *= 2
            return weight.sum()

    model, _ = Scenario().prepared(transport="c10d")
    with pytest.raises(RuntimeError, match=r"Doubling wrote to parameter '0\.bias'.*gathered"):
        Doubling.apply(model[0].bias)


@pytest.mark.ranks(2, TRITON_INTERPRET="1")
def test_a_triton_kernel_outside_a_function():
    import triton
    import triton.language as tl

    globals()["tl"] = tl

    @triton.jit
    def double(source, target):
        places = tl.arange(0, 16)
        tl.store(target + places, 2 * tl.load(source + places))

    plain, _ = Scenario().fresh()
    model, _ = Scenario().prepared(transport="c10d")
    double[(1,)](model[0].bias.detach(), result := torch.empty(16))
    torch.testing.assert_close(result, 2 * plain[0].bias[:16])


def saved_and_loaded(value, **options):
    file = io.BytesIO()
    torch.save(value, file, **options)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


COPIERS = {
    "save": lambda model: saved_and_loaded(model.state_dict()),
    "legacy": lambda m: saved_and_loaded(m.state_dict(), _use_new_zipfile_serialization=False),
    "module": lambda model: saved_and_loaded(model).state_dict(),
    "pickle": lambda model: pickle.loads(pickle.dumps(model.state_dict())),
    "deepcopy": lambda model: copy.deepcopy(model.state_dict()),
    "numpy": lambda m: {k: torch.tensor(v.numpy()) for k, v in m.state_dict().items()},
    "list": lambda m: {k: torch.tensor(v.tolist()) for k, v in m.state_dict().items()},
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("copier", COPIERS)
def test_one_rank_copies_the_weights_as_the_others_train_on(copier, place):
    seen = {}

    def look(model, _optimizer, step):
        if rank() == 0:
            assert "tensor([[" in str(model[0].weight)
            copies = {name: each.clone() for name, each in COPIERS[copier](model).items()}
            torch.testing.assert_close(copies, seen.setdefault(step, copies))

    Scenario(after_step=look, steps=2).check(**PLACES[place])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reader", ["save", "numpy"])
def test_reading_all_weights_takes_few_at_a_time(reader):
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(32)))
    aliquot.prepare(model, transport="c10d", unit_bytes=64 * 64 * 4)
    before = aliquot.stats(model).peak_bytes
    if reader == "save":
        saved_and_loaded(model.state_dict())
    for each in model.parameters() if reader == "numpy" else ():
        each.detach().numpy().mean()
    assert aliquot.stats(model).peak_bytes - before <= 6 * 64 * 64 * 4


@pytest.mark.ranks(2)
@pytest.mark.parametrize("place", PLACES)
def test_writes_through_an_array_or_a_pointer_take_effect(place):
    def write(model, *_):
        model[0].weight.detach().numpy()[2] *= 0.5
        by_pointer(model[3].bias)[:4] = 0

    Scenario(after_step=write).check(**PLACES[place])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("place", PLACES)
def test_save_pretrained_on_one_rank(place):
    import transformers

    config = transformers.GPT2Config(vocab_size=37, n_embd=8, n_layer=1, n_head=2, n_positions=9)
    torch.manual_seed(0)
    model = transformers.GPT2LMHeadModel(config)
    plain = copy.deepcopy(model)
    aliquot.prepare(model, **PLACES[place])
    with tempfile.TemporaryDirectory() as folder:
        if rank() == 0:
            model.save_pretrained(folder)
            plain = type(model).from_pretrained(folder)
            assert plain.lm_head.weight is plain.transformer.wte.weight
    assert_same_weights(model, plain, 0)
