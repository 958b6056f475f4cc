"""Runs of Lightning in one process, and with Aliquot's Strategy on several ranks."""

import os
import signal
from pathlib import Path
from unittest import mock

import lightning.pytorch as pl
import torch
from lightning.pytorch.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from torch import nn
from torch.utils.data import DataLoader

import aliquot
from aliquot.lightning import Strategy


def ranks():
    return int(os.environ["WORLD_SIZE"])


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
            self.manual_backward(loss * ranks() / 6)
            for optimizer in self.optimizers() if (index + 1) % (6 // ranks()) == 0 else ():
                optimizer.step()
                optimizer.zero_grad()
        return loss

    def configure_optimizers(self):
        return [torch.optim.SGD(self.body[i].parameters(), 0.05, momentum=0.5) for i in (0, 2)]


def make_trainer(name, out, epochs):
    own = {"accumulate_grad_batches": 6 // ranks(), "gradient_clip_val": 1.0}
    own = {} if name == "manual" else own
    if ranks() > 1:
        own["strategy"] = Strategy(state_dict_type="sharded" if name == "sharded" else "full")
        own["plugins"] = TorchElasticEnvironment()
    saver = pl.callbacks.ModelCheckpoint(out, "{epoch}", save_top_k=-1, save_last=True)
    return pl.Trainer(
        accelerator="cpu",
        devices=ranks(),
        max_epochs=epochs,
        precision="bf16-mixed" if name == "half" else "32-true",
        callbacks=saver,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **own,
    )


def run(folder, label):
    name, _, resumed = label.partition(":")
    out = folder / f"{ranks()}-{name}"
    loader = DataLoader(torch.randn(36, 9, generator=torch.Generator().manual_seed(1)), 2)
    if ranks() > 1:
        sampler = torch.utils.data.DistributedSampler(
            loader.dataset, ranks(), int(os.environ["RANK"]), shuffle=False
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
        model, loader, loader, ckpt_path=(resumed and folder / resumed / "epoch=0.ckpt") or None
    )
    weights = aliquot.full_state_dict(model) if ranks() > 1 else model.state_dict()
    losses = trainer.validate(model, loader, verbose=False)
    fresh = type(model)()
    fresh.configure_model()
    losses += make_trainer(name, out, 1).validate(fresh, loader, out / "last.ckpt", verbose=False)
    if trainer.is_global_zero:
        torch.save({"weights": dict(weights), "losses": losses}, out / "seen.pt")


def run_shared(folder, _label):
    """Lightning adds the sampler. On several ranks, pairs of them share each sequence."""
    parts = max(1, ranks() // 2)
    own = {"strategy": Strategy(context=2), "plugins": TorchElasticEnvironment()}
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = pl.Trainer(
        accelerator="cpu", devices=ranks(), max_epochs=2, **quiet | (own if ranks() > 1 else {})
    )
    sequences = torch.randn(12, 13, 9, generator=torch.Generator().manual_seed(1))
    trainer.fit(model := Net(), DataLoader(sequences, 12 // parts))
    weights = aliquot.full_state_dict(model) if ranks() > 1 else model.state_dict()
    if trainer.is_global_zero:
        torch.save(dict(weights), folder / f"{ranks()}-shared.pt")


class Warned(Net):
    """Slurm's warning reaches one rank, in the middle of the second step."""

    def training_step(self, x, index):
        if (index, self.global_rank) == (2, 1):
            signal.raise_signal(signal.SIGUSR1)
        return super().training_step(x, index)


def run_requeued(folder, _label):
    rank = os.environ["RANK"]
    slurm = {"NTASKS": "2", "NTASKS_PER_NODE": "2", "NODEID": "0", "JOB_ID": "7"}
    slurm |= {"PROCID": rank, "LOCALID": rank}
    with (
        mock.patch.dict(os.environ, {f"SLURM_{name}": value for name, value in slurm.items()}),
        mock.patch("lightning.pytorch.trainer.connectors.signal_connector.call") as command,
    ):
        trainer = pl.Trainer(
            accelerator="cpu",
            devices=2,
            strategy=Strategy(state_dict_type="sharded"),
            plugins=SLURMEnvironment(),
            max_steps=3,
            accumulate_grad_batches=2,
            default_root_dir=folder / "requeued",
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
        )
        trainer.fit(Warned(), DataLoader(torch.ones(16, 9)))
    if rank == "0":
        torch.save([call.args[0] for call in command.call_args_list], folder / "commands.pt")


def weights_of(trainer):
    return {name: each.clone() for name, each in trainer.lightning_module.state_dict().items()}


def fit(optimizers=1, epochs=1, plugins=None, dtype=torch.float32, strategy=None, **arguments):
    class Clipping(pl.LightningModule):
        def training_step(self, x, _index):
            self.manual_backward(self.layers(x).sum())
            for each, algorithm in zip(
                self.trainer.strategy._lightning_optimizers, ("norm", "value"), strict=False
            ):
                self.clip_gradients(each, 1.0 if optimizers == 1 else 0.1, algorithm)
                each.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(each.parameters(), 0.1) for each in self.layers]

        def on_save_checkpoint(self, checkpoint):
            checkpoint["no_plain_data"] = Path()

    torch.manual_seed(0)
    model = Clipping()
    model.automatic_optimization = False
    model.layers = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(optimizers)))
    model.to(dtype)
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    strategy = strategy or Strategy(max_grad_norm=1.0)
    trainer = pl.Trainer(
        accelerator="cpu", strategy=strategy, max_epochs=epochs, plugins=plugins, **quiet
    )
    trainer.fit(model, torch.utils.data.DataLoader(torch.ones(2, 1, dtype=dtype)), **arguments)
    return trainer


def refusal(call):
    try:
        call()
    except aliquot.Error as error:
        return type(error).__name__, str(error)
    return None


def run_alone(folder, _label):
    fit().save_checkpoint(folder / "a.ckpt")
    seen = {
        "steps": fit(epochs=2, ckpt_path=folder / "a.ckpt", weights_only=False).global_step,
        "type": fit(dtype=torch.bfloat16).lightning_module.layers[0].weight.dtype,
        "two": [weights_of(fit(optimizers=2, strategy=each)) for each in (Strategy(), "auto")],
        "plugin": refusal(lambda: fit(plugins=type("Mine", (pl.plugins.Precision,), {})())),
        "options": {
            name: refusal(lambda: Strategy(**{name: value}))  # noqa: B023
            for name, value in {"tensor": 2, "stage": 4, "state_dict_type": "local"}.items()
        },
    }
    torch.save(seen, folder / "alone.pt")
