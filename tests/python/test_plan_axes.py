"""Plans with context and expert parallelism."""

import pytest
import torch
from test_experts import Stacked, layers, listed, mixture
from torch import nn

import aliquot
from aliquot.__main__ import main

LONG = {"device": "h100", "ranks": 8, "sequence": 2**17, "pipeline": 1, "tensor": 1}
KEPT = {"stage": 3, "offload": "none", "activations": "keep"}


def volume():
    layers = [nn.Conv3d(4, 4, (5, 3, 3), padding=(2, 1, 1)), nn.Tanh()]
    return nn.Sequential(*layers), (lambda model, x: model(x).mean(), torch.ones(1, 4, 512, 64, 64))


def rows_of(kind):
    def build():
        model = layers(kind, count=8, width=4096).build()
        return model, (lambda own, x: own(x).mean(), torch.randn(64, 9))

    return build


def test_ranks_that_share_a_sequence_divide_its_activations_and_share_the_state():
    alone, shared = (aliquot.plan("1B", context=n, **LONG | KEPT).layouts[0] for n in (1, 4))
    assert shared.peak.by_kind["activations"] == pytest.approx(
        alone.peak.by_kind["activations"] / 4, rel=0.02
    )
    assert shared.peak.by_kind["weights"] == alone.peak.by_kind["weights"]
    assert (shared.data_size, shared.micro_batches, shared.options["context"]) == (2, 4, 4)


def test_a_batch_of_one_volume_is_shared_and_only_halos_and_weights_are_sent():
    plan = aliquot.plan(volume, device="h100", ranks=4, batch=1, stage=0, precision="fp32")
    best = plan.layouts[0]
    assert (best.context, best.data_size) == (4, 1)
    assert "context=4" in best.call and " context " in plan.text
    halos = 3 * (4 * 4 * 64 * 64 * 4) * 3 / 4
    assert best.traffic["within_host"] == pytest.approx(halos, rel=0.05)


def test_context_is_searched_only_where_it_is_needed():
    assert {each.context for each in aliquot.plan("1B", device="h100", ranks=8).layouts} == {1}
    best = aliquot.plan("1B", **LONG | KEPT).layouts[0]
    assert best.fits and best.context > 1


@pytest.mark.parametrize("kind", [Stacked, listed])
def test_a_mixture_is_planned_with_its_experts_at_home_too(kind):
    fixed = {"device": "h100", "ranks": 4, "pipeline": 1, "tensor": 1, "stage": 3}
    other, best = sorted(aliquot.plan(rows_of(kind), **fixed).layouts, key=lambda x: x.experts)
    assert (best.experts, other.experts, best.options["experts"]) == (4, 1, 4)
    assert best.traffic["within_host"] < other.traffic["within_host"] / 10
    assert [each.experts for each in aliquot.plan(rows_of(kind), experts=1, **fixed).layouts] == [1]


def test_the_command_plans_a_transformers_mixture(tmp_path, capfd):
    mixture(num_local_experts=8).config.save_pretrained(tmp_path)
    flags = ["--ranks", "8", "--experts", "4", "--context", "2", "--sequence", "64"]
    assert not main(["plan", str(tmp_path), *flags])
    assert "context=2, experts=4" in capfd.readouterr().out


@pytest.mark.parametrize(
    ("model", "options", "error"),
    [
        ("1B", {"context": 3}, "context=3 does not divide"),
        ("1B", {"experts": 2}, "would divide nothing"),
        (rows_of(Stacked), {"context": 2}, "would split nothing"),
        (rows_of(Stacked), {"experts": 2, "stage": 0}, "stage"),
        (rows_of(Stacked), {"expert_modules": ["*.ffns"]}, "expert_modules"),
    ],
)
def test_what_prepare_would_not_do_is_refused(model, options, error):
    with pytest.raises(aliquot.OptionError, match=error):
        aliquot.plan(model, ranks=4, **options)
