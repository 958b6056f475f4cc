"""Unedited models in a pipeline: what crosses the cuts, and where they go."""

import pytest
import torch
from reference import Turn, assert_identical, linears, rank, size
from staged import SYNCHRONOUS, Residual, Staged, rows, squares, tower, words
from torch import nn
from torch.utils.checkpoint import checkpoint

import aliquot


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(37, 9)
        self.body = tower(4)
        self.head = nn.Linear(9, 37, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.body(self.embed(ids)))


def tied_loss(model, ids):
    return nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.roll(1).flatten())


@pytest.mark.ranks(3)
@pytest.mark.parametrize("schedule", SYNCHRONOUS)
def test_tied_copies_stay_equal_and_count_once_in_the_norm(schedule):
    scenario = Staged(Tied, tied_loss, words, clip=0.2)
    model, *_ = scenario.check(pipeline=3, schedule=schedule)
    assert aliquot.stats(model).grad_norm > 0.2
    copies = [None] * 3
    torch.distributed.all_gather_object(
        copies, None if rank() == 1 else model.head.weight.detach().clone()
    )
    assert torch.equal(copies[0], copies[2])


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -0.5 * gradient


class Cube(torch.autograd.Function):
    """Gives a view of a tensor that autograd does not know, as kernels' wrappers do."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return (x.flatten() ** 3).view(x.shape)

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0].square() * gradient


def side_tensor_on_even_batches(m, x):
    h, side, mask = m["a"](x), m["b"](x).sin(), (m["a"](x) > 0).long()
    h = m["d"](m["c"](h).tanh())
    return m["f"](m["e"](h * mask)) + (side if len(x) % 2 == 0 else 0)


def shapes_and_branches_from_the_data(m, x):
    h = m["b"](m["a"](x))
    picked = (h[:, 0] >= h[:, 0].median()).nonzero().flatten()
    counts = torch.bincount(h.argmax(1), minlength=9).tolist()
    h = m["d"](m["c"](h[picked])) * (2 if h.sum().item() > 0 else 0.5)
    return m["f"](m["e"](h)).sum(0) / (1 + counts[3]) + x


def writes_across_cuts(m, x):
    out = torch.zeros(3, *x.shape)
    out[0] = m["b"](m["a"](x))
    last = out[2]
    h = m["c"](out[0].clone()).relu_()
    out[1] += m["d"](h)
    last.copy_(m["e"](h))
    return m["f"](out.sum(0))


def views_across_cuts(m, x):
    first, second, third = m["b"](m["a"](x)).t().contiguous().t().split(3, -1)
    h = torch.cat([third, first, second], -1).t().reshape(-1).view(9, -1).t()
    h = m["d"](m["c"](h)).detach() + h
    return m["f"](m["e"](h))[:, :3].repeat(1, 3) * first.repeat(1, 3) + m["d"](x)


def functions_across_cuts(m, x):
    early = Cube.apply(m["b"](m["a"](x)).tanh())[:, 1:]
    h = Reversal.apply(m["d"](m["c"](nn.functional.pad(early, (0, 1)))))
    return m["f"](m["e"](h)) + early.sum(-1, keepdim=True)


def hooks_on_what_crosses(m, x):
    h = m["b"](m["a"](x)).tanh()
    if h.requires_grad:
        h.register_hook(lambda gradient: 3 * gradient)
    return m["f"](m["e"](m["d"](m["c"](h))))


def stages_that_are_passed_by(m, x):
    h = m["b"](m["a"](x))
    if len(x) != 3:
        h = m["d"](m["c"](h))
    return h if len(x) == 4 else m["f"](m["e"](h))


def the_batch_is_written(m, x):
    x.mul_(2)
    return m["f"](m["e"](m["d"](m["c"](m["b"](m["a"](x))) + x))) - x


def seeded_noise(m, x):
    generator = torch.Generator().manual_seed(len(x))
    torch.manual_seed(len(x))
    for name in "abcdef":
        x = nn.functional.dropout(m[name](x), 0.3) + torch.randn(x.shape, generator=generator)
    return x


def checkpointed(reentrant):
    def forward(m, x):
        x = x.clone().requires_grad_()
        for first, second in ("ab", "cd", "ef"):
            x = checkpoint(
                lambda x, a=m[first], b=m[second]: x + b(a(x.sin())).tanh(),
                x,
                use_reentrant=reentrant,
            )
        return x

    return forward


def under_autocast(m, x):
    with torch.autocast("cpu", torch.bfloat16):
        return m["f"](m["e"](m["d"](m["c"](m["b"](m["a"](x)))))).float()


def a_frozen_start(m, x):
    with torch.no_grad():
        x = m["b"](m["a"](x))
    return m["f"](m["e"](m["d"](m["c"](x))))


def one_layer_everywhere(m, x):
    for name in "bcdef":
        x = m["a"](m[name](x)).tanh()
    return x


def a_weight_in_a_product_and_outside_it(m, x):
    h = m["d"](m["c"](m["b"](m["a"](x)))) * m["d"].weight[0]
    return m["f"](m["e"](h).tanh()) + m["f"].bias.square()


def views_of_one_tensor_are_broadcast(m, x):
    h = m["b"](m["a"](x)).exp()
    normal = torch.distributions.Normal(h[:, :8], h[:, 8:])
    out = m["f"](m["e"](m["d"](m["c"](x))))
    return out + normal.log_prob(out[:, 1:]).mean()


def modes_are_set_around_the_cuts(m, x):
    m["a"].requires_grad_(False)
    frozen = m["a"](x)
    m["a"].requires_grad_(True)
    h = m["a"](x)
    m["a"].requires_grad_(False)
    torch.set_grad_enabled(False)
    target = m["c"](m["b"](x))
    torch.set_grad_enabled(True)
    out = m["f"](m["e"](m["d"](h + frozen))) + target
    m["a"].requires_grad_(True)
    return out


def tensors_that_no_operator_made(m, x):
    for _ in range(8):
        x.sin()
        scale = torch.tensor([1.0] * 9)
        scale *= 0.5
    return m["f"](m["e"](m["d"](m["c"](m["b"](m["a"](x)) * scale)))) * scale


PROGRAMS = {
    each.__name__: each
    for each in (
        side_tensor_on_even_batches,
        shapes_and_branches_from_the_data,
        writes_across_cuts,
        views_across_cuts,
        functions_across_cuts,
        hooks_on_what_crosses,
        stages_that_are_passed_by,
        the_batch_is_written,
        seeded_noise,
        under_autocast,
        a_frozen_start,
        one_layer_everywhere,
        a_weight_in_a_product_and_outside_it,
        views_of_one_tensor_are_broadcast,
        modes_are_set_around_the_cuts,
        tensors_that_no_operator_made,
    )
} | {"reentrant": checkpointed(True), "non_reentrant": checkpointed(False)}


def of_program(forward, **fields):
    return Staged(
        lambda: linears("abcdef"), lambda m, x: squares(lambda x: forward(m, x), x), **fields
    )


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name):
    scenario = of_program(PROGRAMS[name], clip=1.0, tolerance=1e-4 if "autocast" in name else 1e-5)
    for schedule in ("gpipe", "1f1b", "zero-bubble"):
        scenario.check(pipeline=3, schedule=schedule, cuts=["c", "e"])
    scenario.check(pipeline=3, schedule="1f1b" if "reentrant" in name else "interleaved")


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ["side_tensor_on_even_batches", "writes_across_cuts"])
def test_named_cuts_need_no_example(name):
    of_program(PROGRAMS[name]).check(pipeline=3, cuts=["c", "e"], example=None)


@pytest.mark.ranks(3)
def test_a_skip_connection_passes_the_stage_between():
    def forward(m, x):
        wide = m["b"](m["a"](x)).repeat(5000, 1, 1)
        return m["f"](m["e"](m["d"](m["c"](x)))) + wide.mean(0)

    scenario = of_program(forward, steps=1, count=lambda *_: 1)
    model, optimizer = scenario.prepared(pipeline=3, cuts=["c", "e"], example=None)
    before = aliquot.stats(model).bytes_received
    scenario.train(model, optimizer)
    received = aliquot.stats(model).bytes_received - before
    assert received < 20_000 if rank() == 1 else received >= 5000 * 2 * 9 * 4


@pytest.mark.ranks(2)
def test_a_buffer_that_is_assigned_anew():
    class Centred(Residual):
        def __init__(self):
            super().__init__()
            self.register_buffer("centre", torch.zeros(9))

        def forward(self, x):
            self.centre = 0.5 * self.centre + 0.5 * x.detach().mean(0)
            return super().forward(x - self.centre)

    scenario = Staged(lambda: nn.Sequential(*(Centred() for _ in range(4))))
    model, _, expected = scenario.check(pipeline=2, cuts="2")
    torch.testing.assert_close(dict(model.named_buffers()), dict(expected.named_buffers()))


@pytest.mark.ranks(4)
def test_dropout_does_not_depend_on_the_cuts_and_leaves_the_ranks_random_state_alike():
    def build():
        return nn.Sequential(*(nn.Sequential(Residual(), nn.Dropout(0.1 * i)) for i in range(1, 7)))

    scenario = Staged(build)
    first = scenario.weights(pipeline=2, cuts="1")
    draws = [None] * 4
    torch.distributed.all_gather_object(draws, torch.rand(1).item())
    assert len(set(draws)) == 1
    assert_identical(scenario.weights(pipeline=2, cuts="4", schedule="gpipe"), first)

    model, _ = scenario.prepared(pipeline=4)
    same = [rows(Turn(0, 0))]
    losses = {aliquot.eval_step(model, squares, same * count) for count in (1, 1, 2)}
    assert len(losses) == 3


@pytest.mark.ranks(2, 4)
def test_equal_blocks_are_divided_equally_and_a_rank_holds_only_its_own():
    scenario = Staged(lambda: tower(8, 64), batch=lambda turn: turn.numbers(32, 64), steps=1)
    expected = scenario.weights(pipeline=size(), unit_bytes=None)
    torch.manual_seed(0)
    with aliquot.empty_weights():
        model = scenario.build()
    example = (squares, scenario.batch(Turn(0, 0)))
    model, optimizer = aliquot.prepare(
        model, scenario.optimizer(model), pipeline=size(), example=example
    )
    scenario.train(model, optimizer)
    assert_identical(aliquot.full_state_dict(model), expected)
    stats = aliquot.stats(model)
    for stage in range(size()):
        assert f"stage {stage} begins at {stage * 8 // size()}." in stats.plan
    whole = 4 * sum(parameter.numel() for parameter in model.parameters())
    assert stats.memory["host"]["weights"] == pytest.approx(whole / size(), rel=0.02)
    with pytest.raises(RuntimeError, match=r"train_step"):
        model(example[1])


@pytest.mark.ranks(2)
def test_reading_results_after_the_last_weight_is_fine():
    seen = []

    def loss(model, x):
        out = model(x)
        seen.append(out.detach().numpy().shape)
        return out.square().mean()

    Staged(loss=loss).check(pipeline=2)


@pytest.mark.ranks(2)
def test_zero_bubble_runs_a_checkpointed_function_again_only_once():
    def build():
        return nn.Sequential(nn.Linear(9, 9), nn.Sequential(nn.Linear(9, 9), nn.BatchNorm1d(9)))

    def loss(model, x):
        return squares(
            lambda x: checkpoint(lambda h: model[1](h).sin(), model[0](x), use_reentrant=False), x
        )

    model, _, expected = Staged(build, loss, lambda turn: turn.numbers(8, 9)).check(
        pipeline=2, schedule="zero-bubble"
    )
    assert model[1][1].num_batches_tracked == expected[1][1].num_batches_tracked


@pytest.mark.ranks(2)
@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "pipedream"])
@pytest.mark.parametrize("inside", ["start", "stop"])
def test_loss_fn_may_start_or_stop_torchs_profiler(schedule, inside):
    profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
    calls = []

    def loss(model, x):
        calls.append(None)
        if len(calls) == 3:
            getattr(profile, inside)()
        return squares(model, x)

    options = {"pipeline": 2, "schedule": schedule}
    scenario = Staged(loss=loss)
    model, optimizer = scenario.prepared(**options)
    calls.clear()
    if inside == "stop":
        profile.start()
    scenario.train(model, optimizer)
    if inside == "start":
        profile.stop()
    assert sum(event.name == "aliquot::forward" for event in profile.events()) > 1
    assert any(event.name == "aten::addmm" for event in profile.events())
    assert_identical(aliquot.full_state_dict(model), Staged().weights(**options))
