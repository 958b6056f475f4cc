"""Each kind of loss under a Trainer, with ranks that differ in labels and a short last batch."""

import os

import torch
import transformers
from torch import nn
from torch.nn import functional

import aliquot
import aliquot.transformers

ROWS, VOCABULARY = 6, 12


class Tagger(nn.Module):
    """Takes no count."""

    def __init__(self, loss):
        super().__init__()
        self.words, self.loss = nn.Embedding(VOCABULARY, VOCABULARY), loss
        self.config = transformers.PretrainedConfig()

    def forward(self, input_ids, labels=None):
        return self.answer(input_ids, labels, None)

    def answer(self, input_ids, labels, count):
        logits = self.words(input_ids)
        loss = {} if labels is None else {"loss": self.loss(logits, labels, count)}
        return loss | {"logits": logits}


class CountingTagger(Tagger):
    def forward(self, input_ids, labels=None, **named):
        return self.answer(input_ids, labels, named.get("num_items_in_batch"))


def entropy(logits, labels, **named):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten(), **named)


def mean(logits, labels, _count):
    return entropy(logits, labels)


def over_count(logits, labels, count):
    loss = entropy(logits, labels, reduction="sum")
    loss /= count
    return loss


def with_penalty(logits, labels, count):
    return over_count(logits, labels, count) + logits.square().mean()


def by_row(logits, labels, _count):
    losses = entropy(logits, labels, reduction="none").view_as(labels)
    return (losses.sum(1) / (labels != -100).sum(1).clamp(min=1)).mean()


def shifted_selection(logits, labels, _count):
    kept = (labels[:, 1:] >= 0) | (torch.arange(5) > 2)
    return functional.cross_entropy(logits[:, :-1][kept], labels[:, 1:][kept])


def over_own_count(logits, labels, _count):
    return entropy(logits, labels, reduction="none").sum() / (labels != -100).sum()


def rescaled(logits, labels, count):
    return entropy(logits, labels) * (labels != -100).sum() / count


def row_by_row(logits, labels, _count):
    losses = [functional.cross_entropy(*row) for row in zip(logits, labels, strict=True)]
    return torch.stack(losses).mean()


def two_unreduced(logits, labels, _count):
    cold, warm = (entropy(logits / heat, labels, reduction="none") for heat in (1, 2))
    mask = (torch.arange(6) >= (labels == -100).sum(1, keepdim=True)).flatten()
    return ((0.3 * cold + warm / 4) * mask).sum() / mask.sum()


def rearranged(logits, labels, _count):
    loss = torch.add(logits.square().mean(), entropy(logits, labels), alpha=2).requires_grad_(True)
    loss = loss * ((labels != -100).sum() >= 0)
    return torch.cat([loss.expand(2), logits.mean().view(1)]).mean()


def distilled(logits, labels, count, args=None):
    """Its temperature is the number of ranks."""
    loss = over_count(logits, labels, count) * 2 * 2
    return loss * args.world_size if args and args.average_tokens_across_devices else loss


class Decayed(Tagger):
    def answer(self, *given):
        outputs, weight = super().answer(*given), self.words.weight
        penalty = functional.mse_loss(weight, torch.zeros_like(weight), reduction="sum")
        return outputs | {"loss": outputs["loss"] + 0.1 * penalty}


def all_labelled(rows):
    return [row | {"labels": torch.cat([row["labels"][:-1], row["input_ids"][:1]])} for row in rows]


def as_function(loss):
    return {
        "compute_loss_func": lambda outputs, labels, num_items_in_batch: loss(
            outputs["logits"], labels, num_items_in_batch
        )
    }


class OwnLoss:
    """As libraries write theirs: it gathers the logits for a metric, and weighs the classes."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(inputs["input_ids"])
        self.accelerator.gather(outputs["logits"])
        loss = entropy(outputs["logits"], inputs["labels"], weight=torch.arange(1.0, 13))
        return (loss, outputs) if return_outputs else loss


class OwnEvaluation:
    """As TRL's: a mean over labels in plain arithmetic, which evaluation gives no count."""

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        losses = entropy(model(inputs["input_ids"])["logits"], inputs["labels"], reduction="none")
        own = (inputs["labels"] != -100).sum()
        return losses.sum() / (own if num_items_in_batch is None else num_items_in_batch)

    def prediction_step(self, model, inputs, prediction_loss_only, ignore_keys=None):
        with torch.no_grad():
            return self.compute_loss(model, inputs), None, None


class UnsizedStream(torch.utils.data.IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        return iter(self.rows)


class Stream(UnsizedStream):
    def __len__(self):
        return len(self.rows)


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, vocab_size=VOCABULARY, dropout_rate=0)
    config.decoder_start_token_id = 0
    return transformers.T5ForConditionalGeneration(config)


def with_decoder_inputs(rows):
    return [row | {"decoder_input_ids": row["input_ids"]} for row in rows]


def llama(takes_count=True):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, vocab_size=VOCABULARY)
    model = transformers.LlamaForCausalLM(config)
    model.accepts_loss_kwargs = takes_count
    return model


def compiled_whole():
    model = Tagger(over_own_count)
    model.compile(backend="eager")
    return model


class Head(nn.Module):
    """A block that compiles a kernel of its own, or has the loss."""

    def __init__(self):
        super().__init__()
        self.inner, self.scale = nn.Identity(), nn.Parameter(torch.ones(()))

    def forward(self, logits, labels=None):
        logits = self.inner(logits)
        if labels is not None:
            return entropy(logits * self.scale, labels)
        return torch.compile(lambda x: x * self.scale, backend="eager")(logits)


def with_blocks(has_loss=False):
    def loss(logits, labels, _count):
        for block in model.blocks[:-1]:
            logits = block(logits)
        return model.blocks[-1](logits, labels) if has_loss else entropy(logits, labels)

    model = CountingTagger(loss)
    model.blocks = nn.ModuleList(Head() for _ in range(3))
    model.blocks[1].inner.register_forward_hook(lambda _, __, output: 2 * output)
    return model


def tagger(loss, kind=Tagger):
    return lambda: kind(loss)


SMOOTHED = {"label_smoothing_factor": 0.2}
CASES = {
    "t5": {"model": t5},
    "t5 smoothed": {"model": t5, "args": SMOOTHED, "data": with_decoder_inputs},
    "llama": {"model": llama},
    "llama without a count": {"model": lambda: llama(False)},
    "llama smoothed without a count": {"model": lambda: llama(False), "args": SMOOTHED},
    "compiled blocks": {
        "model": lambda: llama(False),
        "args": {"gradient_checkpointing": True},
        "ours": {"torch_compile_backend": "eager"},
    },
    "a hook in one compiled block": {
        "model": with_blocks,
        "ours": {"torch_compile_backend": "eager"},
    },
    "a compiled kernel and a loss in blocks": {
        "model": lambda: with_blocks(True),
        "compiles": True,
    },
    "a compiled model": {"model": compiled_whole},
    "a count and a penalty": {"model": tagger(with_penalty, CountingTagger)},
    "a mean by row": {"model": tagger(by_row, CountingTagger)},
    "a sum": {"model": tagger(lambda *given: entropy(*given[:2], reduction="sum"))},
    "a selection": {
        "model": tagger(lambda x, y, _: functional.cross_entropy(x[y >= 0], y[y >= 0]))
    },
    "a shifted selection": {"model": tagger(shifted_selection)},
    "a sum over its own count": {"model": tagger(over_own_count)},
    "a scaled sum over rows": {
        "model": tagger(lambda x, y, _: 0.5 * entropy(x, y, reduction="sum") / len(x))
    },
    "two unreduced losses": {"model": tagger(two_unreduced)},
    "a rearranged mean": {"model": tagger(rearranged)},
    "a temperature": {"model": tagger(distilled, CountingTagger)},
    "a penalty on weights": {"model": tagger(mean, Decayed)},
    "a rescaled mean": {"model": tagger(rescaled, CountingTagger)},
    "row by row": {"model": tagger(row_by_row), "data": all_labelled},
    "a stream that ends within a step": {
        "model": tagger(mean),
        "data": UnsizedStream,
        "args": {"gradient_accumulation_steps": 3, "max_steps": 2},
    },
    "a function of the count": {"model": tagger(None), "trainer": as_function(over_count)},
    "a function that ignores it": {"model": tagger(None), "trainer": as_function(mean)},
    "a subclass": {"model": tagger(None), "bases": (OwnLoss,)},
    "an evaluation of its own": {"model": tagger(None, CountingTagger), "bases": (OwnEvaluation,)},
    "a stream": {"model": tagger(mean), "data": Stream},
    "one row left": {"model": tagger(over_count, CountingTagger), "rows": 13},
    "one pass": {
        "model": tagger(mean),
        "args": {"gradient_accumulation_steps": 1},
        "ours": {"aliquot": {"update_in_backward": True}},
    },
}


def rows(count):
    """Some have no labels, so that at times a rank has none."""
    tokens = torch.randint(1, VOCABULARY, (2, count, 6), generator=torch.Generator().manual_seed(0))
    labels = tokens[1].masked_fill(torch.arange(6) < torch.arange(count)[:, None] * 3 % 8, -100)
    labels[2:4] = -100
    return [{"input_ids": x, "labels": y} for x, y in zip(tokens[0], labels, strict=True)]


def run(folder, name):
    """Transformers' own Trainer on one rank, and ours on more. The last batch has 5 rows."""
    label, (name, shared, _) = name, name.partition(" in context")
    case, ranks, context = CASES[name], int(os.environ["WORLD_SIZE"]), 2 if shared else 1
    library = aliquot.transformers if ranks > 1 else transformers
    settings = {"gradient_accumulation_steps": 2} | case.get("args", {})
    settings |= case.get("ours", {}) if ranks > 1 else {"use_cpu": True}
    settings |= {"aliquot": {"context": context}} if shared else {}
    args = library.TrainingArguments(
        folder,
        per_device_train_batch_size=ROWS * context // ranks,
        per_device_eval_batch_size=ROWS * context // ranks,
        num_train_epochs=2,
        optim="sgd",
        learning_rate=0.05,
        max_grad_norm=0,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
        **settings,
    )
    torch.manual_seed(0)
    model, data = case["model"](), case.get("data", list)(rows(case.get("rows", 23)))
    kind = type("Trainer", (*case.get("bases", ()), library.Trainer), {})
    trainer = kind(model, args, train_dataset=data, eval_dataset=data, **case.get("trainer", {}))
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    trainer.evaluate()
    keys = ("loss", "grad_norm", "eval_loss")
    seen = {
        "weights": dict(aliquot.full_state_dict(model) if ranks > 1 else model.state_dict()),
        "log": {key: [row[key] for row in trainer.state.log_history if key in row] for key in keys},
    }
    if ranks > 1:
        compiled = bool(torch._dynamo.utils.counters.pop("stats", None))
        assert compiled == case.get("compiles", args.torch_compile)
        breaks = torch._dynamo.utils.counters.pop("graph_break", {})
        # Transformers' own checkpointing breaks the graph at this variable.
        assert all("CompileableContextVar" in each for each in breaks), (name, breaks)
        torch.compiler.reset()
    if args.process_index == 0:
        torch.save(seen, folder / f"{ranks}-{label}.pt")
