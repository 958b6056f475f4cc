"""Frozen quantised weights are sharded, offloaded and saved."""

import pytest
import torch
import torch.distributed as dist
from devices import accelerator, on_accelerators
from quantising import KINDS, contents, network, scenario, some_pairs
from reference import Turn, assert_identical, rank, regression, sgd
from saved import merge
from torch import nn

import aliquot

INPUT = torch.randn(5, 9, generator=Turn(0, 9).generator())


def assert_same_state(model, expected, tolerance=5e-6):
    ours, theirs = contents(aliquot.full_state_dict(model)), contents(expected.state_dict())
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)


def outputs(model):
    """In training mode: the 8-bit layers otherwise round their inputs, which magnifies errors."""
    with torch.no_grad():
        return model(INPUT.to(model.stem.weight.device))


@pytest.mark.ranks(2)
@some_pairs(["stage 0", "shared", "c10d", "disk", "recompute", "budget"])
def test_training_is_plain_pytorchs(kind, way, tmp_path):
    options = {
        "stage 0": {"stage": 0},
        "c10d": {"transport": "c10d"},
        "disk": {"offload": "disk", "offload_dir": tmp_path},
        "recompute": {"activations": "recompute", "transport": "c10d"},
        "budget": {"memory": "1GiB", "example": (regression, Turn(0, 0))},
    }.get(way, {})
    expected, _ = scenario(kind).plain()
    model, _ = scenario(kind).sharded(**options)
    assert_same_state(model, expected)
    torch.testing.assert_close(outputs(model), outputs(expected))
    torch.testing.assert_close(outputs(model.eval()), outputs(expected.eval()), atol=0.02, rtol=0)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", KINDS)
def test_codes_and_scales_are_sharded(kind):
    layer = network(kind, width=256).first
    whole = sum(each.nbytes for each in contents(layer.state_dict()).values())
    aliquot.prepare(layer, transport="c10d")
    assert aliquot.stats(layer).memory["host"]["weights"] == pytest.approx(whole / 2, rel=0.02)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", KINDS)
def test_all_ranks_get_the_first_ones_weights(kind):
    torch.manual_seed(0)
    expected = network(kind)
    torch.manual_seed(rank())
    model, _ = aliquot.prepare(network(kind))
    assert torch.equal(outputs(model), outputs(expected))


def train_and_save(folder):
    for kind in KINDS:
        model, optimizer = scenario(kind).sharded()
        model.to("cpu")
        aliquot.save(folder / kind, model, optimizer)
        scenario(kind).run(model, optimizer, [0], None)
        state = contents(aliquot.full_state_dict(model))
        torch.save((state, outputs(model)), folder / f"{kind}-{rank()}.pt")


def resume_with_another_base(folder):
    for kind in KINDS:
        state, result = torch.load(folder / f"{kind}-0.pt")
        torch.manual_seed(1)
        model = network(kind)
        model, optimizer = aliquot.prepare(model, sgd(model), stage=2)
        outputs(model)
        aliquot.load(folder / kind, model, optimizer)
        saved = contents(aliquot.full_state_dict(model))
        scenario(kind).run(model, optimizer, [0], None)
        torch.testing.assert_close(contents(aliquot.full_state_dict(model)), state)
        torch.testing.assert_close(outputs(model), result)

        file = merge(folder / kind, folder / f"{kind}.safetensors")
        for weights in (folder / kind, file):
            with aliquot.empty_weights():
                model = network(kind)
            aliquot.prepare(model, weights=weights)
            assert_identical(contents(aliquot.full_state_dict(model)), saved)


def test_a_checkpoint_resumes_on_other_ranks_and_merges(on_ranks, tmp_path):
    on_ranks(2, train_and_save, folder=tmp_path)
    on_ranks(1, resume_with_another_base, folder=tmp_path)


@pytest.mark.ranks(2)
@some_pairs(["cuts", "example", "tensor"])
def test_a_split_model_is_plain_pytorchs(kind, way, tmp_path):
    def loss(model, x):
        return model(x).square().sum(), len(x)

    options = {
        "cuts": {"pipeline": 2, "cuts": ["second"]},
        "example": {"pipeline": 2, "example": (loss, INPUT)},
        "tensor": {"tensor": 2, "tensor_plan": {"stem": "column", "head": "row"}},
    }[way]
    batches = list(Turn(0, 0).numbers(4, 3, 9))
    expected, plain = scenario(kind).fresh()
    model, optimizer = scenario(kind).prepared(**options)
    for _ in range(2):
        aliquot.train_step(model, optimizer, loss, batches)
        plain.zero_grad()
        (loss(expected, torch.cat(batches))[0] / 12).backward()
        plain.step()
    aliquot.save(tmp_path, model, optimizer)
    aliquot.load(tmp_path, model, optimizer)
    assert_same_state(model, expected)


@pytest.mark.ranks(2)
def test_a_layer_may_compute_in_another_dtype_than_its_bias():
    def build():
        model = network("nested")
        model.first.compute_dtype, model.first.compute_type_is_set = torch.bfloat16, True
        return model

    run = scenario("nested", steps=1)
    run.build = build
    torch.testing.assert_close(
        outputs(run.sharded()[0]), outputs(run.plain()[0]), atol=0.02, rtol=0
    )


@pytest.mark.ranks(2)
def test_evaluating_does_not_repack_the_codes():
    """As bitsandbytes does on a CPU with AVX512-BF16."""
    expected, model = scenario("nested").fresh()[0], scenario("nested").fresh()[0]
    model.first.support_avx512bf16_for_cpu = True
    expected.first.support_avx512bf16_for_cpu = expected.second.support_avx512bf16_for_cpu = False
    aliquot.prepare(model)
    assert torch.equal(outputs(model.eval()), outputs(expected.eval()))
    assert_same_state(model, expected)


@on_accelerators(2)
@pytest.mark.parametrize("kind", ["wrapper", "int8"])
def test_the_parts_go_to_the_device(kind, simulator):
    torch.manual_seed(0)
    expected = network(kind)
    torch.manual_seed(0)
    model = network(kind)
    with accelerator(simulator) as device:
        aliquot.prepare(model, device="auto", offload="host")
        assert {each.device for each in model.parameters()} == {device}
        torch.testing.assert_close(outputs(model).cpu(), outputs(expected), atol=0.02, rtol=0)
        assert_same_state(model, expected)


@pytest.mark.ranks(2)
def test_a_wrapper_that_is_trained_or_distributed_is_refused():
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    model = network("wrapper")
    model.first.weight.requires_grad_(True)
    with pytest.raises(aliquot.OptionError, match=r"'first\.weight' is a Packed.*frozen"):
        aliquot.prepare(model)

    model, optimizer = scenario("wrapper").prepared()
    model.first.weight.requires_grad_(True)
    with pytest.raises(aliquot.Error, match=r"'first\.weight' cannot be trained"):
        scenario("wrapper").run(model, optimizer, [0], None)

    layer, mesh = nn.Linear(4, 4), init_device_mesh("cpu", (dist.get_world_size(),))
    layer.weight = nn.Parameter(distribute_tensor(layer.weight.data, mesh, [Shard(0)]), False)
    with pytest.raises(aliquot.OptionError, match="'weight' is sparse, quantized, distributed"):
        aliquot.prepare(layer)


@pytest.mark.ranks(1)
def test_a_checkpoint_that_is_quantised_otherwise_is_refused(tmp_path):
    def prepared(bits):
        model = network("wrapper")
        model.first.weight.bits = bits
        return aliquot.prepare(model)[0]

    aliquot.save(tmp_path, prepared(7))
    model = prepared(8)
    before = outputs(model)
    with pytest.raises(aliquot.Error, match="bits=7, where this model has 8"):
        aliquot.load(tmp_path, model)
    assert torch.equal(outputs(model), before)
