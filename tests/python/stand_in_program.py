"""Scripts for TRL, accelerate and Lightning that know nothing of Aliquot.

On one rank they run plainly, and on more with a DeepSpeed config or the launcher's options.
"""

import contextlib
import json
import os
import runpy
from pathlib import Path
from unittest import mock

import aliquot

runpy.run_path(str(Path(aliquot.__file__).parent / "_stand_in/site/sitecustomize.py"))["stand_in"]()

import accelerate  # noqa: E402
import datasets  # noqa: E402
import lightning  # noqa: E402
import peft  # noqa: E402
import tokenizers  # noqa: E402
import torch  # noqa: E402
import transformers  # noqa: E402
from safetensors.torch import save_file  # noqa: E402
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer  # noqa: E402

ROWS = 12
WORDS = ["a", "bee", "sea", "dog", "eerie", "fly", "go", "high", "ice", "jam", "key", "lamb"] * 3
PROMPTS = [{"prompt": f"is it {word} "} for word in WORDS]
TOKENS = torch.randint(3, 28, (3 * ROWS, 6), generator=torch.Generator().manual_seed(0))


def ranks():
    return int(os.environ["WORLD_SIZE"])


def config(stage=3, **zero):
    automatic = (
        "train_batch_size",
        "train_micro_batch_size_per_gpu",
        "gradient_accumulation_steps",
    )
    return dict.fromkeys(automatic, "auto") | {"zero_optimization": {"stage": stage, **zero}}


def make_base(folder, _label):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 30}
    llama = transformers.LlamaConfig(**sizes, num_attention_heads=2, pad_token_id=0, eos_token_id=1)
    # Weights that were once fp16 often lie halfway between two of bf16.
    transformers.LlamaForCausalLM(llama).half().float().save_pretrained(folder / "base")
    llama.num_labels = 1
    transformers.LlamaForSequenceClassification(llama).save_pretrained(folder / "reward")
    table([each | {"chosen": "yes", "rejected": "no"} for each in PROMPTS]).save_to_disk(
        folder / "pairs"
    )
    letters = ["<pad>", "<eos>", *"abcdefghijklmnopqrstuvwxyz ."]
    model = tokenizers.models.BPE({each: index for index, each in enumerate(letters)}, [])
    for name in ("base", "reward"):
        transformers.PreTrainedTokenizerFast(
            tokenizer_object=tokenizers.Tokenizer(model), pad_token="<pad>", eos_token="<eos>"
        ).save_pretrained(folder / name)


@contextlib.contextmanager
def launched(**options):
    """Each script starts as in a process of its own."""
    given = {"ALIQUOT_OPTIONS": json.dumps(options)} if options and ranks() > 1 else {}
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    transformers.integrations.deepspeed.unset_hf_deepspeed_config()
    with mock.patch.dict(os.environ, given):
        yield


def table(rows):
    return datasets.Dataset(datasets.table.InMemoryTable.from_pylist(rows), fingerprint="rows")


def pick_tokens(by_model):
    """In place of sampling, which depends on the rank: the two rows of a prompt differ."""

    def pick(probabilities, num_samples):
        second = torch.arange(len(probabilities))[:, None] % 2
        return (
            probabilities[:, 2:].topk(2).indices.gather(1, second) + 2 if by_model else second + 5
        )

    return mock.patch("torch.multinomial", pick)


def first_letter(completions, **_):
    return [float(ord(each[:1] or "a") % 7) for each in completions]


def trl_trainer(kind, base, settings, adapters):
    if kind == "sft":
        texts = table([{"text": f"it is {word}"} for word in WORDS])
        return SFTTrainer(base, SFTConfig(**settings), train_dataset=texts, **adapters)
    if kind == "dpo":
        pairs = datasets.load_from_disk(Path(base).with_name("pairs"))
        return DPOTrainer(base, args=DPOConfig(**settings), train_dataset=pairs, **adapters)
    args = GRPOConfig(**settings, num_generations=2, max_completion_length=3, beta=0.1)
    rewards = [first_letter] + [str(Path(base).with_name("reward"))] * (not args.bf16)
    return GRPOTrainer(base, rewards, args, train_dataset=table(PROMPTS), **adapters)


def trl(folder, label):
    """A label is like "dpo lora", and one that ends in "resumed" goes on from two ranks' run."""
    name = label.removesuffix(" resumed")
    kind, *ways = name.split()
    out = folder / f"{ranks()}-{name}"
    axes = {axis: 2 for axis in ("tensor", "context") if axis in ways and ranks() > 1}
    settings = {
        "output_dir": out,
        "per_device_train_batch_size": ROWS * 2 ** len(axes) // ranks(),
        "max_steps": 3,
        "learning_rate": 0.01,
        "adam_epsilon": 1e-2,
        "max_grad_norm": 0.5,
        "bf16": "bf16" in ways,
        "use_cpu": ranks() == 1 or "bf16" in ways,
        "save_steps": 2,
        "logging_steps": 1,
        "disable_tqdm": True,
        "report_to": [],
    }
    if ranks() > 1 and not axes and "flags" not in ways:
        settings["deepspeed"] = config(2 if "precomputed" in ways else 3)
    if "precomputed" in ways:
        settings["precompute_ref_log_probs"] = True
    lora = {"peft_config": peft.LoraConfig(r=2, target_modules="all-linear")}
    with (
        launched(**{"stage": 3} if "flags" in ways else axes),
        pick_tokens("bf16" not in ways),
    ):
        torch.manual_seed(0)
        trainer = trl_trainer(kind, str(folder / "base"), settings, lora if "lora" in ways else {})
        resumed = str(folder / f"2-{name}" / "checkpoint-2") if label != name else None
        trainer.train(resume_from_checkpoint=resumed)
        trainer.save_model(out / "final")
    models = [
        trainer.model,
        getattr(trainer, "ref_model", None),
        *getattr(trainer, "reward_funcs", ()),
    ]
    models = [each for each in models if isinstance(each, torch.nn.Module)]
    if trainer.is_world_process_zero():
        shares = [share_held(each) for each in models] if ranks() > 1 else []
        seen = {"log": trainer.state.log_history, "shares": shares}
        (out / "seen.json").write_text(json.dumps(seen))


def share_held(model):
    held = aliquot.stats(model).memory["host"]["weights"]
    return held / sum(each.nbytes for each in model.parameters())


def loop(folder, label):
    """With accumulation, its own clipping, a step that it gives up, and a saved state."""
    out, plugin = folder / f"{ranks()}-{label}", None
    if label == "loop with a config" and ranks() > 1:
        offloading = config(offload_optimizer={"device": "cpu"})
        plugin = accelerate.DeepSpeedPlugin(hf_ds_config=offloading)
    with launched(**{} if plugin else {"stage": 3}):
        accelerator = accelerate.Accelerator(
            cpu=True, gradient_accumulation_steps=2, deepspeed_plugin=plugin
        )
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base").train()
        torch.manual_seed(0)
        model.resize_token_embeddings(32)
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
        loader = torch.utils.data.DataLoader(TOKENS, ROWS // 2 // ranks())
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        schedule = accelerator.prepare(
            torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5 ** (1 / ranks()))
        )
        first = {
            k: v if plugin or ranks() > 1 else v.clone()
            for k, v in (accelerator.get_state_dict(model) or {}).items()
        }
        for index, tokens in enumerate(loader):
            with accelerator.accumulate(model):
                accelerator.backward(20 * model(tokens, labels=tokens).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 3.0)
                if index != 3:
                    optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            if index == 1:
                accelerator.save_state(out / "state")
                accelerator.load_state(out / "state")
        accelerator.save_model(model, out / "final")
        if accelerator.is_main_process:
            save_file(first, out / "first.safetensors")


class OwnStep(transformers.Trainer):
    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = model(**inputs).loss / self.args.gradient_accumulation_steps
        self.accelerator.backward(loss)
        return loss.detach()


def trainer(folder, label):
    """It saves and evaluates first, has its own step and optimizer, and trains twice.

    On several ranks the first run resumes the plain one's checkpoint.
    """
    out, tensor = folder / f"{ranks()}-{label}", ranks() if "tensor" in label else 1
    with launched(**{"tensor": 2} if tensor > 1 else {"stage": 2}):
        args = transformers.TrainingArguments(
            out, per_device_train_batch_size=ROWS * tensor // 2 // ranks(), max_steps=2,
            gradient_accumulation_steps=2, save_steps=1, disable_tqdm=True, report_to=[],
        )  # fmt: skip
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / "base")
        rows = [{"input_ids": each, "labels": each} for each in TOKENS]
        own = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), None
        job = OwnStep(model, args, train_dataset=rows, eval_dataset=rows[:4], optimizers=own)
        job.save_model(out / "first")
        if tensor == 1:
            job.evaluate()
        resumed = ranks() > 1 and tensor == 1
        job.train(str(folder / f"1-{label}" / "checkpoint-1") if resumed else None)
        args.output_dir = out / "again"
        job.train()
        job.save_model(out / "final")
        predictions = torch.tensor(job.predict(rows[:11]).predictions)
        if job.is_world_process_zero():
            torch.save(predictions, out / "predictions.pt")


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(6, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)
        )

    def training_step(self, batch, _index):
        return self.layers(batch / 10).square().mean()

    validation_step = training_step

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01, eps=1e-3)


def fit(folder, label):
    """It stops after an epoch, and another Trainer resumes."""
    out = folder / f"{ranks()}-{label}"
    rows = TOKENS.float()[int(os.environ["RANK"]) :: ranks()]
    loader = torch.utils.data.DataLoader(rows, ROWS // 2 // ranks())
    with launched(), mock.patch.dict(os.environ, TORCHELASTIC_RUN_ID="test"):
        for epochs in (1, 2):
            module = Regression()
            job = lightning.Trainer(
                accelerator="cpu", devices=ranks(), max_epochs=epochs, gradient_clip_val=0.1,
                strategy="deepspeed_stage_3" if ranks() > 1 else "auto", accumulate_grad_batches=4,
                use_distributed_sampler=False, logger=False, enable_checkpointing=False,
                enable_progress_bar=False,
            )  # fmt: skip
            job.fit(module, loader, ckpt_path=out / "first.ckpt" if epochs == 2 else None)
            job.save_checkpoint(out / ("first.ckpt" if epochs == 1 else "last.ckpt"))
        job.validate(module, loader, verbose=False)
    if job.is_global_zero:
        (out / "final").mkdir()
        save_file(module.state_dict(), out / "final" / "model.safetensors")


def fabric(folder, label):
    with launched(), mock.patch.dict(os.environ, TORCHELASTIC_RUN_ID="test"):
        strategy = "deepspeed_stage_3" if ranks() > 1 else "auto"
        job = lightning.Fabric(accelerator="cpu", devices=ranks(), strategy=strategy)
        job.launch()
        layers = Regression().layers
        model, optimizer = job.setup(layers, torch.optim.SGD(layers.parameters(), 0.001))
        for rows in TOKENS.float().split(ROWS):
            job.backward(100 * model(rows[job.global_rank :: ranks()]).square().mean())
            optimizer.step()
            optimizer.zero_grad()
    if job.is_global_zero:
        (final := folder / f"{ranks()}-{label}" / "final").mkdir(parents=True)
        save_file(layers.state_dict(), final / "model.safetensors")
