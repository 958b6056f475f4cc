"""Experts that stay on their ranks, against plain PyTorch."""

import copy
import dataclasses
import functools

import pytest
import torch
from reference import Turn, adamw, assert_same_weights, rank, size
from staged import Staged, next_word, words
from torch import nn
from torch.utils.checkpoint import checkpoint

import aliquot

SIZES = {
    "vocab_size": 53,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
}
FAMILIES = {
    "mixtral": {"num_local_experts": 5},
    "qwen3_moe": {"num_experts": 7, "moe_intermediate_size": 8, "norm_topk_prob": True},
    "deepseek_v3": {
        "n_routed_experts": 8,
        "moe_intermediate_size": 8,
        "n_group": 2,
        "topk_group": 1,
        "first_k_dense_replace": 1,
        "kv_lora_rank": 8,
        "q_lora_rank": 8,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 4,
        "v_head_dim": 8,
    },
    "gpt_oss": {"num_local_experts": 4, "head_dim": 8, "sliding_window": 3},
}


def mixture(family="mixtral", **more):
    from transformers import AutoConfig, AutoModelForCausalLM

    return AutoModelForCausalLM.from_config(
        AutoConfig.for_model(family, **SIZES | FAMILIES[family] | more)
    )


def two(_pipeline, _step):
    return 2


def text(family="mixtral", count=two, **more):
    return Staged(lambda: mixture(family, **more), next_word, words, adamw, count, 0.5, 2, 3e-5)


class Routed(nn.Module):
    """Two experts for each token, and never the last one."""

    def __init__(self, experts, count=5):
        super().__init__()
        self.router = nn.Linear(9, count - 1)
        self.experts = experts
        self.shared = nn.Linear(9, 9)

    def forward(self, x):
        weights, numbers = self.router(x).softmax(-1).topk(2)
        if not isinstance(self.experts, nn.ModuleList):
            return self.shared(x) + self.experts(x, numbers, weights)
        result = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            rows, choices = torch.where(numbers == number)
            if len(rows):
                result = result.index_add(0, rows, expert(x[rows]) * weights[rows, choices, None])
        return self.shared(x) + result


class Stacked(nn.Module):
    def __init__(self, count=5, width=12):
        super().__init__()
        self.num_experts = count
        self.up = nn.Parameter(torch.randn(count, 9, width) / 3)
        self.down = nn.Parameter(torch.randn(count, width, 9) / width**0.5)

    def forward(self, x, numbers, weights):
        result = torch.zeros_like(x)
        for number in numbers.unique().tolist():
            rows, choices = torch.where(numbers == number)
            own = (x[rows] @ self.up[number]).tanh() @ self.down[number]
            result = result.index_add(0, rows, own * weights[rows, choices, None])
        return result


def listed(count=5, width=12):
    return nn.ModuleList(
        nn.Sequential(nn.Linear(9, width), nn.Tanh(), nn.Linear(width, 9)) for _ in range(count)
    )


def layers(kind, count=5, width=12, **settings):
    def build():
        return nn.Sequential(
            nn.Linear(9, 9), *(Routed(kind(count, width), count) for _ in range(2))
        )

    return Staged(build, **{"optimizer": adamw, "count": two, "steps": 2} | settings)


KINDS = pytest.mark.parametrize("kind", [Stacked, listed])


@pytest.mark.ranks(3)
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("code", ["grouped_mm", "eager"])
def test_transformers_mixtures_train_as_in_plain_pytorch(family, code):
    model, *_ = text(family, experts_implementation=code).check(experts=3, transport="c10d")
    assert aliquot.layout(model) == aliquot.Layout(rank(), 3, 0, 1, 0, 1, 0, 1, rank(), 3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", FAMILIES)
def test_so_they_do_on_ranks_that_also_share_the_sample(family):
    text(family).check(experts=2, context=2)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_and_under_context_parallelism_alone(family):
    text(family).check(context=2)


@pytest.mark.ranks(4)
@KINDS
@pytest.mark.parametrize(
    "options",
    [
        {"experts": 4, "transport": "c10d"},
        {"experts": 2, "transport": "c10d"},
        {"experts": 2, "stage": 1},
        {"experts": 4, "stage": 2, "activations": "recompute"},
        {"experts": 2, "shard_within": 2},
        {"experts": 2, "offload": "disk"},
        {"experts": 4, "memory": "1GiB"},
        {"experts": 2, "pipeline": 2},
        {"experts": 2, "pipeline": 2, "schedule": "zero-bubble"},
    ],
    ids=str,
)
def test_other_mixtures_do_on_any_layout(kind, options, tmp_path):
    layers(kind).check(offload_dir=tmp_path, **options)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("options", [{"tensor": 2}, {"pipeline": 2, "context": 2}], ids=str)
def test_it_combines_with_the_other_axes(options):
    text().check(experts=2, **options)


@pytest.mark.ranks(4)
@KINDS
def test_there_may_be_fewer_experts_than_ranks(kind):
    layers(kind, 3).check(experts=4, transport="c10d")


@pytest.mark.ranks(4)
@KINDS
@pytest.mark.parametrize("options", [{}, {"pipeline": 2, "schedule": "1f1b"}], ids=str)
def test_ranks_may_make_different_numbers_of_passes(kind, options):
    scenario = layers(kind)
    scenario.count = lambda pipeline, step: (pipeline + step) % 3 + step
    scenario.check(experts=2, transport="c10d", **options)


@pytest.mark.ranks(2)
@KINDS
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_layer_sends_its_tokens_again(kind, reentrant):
    def loss(model, x):
        y = model[0](x)
        for layer in model[1:]:
            y = checkpoint(layer, y, use_reentrant=reentrant)
        return (y - x).square().mean()

    layers(kind, loss=loss).check(experts=2)


@pytest.mark.ranks(2)
@KINDS
def test_an_optimizer_that_runs_its_own_step_is_given_whole_tensors(kind):
    layers(
        kind, optimizer=lambda model: torch.optim.Adagrad(model.parameters(), 0.1, eps=1e-2)
    ).check(experts=2, transport="c10d")


def one_step(model, optimizer):
    before = aliquot.stats(model)
    model(Turn(rank(), 0).numbers(16, 9)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    return before, aliquot.stats(model)


@pytest.mark.ranks(2)
@KINDS
@pytest.mark.parametrize("stage", [1, 3])
def test_an_expert_lives_on_one_rank_and_is_never_sent(kind, stage):
    model, optimizer = layers(kind, 6, 2048).prepared(
        experts=2, stage=stage, transport="c10d", unit_bytes=None
    )
    before, after = one_step(model, optimizer)
    experts = sum(each.nbytes for name, each in model.named_parameters() if "experts" in name)
    assert after.bytes_sent - before.bytes_sent < experts / 50
    assert after.memory["host"]["weights"] < 0.51 * experts
    assert after.memory["host"]["optimizer"] < 1.02 * experts


@pytest.mark.ranks(1, 2)
@KINDS
def test_only_the_offloaded_experts_that_have_tokens_are_read(kind, tmp_path):
    model, _ = layers(kind, 32, 2048).prepared(experts=size(), offload="disk", offload_dir=tmp_path)
    for _ in range(2):  # The first pass also tries an expert of each stack.
        before = aliquot.stats(model).disk_bytes_read
        with torch.no_grad():
            model(Turn(0, 0).numbers(1, 9))
    experts = sum(each.nbytes for name, each in model.named_parameters() if "experts" in name)
    assert aliquot.stats(model).disk_bytes_read - before < 3 / 32 * experts


@pytest.mark.ranks(2)
@KINDS
def test_a_hook_sees_the_gradient_of_its_own_ranks_tokens(kind):
    def gradients(**options):
        model, optimizer = layers(kind).fresh()
        if options:
            aliquot.prepare(model, optimizer, **options)
        seen = []
        for each in model[1].experts.parameters():
            each.register_hook(lambda gradient: seen.append(gradient.sum().item()))
        model(Turn(rank(), 0).numbers(16, 9)).sum().backward()
        optimizer.step()
        return sorted(seen)

    assert gradients(experts=2) == pytest.approx(gradients(), abs=1e-4)


@pytest.mark.ranks(2)
@KINDS
def test_one_rank_may_evaluate_alone_and_a_copy_is_a_plain_model(kind):
    scenario = layers(kind)
    model, _ = scenario.prepared(experts=2, transport="c10d")
    x = Turn(0, 0).numbers(7, 9)
    if rank() == 1:
        with torch.no_grad():
            torch.testing.assert_close(model(x), scenario.fresh()[0](x))
    assert_same_weights(model, scenario.fresh()[0])
    torch.testing.assert_close(copy.deepcopy(model)(x), scenario.fresh()[0](x))


@pytest.mark.ranks(2)
@KINDS
def test_gradients_that_other_ranks_compute_are_not_given_as_this_ones(kind):
    model, _ = layers(kind).prepared(experts=2)
    loss = model(Turn(rank(), 0).numbers(16, 9)).sum()
    with pytest.raises(RuntimeError, match=r"torch\.autograd\.grad cannot give"):
        torch.autograd.grad(loss, list(model[2].experts.parameters()), allow_unused=True)


@pytest.mark.ranks(2)
def test_experts_of_another_name_are_found_by_a_pattern():
    def build():
        model = Routed(listed())
        model.ffns = model.experts
        del model._modules["experts"]
        vars(model)["experts"] = model.ffns
        return model

    scenario = Staged(build, count=two, steps=2)
    with pytest.raises(aliquot.OptionError, match=r"would divide nothing.*expert_modules"):
        scenario.prepared(experts=2)
    with pytest.raises(aliquot.OptionError, match="cannot divide 'router'"):
        scenario.prepared(experts=2, expert_modules=["router"])
    scenario.check(experts=2, expert_modules=["ffns"])


class Normalizing(Stacked):
    def forward(self, x, numbers, weights):
        return super().forward(x, numbers, weights / weights.sum(-1, keepdim=True))


class Dropping(Stacked):
    def forward(self, x, numbers, weights):
        return nn.functional.dropout(super().forward(x, numbers, weights), 0.3)


class WithGains(Stacked):
    def __init__(self):
        super().__init__()
        self.gains = [1.0, 2.0, 3.0, 4.0, 5.0]

    def forward(self, x, numbers, weights):
        return super().forward(x, numbers, weights * torch.tensor(self.gains)[numbers])


class Penalized(nn.Linear):
    def forward(self, x):
        result = super().forward(x)
        self.penalty = result.square().mean()
        return result


class Scaled(nn.Linear):
    scale = 1.0

    def forward(self, x):
        return super().forward(x) * self.scale


def each_of_five(make):
    return lambda: nn.ModuleList(make() for _ in range(5))


def checkpointing(model, x):
    experts = list(model.experts)
    for expert in experts:
        expert._call_impl = functools.partial(checkpoint, expert._call_impl, use_reentrant=False)
    result = model(x)
    for expert in experts:
        del expert._call_impl
    return result


def penalizing(model, x):
    return model(x) + sum(vars(each).pop("penalty", 0) for each in model.experts)


def scaling(model, x):
    for expert in model.experts:
        expert.scale = float(x[0, 0])
    return model(x)


UNUSUAL = {
    "weights that are normalized": (Normalizing, nn.Module.__call__),
    "dropout in a stack": (Dropping, nn.Module.__call__),
    "a number for each expert": (WithGains, nn.Module.__call__),
    "dropout in a list": (
        each_of_five(lambda: nn.Sequential(nn.Linear(9, 9), nn.Dropout(0.3))),
        nn.Module.__call__,
    ),
    "a checkpoint for each expert": (listed, checkpointing),
    "an expert that keeps a loss": (each_of_five(lambda: Penalized(9, 9)), penalizing),
    "an attribute for each batch": (each_of_five(lambda: Scaled(9, 9)), scaling),
}


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:the weights of")
@pytest.mark.parametrize("name", UNUSUAL)
@pytest.mark.parametrize("context", [1, 2])
def test_experts_that_are_not_pure_functions_give_plain_pytorchs_weights(name, context):
    make, call = UNUSUAL[name]

    def train(model, optimizer, parts):
        for step in range(2):
            for part in parts:
                torch.manual_seed(10 * step + part)
                (
                    call(model, Turn(part, step).numbers(7, 9)).square().mean() / len(parts)
                ).backward()
            optimizer.step()
            optimizer.zero_grad()
        return model

    scenario = Staged(lambda: Routed(make()))
    ours = train(*scenario.prepared(experts=2, context=context, example=None), [rank() // context])
    assert_same_weights(ours, train(*scenario.fresh(), range(2 // context)), 1e-5)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:the weights of")
def test_lora_on_stacked_experts_leaves_their_homes_as_they_are():
    import peft

    def build():
        stacks = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        lora = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=stacks)
        return peft.get_peft_model(mixture(), lora)

    model, *_ = dataclasses.replace(text(), build=build).check(experts=2)
    assert "mlp.experts.base_layer" in aliquot.stats(model).plan
