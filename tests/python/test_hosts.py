"""On hosts with a real link between them: plain PyTorch's weights, for the fewest bytes."""

import socket

import pytest
import torch
import torch.distributed as dist
from hosts import sent_bytes
from reference import Scenario, Turn, adamw, rank, size
from staged import Staged
from test_divergence import SCENARIOS, routed
from torch import nn

import aliquot

PATHS = {
    "same": Scenario(optimizer=adamw, clip=0.1, steps=3),
    "by_rank": routed(lambda turn: "abcdefgh"[turn.rank :: 1 + turn.rank % 2], steps=3),
    **{name: SCENARIOS[name] for name in ("other_experts", "uneven_passes")},
}


@pytest.mark.hosts((2, 2), (1, 2))
@pytest.mark.parametrize("paths", PATHS)
def test_weights_are_plain_pytorchs(paths, stage):
    model, _ = PATHS[paths].check(stage=stage)
    assert aliquot.stats(model).hosts == 2


@pytest.mark.hosts((2, 2), (1, 2))
@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble"])
def test_a_pipeline_across_hosts(schedule):
    Staged().check(pipeline=size(), schedule=schedule)


@pytest.mark.hosts((2, 2))
@pytest.mark.parametrize(
    "options",
    [
        {"pipeline": 2, "stage": 1},
        {"pipeline": 2, "stage": 3},
        {"tensor": 2, "stage": 3},
        {"tensor": 4},
        {"pipeline": 2, "tensor": 2},
    ],
    ids=str,
)
def test_two_axes_across_hosts(options):
    plan = {"*.up": "column", "*.down": "row"} if "tensor" in options else {}
    Staged().check(tensor_plan=plan, **options)


LAYERS, WIDTH = 24, 512


def traffic(passes=1, precision="fp32", **options):
    """Bytes on the link in a step, in units of the weights' size. `stats` must say the same."""
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    for layer in model:
        layer.weight = nn.Parameter(torch.eye(WIDTH))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    layer_bytes = WIDTH**2 * (4 if precision == "fp32" else 2)
    aliquot.prepare(model, optimizer, precision=precision, unit_bytes=layer_bytes, **options)
    names = [None] * size()
    dist.all_gather_object(names, socket.gethostname())
    readings = []
    for step in range(3):
        for index in range(passes):
            # An input that wants a gradient makes backward need the first layer too.
            rows = Turn(rank(), step, index).numbers(2, WIDTH).requires_grad_()
            model(rows).float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.barrier()
        on_link = sent_bytes() / names.count(names[rank()])
        readings.append(torch.tensor([on_link, aliquot.stats(model).bytes_between_hosts]).double())
        dist.barrier()
    # The first step learns what to prefetch.
    sent = (readings[2] - readings[0]) / (2 * LAYERS * layer_bytes)
    dist.all_reduce(sent)
    counted, reported = sent.tolist()
    assert counted == pytest.approx(reported, rel=0.03)
    return counted


@pytest.mark.hosts((2, 2), (1, 2))
def test_weights_and_gradients_cross_once_and_stage_3_gathers_twice():
    plain, *sharded, third = (traffic(stage=stage) for stage in range(4))
    assert [plain, *sharded] == pytest.approx([2, 2, 2], rel=0.03)
    assert sharded[1] == pytest.approx(plain, rel=0.01)
    # A few units are still there when backward begins.
    assert 3 - 4 / LAYERS <= third <= 1.5 * plain


@pytest.mark.hosts((1, 2, 1))
@pytest.mark.parametrize("options", [{"stage": 2}, {"stage": 3, "host_copy": True}], ids=str)
def test_each_further_host_adds_as_much(options):
    assert traffic(**options) == pytest.approx(4, rel=0.03)


@pytest.mark.hosts((2, 2))
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"stage": 2, "precision": "bf16"}, 2),
        ({"stage": 0, "passes": 3}, 2),
        ({"stage": 1, "passes": 3}, 2),
        ({"stage": 2, "passes": 3}, 4),
        ({"stage": 3, "host_copy": True}, 2),
        ({"stage": 2, "shard_within": "host", "passes": 2}, 2),
        ({"stage": 3, "shard_within": "host", "passes": 2}, 2),
    ],
    ids=str,
)
def test_bytes_on_the_link(options, expected):
    assert traffic(**options) == pytest.approx(expected, rel=0.03)


@pytest.mark.hosts((1, 2))
@pytest.mark.parametrize(
    ("precision", "compress", "expected"),
    [
        ("fp32", "both", 2 / 4),
        ("bf16", "both", 2 / 2),
        ("fp32", "weights", 1 + 1 / 4),
        ("fp32", "gradients", 1 + 1 / 4),
    ],
)
def test_compressed_bytes_on_the_link(precision, compress, expected):
    sent = traffic(stage=3, host_copy=True, precision=precision, compress=compress)
    assert expected < sent < 1.08 * expected  # The scales travel too.
