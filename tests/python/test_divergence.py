"""Ranks that do different things still get plain PyTorch's weights."""

import time

import pytest
import torch
import torch.distributed as dist
from reference import (
    Scenario,
    Turn,
    adamw,
    assert_identical,
    assert_same_weights,
    chain,
    linears,
    rank,
    size,
)
from test_transparency import Decoder, next_token

import aliquot


def routed(choose, **settings):
    return Scenario(
        lambda: linears("abcdefgh"), lambda m, turn: chain(m, choose(turn), turn), **settings
    )


def summed_in_rank_order(model, turn):
    x = turn.numbers(6, 9)
    return sum(model[name](x).square().mean() for name in ("ab" if turn.rank else "ba"))


def log_the_loss(model, _optimizer, _step):
    dist.all_reduce(torch.ones(1))


def pass_a_note(_model, _optimizer, _step):
    if rank() < 2:
        (dist.recv if rank() else dist.send)(torch.ones(1), 1 - rank())


SCENARIOS = {
    "other_order": Scenario(lambda: linears("ab"), summed_in_rank_order),
    "reversed": routed(lambda turn: "abcdefgh"[:: 1 if turn.rank else -1]),
    "other_experts": routed(lambda turn: "abc"[(turn.rank + turn.step) % 3] + "d", clip=0.05),
    "encoder_on_one_rank": routed(lambda turn: "h" if turn.rank else "abcdefgh"),
    "alternate_heads": routed(lambda turn: "a" + "bc"[turn.step % 2], optimizer=adamw),
    "uneven_passes": Scenario(passes=lambda rank, step: (2 * rank + step) % 4),
    "send_before_the_step": Scenario(
        passes=lambda rank, step: int(rank != 1), before_step=pass_a_note
    ),
    "a_rank_without_data": Scenario(passes=lambda rank, step: int(rank != 1)),
    "a_step_without_data": Scenario(passes=lambda rank, step: int(step != 2), optimizer=adamw),
    "collective_before_the_step": routed(
        lambda turn: "h" if turn.rank else "abcdefgh",
        passes=lambda rank, step: (3, 1, 0)[rank],
        before_step=log_the_loss,
    ),
}


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("name", SCENARIOS)
def test_weights_are_plain_pytorchs(name, stage, transport):
    SCENARIOS[name].check(stage=stage, transport=transport)


@pytest.mark.ranks(2)
def test_an_unused_parameter_and_its_state_are_left_exactly_alone(stage, transport):
    scenario = routed(lambda turn: "ab" if turn.step == 0 else "a", optimizer=adamw)
    states = []

    def remember(model, optimizer, _step):
        states.append((aliquot.full_state_dict(model), optimizer.state_dict()["state"]))

    scenario.after_step = remember
    scenario.sharded(stage=stage, transport=transport, unit_bytes="1MiB")
    (first, first_state), (last, last_state) = states[0], states[-1]
    assert torch.equal(first["b.weight"], last["b.weight"])
    assert torch.equal(scenario.fresh()[0]["c"].weight, last["c.weight"])
    assert_identical(first_state[2], last_state[2])
    assert (last_state[0]["step"], last_state[2]["step"], len(last_state)) == (5, 1, 4)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("stage", [1, 3])
def test_timing_does_not_change_a_bit(stage, transport):
    def trained(slow_rank):
        def loss(model, turn):
            time.sleep(0.02 * (turn.rank == slow_rank))
            return chain(model, "abcdefgh"[turn.rank :: 1 + turn.index], turn)

        scenario = Scenario(lambda: linears("abcdefgh"), loss, passes=lambda r, s: 1 + r, steps=2)
        model, _ = scenario.sharded(stage=stage, transport=transport, precision="bf16")
        return aliquot.full_state_dict(model)

    assert_identical(trained(0), trained(2))


@pytest.mark.ranks(2)
def test_decoding_to_different_lengths(stage, transport):
    def decode_into(outputs):
        @torch.inference_mode()
        def decode(model, _optimizer, step):
            tokens = Turn(0, step).tokens(1, 2)
            for _ in range(2 + 5 * rank()):
                choice = model.head(model.hidden(tokens))[:, -1:].argmax(-1)
                tokens = torch.cat([tokens, choice], 1)
            outputs.append(tokens.tolist())

        return Scenario(Decoder, next_token, after_step=decode)

    expected, got = [], []
    plain, _ = decode_into(expected).plain()
    model, _ = decode_into(got).sharded(stage=stage, transport=transport)
    assert got == expected
    assert_same_weights(model, plain)


@pytest.mark.ranks(2, 3)
def test_one_rank_evaluates_while_the_others_wait_in_a_barrier(stage, transport):
    def evaluate(model, _optimizer, step):
        if rank() == size() - 1:
            with torch.no_grad():
                next_token(model.eval(), Turn(9, step))
            model.train()
        if step % 2:
            dist.barrier()

    Scenario(Decoder, next_token, after_step=evaluate).check(stage=stage, transport=transport)


@pytest.mark.ranks(2)
def test_a_rank_serves_a_model_that_it_has_dropped(transport):
    plain, _ = Scenario().fresh()
    model, optimizer = Scenario().prepared(transport=transport)
    if rank() == 1:
        del model, optimizer
    dist.barrier()
    if rank() == 0:
        assert torch.equal(model(torch.ones(9)), plain(torch.ones(9)))
