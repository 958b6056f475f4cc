"""Every name under `deepspeed` imports, and one that is lacking raises when it is used."""

import pytest

import aliquot
import aliquot.deepspeed as deepspeed


def test_a_name_is_the_same_at_each_of_its_homes():
    from aliquot.deepspeed.runtime.engine import DeepSpeedEngine
    from aliquot.deepspeed.runtime.zero.partition_parameters import GatheredParameters

    assert DeepSpeedEngine is deepspeed.DeepSpeedEngine
    assert GatheredParameters is deepspeed.zero.GatheredParameters
    assert deepspeed.utils.logging.logger is deepspeed.utils.logger
    assert "WarmupLR" in deepspeed.runtime.lr_schedules.VALID_LR_SCHEDULES


def test_a_lacking_name_raises_with_a_remedy_only_when_it_is_used():
    from aliquot.deepspeed.moe.layer import MoE
    from aliquot.deepspeed.runtime.constants import ROUTE_TRAIN
    from aliquot.deepspeed.runtime.zero.stage3 import _private

    class Mine(MoE):
        pass

    assert not isinstance(1, MoE | None)
    uses = {
        r"no deepspeed\.moe\.layer\.MoE; train the model's own experts": Mine,
        r"no deepspeed\.init_inference; run the model": deepspeed.init_inference,
        r"no deepspeed\.comm\.log_summary": deepspeed.comm.log_summary,
        "ROUTE_TRAIN": lambda: bool(ROUTE_TRAIN),
        "stage3._private": _private,
    }
    for words, use in uses.items():
        with pytest.raises(aliquot.Error, match=words):
            use()
