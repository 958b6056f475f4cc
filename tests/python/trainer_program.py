"""Runs of Transformers' Trainer in one process, and of Aliquot's on several ranks."""

import json
import os

import accelerate
import peft
import torch
import transformers

import aliquot.transformers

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
        return transformers.T5ForConditionalGeneration(config)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=2, vocab_size=40, tie_word_embeddings=True
    )
    model = transformers.LlamaForCausalLM(config)
    if name == "peft":
        lora = peft.LoraConfig(r=2, task_type="CAUSAL_LM", modules_to_save=["model.norm"])
        model = peft.get_peft_model(model, lora)
    return model


def warm_up(folder, _label):
    """What the libraries do once in a process, and would otherwise do in each rank."""
    for name in ("generate", "peft", "config"):
        accelerate.utils.extract_model_from_parallel(build(name)).save_pretrained(folder / "warm")


def plain_recipes(model):
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, eps=1e-3, weight_decay=0.1)
    return optimizer, torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(1, max(0, step - 1) / 2)
    )


def run(folder, label):
    ranks = int(os.environ["WORLD_SIZE"])
    ours = ranks > 1
    library = aliquot.transformers if ours else transformers
    name, _, resumed = label.partition(":")
    context = 2 if name == "context" else 1
    out = folder / f"{ranks}-{name}"
    seq2seq = "Seq2Seq" if name == "generate" else ""
    own = {"predict_with_generate": True, "generation_max_length": 6} if seq2seq else {}
    if name == "best":
        own = {"load_best_model_at_end": True, "greater_is_better": True}
    if ours:
        own |= {"aliquot": {"stage": 2}} if name == "best" else {"deepspeed": CONFIG}
        own |= {"deepspeed": CONFIG | RECIPES} if name == "recipes" else {}
    if name == "context":
        own["aliquot"] = {"context": context}
    if name == "stock" and ours:
        own["deepspeed"] = CONFIG | {"zero_optimization": {"stage": 1}}
    arguments = getattr(transformers if name == "stock" else library, f"{seq2seq}TrainingArguments")
    args = arguments(
        output_dir=out,
        per_device_train_batch_size=6 * context // ranks,
        per_device_eval_batch_size=6 * context // ranks,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        learning_rate=0.01,
        adam_epsilon=1e-3,
        weight_decay=0.1,
        max_grad_norm=0.5,
        warmup_steps=2,
        bf16=name == "half",
        use_cpu=not ours,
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
        train_dataset=rows(34, 0),
        # Transformers' own Seq2SeqTrainer weighs a short last batch as a whole one.
        eval_dataset=rows(6 if seq2seq else 7, 1),
        optimizers=plain_recipes(model) if name == "recipes" and not ours else (None, None),
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train(
        resume_from_checkpoint=str(folder / resumed / "checkpoint-2") if resumed else None
    )
    trainer.save_model(out / "final")
    predictions = trainer.predict(rows(5, 2)).predictions
    if args.process_index == 0:
        seen = {"before": before, "log": trainer.state.log_history}
        (out / "seen.json").write_text(json.dumps(seen | {"predictions": predictions.tolist()}))
