"""Lightning on several ranks, against its own run in one process."""

import pytest
import torch
from processes import HERE, Job, torchrun_variables

import aliquot

NAMES = ["full", "sharded", "manual", "twice"]
RESUMED = NAMES[:3]


def variables(rank, size):
    return torchrun_variables(rank, size) | {"LOCAL_RANK": str(rank), "GROUP_RANK": "0"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for size, engine, labels in (
        (1, "plain", NAMES),
        (2, "aliquot", [*NAMES, "half"]),
        (3, "aliquot", [f"{name}:aliquot-2-{name}" for name in RESUMED]),
    ):
        arguments = [HERE / "lightning_program.py", engine, folder, *labels]
        with Job(size, arguments, {}, variables) as job:
            assert job.wait(0, 400) == 0, job.output(0)
            job.succeed()
    return folder


def assert_same(runs, ours, name, tolerance=5e-6):
    seen, expected = (torch.load(runs / each / "seen.pt") for each in (ours, f"plain-1-{name}"))
    torch.testing.assert_close(seen, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", NAMES)
def test_weights_and_losses_are_those_of_one_process(runs, name):
    assert_same(runs, f"aliquot-2-{name}", name)


@pytest.mark.parametrize("name", RESUMED)
def test_so_they_are_after_a_resume_on_three_ranks(runs, name):
    assert_same(runs, f"aliquot-3-{name}-resumed", name)


def test_bf16_trains_near_fp32(runs):
    assert_same(runs, "aliquot-2-half", "full", 0.03)


def test_a_full_checkpoint_is_lightnings_own_and_a_folder_keeps_one(runs):
    ours, plain = (torch.load(runs / f"{n}-full" / "last.ckpt") for n in ("aliquot-2", "plain-1"))
    torch.testing.assert_close(ours["state_dict"], plain["state_dict"])
    torch.testing.assert_close(*(each["optimizer_states"][0]["state"] for each in (ours, plain)))
    assert len(list((runs / "aliquot-2-sharded" / "last.ckpt").glob("save-*"))) == 1


@pytest.mark.parametrize("options", [{"tensor": 2}, {"stage": 4}, {"state_dict_type": "local"}])
def test_a_bad_option_is_refused_at_once(options):
    from aliquot.lightning import Strategy

    with pytest.raises(aliquot.OptionError, match=next(iter(options))):
        Strategy(**options)


def fit(optimizers=1, epochs=1, plugins=None, **arguments):
    import lightning.pytorch as pl

    from aliquot.lightning import Strategy

    class Clipping(pl.LightningModule):
        def training_step(self, x, _index):
            self.manual_backward(self.layers(x).sum())
            self.clip_gradients(self.trainer.optimizers[0], 1.0, "norm")
            self.optimizers().step()

        def configure_optimizers(self):
            return [torch.optim.SGD(each.parameters(), 0.1) for each in self.layers]

        def on_save_checkpoint(self, checkpoint):
            checkpoint["no_plain_data"] = HERE

    model = Clipping()
    model.automatic_optimization = False
    model.layers = torch.nn.Sequential(*(torch.nn.Linear(1, 1) for _ in range(optimizers)))
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    strategy = Strategy(max_grad_norm=1.0)
    trainer = pl.Trainer(
        accelerator="cpu", strategy=strategy, max_epochs=epochs, plugins=plugins, **quiet
    )
    trainer.fit(model, torch.utils.data.DataLoader(torch.ones(2, 1)), **arguments)
    return trainer


# The variable asks for a process of its own, as Lightning sets variables and signal handlers.
@pytest.mark.ranks(1, LIBRARY="lightning")
def test_weights_only_reaches_the_loader_and_what_would_be_dropped_is_refused(tmp_path):
    import lightning.pytorch as pl

    fit().save_checkpoint(tmp_path / "a.ckpt")
    assert fit(epochs=2, ckpt_path=tmp_path / "a.ckpt", weights_only=False).global_step == 4
    with pytest.raises(aliquot.Error, match="one optimizer's gradients apart"):
        fit(optimizers=2)
    with pytest.raises(aliquot.OptionError, match="Mine would not run"):
        fit(plugins=type("Mine", (pl.plugins.Precision,), {})())
