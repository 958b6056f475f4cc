"""A job that is saved and loaded goes on as if it had not stopped."""

import collections
import copy
import pathlib
import random

import numpy as np
import pytest
import torch
from reference import Turn, assert_identical, assert_same_weights, mlp, rank, size
from saved import Run, Varied, adam, two_groups
from torch import nn

import aliquot


class Signum(torch.optim.Optimizer):
    """Keeps nested state, a count that belongs to no parameter, and a function in its groups."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "squash": torch.tanh})

    @torch.no_grad()
    def step(self):
        self.state["count"] = count = self.state.get("count", 0) + 1
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                past = self.state[p].setdefault("past", [])
                past[:] = [*past[-1:], p.grad.clone()]
                p -= group["lr"] / count * group["squash"](sum(past))


OPTIMIZERS = {
    "adamw": adam,
    "amsgrad": lambda model: two_groups(model, torch.optim.Adam, eps=1e-3, amsgrad=True),
    "sgd": lambda model: two_groups(model, torch.optim.SGD, momentum=0.9, dampening=0.3),
    "lamb": lambda model: two_groups(model, aliquot.Lamb, eps=1e-3),
    "adagrad": lambda model: two_groups(model, torch.optim.Adagrad, eps=1e-2),
    "nadam": lambda model: two_groups(model, torch.optim.NAdam, eps=1e-3),
    "adafactor": lambda model: two_groups(model, torch.optim.Adafactor),
    "own": lambda model: two_groups(model, Signum),
}


def assert_resumes_exactly(folder, background=False, **options):
    unbroken = Run(**options)
    torch.manual_seed(rank())
    unbroken.train(3, noise=0.1).save(folder, background=background)
    unbroken.train(6, noise=0.1)
    aliquot.wait_for_save(unbroken.model)
    for resumed in (Run(seed=1, **options), Run(seed=2, **options).train(5)):
        resumed.model(torch.ones(9)).sum().backward()  # A bad batch that is rolled back.
        resumed.load(folder).train(6, noise=0.1)
        assert_identical(resumed.weights(), unbroken.weights())
        assert aliquot.stats(resumed.model).steps == 6


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_same_layout_goes_on_bit_for_bit(stage, transport, precision, tmp_path):
    assert_resumes_exactly(tmp_path, stage=stage, transport=transport, precision=precision)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("stage", [0, 3])
def test_every_optimizer_goes_on_bit_for_bit_from_a_background_save(name, stage, tmp_path):
    assert_resumes_exactly(
        tmp_path, True, optimizer=OPTIMIZERS[name], stage=stage, precision="bf16"
    )


def save_after_three(folder, name, **options):
    Run(optimizer=OPTIMIZERS[name], **options).train(3).save(folder)


def resume_at_every_stage(folder, name):
    expected = Run(optimizer=OPTIMIZERS[name], plain=True).train(6).model
    for stage in range(4):
        run = Run(1, OPTIMIZERS[name], stage=stage, unit_bytes=300 * 4**stage).load(folder)
        assert_same_weights(run.train(6).model, expected)
        assert_identical(dict(run.model.named_buffers()), dict(expected.named_buffers()))


@pytest.mark.parametrize(
    ("name", "ranks", "stage"),
    [("adamw", 3, 3), ("sgd", 3, 1), ("amsgrad", 1, 0), ("adafactor", 2, 2), ("own", 3, 0)],
)
def test_any_ranks_and_stage_resume_to_plain_weights(name, ranks, stage, on_ranks, tmp_path):
    on_ranks(ranks, save_after_three, folder=tmp_path, name=name, stage=stage)
    for resuming in (1, 2, 3):
        on_ranks(resuming, resume_at_every_stage, folder=tmp_path, name=name)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("saved", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("loaded", ["fp32", "bf16", "fp16"])
def test_another_precision_keeps_master_weights_and_moments(saved, loaded, tmp_path):
    first = Run(precision=saved).train(2)
    first.save(tmp_path)
    second = Run(1, precision=loaded, stage=1).load(tmp_path)
    before, after = first.weights(), second.weights()
    for name in before:
        tolerance = 2**-8 if name.startswith("frozen") else 0
        torch.testing.assert_close(after[name], before[name], rtol=tolerance, atol=tolerance / 1e4)
    torch.testing.assert_close(
        *(run.optimizer.state_dict()["state"] for run in (first, second)), rtol=0, atol=0
    )
    second.train(3)


@pytest.mark.ranks(2)
def test_the_loss_scale_is_kept(tmp_path):
    run = Run(precision="fp16").train(1)
    (run.model(torch.ones(9)).sum() * torch.inf).backward()
    run.optimizer.step()
    run.save(tmp_path)
    stats = aliquot.stats(Run(precision="fp16").load(tmp_path).model)
    assert (stats.loss_scale, stats.steps, stats.skipped_steps) == (2048, 2, 1)


@pytest.mark.ranks(2)
def test_a_layer_that_thawed_keeps_its_master_weight(stage, tmp_path):
    run = Run(precision="bf16", stage=stage)
    run.model.frozen.requires_grad_()
    run.train(2).save(tmp_path)
    assert_identical(Run(1, precision="bf16", stage=stage).load(tmp_path).weights(), run.weights())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_evaluating_does_not_change_what_is_saved(stage, precision, tmp_path):
    quiet = Run(stage=stage, precision=precision).train(2)
    run = Run(stage=stage, precision=precision)
    for step in (1, 2):
        run.train(step)
        with torch.no_grad():
            run.model.eval()(torch.ones(9))
        run.model.train()
    run.save(tmp_path)
    assert_identical(Run(1, precision=precision).load(tmp_path).weights(), quiet.weights())


@pytest.mark.ranks(2)
def test_weights_alone_reach_the_master_and_leave_the_rest(stage, tmp_path):
    source = Run().train(2)
    source.save(tmp_path)
    run = Run(1, stage=stage, precision="bf16")
    state = torch.get_rng_state()
    aliquot.load(tmp_path, run.model)
    assert torch.equal(state, torch.get_rng_state())
    assert (aliquot.stats(run.model).steps, run.optimizer.state_dict()["state"]) == (0, {})
    for group in run.optimizer.param_groups:
        group["lr"] = 0
    weights = run.train(1).weights()
    for name, value in source.model.named_parameters():
        if value.requires_grad:
            assert torch.equal(weights[name], source.weights()[name]), name


@pytest.mark.ranks(2)
def test_edits_are_saved_and_loading_replaces_them(stage, transport, tmp_path):
    run = Run(stage=stage, transport=transport)
    nn.init.constant_(run.model.wide.bias, 7)
    run.save(tmp_path)
    nn.init.constant_(run.model.wide.bias, 8)
    stale = run.model(torch.ones(9)).sum()
    run.load(tmp_path)
    assert run.model.wide.bias.eq(7).all()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@pytest.mark.ranks(3)
@pytest.mark.parametrize("formats", [(0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.Adagrad])
def test_memory_formats_may_differ(formats, kind, tmp_path):
    def step(model, optimizer):
        model(Turn(rank(), 0).numbers(2, 3, 4, 4, 4)).pow(3).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        return model[0].weight

    def start(last):
        model = nn.Sequential(nn.Conv3d(3, 5, (2, 1, 3)), nn.BatchNorm3d(5))
        model.to(memory_format=torch.channels_last_3d if last else torch.contiguous_format)
        return aliquot.prepare(model, kind(model.parameters(), lr=0.1, eps=0.1, fused=True))

    model, optimizer = start(formats[0])
    step(model, optimizer)
    aliquot.save(tmp_path, model, optimizer)
    other, other_optimizer = start(formats[1])
    aliquot.load(tmp_path, other, other_optimizer)
    assert_identical(aliquot.full_state_dict(other), aliquot.full_state_dict(model))
    states = (each.state_dict()["state"] for each in (optimizer, other_optimizer))
    torch.testing.assert_close(*states, rtol=0, atol=0)
    torch.testing.assert_close(step(other, other_optimizer), step(model, optimizer))


@pytest.mark.ranks(2)
def test_tensors_of_many_slices_and_odd_types(tmp_path):
    def start(unit_bytes):
        types = [torch.float64, torch.complex64, torch.complex128]
        model = nn.ParameterList(
            [torch.randn(3_000_001), *(torch.randn(5, dtype=t) for t in types)]
        )
        model.append(nn.Parameter(torch.randint(99, (4,)), requires_grad=False))
        return aliquot.prepare(model, unit_bytes=unit_bytes)[0]

    model, other = start("64MiB"), start("1MB")
    aliquot.load(aliquot.save(tmp_path, model), other)
    assert_identical(aliquot.full_state_dict(other), aliquot.full_state_dict(model))


@pytest.mark.ranks(2)
def test_each_rank_gets_its_random_state_and_its_extra_back(tmp_path):
    def draw():
        return random.random(), np.random.rand(), torch.rand(1).item()

    run = Run()
    random.seed(rank()), np.random.seed(rank()), torch.manual_seed(rank())
    aliquot.save(tmp_path, run.model, run.optimizer, {"position": rank()})
    expected = draw()
    assert aliquot.load(tmp_path, run.model, run.optimizer) == {"position": rank()}
    assert draw() == expected
    aliquot.save(tmp_path, run.model, extra=None if rank() else {"only": "first"})
    assert aliquot.load(tmp_path, run.model) == {"only": "first"}


@pytest.mark.ranks(1)
@pytest.mark.parametrize("background", [False, True])
def test_extra_keeps_its_values_and_types(background, tmp_path):
    plain = {
        "z": [None, True, 2**100, 0.1, -0.0, float("inf"), "é\n\udc80", b"\0\xff", 1 + 2j],
        "a": ((), {1: "one", (2, 3): {4}}, collections.Counter([5, 5]), frozenset("x")),
        "$tensor": [torch.bfloat16, torch.device("cpu"), pathlib.Path("a/b")],
        7: {"$float": "nan"},
    }
    tensors = {
        "a/b": torch.arange(6).view(2, 3).t(),
        "a": {"b": torch.ones(2, dtype=torch.bfloat16, requires_grad=True)},
        "odd": [
            torch.zeros(0),
            torch.tensor(True),
            torch.tensor([1j]).conj(),
            torch.eye(3).to_sparse(),
        ],
        "numpy": np.arange(4.0)[::-1],
    }
    model, _ = aliquot.prepare(mlp())
    expected = copy.deepcopy(tensors)
    aliquot.save(tmp_path, model, None, {"plain": plain, "tensors": tensors}, background=background)
    tensors["a/b"].zero_()
    extra = aliquot.load(tmp_path, model)
    assert repr(extra["plain"]) == repr(plain)
    torch.testing.assert_close(extra["tensors"], expected, rtol=0, atol=0)
    assert isinstance(extra["tensors"]["numpy"], np.ndarray)


@pytest.mark.ranks(2)
def test_another_sharded_model_may_be_in_extra(transport, tmp_path):
    average, _ = aliquot.prepare(mlp(), transport=transport)
    model, _ = aliquot.prepare(mlp())
    aliquot.save(tmp_path, model, extra=average.state_dict())
    assert_identical(aliquot.load(tmp_path, model), aliquot.full_state_dict(average))


class Peculiar(nn.Linear):
    """Has extra state, a buffer that grows, and a parameter that its state_dict leaves out."""

    def __init__(self):
        super().__init__(3, 3)
        self.notes = {}
        self.register_buffer("seen", torch.zeros(0))
        self.register_buffer("spread", torch.rand(1).expand(4))
        self.register_state_dict_post_hook(lambda _, state, prefix, __: state.__delitem__("bias"))

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, notes):
        self.notes = notes

    def _load_from_state_dict(self, state, *arguments):
        self.seen.resize_(state["seen"].shape)
        super()._load_from_state_dict(state, *arguments)


@pytest.mark.ranks(2)
def test_modules_with_their_own_idea_of_state(tmp_path):
    model, other = (aliquot.prepare(Peculiar())[0] for _ in range(2))
    model.notes, model.seen = {"best": (1, 2)}, torch.arange(3.0)
    aliquot.save(tmp_path, model)
    aliquot.load(tmp_path, other)
    assert other.notes == model.notes
    for name in ("weight", "bias", "seen", "spread"):
        assert torch.equal(getattr(other, name), getattr(model, name)), name


@pytest.mark.ranks(2)
def test_extra_state_may_change_its_kind_but_not_go_missing(tmp_path):
    model, other = (aliquot.prepare(Peculiar())[0] for _ in range(2))
    for saved, fresh in [
        (torch.ones(3), None),
        (None, torch.ones(1)),
        (torch.ones(3), torch.ones(1)),
    ]:
        model.notes, other.notes = saved, fresh
        aliquot.load(aliquot.save(tmp_path, model), other)
        assert repr(other.notes) == repr(saved)
    model.notes = None
    other.register_state_dict_post_hook(lambda _, state, *__: state.__delitem__("_extra_state"))
    nn.init.zeros_(other.weight)
    with pytest.raises(aliquot.Error, match="extra in the file: _extra_state"):
        aliquot.load(aliquot.save(tmp_path, model), other)
    assert not other.weight.any()


@pytest.mark.ranks(2)
def test_only_a_module_that_resizes_buffers_takes_other_shapes(tmp_path):
    model, other = (aliquot.prepare(Peculiar())[0] for _ in range(2))
    model.seen, other.seen = torch.ones(4), torch.zeros(1)
    aliquot.load(aliquot.save(tmp_path, model), other)
    assert other.seen.tolist() == [1] * 4
    norms = [aliquot.prepare(nn.BatchNorm1d(width, affine=False))[0] for width in (2, 3)]
    with pytest.raises(aliquot.Error, match="misshapen: running_mean"):
        aliquot.load(aliquot.save(tmp_path, norms[0]), norms[1])


@pytest.mark.ranks(2)
def test_several_optimizers_and_parameters_in_another_order(tmp_path):
    def start(order):
        model = Varied()
        ours = [model.wide.weight, model.first.weight][::order]
        optimizers = [torch.optim.Muon(ours), torch.optim.AdamW(model.head.parameters())]
        return aliquot.prepare(model, optimizers)

    def step(model, optimizers):
        aliquot.train_step(model, optimizers, lambda m, x: m(x).sum(), [torch.ones(9) * rank()])
        return aliquot.full_state_dict(model)

    first, second = start(1), start(-1)
    step(*first)
    aliquot.save(tmp_path, *first)
    aliquot.load(tmp_path, *second)
    assert_identical(step(*second), step(*first))


@pytest.mark.ranks(2)
def test_compiling_does_not_change_the_names(tmp_path):
    model, other = (aliquot.prepare(mlp(), stage=2)[0] for _ in range(2))
    model[0] = torch.compile(model[0], backend="eager")
    aliquot.save(tmp_path, torch.compile(model, backend="eager"))
    aliquot.load(tmp_path, other)
    assert torch.equal(other[0].weight, model[0].weight)


@pytest.mark.ranks(2, 3)
def test_no_rank_writes_more_than_its_share(stage, tmp_path):
    model = nn.Linear(600, 500)
    model, optimizer = aliquot.prepare(model, torch.optim.Adam(model.parameters()), stage=stage)
    model(torch.ones(600)).sum().backward()
    optimizer.step()
    for path in aliquot.save(tmp_path, model, optimizer).glob("*.safetensors"):
        assert path.stat().st_size == pytest.approx(12 * 300_500 / size(), rel=0.05)
