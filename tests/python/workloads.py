"""Models whose memory is worth measuring, and a run under a budget to measure."""

import re
import tempfile

import torch
from footprint import mark_baseline
from test_activations import UNet
from torch import nn

import aliquot

MIB = 2**20


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attend = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x):
        heads = self.attend(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + attended.transpose(1, 2).flatten(2)
        return x + nn.functional.dropout(self.mix(x), 0.1)


def language_model(width, layers, words=256):
    blocks = (Block(width) for _ in range(layers))
    return nn.Sequential(nn.Embedding(words, width), *blocks, nn.Linear(width, words))


def next_word(model, tokens):
    return nn.functional.cross_entropy(model(tokens).flatten(0, 1).float(), tokens.flatten())


def reconstruct(model, x):
    return (model(x) - x).square().mean()


def after_augmenting(model, tokens):
    with torch.no_grad():
        noise = torch.rand(*tokens.shape, 1500).sqrt().mean(-1)
    return next_word(model, tokens * (noise > 0))


def unrolled(cell, steps):
    state = torch.zeros(32, 64)
    for step in steps:
        state = cell(step, state)
    return state.square().mean()


# Each: the model, its loss, a batch of a given scale, and options.
WORKLOADS = {
    "unet": (UNet, reconstruct, lambda scale: torch.randn(1, 1, 48 * scale, 64, 64), {}),
    "long": (
        lambda: language_model(32, 12),
        next_word,
        lambda scale: torch.randint(256, (96 * scale, 48)),
        {},
    ),
    "augmented": (
        lambda: language_model(32, 4),
        after_augmenting,
        lambda scale: torch.randint(256, (96 * scale, 48)),
        {},
    ),
    "wordy": (
        lambda: language_model(32, 2, words=4096),
        next_word,
        lambda scale: torch.randint(256, (16 * scale, 48)),
        {},
    ),
    "recurrent": (
        lambda: nn.RNNCell(1, 64),
        unrolled,
        lambda scale: torch.randn(300 * scale, 32, 1),
        {},
    ),
    "wide": (
        lambda: language_model(384, 8),
        next_word,
        lambda scale: torch.randint(256, (2 * scale, 16)),
        {"precision": "bf16"},
    ),
}


def build(name):
    make, loss_fn, make_batch, options = WORKLOADS[name]
    if name == "wide":
        with aliquot.empty_weights():
            model = make()
    else:
        model = make()
    return model, torch.optim.AdamW(model.parameters()), loss_fn, make_batch, options


def smallest_in(error):
    return int(re.search(r"smallest that would do is (\d+) MiB", str(error))[1]) * MIB


def train(name, memory, disk, scale=1, steps=2, passes=1, hold_outputs=False, tile_bytes=0):
    """Gives the stats and the last loss, or the error's text."""
    torch.manual_seed(0)
    nn.Linear(1, 1)  # A forked process has none of the libraries' pages yet.
    mark_baseline()
    model, optimizer, loss_fn, make_batch, options = build(name)
    with tempfile.TemporaryDirectory() as folder:
        try:
            aliquot.prepare(
                model,
                optimizer,
                memory=memory,
                example=(loss_fn, make_batch(1)),
                offload_dir=folder if disk else None,
                tile_bytes=tile_bytes,
                **options,
            )
            held = {}
            if hold_outputs:
                model.register_forward_hook(lambda _, __, outputs: held.update(last=outputs))
            for _ in range(steps):
                for _ in range(passes):
                    loss = loss_fn(model, make_batch(scale))
                    loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        except RuntimeError as error:
            return str(error)
        return aliquot.stats(model), loss.item()
