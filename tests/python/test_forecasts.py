"""A plan's memory and traffic, against runs."""

import functools

import pytest
from forecasts import CASES, MODELS, TUNING_CASES, forecast, measure


def case_name(value):
    return value if isinstance(value, str) else ",".join(f"{k}={v}" for k, v in value.items())


def check(name, options, folder, scale=2, traffic_error=0.03):
    build = functools.partial(MODELS[name], scale)
    planned = forecast(build, device="cpu", offload_dir=str(folder), **options)
    real = measure(build, planned, 0, "ref_model" in options)
    assert planned.peak.bytes == pytest.approx(real.peak_bytes, rel=0.1), (planned.peak, real)
    assert sum(real.traffic.values()) > 0
    for link, moved in real.traffic.items():
        assert planned.traffic[link] == pytest.approx(moved, rel=traffic_error), link
    if planned.pipeline == planned.tensor == 1:
        assert planned.collectives == pytest.approx(real.collectives, rel=0.03)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("name", "options"), CASES, ids=case_name)
def test_on_one_host(name, options, tmp_path):
    check(name, options, tmp_path)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("name", "options"),
    [*TUNING_CASES[:2], *(pytest.param(*it, marks=pytest.mark.slow) for it in TUNING_CASES[2:])],
    ids=case_name,
)
def test_adapters_quantised_bases_and_references(name, options, tmp_path):
    # These pipelines send under 2 MiB a step, and a plan is up to 100 KiB short of that.
    check(name, options, tmp_path, traffic_error=0.1 if "pipeline" in options else 0.03)


@pytest.mark.named_hosts("aabb")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"stage": 3}),
        pytest.param("llama", {"stage": 1, "batch": 8}, marks=pytest.mark.slow),
        ("gpt2", {"stage": 3, "tensor": 2, "activations": "recompute"}),
        pytest.param("gpt2", {"stage": 2, "pipeline": 2, "batch": 8}, marks=pytest.mark.slow),
        ("llama", {"pipeline": 2, "tensor": 2, "schedule": "interleaved"}),
    ],
    ids=case_name,
)
def test_on_two_hosts(name, options, tmp_path):
    check(name, options | {"ranks_per_host": 2}, tmp_path)
