"""Runs of Transformers' Trainer. Its arguments: the module to import, a folder, and the runs."""

import importlib
import json
import os
import sys
from pathlib import Path

import torch
import transformers

library = importlib.import_module(sys.argv[1])
OURS = library is not transformers
FOLDER, RANKS = Path(sys.argv[2]), int(os.environ["WORLD_SIZE"])
CONFIG = {
    "train_batch_size": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "zero_optimization": {"stage": 3, "reduce_bucket_size": "auto"},
}
RECIPES = {
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(("lr", "eps", "weight_decay"), "auto")},
    "scheduler": {
        "type": "WarmupLR",
        "params": {"warmup_max_lr": "auto", "warmup_num_steps": "auto", "warmup_type": "linear"},
    },
}


def rows(count, seed):
    """With unequal numbers of labels, so that a wrong weighing of micro-batches shows."""
    tokens = torch.randint(3, 40, (count, 8), generator=torch.Generator().manual_seed(seed))
    hidden = torch.arange(8) < torch.arange(count)[:, None] % 5
    labels = tokens.masked_fill(hidden & (seed == 0), -100)
    return [{"input_ids": x, "labels": y} for x, y in zip(tokens, labels, strict=True)]


def build(name):
    torch.manual_seed(0)
    if name == "generate":
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(**sizes, vocab_size=40, dropout_rate=0)
        config.decoder_start_token_id = 0
        model = transformers.T5ForConditionalGeneration(config)
        # It ignores num_items_in_batch, so Transformers would multiply its loss by the ranks.
        model.accepts_loss_kwargs = False
        return model
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=2, vocab_size=40, tie_word_embeddings=True
    )
    model = transformers.LlamaForCausalLM(config)
    if name == "peft":
        import peft

        lora = peft.LoraConfig(r=2, task_type="CAUSAL_LM", modules_to_save=["model.norm"])
        model = peft.get_peft_model(model, lora)
    return model


def plain_recipes(model):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, weight_decay=0.1)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, max(0, step - 1) / 2)
    )


def run(label):
    name, _, resumed = label.partition(":")
    out = FOLDER / f"{sys.argv[1]}-{RANKS}-{name}{'-resumed' if resumed else ''}"
    seq2seq = "Seq2Seq" if name == "generate" else ""
    own = {"predict_with_generate": True, "generation_max_length": 6} if seq2seq else {}
    if name == "best":
        own = {"load_best_model_at_end": True, "greater_is_better": True}
    if OURS:
        own |= {"aliquot": {"stage": 2}} if name == "best" else {"deepspeed": CONFIG}
        own |= {"deepspeed": CONFIG | RECIPES} if name == "recipes" else {}
    if name == "stock" and OURS:
        own["deepspeed"] = CONFIG | {"zero_optimization": {"stage": 1}}
    arguments = getattr(transformers if name == "stock" else library, f"{seq2seq}TrainingArguments")
    args = arguments(
        output_dir=out,
        per_device_train_batch_size=2,
        per_device_eval_batch_size=1,
        gradient_accumulation_steps=6 // RANKS,
        num_train_epochs=2,
        learning_rate=0.01,
        adam_epsilon=1e-3,
        weight_decay=0.1,
        max_grad_norm=0.5,
        warmup_steps=2,
        bf16=name == "half",
        use_cpu=not OURS,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        disable_tqdm=True,
        report_to=[],
        **own,
    )
    model = build(name)
    trainer = getattr(library, f"{seq2seq}Trainer")(
        model,
        args,
        train_dataset=rows(36, 1 if seq2seq else 0),
        eval_dataset=rows(6, 1),
        optimizers=plain_recipes(model) if name == "recipes" and not OURS else (None, None),
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train(
        resume_from_checkpoint=str(FOLDER / resumed / "checkpoint-2") if resumed else None
    )
    trainer.save_model(out / "final")
    predictions = trainer.predict(rows(5, 2)).predictions
    if args.process_index == 0:
        seen = {"before": before, "log": trainer.state.log_history}
        (out / "seen.json").write_text(json.dumps(seen | {"predictions": predictions.tolist()}))


if __name__ == "__main__":
    for each in sys.argv[3:]:
        run(each)
