"""`torch.compile`, with its default back end, at every stage."""

import tempfile

import nanogpt
import pytest
import torch
import torch.distributed as dist
from reference import Scenario, Turn, assert_same_weights, rank
from torch import nn
from torch.nn.attention.flex_attention import flex_attention

import aliquot
from aliquot._core import _regions
from aliquot._core._attributes import replaced

WIDTH = 32
UNIT = WIDTH * WIDTH * 4
PLACES = {
    "stage 0": {"stage": 0},
    "stage 2": {"stage": 2},
    "shared": {},
    "fetched": {"transport": "c10d"},
    "offloaded": {"offload": "disk", "offload_dir": tempfile.gettempdir()},
}


def blocks(count=2):
    layers = ((nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WIDTH, False), nn.Tanh()) for _ in range(count))
    return nn.Sequential(*(nn.Sequential(*each) for each in layers))


def loss(model, turn):
    return (model(turn.numbers(6, WIDTH)) - 1).square().mean()


def compile_blocks(model):
    for block in model:
        block.compile()
    return model


@pytest.mark.ranks(2)
@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("when", ["before", "after"])
def test_compiled_blocks(when, place):
    scenario = Scenario(blocks, loss, clip=0.5)
    model, optimizer = scenario.fresh()
    if when == "before":
        loss(compile_blocks(model), Turn(0, 0))
    aliquot.prepare(model, optimizer, unit_bytes=4096, **PLACES[place])
    scenario.run(compile_blocks(model), optimizer, [rank()], scenario.clip)
    assert_same_weights(model, scenario.plain()[0])


def with_a_branch(model, turn):
    x = turn.numbers(6, WIDTH)
    return torch.cond(x.sum() > 0, lambda x: model(x), lambda x: -model[0](x), (x,)).sum()


def with_flex_attention(model, turn):
    with torch.no_grad():  # It has no backward on a CPU.
        x, bias = turn.numbers(1, 2, 6, WIDTH), model[0][0].weight
        x = flex_attention(x, x, x, lambda score, _b, _h, _q, key: score * bias[key])
    return model(x).square().mean()


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("loss", [with_a_branch, with_flex_attention])
@pytest.mark.parametrize("options", [{"transport": "c10d"}, {"tile_bytes": "64KiB"}], ids=str)
def test_higher_order_operators_find_the_weights_that_their_functions_capture(loss, options):
    Scenario(blocks, loss, steps=2).check(**options)


def train_whole(backend):
    def build():
        model = blocks(8)
        for block in model:
            block[1].requires_grad_(False)
        return model

    scenario = Scenario(build, loss, tolerance=2e-5)
    model, optimizer = scenario.prepared(transport="c10d", unit_bytes=UNIT)
    torch.compiler.reset()
    with replaced(_regions, _LEAST_GRAPH_BYTES=UNIT):
        scenario.run(torch.compile(model, backend=backend), optimizer, [rank()], None)
    assert_same_weights(model, scenario.plain()[0], scenario.tolerance)
    return model


@pytest.mark.ranks(2)
def test_a_whole_models_graph_is_divided_by_its_weights_frozen_or_not():
    graphs = []
    train_whole(lambda graph, _inputs: graphs.append(graph) or graph.forward)
    assert len(graphs) >= 8


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_its_parts_gather_their_own_weights():
    assert aliquot.stats(train_whole("inductor")).peak_gathered_bytes < 6 * UNIT


@pytest.mark.ranks(2)
@pytest.mark.parametrize("place", ["stage 2", "shared", "fetched"])
def test_a_compiled_function_that_writes_weights(place):
    @torch.compile
    def decay(weight):
        weight.mul_(0.9).add_(0.01)

    scenario = Scenario(after_step=lambda model, *_: decay(model[0].weight.detach()))
    scenario.check(**PLACES[place])


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("stage", "compiles"), [(0, False), (1, False), (2, False), (3, True)])
def test_a_nanogpt_script_needs_only_prepare(stage, compiles):
    def prepare(model, optimizer):
        return aliquot.prepare(model, optimizer, stage=stage, transport="c10d", unit_bytes=2048)

    with tempfile.TemporaryDirectory() as folder:
        dist.broadcast_object_list(shared := [folder])
        for resumes in (False, True):
            expected = nanogpt.train(f"{shared[0]}/ddp", lambda *both: both, False, resumes)
            got = nanogpt.train(f"{shared[0]}/ours", prepare, compiles, resumes)
            torch.testing.assert_close(got[0], expected[0], atol=1e-4, rtol=1e-4)
            weights = {k.removeprefix("_orig_mod."): v for k, v in got[1].items()}
            torch.testing.assert_close(weights, expected[1], atol=2e-5, rtol=0)
