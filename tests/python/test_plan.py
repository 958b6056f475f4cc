"""`aliquot.plan`: the papers' tables, and what it answers."""

import ast
import json

import pytest
import torch
from footprint import mark_baseline, measure
from saved import command
from torch import nn

import aliquot

# GB a device at stages 1, 2 and 3, by data-parallel ranks.
TABLE_1 = {
    "7.5B": {
        1: "120 120 120",
        4: "52.5 41.3 30",
        16: "35.6 21.6 7.5",
        64: "31.4 16.6 1.88",
        256: "30.4 15.4 0.47",
        1024: "30.1 15.1 0.12",
    },
    "128B": {
        1: "2048 2048 2048",
        4: "896 704 512",
        16: "608 368 128",
        64: "536 284 32",
        256: "518 263 8",
        1024: "513 257 2",
    },
    "1T": {
        1: "16000 16000 16000",
        4: "7000 5500 4000",
        16: "4750 2875 1000",
        64: "4187 2218 250",
        256: "4046 2054 62.5",
        1024: "4011 2013 15.6",
    },
}
# Billions of parameters that fit 32 GB at stages 0 to 3, on 64 data-parallel ranks with no tensor
# parallelism. The paper's other rows are this rounded one times the degree.
TABLE_2 = "2 7.6 14.4 128"
ONE_LAYOUT = {"pipeline": 1, "tensor": 1, "stage": 3, "offload": "none", "activations": "keep"}


def last_digit(printed):
    return 10.0 ** -len(printed.partition(".")[2])


@pytest.mark.parametrize("size", TABLE_1)
def test_the_zero_papers_table_1(size):
    for ranks, row in TABLE_1[size].items():
        state = aliquot.plan(size, ranks=ranks, classic=True, **ONE_LAYOUT).model_state_bytes
        for stage, printed in enumerate(row.split(), 1):
            assert state[stage] / 1e9 == pytest.approx(float(printed), abs=last_digit(printed))


@pytest.mark.parametrize("tensor", [1, 2, 4, 8, 16])
def test_the_theory_in_the_zero_papers_table_2(tensor):
    options = ONE_LAYOUT | {"tensor": tensor, "ranks": 64 * tensor, "classic": True}
    for stage, printed in enumerate(TABLE_2.split()):
        billions = tensor * float(printed)
        state = aliquot.plan(round(billions * 1e9), **options).model_state_bytes[stage]
        unit = tensor * min(last_digit(printed), float(printed) / 100 + 0.1)
        assert billions * 32e9 / state == pytest.approx(billions, abs=unit)


def test_the_command_gives_data_and_counts_14_bytes_unless_classic():
    arguments = ["plan", "--parameters", "7.5B", "--ranks", 64, "--json"]
    for flags, each in [
        (["--classic"], [16, 4 + 12 / 64, 2 + 14 / 64, 16 / 64]),
        ([], [14, 4 + 10 / 64, 2 + 12 / 64, 14 / 64]),
        (["--optimizer-floats", 1], [10, 4 + 6 / 64, 2 + 8 / 64, 10 / 64]),
    ]:
        code, out, err = command(*arguments, *flags)
        assert code == 0, err
        expected = {str(stage): 7.5e9 * count for stage, count in enumerate(each)}
        assert json.loads(out)["model_state_bytes"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("count", [10_000, 12_345, 999_999, 31_415_926, 124_439_808, 2_718_281_828])
def test_a_count_is_met_exactly(count):
    assert aliquot.plan(count, sequence=16).parameters == count


def plan_a_trillion():
    aliquot.plan("1M", ranks=2)
    mark_baseline()
    return aliquot.plan("1T", ranks=1024)


def test_a_trillion_parameters_take_no_memory():
    plan, peak_bytes = measure(plan_a_trillion)
    assert peak_bytes < 300 * 2**20
    assert plan.layouts[0].fits
    assert {each.tensor for each in plan.layouts} == {1, 2, 4, 8}
    assert {1, 2, 64} < {each.pipeline for each in plan.layouts}


class Selects(nn.Linear):
    """Like sparse attention, it makes 4 MiB of indices and saves them."""

    def forward(self, x):
        scores = super().forward(x)
        order = torch.arange(512).repeat(1024, 1) % 511
        return scores.gather(1, order.flip(0))


def plan_layers_with_indices():
    def build(layers):
        model = nn.Sequential(*(Selects(512, 512) for _ in range(layers)))
        return model, (lambda model, x: model(x).sum(), torch.ones(1024, 512))

    aliquot.plan(lambda: build(2))
    mark_baseline()
    aliquot.plan(lambda: build(50))


def test_masks_and_indices_take_no_memory_for_each_layer():
    assert measure(plan_layers_with_indices).peak_bytes < 60 * 2**20


def keywords_in(call):
    keywords = ast.parse(call).body[0].value.keywords
    return {each.arg: ast.literal_eval(each.value) for each in keywords if each.arg != "example"}


def test_the_table_ends_with_the_call_of_the_quickest_layout_that_fits():
    folder = 'a "b"\\\n$(c)'
    plan = aliquot.plan("3B", device="l4", host_memory="1GB", offload_dir=folder)
    fitting = [each for each in plan.layouts if each.fits]
    assert 0 < len(fitting) < len(plan.layouts)
    assert plan.layouts[0] == min(fitting, key=lambda each: each.seconds)
    assert keywords_in(str(plan).splitlines()[-1]) == plan.layouts[0].options
    assert plan.layouts[0].options["offload_dir"] == folder


def test_where_nothing_fits_it_says_so():
    plan = aliquot.plan("70B", device="l4")
    assert not any(each.fits for each in plan.layouts)
    assert "# No layout fits" in str(plan)


def test_the_bubble_is_the_formulas():
    options = ONE_LAYOUT | {"ranks": 4, "pipeline": 4}
    for count in (4, 12, 100):
        bubble = aliquot.plan("30B", batch=count, **options).layouts[0].bubble
        assert bubble == pytest.approx(3 / (count + 3), abs=0.02)
    halved = aliquot.plan("30B", batch=12, schedule="interleaved", **options).layouts[0]
    assert halved.bubble == pytest.approx(3 / (2 * 12 + 3), abs=0.03)


def test_a_slow_link_costs_what_its_bytes_take():
    options = ONE_LAYOUT | {"ranks": 16, "between_hosts": "1Gbit/s"}
    layout = aliquot.plan("1B", **options).layouts[0]
    # Two all-gathers in bf16, and a reduce-scatter in fp32.
    assert layout.traffic["between_hosts"] == pytest.approx((2 + 2 + 4) * 1e9 / 16, rel=0.06)
    assert layout.seconds == pytest.approx(8 * layout.traffic["between_hosts"] / 125e6, rel=0.02)


def test_more_ranks_cost_latency_and_no_more_collectives():
    few, many = (
        aliquot.plan("8B", **ONE_LAYOUT | {"ranks": ranks, "device": "h100"}).layouts[0]
        for ranks in (16, 1024)
    )
    assert 100 < many.collectives == few.collectives < 300
    # Each goes round a ring of 896 steps within hosts and 127 between them.
    assert many.seconds > many.collectives * (896 * 1.9e-6 + 127 * 4e-6) > few.seconds
    assert aliquot.plan("8B", ranks=1024, device="h100").layouts[0].seconds < 0.8 * many.seconds


def test_the_largest_model_fits_and_a_larger_does_not():
    cluster = {"device": "l4", "ranks": 2, "offload": "none", "sequence": 512}
    plan = aliquot.plan(largest=True, **cluster)
    assert plan.layouts[0].fits
    assert not aliquot.plan(round(plan.parameters * 1.03), **cluster).layouts[0].fits


@pytest.mark.parametrize(("size", "fewer"), [("6B", 1), ("40B", 8)])
def test_the_fewest_ranks_will_do_and_fewer_will_not(size, fewer):
    cluster = {"device": "l4", "offload": "none", "sequence": 512}
    plan = aliquot.plan(size, fewest=True, **cluster)
    assert plan.layouts[0].fits
    assert not aliquot.plan(size, ranks=plan.cluster["ranks"] - fewer, **cluster).layouts[0].fits


def test_this_machine_is_measured(tmp_path):
    def build():
        return nn.Linear(256, 256), (lambda model, x: model(x).sum(), torch.ones(256, 256))

    here = aliquot.plan(build, device="here", ranks=2, offload_dir=tmp_path, flops="1T").cluster
    usual = aliquot.plan(build, device="cpu", ranks=2, offload_dir=tmp_path).cluster
    assert here["flops"] == 1e12
    for name in ("host_memory", "memory_bandwidth", "within_host", "to_disk", "disk_space"):
        assert 0 < here[name] != usual[name]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "texts", "figure"),
    [
        ("between_hosts", ["25GB/s", "25 GB", "25GBps", "200Gbit/s", "200 Gb/s", "200Gbps"], 25e9),
        ("flops", ["200T", "200 TFLOP/s", "200tflops", "2e14", 2e14], 2e14),
        ("device_memory", ["80GiB", "80 gib", 80 * 2**30], 80 * 2**30),
    ],
)
def test_figures_as_people_write_them(name, texts, figure):
    for text in texts:
        assert aliquot.plan("10k", sequence=4, **{name: text}).cluster[name] == figure


@pytest.mark.parametrize("text", ["1.5M", "1.5m", "1.5e6", "1,500,000", "1_500_000", " 1500 K"])
def test_counts_as_people_write_them(text):
    assert aliquot.plan(text, sequence=4).parameters == 1_500_000


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (None, {}, "either a model or largest"),
        ("1B", {"largest": True}, "either a model or largest"),
        (7.5, {}, "not a count"),
        (7, {}, "not from 1e4 to 1e13"),
        ("1e30", {}, "not a figure"),
        (float("nan"), {}, "not a figure"),
        (nn.Linear(1, 1), {}, "a function that builds"),
        ("1B", {"rank": 2}, "the nearest is 'ranks'"),
        ("1B", {"ranks": 0}, "not at least 1"),
        ("1B", {"ranks": 10**6}, "not from 1 to 65536"),
        ("1B", {"device": "a100"}, 'the nearest is "a100-40gb"'),
        ("7.5GB", {}, "is not a count such as 7.5B, 350M"),
        ("1B", {"device": "h101"}, 'the nearest is "h100"'),
        ("1B", {"device_memory": 80}, "it counts bytes"),
        ("1B", {"between_hosts": "10Gb"}, "200Gbit/s"),
        ("1B", {"ranks": 8, "pipeline": 3}, "does not divide 8 ranks"),
        ("1B", {"batch": 5, "micro_batch": 2}, "not a multiple"),
        ("1B", {"offload": "disk"}, "has no disk"),
        ("1B", {"offload": "host", "device": "cpu"}, "on a CPU"),
        ("1B", {"schedule": "pipedream"}, "changes the result"),
        ("1B", {"classic": True, "precision": "fp32"}, "mixed precision"),
        ("1B", {"optimizer_floats": 4}, "optimizer_floats=4 is not from 0 to 3"),
        (
            "1B",
            {"ranks": 6, "batch": 4, "pipeline": 1, "tensor": 1, "context": 1},
            "use a multiple of 6",
        ),
        ("1B", {"fewest": True, "device": "cpu"}, "needs ranks_per_host"),
        ("1B", {"fewest": True, "ranks": 2}, "leave ranks=2 out"),
        ("1B", {"fewest": True, "device_memory": "1MB"}, "no layout fits on up to"),
        (None, {"largest": True, "device_memory": "1MB", "offload": "none"}, "no model fits"),
        ("1B", {"report": "missing/report.html"}, "cannot be written"),
    ],
)
def test_what_cannot_be_planned_is_refused(model, options, message):
    with pytest.raises(aliquot.OptionError, match=message):
        aliquot.plan(model, **options)


def test_the_command_says_why_nothing_fits_and_names_its_flags():
    _, out, _ = command("plan", "20B", "--ranks", 1, "--device=l4", "--host-memory=32GiB")
    assert "on its host, which is more than there is room for" in out
    assert "needs --ranks-per-host" in command("plan", "1B", "--fewest", "--device=cpu")[2]
