"""Random models, per-rank control flow and options all give plain PyTorch's weights."""

import random

import pytest
import torch
from reference import Scenario, adamw, sgd
from torch import nn
from torch.utils.checkpoint import checkpoint


class RandomModel(nn.Module):
    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        self.width = draw.choice([1, 3, 8, 17])
        self.stem = nn.Linear(self.width, self.width)
        self.blocks = nn.ModuleList(self.block(draw) for _ in range(draw.randint(1, 7)))
        for block in self.blocks:
            if isinstance(block, nn.Linear) and draw.random() < 0.4:
                block.weight = self.stem.weight
            elif draw.random() < 0.2:
                block.requires_grad_(False)

    def block(self, draw):
        kind, width = draw.randrange(4), self.width
        if kind == 0:
            return nn.Linear(width, width, bias=draw.random() < 0.5)
        if kind == 1:
            return nn.PReLU(width) if width < 8 else nn.LayerNorm(width)
        if kind == 2:
            return nn.GRUCell(width, width)
        inner = draw.choice([1, 5, 40, 1300])
        return nn.Sequential(nn.Linear(width, inner), nn.Tanh(), nn.Linear(inner, width))


def random_scenario(seed):
    def draw_for(*key):
        return random.Random(repr((seed, *key)))

    def loss(model, turn):
        draw = draw_for(turn.rank * diverge, turn.step, turn.index)
        x = model.stem(turn.numbers(4, model.width))
        for block in draw.choices(model.blocks, k=draw.randint(0, 6)):
            reentrant = draw.choice([None, None, True, False])
            change = (
                block(x) if reentrant is None else checkpoint(block, x, use_reentrant=reentrant)
            )
            x = x + change.tanh()
        return (x - 1).sin().mean()

    @torch.no_grad()
    def between_steps(model, _optimizer, step):
        draw = draw_for("between", step)
        if draw.random() < 0.3:
            draw.choice(list(model.parameters())).mul_(0.9)
        if draw.random() < 0.3:
            for parameter in draw.choice(model.blocks).parameters():
                if parameter is not model.stem.weight:
                    parameter.requires_grad_(not parameter.requires_grad)

    def clear(model, optimizer, step):
        draw = draw_for("clear", step)
        if draw.random() < 0.85:
            draw.choice([model, optimizer]).zero_grad(set_to_none=draw.random() < 0.7)

    def passes(rank, step):
        least = int(rank == step == 0)
        return draw_for("passes", rank * diverge, step).randint(least, 3)

    draw = draw_for()
    diverge = draw.random() < 0.8
    options = {
        "stage": draw.randrange(4),
        "transport": draw.choice(["auto", "c10d"]),
        "unit_bytes": draw.choice([1, 200, 3000, 10**6, None]),
    }
    optimizers = [sgd, adamw, lambda model: torch.optim.Adamax(model.parameters(), 0.01, eps=1e-2)]
    return Scenario(
        lambda: RandomModel(seed),
        loss,
        draw.choice(optimizers),
        passes,
        clear=clear,
        after_step=between_steps,
        clip=draw.choice([None, 0.3]),
        steps=4,
        tolerance=3e-5,
        options=options,
    )


@pytest.mark.ranks(1, 2, 3, 4)
@pytest.mark.parametrize("index", range(30))
def test_a_random_job(index, job_size):
    random_scenario(100 * job_size + index).check()
