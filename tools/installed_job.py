"""What check_install.py runs on two ranks in each new environment.

Between them, the cases reach the parts of torch whose layout the engine depends on: autograd's
hooks, the dispatcher, storages, and Gloo.
"""

import copy
import importlib.resources
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import nn

import aliquot
import aliquot.deepspeed as deepspeed

CASES: list[dict[str, Any]] = [
    {"stage": 3},
    {"stage": 2, "transport": "c10d"},
    {"stage": 3, "memory": "2GiB"},
    {"pipeline": 2},
    {"tensor": 2, "tensor_plan": {"0": "column", "2": "row"}},
]
CONFIG = """{
  "train_batch_size": 8, "zero_optimization": {"stage": 3},
  "optimizer": {"type": "Adam", "params": {"lr": 0.05}},  // a comment
}"""


def loss_fn(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
    return nn.functional.mse_loss(model(x), x.flip(1))


def matches_plain_pytorch(options: dict[str, Any]) -> None:
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64), nn.LayerNorm(64))
    model, batches = copy.deepcopy(plain), torch.randn(5, 2, 8, 64)
    reference, optimizer = (torch.optim.SGD(m.parameters(), 0.1, 0.9) for m in (plain, model))
    model, optimizer = aliquot.prepare(
        model, optimizer, example=(loss_fn, batches[0, 0]), **options
    )
    at = aliquot.layout(model)
    for batch in batches:
        aliquot.train_step(model, optimizer, loss_fn, list(batch[at.data_rank :: at.data_size]))
        loss_fn(plain, batch.flatten(0, 1)).backward()
        reference.step()
        reference.zero_grad()
    if weights := aliquot.full_state_dict(model):
        torch.testing.assert_close(weights, plain.state_dict())


def learns_and_saves_as_deepspeed() -> None:
    with tempfile.NamedTemporaryFile("w", suffix=".json") as config:
        print(CONFIG, file=config, flush=True)
        engine, *_ = deepspeed.initialize(model=nn.Linear(8, 1), config=config.name)
    x, losses = torch.randn(4, 8), []
    for _ in range(30):
        losses.append(engine.backward((engine(x) - 1).square().mean()).item())
        engine.step()
    engine.save_checkpoint("run")
    assert losses[-1] < losses[0] / 2, losses


if __name__ == "__main__":
    assert Path(aliquot.__file__).is_relative_to(sys.prefix), aliquot.__file__
    files = importlib.resources.files("aliquot")
    assert all((files / name).is_file() for name in ("py.typed", "_engine.pyi"))
    for case in CASES:
        matches_plain_pytorch(case)
    learns_and_saves_as_deepspeed()
