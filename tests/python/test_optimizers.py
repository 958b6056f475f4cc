"""Every optimizer gives plain PyTorch's weights, or is refused in prepare."""

import copy
import functools
import warnings

import pytest
import torch
import torch.distributed as dist
from reference import (
    Scenario,
    assert_identical,
    assert_same_weights,
    chain,
    linears,
    mlp,
    rank,
    size,
)
from torch import nn, optim

import aliquot


def making(kind, **settings):
    return lambda model: kind(model.parameters(), **settings)


def by_dimensions(model):
    matrices = [p for p in model.parameters() if p.dim() > 1]
    return matrices, [p for p in model.parameters() if p.dim() < 2]


def decay_groups(model):
    matrices, rest = by_dimensions(model)
    groups = [{"params": matrices, "weight_decay": 0.3}, {"params": rest, "betas": (0.5, 0.9)}]
    return optim.AdamW(groups, lr=torch.tensor(0.01), eps=1e-3, weight_decay=0, foreach=False)


NATIVE = {
    "plain_sgd": making(optim.SGD, lr=0.1),
    "dampened": making(optim.SGD, lr=0.1, momentum=0.8, dampening=0.3),
    "nesterov": making(optim.SGD, lr=0.05, momentum=0.8, nesterov=True, weight_decay=0.1),
    "ascent": making(optim.SGD, lr=0.01, momentum=0.5, maximize=True, weight_decay=0.1),
    "adam": making(optim.Adam, lr=0.01, eps=1e-3, weight_decay=0.1),
    "decoupled": making(
        optim.Adam, lr=0.01, eps=1e-3, weight_decay=0.1, decoupled_weight_decay=True
    ),
    "amsgrad": making(
        optim.AdamW, lr=0.01, eps=1e-3, betas=(0.8, 0.5), amsgrad=True, maximize=True
    ),
    "groups": decay_groups,
    "some_parameters": lambda model: optim.SGD(model[3].parameters(), lr=0.1),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", NATIVE)
def test_the_engines_own_optimizers(name, stage):
    Scenario(optimizer=NATIVE[name]).check(stage=stage)


class RowNormalised(optim.Optimizer):
    """Needs shapes, counts steps in its group, and assigns to .data."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05, "count": 0})

    def step(self):
        for group in self.param_groups:
            group["count"] += 1
            for p in group["params"]:
                if p.grad is not None:
                    total = self.state[p].setdefault("total", torch.zeros_like(p)).add_(p.grad)
                    direction = total / (total.norm(dim=-1, keepdim=True) + 0.01)
                    p.data = p.data - group["lr"] / group["count"] * direction


class Lookahead(optim.Adam):
    """Reads and writes parameters that have no gradient."""

    def __init__(self, parameters):
        super().__init__(parameters, lr=0.01, eps=1e-3)
        self.slow = {p: p.detach().clone() for p in self.param_groups[0]["params"]}

    @torch.no_grad()
    def step(self, closure=None):
        super().step(closure)
        for p, slow in self.slow.items():
            p.copy_(slow.lerp_(p, 0.5))


class SelfClearing(optim.SGD):
    def step(self, closure=None):
        super().step(closure)
        self.zero_grad()


def muon_and_adamw(model):
    matrices, rest = by_dimensions(model)
    return [optim.Muon(matrices, lr=0.02), optim.AdamW(rest, lr=0.01, eps=1e-3)]


def clear_all(_model, optimizers, _step):
    for each in optimizers:
        each.zero_grad()


def lookups(model, turn):
    # The last row is looked up and has a gradient of zero, which is not the same as none.
    tokens = torch.cat([turn.tokens(5) % 9, torch.tensor([turn.step])])
    return (model(tokens) - 1).square()[:-1].mean()


def sparse(optimizer):
    return Scenario(lambda: nn.Embedding(9, 4, sparse=True), lookups, optimizer)


SPECIAL = ("SGD", "Adam", "AdamW", "LBFGS", "SparseAdam", "Muon", "Optimizer")
FOREIGN = {
    name: Scenario(optimizer=making(kind, lr=0.01), tolerance=2e-5)
    for name, kind in vars(optim).items()
    if isinstance(kind, type) and issubclass(kind, optim.Optimizer) and name not in SPECIAL
} | {
    "Adadelta": Scenario(optimizer=making(optim.Adadelta)),
    "RMSprop": Scenario(optimizer=making(optim.RMSprop, eps=1e-3, momentum=0.5, centered=True)),
    "Adagrad": Scenario(optimizer=making(optim.Adagrad, initial_accumulator_value=0.1), clip=0.3),
    # Muon orthogonalises in bf16, so a gradient's last bit moves the result by bf16's.
    "Muon": Scenario(optimizer=muon_and_adamw, clear=clear_all, clip=0.5, tolerance=1.5e-3),
    "SparseAdam": sparse(making(optim.SparseAdam, lr=0.1, eps=1e-3)),
    "sparse_Adagrad": sparse(making(optim.Adagrad, lr=0.1, eps=1e-3)),
    "sparse_SGD": sparse(making(optim.SGD, lr=0.1, momentum=0.5)),
    "own": Scenario(
        lambda: linears("abc"),
        lambda m, turn: chain(m, "a" + "bc"[turn.rank == turn.step], turn),
        making(RowNormalised),
    ),
    "subclass": Scenario(optimizer=making(Lookahead)),
    "self_clearing": Scenario(optimizer=making(SelfClearing, lr=0.1), clear=lambda *_: None),
}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", FOREIGN)
def test_any_other_optimizer(name, stage, transport):
    FOREIGN[name].check(stage=stage, transport=transport)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_another_optimizer_works_on_the_master_weights(precision, stage, transport):
    class SameAsAdamW(optim.AdamW):
        pass

    options = {"stage": stage, "transport": transport, "precision": precision}
    foreign = making(SameAsAdamW, lr=1e-5, eps=1e-3)
    model, optimizer = Scenario(optimizer=foreign, steps=2).sharded(**options)
    native, _ = Scenario(optimizer=making(optim.AdamW, lr=1e-5, eps=1e-3), steps=2).sharded(
        **options
    )
    weights = aliquot.full_state_dict(model)
    torch.testing.assert_close(weights, aliquot.full_state_dict(native), atol=3e-7, rtol=0)
    assert (weights["0.weight"] - Scenario().fresh()[0][0].weight).abs().max() > 1e-5
    assert {state["exp_avg"].dtype for state in optimizer.state.values()} == {torch.float32}


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("kind", [optim.RMSprop, optim.Adagrad])
def test_its_state_is_divided_among_the_ranks(kind, stage):
    names = "abcdefghijkl"
    scenario = Scenario(lambda: linears(names), lambda m, t: chain(m, names, t), making(kind))
    model, _ = scenario.sharded(stage=stage)
    whole = 4 * sum(p.numel() for p in model.parameters())
    assert aliquot.stats(model).memory["host"]["optimizer"] == pytest.approx(whole / 3, rel=0.1)


class PlainLamb(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            count, mean, square = self.state[p].get("all", (0, 0, 0))
            count, mean, square = (
                count + 1,
                0.9 * mean + 0.1 * p.grad,
                0.99 * square + 0.01 * p.grad**2,
            )
            self.state[p]["all"] = count, mean, square
            spread = (square / (1 - 0.99**count)).sqrt() + 1e-3
            direction = mean / (1 - 0.9**count) / spread + 0.1 * p
            p -= 0.02 * (p.norm() / direction.norm() if p.any() else 1) * direction


def lamb_is_exact(**options):
    lamb = making(aliquot.Lamb, lr=0.02, betas=(0.9, 0.99), eps=1e-3, weight_decay=0.1)
    model, _ = Scenario(optimizer=lamb, clip=0.5).sharded(**options)
    assert_same_weights(model, Scenario(optimizer=making(PlainLamb), clip=0.5).plain()[0])


@pytest.mark.ranks(1, 3)
def test_lamb_has_exact_trust_ratios(stage, transport):
    lamb_is_exact(stage=stage, transport=transport)


@pytest.mark.ranks(2, ALIQUOT_KERNELS="aten")
def test_lamb_on_devices_without_kernels():
    lamb_is_exact(transport="c10d")


class GloballyNormalised(optim.SGD):
    def step(self, closure=None):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.1)
        super().step(closure)


class SharpnessAware(optim.SGD):
    def step(self, closure=None):
        assert closure is not None, "this optimizer requires a closure"


class Averaging(optim.SGD):
    def step(self, closure=None):
        dist.all_reduce(self.param_groups[0]["params"][0].grad)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (optim.LBFGS, "LBFGS needs a closure"),
        (SharpnessAware, "SharpnessAware needs a closure"),
        (Averaging, "communicates between ranks"),
    ],
)
def test_an_optimizer_that_cannot_work_is_refused_and_nothing_is_lost(kind, message):
    model, optimizer = Scenario(optimizer=making(kind)).fresh()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(aliquot.OptionError, match=message):
        aliquot.prepare(model, optimizer, precision="bf16")
    assert_identical(model.state_dict(), before)
    assert type(optimizer) is kind


@pytest.mark.ranks(2)
def test_an_optimizer_may_couple_parameters(stage):
    Scenario(optimizer=making(GloballyNormalised, lr=0.5)).check(stage=stage)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("made_first", [True, False])
@pytest.mark.parametrize("kind", [optim.AdamW, optim.NAdam])
def test_schedulers_hooks_and_closures(kind, made_first):
    def train(prepare):
        model, optimizer = Scenario(optimizer=making(kind, eps=1e-3)).fresh()
        schedule = functools.partial(optim.lr_scheduler.OneCycleLR, optimizer, 0.05, total_steps=6)
        sums = []
        optimizer.register_step_post_hook(lambda *_: sums.append(model[0].weight.sum().item()))
        scheduler = schedule() if made_first else None
        prepare(model, optimizer)
        scheduler = scheduler or schedule()
        for _ in range(5):
            optimizer.zero_grad()
            assert optimizer.step(lambda: model(torch.ones(9)).sum().backward() or 7) == 7
            scheduler.step()
        return model, sums

    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        (model, sums), (plain, expected) = train(aliquot.prepare), train(lambda *_: None)
    assert_same_weights(model, plain)
    assert sums == pytest.approx(expected, abs=1e-4)


@pytest.mark.ranks(2)
def test_groups_may_be_added_and_state_cleared(stage):
    def change(model, optimizer, step):
        if step == 1:
            optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.02})
        if step == 2:
            optimizer.state.clear()

    def first_layer_waits(model):
        return optim.Adam(model[3:].parameters(), lr=0.01, eps=1e-3)

    scenario = Scenario(
        optimizer=first_layer_waits, clear=lambda model, *_: model.zero_grad(), after_step=change
    )
    scenario.check(stage=stage)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["nesterov", "amsgrad", "NAdam"])
def test_state_dicts_are_the_plain_optimizers(name, stage, transport):
    scenario = Scenario(optimizer=NATIVE.get(name) or FOREIGN[name].optimizer, steps=3)
    plain, plain_optimizer = scenario.plain()
    _, optimizer = scenario.sharded(stage=stage, transport=transport)
    expected = copy.deepcopy(plain_optimizer.state_dict())
    got = optimizer.state_dict()
    assert got["param_groups"] == expected["param_groups"]
    torch.testing.assert_close(got["state"], expected["state"])

    loaded_after, loaded_before = (
        scenario.prepared(stage=stage, transport=transport),
        scenario.fresh(),
    )
    for model, optimizer in (loaded_after, loaded_before):
        model.load_state_dict(plain.state_dict())
        optimizer.load_state_dict(copy.deepcopy(expected))
    aliquot.prepare(*loaded_before, stage=stage, transport=transport)
    scenario.run(plain, plain_optimizer, range(size()), None)
    for pair in (loaded_after, loaded_before):
        assert_same_weights(scenario.run(*pair, [rank()], None)[0], plain, 2e-5)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("kind", [optim.AdamW, optim.NAdam])
def test_state_survives_a_round_trip_in_bf16(kind):
    _, optimizer = Scenario(optimizer=making(kind)).sharded(precision="bf16")
    before = copy.deepcopy(optimizer.state_dict())
    optimizer.load_state_dict(before)
    assert_identical(optimizer.state_dict()["state"][0], before["state"][0])


@pytest.mark.ranks(2)
def test_ranks_with_different_rates_are_refused():
    model = mlp()
    _, optimizer = aliquot.prepare(model, optim.SGD(model.parameters(), lr=0.5 + rank()))
    with pytest.raises(aliquot.Error, match=r"rank 0 .* lr=0\.5, but on rank 1 .* lr=1\.5"):
        optimizer.step()
