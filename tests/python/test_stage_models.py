"""Models from torch and Transformers, and a U-Net, unedited in a pipeline."""

import pytest
import torch
from reference import size
from staged import Staged, next_word, words
from test_activations import UNet
from torch import nn


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize("schedule", ["gpipe", "zero-bubble"])
def test_a_u_net(schedule):
    def loss(model, x):
        return (model(x) - x).square().sum(), x.numel()

    volumes = lambda turn: turn.numbers(1, 1, 8, 8, 8 + 4 * (turn.index % 2))  # noqa: E731

    def build():
        model = UNet(4)
        for block in (*model.down, *model.up):
            block[-1].p = 0
        return model

    Staged(build, loss, volumes, count=lambda *_: 2, steps=2).check(
        pipeline=size(), schedule=schedule
    )


@pytest.mark.ranks(2)
def test_recurrent_layers_and_torchs_transformer():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(9, 9, batch_first=True)
            self.layers = nn.TransformerEncoder(
                nn.TransformerEncoderLayer(9, 3, 12, 0.0, batch_first=True),
                2,
                enable_nested_tensor=False,
            )
            self.cell = nn.GRUCell(9, 9)

        def forward(self, x):
            x, (hidden, _) = self.lstm(x)
            return self.cell(self.layers(x).mean(1), hidden[0])[:, None]

    Staged(Mixed, batch=lambda turn: turn.numbers(2, 3 + turn.index, 9)).check(
        pipeline=2, schedule="interleaved"
    )


def language_model(name, **settings):
    import transformers

    sizes = {"vocab_size": 37, "hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
    if name != "gpt2":
        sizes |= {"intermediate_size": 24, "num_key_value_heads": 1, "head_dim": 8}
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(name, **(sizes | ids | settings))
    for key, value in config.to_dict().items():
        if "drop" in key and isinstance(value, float):
            setattr(config, key, 0.0)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gpt2", {}),
        ("llama", {"attn_implementation": "eager"}),
        ("gemma2", {}),
        ("mixtral", {"num_local_experts": 4}),
        ("opt", {"ffn_dim": 24, "word_embed_proj_dim": 16}),
    ],
)
def test_transformers_language_models(name, settings):
    scenario = Staged(lambda: language_model(name, **settings), next_word, words, steps=2)
    scenario.check(pipeline=3, schedule="zero-bubble")
    scenario.check(pipeline=3, schedule="interleaved")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("reentrant", [False, True])
def test_transformers_own_loss_masks_and_checkpointing(reentrant):
    def build():
        model = language_model("llama")
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    def batch(turn):
        ids = words(turn)
        mask = (torch.arange(ids.shape[1]) < torch.tensor([[3], [99]])).long()
        return {"input_ids": ids, "attention_mask": mask, "labels": ids.where(mask > 0, -100)}

    Staged(build, lambda model, batch: model(**batch).loss, batch).check(
        pipeline=2, schedule="zero-bubble"
    )


@pytest.mark.ranks(4)
def test_an_encoder_and_a_decoder():
    def build():
        import transformers

        config = transformers.T5Config(
            vocab_size=37,
            d_model=16,
            d_kv=8,
            d_ff=24,
            num_layers=2,
            num_heads=2,
            dropout_rate=0.0,
            decoder_start_token_id=0,
        )
        return transformers.T5ForConditionalGeneration(config)

    Staged(build, lambda model, ids: model(ids, labels=ids[:, 1:].contiguous()).loss, words).check(
        pipeline=4
    )
