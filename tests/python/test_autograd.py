"""All of autograd, on sharded weights."""

import functools
import threading

import pytest
import torch
from reference import Scenario, Turn, chain, linears, mlp, regression
from torch import nn
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import aliquot


def used_twice(run):
    def loss(model, turn):
        main = run(model["a"], turn.numbers(6, 9).requires_grad_())
        extra = run(model["a"], run(model["b"], turn.numbers(6, 9, salt=1).requires_grad_()))
        return model["c"](main).square().mean() + extra.sin().mean()

    return Scenario(lambda: linears("abc"), loss, passes=lambda rank, step: 2)


def backward_twice(loss, _model, _turn):
    loss.backward(retain_graph=True)
    (2 * loss).backward()


def gradient_penalty(model, turn):
    x = turn.numbers(6, 9).requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return (slope.norm(dim=1) - 1).square().mean()


def one_inner_step(model, turn):
    names, weights = zip(*model.named_parameters(), strict=True)
    slopes = torch.autograd.grad(regression(model, turn), weights, create_graph=True)
    adapted = {n: w - 0.1 * s for n, w, s in zip(names, weights, slopes, strict=True)}
    return torch.func.functional_call(model, adapted, turn.numbers(6, 9, salt=2)).square().mean()


def with_torch_func(model, turn):
    return torch.func.jacrev(model)(turn.numbers(9)).square().sum()


def selectively_recomputed(model, turn):
    contexts = functools.partial(
        create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
    )
    return checkpoint(regression, model, turn, use_reentrant=False, context_fn=contexts)


def assign_by_hand(loss, model, _turn):
    slopes = torch.autograd.grad(loss, list(model.parameters()))
    for parameter, slope in zip(model.parameters(), slopes, strict=True):
        prepared = type(parameter.grad) is not torch.Tensor
        parameter.grad = slope if prepared else parameter.grad + slope


def hooked():
    model = mlp()
    model[0].weight.register_hook(lambda gradient: gradient.tril())
    model[3].register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] * 2,))
    model[5].register_forward_hook(lambda module, _, output: output + module.weight.sum())
    return model


def frozen_base():
    model = linears(["down", "up", "base"])
    model["norm"] = nn.LayerNorm(9).requires_grad_(False)
    model["base"].requires_grad_(False)
    return model


def adapter(model, turn):
    def block(x):
        return model["base"](model["norm"](model["base"](x) + model["up"](model["down"](x))))

    return checkpoint(block, turn.numbers(6, 9), use_reentrant=False).square().mean()


def thaw_and_freeze(model, _optimizer, step):
    model["base"].requires_grad_(step in (0, 1, 3))
    model["up"].requires_grad_(step != 1)


def under_autocast(model, turn):
    with torch.autocast("cpu", torch.bfloat16):
        return model(turn.numbers(6, 9)).float().square().mean()


def on_another_thread(model, turn):
    losses = []
    thread = threading.Thread(target=lambda: losses.append(regression(model, turn)))
    thread.start()
    thread.join()
    return losses[0]


def with_sparse_weights(model, turn):
    """The values of a sparse tensor are a view of what it was made from."""
    diagonal = torch.arange(9).repeat(2, 1)
    values = model["b"].bias.detach()
    matrix = torch.sparse_coo_tensor(diagonal, values, (9, 9), check_invariants=False)
    return (model["a"](turn.numbers(6, 9)) @ (matrix * 0.5).to_dense()).square().mean()


def with_a_weight_as_tangent(model, turn):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(turn.numbers(9), model["b"].bias)
        slope = forward_ad.unpack_dual(dual.sin()).tangent
    return model["a"](slope).square().mean()


SCENARIOS = {
    "used_twice": used_twice(lambda layer, x: layer(x)),
    "checkpointed": used_twice(lambda layer, x: checkpoint(layer, x, use_reentrant=False)),
    "reentrant": used_twice(lambda layer, x: checkpoint(layer, x, use_reentrant=True)),
    "kept_graph": Scenario(backward=backward_twice),
    "gradient_penalty": Scenario(loss=gradient_penalty),
    "second_order": Scenario(loss=one_inner_step),
    "torch_func": Scenario(loss=with_torch_func),
    "selective_checkpoint": Scenario(loss=selectively_recomputed),
    "some_inputs": Scenario(backward=lambda loss, m, _: loss.backward(inputs=[m[3].weight])),
    "assigned_gradients": Scenario(backward=assign_by_hand),
    "hooks": Scenario(hooked),
    "frozen_base": Scenario(frozen_base, adapter),
    "thaw_and_freeze": Scenario(frozen_base, adapter, after_step=thaw_and_freeze),
    "vmap": Scenario(loss=lambda m, turn: torch.vmap(m)(turn.numbers(6, 9)).square().mean()),
    "autocast": Scenario(loss=under_autocast, steps=1),
    "sparse_weights": Scenario(lambda: linears("ab"), with_sparse_weights),
    "weight_as_tangent": Scenario(lambda: linears("ab"), with_a_weight_as_tangent),
    "other_thread": Scenario(loss=on_another_thread),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", SCENARIOS)
def test_weights_are_plain_pytorchs(name, stage, transport):
    SCENARIOS[name].check(stage=stage, transport=transport)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["used_twice", "checkpointed", "reentrant"])
def test_both_uses_count_in_bf16(name, stage):
    scenario = SCENARIOS[name]
    plain, _ = scenario.fresh()
    model, _ = scenario.prepared(stage=stage, precision="bf16")
    for index in range(2):
        scenario.loss(plain, Turn(0, 0, index)).backward()
        scenario.loss(model, Turn(0, 0, index)).backward()
    got = aliquot.full_grad(model, "a.weight")
    torch.testing.assert_close(got, plain["a"].weight.grad, atol=3e-3, rtol=0.02)


@pytest.mark.ranks(2)
def test_a_post_accumulate_hook_sees_and_may_change_this_passs_gradient(stage):
    def build():
        model = mlp()
        model[0].bias.register_post_accumulate_grad_hook(lambda p: seen.append(p.grad[:3].zero_()))
        return model

    seen = []
    Scenario(build).check(stage=stage)
    assert len(seen) == 5 * 3


@pytest.mark.ranks(2)
def test_a_graph_from_before_the_step_is_refused_as_in_pytorch(stage, transport):
    model, optimizer = Scenario().prepared(stage=stage, transport=transport)
    loss = regression(model, Turn(0, 0))
    loss.backward(retain_graph=True)
    optimizer.step()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.ranks(2)
def test_training_goes_on_after_a_backward_pass_that_threw(stage, transport):
    def interrupt(_gradient):
        raise MemoryError

    def spoil(model, optimizer, step):
        hook = model["a"].weight.register_hook(interrupt)
        with pytest.raises(MemoryError):
            chain(model, "abc", Turn(5, step)).backward()
        hook.remove()
        optimizer.zero_grad()

    scenario = Scenario(lambda: linears("abc"), lambda m, t: chain(m, "abc", t), after_step=spoil)
    scenario.check(stage=stage, transport=transport)
