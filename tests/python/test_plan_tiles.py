"""Plans and reports of runs whose activations exist only as tiles."""

import json
import re

import pytest
import torch
from footprint import mark_baseline, measure
from torch import nn

import aliquot

MIB = 2**20
CPU = {"device": "cpu", "ranks": 1, "precision": "fp32", "device_memory": 100 * MIB}


def mean_square(model, x):
    return model(x).square().mean()


def build(loss_fn=mean_square, rows=2**17):
    """Each of its six hidden tensors takes 32 MiB."""
    layers = [each for width in (8, 64, 64) for each in (nn.Linear(width, 64), nn.GELU())]
    return nn.Sequential(*layers, nn.Linear(64, 1)), (loss_fn, torch.ones(rows, 8))


def train(options, report):
    model, example = build()
    optimizer = torch.optim.AdamW(model.parameters())
    mark_baseline()
    aliquot.prepare(model, optimizer, example=example, **options)
    before = aliquot.stats(model)
    with aliquot.record(model, report=report) as peaks:
        aliquot.train_step(model, optimizer, mean_square, [example[1]])
    return before, aliquot.stats(model), peaks[0]


def test_a_tiled_run_is_as_it_was_planned_and_its_report_says_so(tmp_path):
    plan = aliquot.plan(build, offload_dir=tmp_path, trace=tmp_path / "plan.json", **CPU)
    planned, *others = plan.layouts
    assert planned.fits and planned.activations == "tile"
    assert others and not any(each.fits for each in others)
    assert planned.call.endswith('memory="96MiB", example=(loss_fn, micro_batch))')
    events = json.loads((tmp_path / "plan.json").read_text())["traceEvents"]
    drawn = max(each["args"]["activations"] for each in events if each["ph"] == "C")
    assert drawn == pytest.approx(planned.peak.by_kind["activations"], rel=0.05)

    run = measure(train, options=planned.options, report=tmp_path / "run.html")
    before, stats, peak = run.result
    assert run.peak_bytes < CPU["device_memory"]
    written = stats.disk_bytes_written - before.disk_bytes_written
    read = stats.disk_bytes_read - before.disk_bytes_read
    assert f"tensors over {planned.tile_bytes / MIB:.1f} MiB" in stats.plan
    assert planned.tiled_bytes == pytest.approx(stats.peak_tiled_bytes, rel=0.1)
    assert planned.traffic["disk"] == pytest.approx(written + read, rel=0.3)
    # A run does not fill all the workspace that is reserved.
    assert 0.6 * planned.peak.bytes < peak.bytes < 1.2 * planned.peak.bytes
    assert peak.by_kind["activations"] > 0.9 * peak.bytes

    page = (tmp_path / "run.html").read_text()
    divided = stats.divided_operators - before.divided_operators
    assert f"Rank 0 divided {divided} operators into tiles, and ran 0 whole" in page
    assert f"wrote {written / MIB:.1f} MiB to the disk, and read {read / MIB:.1f} MiB" in page


def test_a_gpus_tiles_wait_on_its_host():
    best = aliquot.plan(lambda: build(rows=2**27), device="l4", ranks=1).layouts[0]
    assert best.fits and best.activations == "tile"
    assert best.host_bytes >= best.tiled_bytes > 24 * 2**30
    assert best.traffic["host"] > best.tiled_bytes and best.disk_bytes == 0


@pytest.mark.parametrize("options", [{"activations": "recompute"}, {"device_memory": "1GiB"}])
def test_nothing_is_tiled_that_need_not_or_may_not_be(options):
    layouts = aliquot.plan(build, offload_dir="scratch", **CPU | options).layouts
    assert not any(each.tile_bytes or "memory" in each.options for each in layouts)


def spectrum(model, x):
    return torch.fft.rfft(model[:2](x), dim=0).abs().mean()


@pytest.mark.parametrize(
    ("loss_fn", "options", "reason"),
    [
        (spectrum, {"offload_dir": "scratch"}, r"aten::_fft_\w+ in the .* cannot be divided"),
        (mean_square, {}, "96.0 MiB of tiles are stored, and there is no disk; give offload_dir"),
        (mean_square, {"disk_space": "10MiB"}, "the disk has no room for 96.0 MiB"),
    ],
)
def test_a_plan_says_why_tiling_does_not_help(loss_fn, options, reason):
    plan = aliquot.plan(lambda: build(loss_fn), **CPU | options)
    assert not plan.layouts[0].fits
    assert re.search("Left out: tiling, as " + reason, plan.text), plan.text
