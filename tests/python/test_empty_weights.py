"""A model built without memory gets the weights that building it plainly gives."""

import copy

import numpy as np
import pytest
import torch
from reference import Scenario, assert_identical, assert_same_on_all_ranks, mlp, rank, size
from saved import Varied, peak_growth
from test_libraries import FAMILIES, transformer
from torch import nn
from torch.nn.utils import parametrizations

import aliquot

MIB = 2**20


def empty(build):
    with aliquot.empty_weights():
        return build()


def assert_as_plain(build, after=lambda model: model, **options):
    torch.manual_seed(0)
    plain = after(build())
    next_number = torch.rand(1)
    torch.manual_seed(0)
    model = after(empty(build))
    aliquot.prepare(model, **options)
    assert torch.equal(torch.rand(1), next_number)
    expected = {
        name: value.float() if value.dtype == torch.bfloat16 else value
        for name, value in plain.state_dict().items()
    }
    assert_identical(aliquot.full_state_dict(model), expected)
    assert_identical(dict(model.named_buffers()), dict(plain.named_buffers()))
    assert len(list(model.parameters())) == len(list(plain.parameters()))


def parent_fills_a_child():
    model = mlp()
    nn.init.constant_(model[0].weight, 0.25)
    model.register_buffer("table", torch.arange(5.0).cos(), persistent=False)
    model[3].bias.data.mul_(3).add_(model[3].weight.data[:, 0])
    return model


def every_initialiser():
    model = nn.ParameterList(torch.empty(6, 6) for _ in range(9))
    names = "orthogonal eye trunc_normal xavier_normal kaiming_uniform zeros ones"
    for parameter, name in zip(model, names.split(), strict=False):
        getattr(nn.init, f"{name}_")(parameter)
    nn.init.sparse_(model[7], 0.5)
    with torch.no_grad():
        model[8].zero_()
        for row in range(1, 6):
            model[8][row] = model[8][row - 1] * 2 + torch.rand(6)
        model[8][model[8] > 3] = -1
        model[8][torch.tensor([0, 2])] += 1
    return model


def computed_parameters():
    base = torch.randn(300, 100)
    through_numpy = torch.empty(200, 200)
    through_numpy.numpy()[:] = np.arange(200)
    rates = torch.linspace(0, 1, 4).tolist()
    model = nn.ParameterList(
        [
            base * 0.02,
            base.t() @ base,
            *base.clone().chunk(3),
            through_numpy,
            torch.tensor(rates),
            torch.from_numpy(np.ones(50_000, "float32")) * 2,
            torch.Tensor(3, 3).uniform_(),
            torch.rand(7, generator=torch.Generator().manual_seed(5)),
            torch.arange(1, 9).log(),
        ]
    )
    model[0].data = torch.randn(2, 2) + model[1].mean().item()
    model[1].data.normal_(generator=torch.Generator().manual_seed(6))
    base.zero_()
    return model


def reads_its_weights():
    model = nn.Sequential(
        parametrizations.weight_norm(nn.Conv1d(2, 3, 2)),
        parametrizations.spectral_norm(nn.Conv1d(3, 3, 1)),
        nn.Flatten(),
    )
    model.append(nn.Linear(model(torch.zeros(1, 2, 9)).shape[1], 2))
    model.register_buffer("start", model[3].weight.detach().clone())
    assert model.start.numpy().any()
    model.append(parametrizations.orthogonal(nn.Linear(4, 6)))
    return model


def reseeds():
    first = nn.Linear(5, 5)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        second = nn.Linear(7, 7)
    second.weight.data.uniform_(generator=torch.Generator().manual_seed(0))
    second.bias.data.set_(torch.ones(7))
    assert torch.initial_seed() == 0
    torch.set_default_dtype(torch.float64)
    wide = nn.Linear(5, 5)
    wide.register_parameter("drawn", nn.Parameter(torch.randn(20)))
    torch.set_default_dtype(torch.float32)
    return nn.Sequential(first, second, wide, nn.Linear(5, 5))


def stock_layers():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.ModuleList(
        [nn.TransformerEncoder(layer, 3), nn.LSTM(3, 4, 2), nn.Embedding(9, 4, padding_idx=2)]
    )


def unet():
    import monai

    return monai.networks.nets.UNet(3, 1, 2, (4, 8, 8), (2, 2), num_res_units=1, norm="batch")


BUILDS = [
    Varied,
    parent_fills_a_child,
    every_initialiser,
    computed_parameters,
    reads_its_weights,
    reseeds,
    stock_layers,
]


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("build", BUILDS)
@pytest.mark.parametrize("stage", [1, 3])
def test_the_weights_are_those_of_a_plain_build(build, stage):
    assert_as_plain(build, stage=stage, unit_bytes=400)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", FAMILIES)
def test_transformers_models(name):
    assert_as_plain(lambda: transformer(name))


@pytest.mark.ranks(2)
def test_a_model_may_be_cast_copied_and_edited_before_prepare():
    def change(model):
        model = copy.deepcopy(model).to(memory_format=torch.channels_last_3d)
        for parameter in model.parameters():
            parameter.data = parameter.data.bfloat16()
            parameter.data.mul_(2)
        return model

    assert_as_plain(unet, change)


@pytest.mark.ranks(2)
def test_two_models_in_turn_and_ranks_with_other_seeds():
    torch.manual_seed(0)
    plain = [mlp(), mlp()]
    torch.manual_seed(rank())
    models = [empty(mlp), empty(mlp)]
    for model, expected in reversed(list(zip(models, plain, strict=True))):
        aliquot.prepare(model)
        assert_identical(aliquot.full_state_dict(model), expected.state_dict())


@pytest.mark.ranks(2)
def test_numbers_drawn_before_prepare_are_not_the_weights_again():
    torch.manual_seed(0)
    model = empty(lambda: nn.Embedding(100, 4))
    drawn = torch.randn(100, 4)
    aliquot.prepare(model)
    assert not torch.isin(drawn, model.weight).any()
    assert_same_on_all_ranks(torch.rand(3))


@pytest.mark.ranks(2)
def test_tied_weights_train_as_one(stage, transport):
    def loss(model, turn):
        return model(turn.numbers(6, 9)).square().mean()

    expected, _ = Scenario(Varied, loss, clip=0.1).plain()
    model, _ = Scenario(lambda: empty(Varied), loss, clip=0.1).sharded(
        stage=stage, transport=transport
    )
    assert model.third.weight is model.first.weight
    torch.testing.assert_close(dict(model.named_parameters()), dict(expected.named_parameters()))


@pytest.mark.ranks(1)
def test_raw_reads_and_failed_initialisation_are_errors():
    model = empty(mlp)
    with pytest.raises(RuntimeError, match=r"made under aliquot\.empty_weights"):
        torch._C.TensorBase.data_ptr(model[0].weight)  # As a C++ extension would.
    model[0].bias.data.uniform_(1, 0)
    with pytest.raises(aliquot.Error, match="aten::uniform_, put off by"):
        aliquot.prepare(model)
    with pytest.raises(ZeroDivisionError):
        empty(lambda: 1 / 0)
    assert mlp()[0].weight.tolist()


@pytest.mark.ranks(2)
def test_a_copy_that_is_never_prepared_serves_as_an_average():
    model = empty(lambda: nn.Linear(1024, 1024))
    average = copy.deepcopy(model).requires_grad_(False)
    aliquot.prepare(model)
    with peak_growth() as growth, torch.no_grad():
        for _ in range(30):
            average.weight.lerp_(model.weight, 0.5)
    assert growth.bytes < 32 * MIB
    assert torch.equal(average.weight, model.weight)


def large():
    """256 MiB, made in each of the usual ways."""
    model = nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(16)))
    model.extend(copy.deepcopy(layer) for layer in list(model))
    model.append(nn.ParameterList(nn.Parameter(torch.randn(1024, 1024) / 9) for _ in range(16)))
    for _ in range(16):
        model.append(nn.Linear(1024, 1024))
        nn.init.trunc_normal_(model[-1].weight, std=0.02)
    return model


@pytest.mark.ranks(3)
def test_no_rank_ever_holds_the_whole_model():
    aliquot.prepare(empty(reads_its_weights))  # Pages the libraries in.
    with peak_growth() as building:
        model = empty(large).double().float()
    with peak_growth() as preparing:
        aliquot.prepare(model, transport="c10d")
    assert building.bytes < 48 * MIB
    assert preparing.bytes < 256 * MIB / size() + 64 * MIB


@pytest.mark.ranks(1)
def test_a_head_that_is_added_after_the_block_has_a_plain_programs_numbers():
    assert_as_plain(mlp, lambda model: model.append(nn.Linear(2, 3)))
