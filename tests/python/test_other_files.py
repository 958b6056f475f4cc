"""A file that is no DeepSpeed config is named for what it is, and never stands for stage 0."""

import json

import pytest
from saved import command

import aliquot
from aliquot._plan import _figures

ACCELERATE = """compute_environment: LOCAL_MACHINE
deepspeed_config:
  gradient_accumulation_steps: 1
  zero_stage: 3
distributed_type: DEEPSPEED
mixed_precision: bf16
"""


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (ACCELERATE, "accelerate's"),
        ("---\n# Ours\n" + ACCELERATE.replace("\n", "\r\n"), "accelerate's"),
        ('{"distributed_type": "DEEPSPEED", "fp16": {"enabled": false}}', "accelerate's"),
        ("output_dir: out\ngradient_accumulation_steps: 4\n", "a trainer's arguments"),
        ('{"model_type": "llama", "gradient_accumulation_steps": 4}', "model's config"),
        ("trainer:\n  gradient_accumulation_steps: 4\n", "it is YAML"),
        ('{"ds": {"zero_optimization": {"stage": 3}}}', "under its key 'ds'"),
        ('{"name": "ours", "version": "1.0"}', "none of DeepSpeed's keys"),
    ],
)
def test_another_programs_file_is_refused(text, words, tmp_path):
    (tmp_path / "config").write_bytes(text.encode())
    code, _, err = command("config", tmp_path / "config")
    assert code == 1 and words in err


@pytest.mark.parametrize(
    "text",
    ['{"zero_optimization": {"stage": 2}, "model_type": "x"}', "zero_optimization: {\nstage: 2\n}"],
)
def test_a_config_with_strange_keys_or_no_outer_braces_is_read(text, tmp_path):
    (tmp_path / "config").write_text(text)
    assert json.loads(command("config", tmp_path / "config")[1])["stage"] == 2


@pytest.mark.parametrize("text", ["25G", "25g/s", "100Gi"])
def test_a_bare_letter_is_no_rate_as_it_may_count_bits(text):
    with pytest.raises(aliquot.OptionError):
        _figures.rate("network", text)
