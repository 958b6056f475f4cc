"""The models, options and batches that a pipeline refuses."""

import pytest
import torch
from reference import Turn, assert_identical, assert_same_weights, rank
from staged import Staged, rows, squares, tower
from test_splitting import of_program

import aliquot


def reads_memory(m, x):
    h = m["a"](x)
    scale = h.detach().numpy().std()  # at fault
    return m["c"](m["b"](h / float(scale)))


def differentiates(m, x):
    out = m["b"](m["a"](x.requires_grad_()))
    return torch.autograd.grad(out.sum(), x, create_graph=True)[0]  # at fault


def communicates(m, x):
    h = m["a"](x)
    torch.distributed.all_reduce(h)  # at fault
    return m["b"](h)


def gathers(m, x):
    h = m["a"](x)
    whole = h.new_empty(2 * len(h), *h.shape[1:]) if rank() == 0 else None
    torch.distributed.gather_single(h.detach(), whole, dst=0)  # at fault
    return m["b"](h)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("reads_memory", "NumPy"),
        ("differentiates", "backward pass inside"),
        ("communicates", "allreduce"),
        pytest.param(
            "gathers",
            "gather_into_tensor",
            marks=pytest.mark.skipif(
                not hasattr(torch.distributed, "gather_single"), reason="this torch lacks it"
            ),
        ),
    ],
)
def test_a_model_that_cannot_be_split_is_refused_by_its_line(name, cause):
    scenario = of_program(globals()[name])
    model, optimizer = scenario.fresh()
    example = (scenario.loss, rows(Turn(0, 0)))
    with pytest.raises(
        aliquot.OptionError, match=rf"(?s){cause}.*test_stage_refusals.py:\d+: .*# at fault"
    ):
        aliquot.prepare(model, optimizer, pipeline=2, example=example)
    assert_identical(model.state_dict(), scenario.fresh()[0].state_dict())


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pipeline": 3}, "pipeline=3 does not divide 4 ranks; use 1, 2 or 4"),
        ({"pipeline": 2, "example": None}, "needs example"),
        ({"pipeline": 2, "cuts": ["2", "4"]}, "cuts makes 3 stages"),
        ({"pipeline": 2, "cuts": "0"}, "no weights"),
        ({"pipeline": 2, "cuts": "0", "example": None}, "no weights"),
        ({"pipeline": 4, "cuts": ["1", "4", "3"]}, "in the order"),
        ({"pipeline": 2, "cuts": "3.upp"}, 'the nearest is "3.up"'),
        ({"pipeline": 2, "replicas": [2, 1]}, "the sum of replicas, 3, does not divide 4 ranks"),
        ({"pipeline": 2, "replicas": [4]}, "for each of the 2 stages"),
        ({"pipeline": 2, "schedule": "zero_bubble"}, "zero-bubble"),
        ({"pipeline": 2, "vertical_sync": True}, 'only "pipedream"'),
        ({"pipeline": 2, "schedule": "pipedream", "max_grad_norm": 1}, "synchronous schedule"),
        ({"pipeline": 2, "schedule": "pipedream-2bw", "precision": "fp16"}, "or bf16"),
        ({"pipeline": 0}, "at least 1"),
    ],
)
def test_options_that_are_refused(options, message):
    with pytest.raises(aliquot.OptionError, match=message):
        Staged().prepared(**options)


@pytest.mark.ranks(2)
def test_too_few_layers():
    with pytest.raises(aliquot.OptionError, match=r"needs 4 stages.*at most 3"):
        Staged(lambda: tower(1)).prepared(pipeline=2, schedule="interleaved")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("axis", ["pipeline", "tensor"])
def test_ranks_with_one_data_rank_must_be_given_the_same_batches(axis):
    plan = {"tensor_plan": {"*.up": "column", "*.down": "row"}} if axis == "tensor" else {}
    model, optimizer = Staged().prepared(**{axis: 2}, **plan)
    nearly = torch.zeros(2000, 9)
    nearly[1001, 4] = rank()
    for batch in (nearly, {"labels": nearly.numpy()}, (rows(Turn(0, 0)), rank())):
        with pytest.raises(aliquot.Error, match=r"different data.*data_rank"):
            aliquot.train_step(model, optimizer, squares, [batch])
    with pytest.raises(aliquot.Error, match="different numbers"):
        aliquot.train_step(model, optimizer, squares, [rows(Turn(0, 0))] * (1 + rank()))
    aliquot.train_step(model, optimizer, squares, [rows(Turn(0, 0))])
    assert aliquot.stats(model).steps == 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", ["register_hook", "register_post_accumulate_grad_hook"])
def test_a_hook_on_a_weight_that_two_stages_use_is_refused(kind):
    def build():
        model = tower(2)
        model[1].up.weight = model[0].up.weight
        return model

    scenario = Staged(build, steps=1)
    model, optimizer = scenario.prepared(pipeline=2, cuts=["1"])
    handle = getattr(model[0].up.weight, kind)(lambda _: None) if rank() == 1 else None
    with pytest.raises(aliquot.Error, match=r"'0.up.weight' has a gradient hook.*stages 0 and 1"):
        scenario.train(model, optimizer)
    if handle:
        handle.remove()
    scenario.train(model, optimizer)
    assert_same_weights(model, scenario.plain(1)[0])


@pytest.mark.ranks(2)
def test_data_that_loss_fn_makes_differently_on_each_rank_is_refused():
    def mixed_up(share):
        return lambda model, x: squares(model, share * x + (1 - share) * x.flip(0))

    model, optimizer = Staged().prepared(pipeline=2)
    batches = [rows(Turn(0, 0))] * 2
    with pytest.raises(aliquot.Error, match="gave stage 0 other data"):
        aliquot.train_step(model, optimizer, mixed_up(0.3 + rank() / 100), batches)
    assert aliquot.stats(model).steps == 0
    aliquot.train_step(model, optimizer, mixed_up(0.3), batches)
    assert aliquot.stats(model).steps == 1
