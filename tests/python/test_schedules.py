"""Each schedule against plain PyTorch, or against a simulation of its delayed gradients."""

import copy
import tempfile

import pytest
import torch
from reference import Turn, adamw, assert_identical, assert_same_weights, linears, rank, sgd, size
from staged import SYNCHRONOUS, Staged, as_sum, rows, squares, tower
from test_splitting import Tied, tied_loss, words
from test_two_levels import PLAN
from torch import nn

import aliquot


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize("schedule", SYNCHRONOUS)
def test_any_number_of_micro_batches_gives_plain_weights(schedule):
    counts = [1, 2, 7, size(), 12]
    scenario = Staged(count=lambda pipeline, step: counts[step], steps=len(counts), clip=0.3)
    scenario.check(pipeline=size(), schedule=schedule)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("schedule", SYNCHRONOUS)
def test_pipelines_side_by_side_with_unequal_batches(schedule, stage, transport):
    counts = [(3, 5), (4, 0), (1, 2)]
    scenario = Staged(
        optimizer=adamw, count=lambda pipeline, step: counts[step][pipeline], clip=0.3
    )
    scenario.check(pipeline=2, schedule=schedule, stage=stage, transport=transport)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "zero-bubble"])
@pytest.mark.parametrize(("replicas", "stage"), [([3, 1], 3), ([1, 3], 2), ([1, 2, 1], 1)])
def test_stages_with_unequal_replicas(schedule, replicas, stage):
    scenario = Staged(Tied, tied_loss, words, count=lambda _, step: [7, 1, 3][step], clip=0.3)
    model, *_ = scenario.check(
        pipeline=len(replicas), replicas=replicas, schedule=schedule, stage=stage
    )
    positions = [position for position, count in enumerate(replicas) for _ in range(count)]
    assert aliquot.layout(model).pipeline_rank == positions[rank()]
    assert aliquot.layout(model).data_size == 1


@pytest.mark.ranks(4)
def test_convolutions_are_replicated_and_a_large_classifier_is_not():
    def build():
        layers = [nn.Conv2d(16, 16, 3, padding=1) for _ in range(6)]
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(8), nn.Flatten(), nn.Linear(1024, 1024))

    def loss(model, x):
        return model(x).square().sum()

    scenario = Staged(build, loss, lambda turn: turn.numbers(2, 16, 48, 48), steps=1)
    model, *_ = scenario.check(pipeline=2, replicas="auto", unit_bytes=None)
    assert aliquot.layout(model).pipeline_rank == [0, 0, 0, 1][rank()]
    assert "on 3 replicas" in aliquot.stats(model).plan


@pytest.mark.ranks(2)
@pytest.mark.parametrize("schedule", SYNCHRONOUS)
def test_tiers_and_recomputing_change_no_bit(schedule):
    scenario = Staged(
        lambda: tower(4, 64), batch=lambda turn: turn.numbers(24, 64), optimizer=adamw
    )
    options = {"pipeline": 2, "schedule": schedule, "unit_bytes": 8192}
    expected = scenario.weights(activations="keep", **options)
    with tempfile.TemporaryDirectory() as folder:
        for more in (
            {"activations": "recompute"},
            {"activations": "swap", "offload": "disk"},
            {"memory": "2GiB"},
        ):
            assert_identical(scenario.weights(offload_dir=folder, **options, **more), expected)


@pytest.mark.ranks(2)
def test_activations_in_flight_are_those_of_the_schedule():
    def peak(**options):
        batch = lambda turn: turn.numbers(256, 64)  # noqa: E731
        scenario = Staged(lambda: tower(8, 64), batch=batch, count=lambda *_: 8, steps=1)
        model, optimizer = scenario.prepared(pipeline=2, unit_bytes=None, **options)
        scenario.train(model, optimizer)
        return aliquot.stats(model).peak_activation_bytes

    one_pass = 4 * 256 * 64 * 4 * (1 + 1 + 2)
    # A budget that is never reached only counts.
    assert peak(memory="2GiB") == pytest.approx((2 - rank()) * one_pass, rel=0.1)
    assert peak(memory="2GiB", schedule="gpipe") == pytest.approx(8 * one_pass, rel=0.1)
    assert peak(schedule="gpipe") < 1.2 * (one_pass + 8 * 2 * 256 * 64 * 4)


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("schedule", ["1f1b", "zero-bubble"])
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 4e-3), ("fp16", 5e-4)])
def test_half_precision(schedule, precision, tolerance):
    Staged(tolerance=tolerance).check(pipeline=2, schedule=schedule, precision=precision)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("overflowing", ["0.up.weight", "5.down.bias"])
def test_an_overflow_in_one_stage_skips_the_step_on_all(overflowing):
    scenario = Staged(optimizer=adamw, clip=1.0)
    model, optimizer = scenario.fresh()
    spoil = [False]
    model.get_parameter(overflowing).register_hook(lambda g: g * torch.inf if spoil[0] else g)
    aliquot.prepare(model, optimizer, pipeline=2, cuts="3", precision="fp16", max_grad_norm=1.0)
    pipeline = aliquot.layout(model).data_rank

    def step(number):
        aliquot.train_step(model, optimizer, squares, scenario.batches(pipeline, number))
        return aliquot.full_state_dict(model), aliquot.stats(model)

    before, first = step(0)
    moments = copy.deepcopy(optimizer.state_dict()["state"])
    spoil[0] = pipeline == 1
    after, second = step(1)
    assert_identical(after, before)
    torch.testing.assert_close(optimizer.state_dict()["state"], moments, atol=0, rtol=0)
    assert (second.skipped_steps, second.loss_scale) == (1, first.loss_scale / 2)
    spoil[0] = False
    last, third = step(2)
    assert third.skipped_steps == 1
    assert not any(torch.equal(last[name], before[name]) for name in last)


def normalised():
    layers = [
        (nn.Linear(9, 9), nn.BatchNorm1d(9, momentum=m), nn.Tanh()) for m in (0.1, None, 0.3, 0.1)
    ]
    return nn.Sequential(*(layer for each in layers for layer in each))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zero-bubble"])
def test_running_statistics_are_those_of_accumulation(schedule):
    scenario = Staged(normalised, batch=lambda turn: turn.numbers(8 + turn.index, 9))
    model, _, expected = scenario.check(pipeline=2, schedule=schedule)
    torch.testing.assert_close(dict(model.named_buffers()), dict(expected.named_buffers()))


@pytest.mark.ranks(1, 2)
def test_gpipe_moves_running_statistics_once_towards_the_whole_batch():
    scenario = Staged(normalised, batch=lambda turn: turn.numbers(8 + turn.index, 9), steps=1)
    model, *_ = scenario.check(pipeline=size(), schedule="gpipe")
    plain, _ = scenario.fresh()
    for index in range(1, len(plain), 3):
        inputs = [copy.deepcopy(plain)[:index](batch) for batch in scenario.batches(0, 0)]
        expected = copy.deepcopy(plain[index])
        expected(torch.cat(inputs))
        torch.testing.assert_close(
            dict(model[index].named_buffers()), dict(expected.named_buffers())
        )


@pytest.mark.ranks(1, 2, 4)
@pytest.mark.parametrize("schedule", ["1f1b", "interleaved"])
def test_evaluation(schedule):
    scenario = Staged(
        normalised, batch=lambda turn: turn.numbers(8, 9), count=lambda *_: 9, steps=1
    )
    options = {"pipeline": min(2, size()), "schedule": schedule}
    model, *_ = scenario.check(**options)
    plain, _ = scenario.fresh()
    plain.load_state_dict(aliquot.full_state_dict(model))
    at = aliquot.layout(model)
    finished = []

    def loss(model, x):
        assert not torch.is_grad_enabled()
        finished.append(squares(model, x))
        return finished[-1]

    got = aliquot.eval_step(model.eval(), loss, scenario.batches(at.data_rank, 5))
    batches = [x for each in range(at.data_size) for x in scenario.batches(each, 5)]
    assert got == pytest.approx(
        sum(squares(plain.eval(), x)[0].item() for x in batches) / (72 * len(batches))
    )
    assert len(finished) == (9 if at.pipeline_rank + 1 == at.pipeline_size else 0)


def simulate(scenario, batches, stage_of, delay):
    """Batch t's gradient is taken at each stage's weights of `delay(stage)` updates earlier."""
    model, optimizer = scenario.fresh()
    history = [copy.deepcopy(model.state_dict())]
    for t, group in enumerate(batches):
        stale = copy.deepcopy(model)
        for name, parameter in stale.named_parameters():
            parameter.data.copy_(history[max(0, t - delay(stage_of(name)))][name])
        sums, counts = zip(*(as_sum(scenario.loss(stale, batch)) for batch in group), strict=True)
        (sum(sums) / sum(counts)).backward()
        for parameter, other in zip(model.parameters(), stale.parameters(), strict=True):
            parameter.grad = other.grad
        optimizer.step()
        optimizer.zero_grad()
        history.append(copy.deepcopy(model.state_dict()))
    return model


def assert_delayed(model, expected, scenario, batches):
    assert_same_weights(model, expected, 1e-5)
    with pytest.raises(AssertionError):
        assert_same_weights(model, simulate(scenario, batches, len, lambda _: 0), 1e-4)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("vertical_sync", [False, True])
@pytest.mark.parametrize("activations", ["keep", "recompute"])
@pytest.mark.parametrize("calls", [[12], [1, 1, 3, 0, 7]], ids=str)
def test_pipedream_equals_its_simulation(vertical_sync, activations, calls):
    scenario = Staged()
    model, optimizer = scenario.prepared(
        pipeline=3,
        cuts=["2", "4"],
        schedule="pipedream",
        vertical_sync=vertical_sync,
        activations=activations,
    )
    batches = [rows(Turn(0, t)) for t in range(12)]
    left = iter(batches)
    for count in calls:
        aliquot.train_step(model, optimizer, squares, [next(left) for _ in range(count)])
    assert aliquot.stats(model).steps == 12 - (2 - rank()), "it must not flush"
    groups = [[batch] for batch in batches]
    expected = simulate(
        scenario, groups, lambda name: int(name[0]) // 2, lambda s: 2 if vertical_sync else 2 - s
    )
    assert_delayed(model, expected, scenario, groups)
    assert aliquot.stats(model).steps == 12


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        return gradient @ weight.t(), x.t() @ gradient


@pytest.mark.ranks(2)
def test_a_custom_function_gets_the_stashed_weights_in_backward():
    def forward(m, x):
        return m["c"](Product.apply(m["a"](x), m["b"].weight))

    scenario = Staged(
        lambda: linears("abc"), lambda m, x: squares(lambda x: forward(m, x), x), steps=2
    )
    model, optimizer = scenario.prepared(pipeline=2, cuts="c", schedule="pipedream")
    scenario.train(model, optimizer)
    groups = [[batch] for step in range(2) for batch in scenario.batches(0, step)]
    assert_delayed(
        model, simulate(scenario, groups, lambda name: name[0] != "c", int), scenario, groups
    )


@pytest.mark.ranks(4)
@pytest.mark.parametrize("schedule", ["pipedream", "pipedream-2bw"])
@pytest.mark.parametrize(
    "options", [{"stage": 0}, {"stage": 2}, {"transport": "c10d"}, {"shard_within": 1}], ids=str
)
def test_delayed_schedules_with_zero_and_tied_weights(schedule, options):
    scenario = Staged(Tied, tied_loss, words, adamw, count=lambda *_: 3, steps=4)
    model, optimizer = scenario.prepared(pipeline=2, cuts="body.2", schedule=schedule, **options)
    scenario.train(model, optimizer)
    pairs = [zip(scenario.batches(0, s), scenario.batches(1, s), strict=True) for s in range(4)]
    if schedule == "pipedream":
        groups = [pair for step in pairs for pair in step]
        late = lambda name: not name.startswith(("body.2", "body.3"))  # noqa: E731
    else:
        groups, late = [[b for pair in step for b in pair] for step in pairs], lambda name: True
    assert_delayed(model, simulate(scenario, groups, late, int), scenario, groups)


def adagrad(model):
    return torch.optim.Adagrad(model.parameters(), initial_accumulator_value=0.1)


@pytest.mark.named_hosts("aaba")
@pytest.mark.parametrize(
    ("optimizer", "options"),
    [
        (sgd, {"pipeline": 2, "replicas": [3, 1], "shard_within": "host"}),
        (sgd, {"pipeline": 1, "shard_within": 2}),
        (adagrad, {"pipeline": 2, "shard_within": 1}),
    ],
    ids=["unequal groups", "one stage", "unfused"],
)
def test_shard_groups_do_not_change_pipedreams_result(optimizer, options, tmp_path):
    scenario = Staged(optimizer=optimizer, count=lambda *_: 5)
    options = options | {"schedule": "pipedream"}
    grouped = scenario.prepared(**options)
    scenario.train(*grouped)
    weights = aliquot.full_state_dict(grouped[0])
    torch.testing.assert_close(weights, scenario.weights(**options | {"shard_within": None}))

    resumed = scenario.prepared(**options)
    aliquot.load(aliquot.save(tmp_path, *grouped), *resumed)
    assert scenario.train(*resumed) == scenario.train(*grouped)
    assert_identical(aliquot.full_state_dict(resumed[0]), aliquot.full_state_dict(grouped[0]))


@pytest.mark.ranks(8)
def test_nor_do_shard_groups_of_tensor_groups():
    options = {"pipeline": 2, "tensor": 2, "tensor_plan": PLAN, "schedule": "pipedream"}
    weights = Staged().weights(shard_within=1, **options)
    torch.testing.assert_close(weights, Staged().weights(**options))


@pytest.mark.ranks(3)
def test_pipedream_with_unequal_replicas_steps_each_stage_in_its_own_turns():
    scenario = Staged(count=lambda *_: 5, steps=4)
    model, optimizer = scenario.prepared(pipeline=2, replicas=[2, 1], schedule="pipedream")
    batches = scenario.batches(0, 0)
    before = aliquot.eval_step(model, squares, batches)
    scenario.train(model, optimizer)
    assert aliquot.eval_step(model, squares, batches) < 0.9 * before
    assert aliquot.stats(model).steps == [10, 10, 20][rank()]


@pytest.mark.ranks(2)
@pytest.mark.parametrize("schedule", ["pipedream", "pipedream-2bw"])
def test_saving_and_evaluating_drain_alike(schedule):
    scenario = Staged(optimizer=adamw, steps=2)
    with tempfile.TemporaryDirectory() as own:
        folder = [own]
        torch.distributed.broadcast_object_list(folder)
        model, optimizer = scenario.prepared(pipeline=2, schedule=schedule)
        scenario.train(model, optimizer)
        aliquot.save(folder[0], model, optimizer)
        resumed = scenario.prepared(pipeline=2, schedule=schedule)
        aliquot.load(folder[0], *resumed)
        scenario.train(*resumed)
    model, optimizer = scenario.prepared(pipeline=2, schedule=schedule)
    scenario.train(model, optimizer)
    aliquot.eval_step(model, squares, scenario.batches(0, 0))
    scenario.train(model, optimizer)
    assert_identical(aliquot.full_state_dict(resumed[0]), aliquot.full_state_dict(model))
