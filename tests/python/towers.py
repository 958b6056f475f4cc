"""A small tied model, the layouts of 2 and 4 ranks for it, and a run that is alike on them all."""

import torch
from reference import Turn, adamw
from torch import nn

import aliquot

PLAN = {"embed": "vocabulary", "*.up": "column parts=2", "*.down": "row"}
MICRO_BATCHES = 4


def split(tensor, vocabulary=True):
    plan = PLAN | {"head": "vocabulary"} if vocabulary else {k: PLAN[k] for k in ("*.up", "*.down")}
    return {"tensor": tensor, "tensor_plan": plan}


LAYOUTS = {
    "data": {},
    "pipeline": {"pipeline": 2, "cuts": ["second"]},
    "tensor": split(2),
    "tensor4": split(4, vocabulary=False),
    "uneven": {"pipeline": 2, "cuts": ["second"], "replicas": [3, 1]},
    "both": {"pipeline": 2, "cuts": ["second"], **split(2)},
    "both_whole_tie": {"pipeline": 2, "cuts": ["second"], **split(2, vocabulary=False)},
}
SPREAD = [name for name in LAYOUTS if name != "data"]


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x):
        gate, value = self.up(self.norm(x)).chunk(2, -1)
        return x + self.down(gate.tanh() * value)


class Tower(nn.Module):
    """Its head is tied to its embedding; a layer is frozen, one unused, and one is empty."""

    def __init__(self, width=10, vocabulary=37):
        super().__init__()
        self.nothing = nn.Parameter(torch.zeros(0, 3))
        self.embed = nn.Embedding(vocabulary, width)
        self.first, self.second = Block(width), Block(width)
        self.frozen = nn.Linear(width, width).requires_grad_(False)
        self.unused = nn.Linear(2, 2)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embed.weight
        self.register_buffer("gain", torch.rand(width) + 0.5)

    def forward(self, tokens):
        return self.head(self.frozen(self.second(self.first(self.embed(tokens) * self.gain))))


def token_loss(model, tokens):
    return nn.functional.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten() // 2)


def batches(step):
    return [Turn(0, step, index).tokens(2, 5) for index in range(MICRO_BATCHES)]


class Climb:
    """Trained on the same micro-batches whatever the layout. With none, it is plain PyTorch."""

    def __init__(self, layout=None, seed=0, optimizer=adamw, build=Tower, **options):
        torch.manual_seed(seed)
        self.model = build()
        self.optimizer = optimizer(self.model)
        self.plain, self.clip, self.step = layout is None, options.get("max_grad_norm"), 0
        if not self.plain:
            options = {"unit_bytes": 400, "timeout": 60} | LAYOUTS[layout] | options
            aliquot.prepare(self.model, self.optimizer, **options)

    def train(self, until, loss=token_loss):
        for self.step in range(self.step + 1, until + 1):  # noqa: B020
            if not self.plain:
                place = aliquot.layout(self.model)
                own = batches(self.step)[place.data_rank :: place.data_size]
                aliquot.train_step(self.model, self.optimizer, loss, own)
                continue
            for tokens in batches(self.step):
                (loss(self.model, tokens) / MICRO_BATCHES).backward()
            if self.clip:
                nn.utils.clip_grad_norm_(self.model.parameters(), self.clip)
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def save(self, folder, **options):
        aliquot.save(folder, self.model, self.optimizer, {"step": self.step}, **options)
        return self

    def load(self, folder):
        self.step = aliquot.load(folder, self.model, self.optimizer)["step"]
        return self

    def weights(self):
        return self.model.state_dict() if self.plain else aliquot.full_state_dict(self.model)

    def moments(self):
        return self.optimizer.state_dict()["state"]
