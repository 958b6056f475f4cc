"""Under pipelines and tensor splits a rank holds only its part, and whole views still work."""

import pytest
import torch
import torch.distributed as dist
from reference import (
    adamw,
    assert_identical,
    assert_same_on_all_ranks,
    assert_same_weights,
    rank,
    sgd,
    size,
)
from safetensors.torch import save_file
from saved import on_rank_0, peak_growth
from torch import nn
from towers import LAYOUTS, SPREAD, Climb, Tower, batches, token_loss

import aliquot

TOLERANCE = 2e-5
OPTIMIZERS = {
    "sgd": sgd,
    "adamw": adamw,
    "lamb": lambda model: aliquot.Lamb(model.parameters(), lr=0.01, eps=1e-3),
    "adagrad": lambda model: torch.optim.Adagrad(model.parameters(), eps=1e-2),
}


def assert_copies_are_equal(run):
    """Inside the block a rank that holds a parameter sees its own copy, not another's."""
    with aliquot.gathered(run.model):
        seen = [parameter.detach().clone() for parameter in run.model.parameters()]
    for each in seen:
        assert_same_on_all_ranks(each)


def empty_tower():
    with aliquot.empty_weights():
        return Tower()


@pytest.mark.ranks(4)
@pytest.mark.parametrize("layout", SPREAD)
def test_all_start_from_rank_0s_weights_and_keep_their_shapes(layout, transport):
    expected = Climb().weights()
    after_building = torch.get_rng_state()
    for build in (Tower, empty_tower):
        run = Climb(layout, seed=rank(), build=build, transport=transport)
        assert rank() > 0 or torch.equal(torch.get_rng_state(), after_building)
        assert_identical(run.weights(), expected)
        assert all(p.shape == expected[name].shape for name, p in run.model.named_parameters())
        assert torch.equal(run.model.gain, expected["gain"])


@pytest.mark.ranks(4)
def test_ranks_count_through_the_tensor_axis_first():
    def place(layout):
        return tuple(vars(aliquot.layout(Climb(layout).model)).values())[:6]

    assert place("both") == (0, 1, rank() // 2, 2, rank() % 2, 2)
    assert place("pipeline") == (rank() % 2, 2, rank() // 2, 2, 0, 1)
    assert place("uneven") == (0, 1, rank() // 3, 2, 0, 1)


@pytest.mark.ranks(4)
def test_a_rank_holds_its_part_and_one_parameter_while_preparing():
    def wide(width):
        with aliquot.empty_weights():
            return nn.Sequential(*(nn.Linear(width, width, bias=False) for _ in range(32)))

    options = {"pipeline": 2, "cuts": ["16"], "tensor": 2, "tensor_plan": {"*": "row"}}
    aliquot.prepare(wide(8), **options)
    torch.manual_seed(rank())
    model, layer = wide(1024), 4 * 2**20
    with peak_growth() as growth:
        aliquot.prepare(model, **options)
    stats = aliquot.stats(model)
    assert stats.memory["host"]["weights"] == 8 * layer
    assert stats.data_parallel["weights"] == 32 * layer
    assert stats.bytes_sent + stats.bytes_received >= 32 * layer
    # The heap is trimmed once in 32 MiB.
    assert growth.bytes < (8 + 3) * layer + 32 * 2**20, growth.bytes / layer


@pytest.mark.ranks(2)
def test_a_parameter_that_is_elsewhere_says_so():
    model = Climb("pipeline").model
    absent = (model.second if rank() == 0 else model.first).up.weight
    for use in (absent.sum, absent.detach().numpy):
        with pytest.raises(RuntimeError, match=r"up\.weight' is at another pipeline stage"):
            use()
    with pytest.raises(RuntimeError, match="is split among tensor=2 ranks"):
        Climb("tensor").model.first.up.weight.detach().numpy()


@pytest.mark.ranks(4)
@pytest.mark.parametrize("layout", SPREAD)
def test_clipped_training_equals_plain_and_copies_stay_equal(layout, stage):
    options = {"optimizer": sgd, "max_grad_norm": 0.5}
    transport = "c10d" if stage % 2 else "auto"
    run = Climb(layout, stage=stage, transport=transport, **options).train(3)
    assert_same_weights(run.model, Climb(**options).train(3).model, TOLERANCE)
    assert_copies_are_equal(run)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("layout", "name"),
    [("both", "lamb"), ("uneven", "lamb"), ("both", "adamw"), ("uneven", "adagrad")],
)
@pytest.mark.parametrize("stage", [0, 2])
def test_optimizer_state_is_whole_and_can_be_put_back(layout, name, stage):
    optimizer = OPTIMIZERS[name]
    plain = Climb("data", optimizer=optimizer).train(2)
    run = Climb(layout, optimizer=optimizer, stage=stage).train(2)
    torch.testing.assert_close(run.moments(), plain.moments(), atol=1e-4, rtol=1e-4)
    assert_copies_are_equal(run)
    other = Climb(layout, seed=1, optimizer=optimizer, stage=stage)
    other.optimizer.load_state_dict(run.optimizer.state_dict())
    torch.testing.assert_close(other.moments(), run.moments(), atol=0, rtol=0)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("layout", ["both", "both_whole_tie", "uneven"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_copies_stay_equal_in_half_precision(layout, precision):
    run = Climb(layout, optimizer=sgd, precision=precision, stage=1).train(2)
    assert_same_weights(run.model, Climb(optimizer=sgd).train(2).model, 0.03)
    assert_copies_are_equal(run)


@pytest.mark.ranks(4)
def test_an_overflow_at_one_position_skips_the_step_on_all():
    run = Climb("pipeline", precision="fp16")
    before = run.weights()
    run.model.first.norm.bias.register_hook(lambda gradient: gradient * torch.inf)
    stats = aliquot.stats(run.train(1).model)
    assert (stats.skipped_steps, stats.loss_scale) == (1, 2048)
    assert_identical(run.weights(), before)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("layout", ["both", "uneven"])
def test_looking_at_gradients_before_the_step_changes_nothing(layout):
    plain, run, seen = Climb(optimizer=sgd), Climb(layout, optimizer=sgd), []

    def look(*_):
        for name, parameter in plain.model.named_parameters():
            gradient = aliquot.full_grad(run.model, name)
            torch.testing.assert_close(gradient, parameter.grad, atol=TOLERANCE, rtol=TOLERANCE)
        seen.append(aliquot.grad_norm(run.model))

    sum(token_loss(plain.model, tokens) / 4 for tokens in batches(1)).backward()
    run.optimizer.register_step_pre_hook(look)
    run.train(1)
    norm = nn.utils.clip_grad_norm_(plain.model.parameters(), torch.inf)
    assert seen == [pytest.approx(norm.item(), rel=1e-5)] == [aliquot.stats(run.model).grad_norm]
    assert_identical(run.weights(), Climb(layout, optimizer=sgd).train(1).weights())


@pytest.mark.ranks(2)
def test_split_gradients_accumulate_and_clear_in_the_users_own_loop(stage):
    def loop(run):
        model, weight = run.model, run.model.first.down.weight
        for step, clear in enumerate([model.zero_grad, lambda: run.optimizer.zero_grad(False)] * 2):
            for tokens in batches(step)[:2]:
                token_loss(model, tokens).backward()
                if not run.plain:
                    aliquot.grad_norm(model)
            assert weight.grad.shape == weight.shape
            if step == 2:
                weight.grad = torch.arange(200.0).view(10, 20) / 200
            run.optimizer.step()
            clear()
        return model

    expected = loop(Climb(optimizer=sgd))
    assert_same_weights(loop(Climb("tensor", optimizer=sgd, stage=stage)), expected, 1e-4)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("layout", ["both", "both_whole_tie", "uneven"])
@pytest.mark.parametrize("writers", ["all", "last"])
def test_gathered_runs_the_whole_model_and_keeps_writes(layout, writers):
    plain, other, run = Climb(), Climb(seed=1).weights(), Climb(layout)
    tokens = batches(0)[0]
    with aliquot.gathered(run.model), torch.no_grad():
        assert torch.equal(run.model(tokens), plain.model(tokens))
        kept = run.model.first.up.weight.detach().numpy()
        with pytest.raises(aliquot.Error, match="call it after the block"):
            run.weights()
        if writers == "all" or rank() == size() - 1:
            run.model.load_state_dict(other | {"gain": plain.model.gain})
    assert kept.sum() != 0
    plain.model.load_state_dict(other | {"gain": plain.model.gain})
    assert_identical(run.weights(), plain.weights())
    assert_same_weights(run.train(1).model, plain.train(1).model, TOLERANCE)
    assert_copies_are_equal(run)


def scale_all(weights):
    torch._foreach_mul_(weights, 0.9)


def nudge_rows(weights):
    for weight in weights:
        weight.data.view(-1)[1:].add_(1e-5)


def load_fp32(weights):
    for weight in weights:
        weight.copy_(torch.linspace(-1, 1, weight.numel()).view(weight.shape))


def write_raw_and_scale(weights):
    for weight in weights:
        weight.detach().view(-1).view(torch.uint8).numpy()[: weight.element_size()] = 0
        weight.mul_(0.9)


def swap_and_scale(weights):
    for weight in weights:
        kept = weight.clone()
        weight.copy_(torch.full_like(weight, 3)).copy_(kept).mul_(0.9)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("layout", ["both", "uneven"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("writers", ["all", "last"])
@pytest.mark.parametrize(
    "edit", [scale_all, nudge_rows, load_fp32, write_raw_and_scale, swap_and_scale]
)
def test_edits_inside_gathered_act_on_master_weights(layout, precision, writers, edit):
    run = Climb(layout, precision=precision)
    expected = run.weights()
    edit([expected[name] for name, p in run.model.named_parameters() if p.requires_grad])
    del expected["frozen.weight"], expected["frozen.bias"]
    with aliquot.gathered(run.model), torch.no_grad():
        if writers == "all" or rank() == size() - 1:
            edit(list(run.model.parameters()))
    weights = run.weights()
    assert_identical({name: weights[name] for name in expected}, expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("layout", ["pipeline", "tensor"])
@pytest.mark.parametrize("kept_as", [torch.bfloat16, torch.float32])
def test_weights_that_are_put_back_in_a_later_block_keep_their_masters(layout, kept_as):
    run = Climb(layout, precision="bf16").train(1)
    expected = run.weights()
    with aliquot.gathered(run.model), torch.no_grad():
        kept = [weight.to(kept_as, copy=True) for weight in run.model.parameters()]
        for weight in run.model.parameters():
            weight.fill_(3)
    with aliquot.gathered(run.model), torch.no_grad():
        for weight, old in zip(run.model.parameters(), kept, strict=True):
            if rank() == 0:
                weight.copy_(old)
    assert_identical(run.weights(), expected)


@pytest.mark.ranks(2)
def test_a_foreach_copy_of_roundings_keeps_the_masters_of_split_and_whole_weights():
    run = Climb("tensor", precision="bf16").train(1)
    expected, weights = run.weights(), list(run.model.parameters())
    with torch.no_grad():
        torch._foreach_copy_(weights, [weight.clamp(-9, 9) for weight in weights])
    assert_identical(run.weights(), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("layout", ["pipeline", "tensor"])
def test_a_weight_is_given_other_memory_inside_gathered(layout):
    run = Climb(layout, precision="bf16")
    weight = run.model.first.up.weight
    if layout == "tensor":
        with torch.no_grad(), pytest.raises(RuntimeError, match="gathered"):
            weight.set_(torch.zeros(weight.shape, dtype=weight.dtype))
    with aliquot.gathered(run.model), torch.no_grad():
        weight.set_(torch.full_like(weight, 3))
    assert (run.weights()["first.up.weight"] == 3).all()


@pytest.mark.ranks(2)
def test_a_cast_inside_gathered_raises_and_the_other_edits_are_kept():
    run = Climb("tensor")
    cast = run.model.first.down.weight
    with pytest.raises(aliquot.Error, match="cast, move or resize"), aliquot.gathered(run.model):
        run.model.first.up.weight.data.fill_(3)
        cast.data = cast.data.double()
    cast.data = cast.data.float()
    assert (run.weights()["first.up.weight"] == 3).all()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("layout", ["pipeline", "tensor"])
def test_edits_reach_every_copy(layout):
    plain, run = Climb(), Climb(layout)
    with torch.no_grad():
        for each in (plain, run):
            each.model.embed.weight.clamp_(-0.5, 0.5)
            each.model.first.down.weight.data = torch.arange(200.0).view(10, 20)
        assert_identical(run.weights(), plain.weights())
        shared = "embed.weight" if layout == "pipeline" else "first.norm.weight"
        plain.model.get_parameter(shared).add_(1)
        if rank() == 1:
            run.model.get_parameter(shared).add_(1)
    assert_identical(run.weights(), plain.weights())
    assert_copies_are_equal(run)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("layout", ["both", "tensor", "uneven"])
def test_a_file_is_read_straight_into_the_parts(layout, tmp_path):
    expected, path = Climb(seed=3).weights(), tmp_path / "model.safetensors"
    on_rank_0(lambda: save_file({name: each.clone() for name, each in expected.items()}, path))
    assert_identical(Climb(layout, build=empty_tower, weights=path).weights(), expected)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("layout", ["pipeline", "tensor"])
def test_a_refused_budget_gives_the_whole_model_back(layout):
    model, tokens = Climb().model, batches(0)[0]
    with pytest.raises(aliquot.OptionError, match="memory"):
        options = {"memory": 1000, "example": (token_loss, tokens), **LAYOUTS[layout]}
        aliquot.prepare(model, adamw(model), **options)
    assert_identical(model.state_dict(), Climb().weights())
    token_loss(model, tokens).backward()


@pytest.mark.ranks(4)
def test_a_collective_of_the_users_does_not_hold_up_a_data_group():
    def loop(run, passes):
        for tokens in passes:
            token_loss(run.model, tokens).backward()
        dist.barrier()
        run.optimizer.step()
        return run.model

    own = batches(0)[: 3 * (rank() // 2)]
    plain = Climb(optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.05))
    run = Climb("tensor", optimizer=lambda model: torch.optim.SGD(model.parameters(), 0.1))
    assert_same_weights(loop(run, own), loop(plain, batches(0)[:3]), 1e-4)


@pytest.mark.ranks(4)
def test_a_call_for_another_model_does_not_hold_up_a_data_group():
    run, other = Climb("tensor"), Climb("data")
    for tokens in batches(0)[: 2 * (rank() // 2)]:
        token_loss(run.model, tokens).backward()
    other.weights()
    assert aliquot.grad_norm(run.model) > 0
