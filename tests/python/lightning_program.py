"""Runs of Lightning. Its arguments: "plain" or "aliquot", a folder, and the runs."""

import os
import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from torch import nn
from torch.utils.data import DataLoader

import aliquot
from aliquot.lightning import Strategy

OURS, FOLDER, RANKS = sys.argv[1] == "aliquot", Path(sys.argv[2]), int(os.environ["WORLD_SIZE"])


class Net(pl.LightningModule):
    def configure_model(self):
        if not hasattr(self, "body"):
            torch.manual_seed(0)
            self.body = nn.Sequential(nn.Linear(9, 7), nn.Tanh(), nn.Linear(7, 1))
            self.outside = nn.Parameter(torch.ones(1))

    def training_step(self, x, _index):
        return (self.body(x) * self.outside - 5 * x[:, :1]).square().mean()

    def validation_step(self, x, index):
        self.log("loss", self.training_step(x, index), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.body.parameters(), 0.1, momentum=0.9)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Manual(Net):
    """Two optimizers, which it steps itself."""

    def training_step(self, x, index):
        loss = super().training_step(x, index)
        if self.training:
            self.manual_backward(loss * RANKS / 6)
            for optimizer in self.optimizers() if (index + 1) % (6 // RANKS) == 0 else ():
                optimizer.step()
                optimizer.zero_grad()
        return loss

    def configure_optimizers(self):
        return [torch.optim.SGD(self.body[i].parameters(), 0.05, momentum=0.5) for i in (0, 2)]


def make_trainer(name, out, epochs):
    own = {"accumulate_grad_batches": 6 // RANKS, "gradient_clip_val": 1.0}
    own = {} if name == "manual" else own
    if OURS:
        own["strategy"] = Strategy(state_dict_type="sharded" if name == "sharded" else "full")
        own["plugins"] = TorchElasticEnvironment()
    saver = pl.callbacks.ModelCheckpoint(out, "{epoch}", save_top_k=-1, save_last=True)
    return pl.Trainer(
        accelerator="cpu",
        devices=RANKS,
        max_epochs=epochs,
        precision="bf16-mixed" if name == "half" else "32-true",
        callbacks=saver,
        logger=False,
        enable_progress_bar=False,
        **own,
    )


def run(label):
    name, _, resumed = label.partition(":")
    out = FOLDER / f"{sys.argv[1]}-{RANKS}-{name}{'-resumed' if resumed else ''}"
    loader = DataLoader(torch.randn(36, 9, generator=torch.Generator().manual_seed(1)), 2)
    if RANKS > 1:
        sampler = torch.utils.data.DistributedSampler(
            loader.dataset, RANKS, int(os.environ["RANK"]), shuffle=False
        )
        loader = DataLoader(loader.dataset, 2, sampler=sampler)
    model = Manual() if name == "manual" else Net()
    model.automatic_optimization = name != "manual"
    if name == "twice":
        model.configure_model()
        make_trainer(name, out, 1).validate(model, loader, verbose=False)
        make_trainer(name, out / "first", 1).fit(model, loader)
    trainer = make_trainer(name, out, 3)
    trainer.fit(
        model, loader, loader, ckpt_path=(resumed and FOLDER / resumed / "epoch=0.ckpt") or None
    )
    weights = aliquot.full_state_dict(model) if OURS else model.state_dict()
    losses = trainer.validate(model, loader, verbose=False)
    fresh = type(model)()
    fresh.configure_model()
    losses += make_trainer(name, out, 1).validate(fresh, loader, out / "last.ckpt", verbose=False)
    if trainer.is_global_zero:
        torch.save({"weights": dict(weights), "losses": losses}, out / "seen.pt")


if __name__ == "__main__":
    for each in sys.argv[3:]:
        run(each)
