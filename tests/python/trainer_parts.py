"""What Aliquot's Trainer does with models. Each function gives plain data for a test to judge."""

import copy
import functools

import torch
import torch.distributed as dist
import transformers
from torch.utils.checkpoint import checkpoint
from trainer_losses import CountingTagger, entropy, llama, over_count, rows, t5, with_blocks

import aliquot
from aliquot.transformers import Trainer, TrainingArguments


def arguments(folder, kind=TrainingArguments, **named):
    quiet = {"report_to": [], "disable_tqdm": True, "logging_steps": 1}
    return kind(folder, **{"max_steps": 2, "save_strategy": "no"} | quiet | named)


def trainer_of(folder, model, **named):
    return Trainer(model, arguments(folder, **named), train_dataset=rows(32))


class Preferences(transformers.Trainer):
    """Takes its arguments, and has its reference prepared, as TRL's trainers do."""

    def __init__(self, model, ref_model=None, args=None, **named):
        super().__init__(model=model, args=args, **named)
        if ref_model is None:
            self.known = self._precompute_ref_logps()
        else:
            self.ref_model = self.accelerator.prepare_model(ref_model, evaluation_mode=True)
            self.known = self.ref_model(torch.arange(6)[None]).logits.detach()

    def _precompute_ref_logps(self):
        return self.model(torch.arange(6)[None]).logits.detach()

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return (model(torch.arange(6)[None]).logits - self.known).abs().sum()


def references(folder):
    """The first loss with each order of bases, and the share of its reference that a rank holds."""
    losses, shares = [], []
    for bases in ((Trainer, Preferences), (Preferences, Trainer)):
        for precomputed in (False, True):
            torch.manual_seed(0)
            model = llama().half().float()  # Many of these lie halfway between two of bf16.
            reference = None if precomputed else copy.deepcopy(model)
            args = arguments(folder, bf16=True, max_steps=1)
            trainer = type("Mine", bases, {})(model, reference, args, train_dataset=rows(32))
            losses.append(trainer.train().training_loss)
            if reference is not None:
                held = aliquot.stats(reference).memory["host"]["weights"]
                shares.append(held / sum(each.nbytes for each in reference.parameters()))
    return {"losses": losses, "shares": shares}


def types(folder):
    """Of the embedding and the head, after training."""

    def after(model, fp32_head=False, **named):
        args = arguments(folder, max_steps=1, **named)
        args.cast_lm_head_to_fp32 = fp32_head  # TRL's
        Trainer(model, args, train_dataset=rows(32)).train()
        return model.model.embed_tokens.weight.dtype, model.lm_head.weight.dtype

    mixed = llama().bfloat16()
    mixed.lm_head.float()
    return {
        "fp32": after(llama()),
        "loaded in bf16": after(llama().bfloat16()),
        "upcast": after(llama().bfloat16(), aliquot={"precision": "fp32"}),
        "cast": after(llama(), bf16=True),
        "mixed": after(mixed, bf16=True),
        "asked": after(llama(), True, bf16=True),
    }


def saving(folder):
    """The bytes that saving adds to the engine's peak, and those of the model."""
    torch.manual_seed(0)
    model = llama()
    model.extra = torch.nn.ParameterList(torch.zeros(2**14) for _ in range(16))
    trainer = trainer_of(folder, model, aliquot={"transport": "c10d", "unit_bytes": 2**16})
    trainer.evaluate(rows(2))
    before = aliquot.stats(model).peak_bytes
    trainer.save_model(folder / "streamed")
    added = aliquot.stats(model).peak_bytes - before
    dist.barrier()
    return {"added": added, "whole": sum(each.nbytes for each in model.parameters())}


def weights_option(folder):
    def seeded(seed):
        torch.manual_seed(seed)
        return t5()

    base, folder = seeded(1), folder / "weights"
    base.save_pretrained(folder / "base")
    own = {"aliquot": {"weights": folder / "base"}, "learning_rate": 0.1, "save_strategy": "steps"}
    trainer_of(folder, seeded(0), **own).save_model(folder / "untrained")
    trainer_of(folder, seeded(0), save_only_model=True, **own).train()
    resumed = trainer_of(folder / "next", seeded(0), **own | {"learning_rate": 0.0})
    resumed.train(resume_from_checkpoint=str(folder / "checkpoint-2"))
    weight = aliquot.full_state_dict(resumed.model)["shared.weight"]
    return {"base": base.shared.weight.detach(), "resumed": weight}


def late_auto(folder):
    config = {"optimizer": {"type": "AdamW", "params": {"weight_decay": "auto"}}}
    trainer = trainer_of(folder, llama(), deepspeed=config)
    trainer.args.weight_decay = 0.25
    trainer.train()
    return trainer.optimizer.param_groups[0]["weight_decay"]


def own_sum(outputs, _labels, num_items_in_batch):
    return outputs["logits"].square().sum()


def refusals(folder):
    """The error of each program, if any."""

    class Gathering(Trainer):
        def _get_num_items_in_batch(self, batches, device):
            return self.accelerator.gather(super()._get_num_items_in_batch(batches, device)).sum()

    class Dividing(Trainer):
        def training_step(self, model, inputs, num_items_in_batch=None):
            with self.compute_loss_context_manager():
                return self.compute_loss(model, inputs) / num_items_in_batch

    def total(logits, labels, _count):
        return entropy(logits, labels, reduction="sum")

    def error(loss, kind=Trainer, build=CountingTagger, **named):
        try:
            args = arguments(folder, per_device_train_batch_size=3, max_steps=1, **named)
            kind(build(loss), args, train_dataset=rows(6)).train()
        except aliquot.Error as raised:
            return str(raised)
        return ""

    return {
        "gathered": error(over_count, Gathering),
        "times ranks": error(lambda *given: over_count(*given) * dist.get_world_size()),
        "doubled": error(lambda *given: over_count(*given) * 2),
        "other targets": error(lambda logits, labels, _: entropy(logits, labels.abs() % 5)),
        "sums": [
            error(lambda *given: total(*given) * (1 / 3)),
            error(lambda *given: total(*given) + given[0].square().sum()),
            error(lambda *given: checkpoint(total, *given, use_reentrant=True)),
            error(None, functools.partial(Trainer, compute_loss_func=own_sum)),
        ],
        "reentrant": error(lambda x, y, _: checkpoint(entropy, x, y, use_reentrant=True)),
        "divided late": error(total, Dividing),
        "compiled": error(True, build=with_blocks, torch_compile_backend="eager"),
        "jit": error(over_count, enable_jit_checkpoint=True),
    }


def run(folder, name):
    seen = globals()[name](folder)
    if dist.get_rank() == 0:
        torch.save(seen, folder / f"{name}.pt")
