"""`aliquot.record`, and the files that runs and plans are drawn in."""

import html.parser
import json
import xml.etree.ElementTree as ET
from collections import OrderedDict, defaultdict

import pytest
import torch
from processes import ROOT, Job
from reference import Scenario, assert_identical, rank
from torch import nn

import aliquot

NAME = "</title></text><script>alert('&')</script>\"\x01"
WIDTH, ROWS = 256, 512


def loss_fn(model, x):
    return model(x).square().mean()


def build():
    """Its middle has by far the largest activations."""
    layers = {
        "first": nn.Linear(WIDTH, WIDTH),
        NAME: nn.Linear(WIDTH, 16 * WIDTH),
        "tanh": nn.Tanh(),
        "pool": nn.AvgPool1d(16),
        "last": nn.Linear(WIDTH, WIDTH),
    }
    return nn.Sequential(OrderedDict(layers)), (loss_fn, torch.ones(ROWS, WIDTH))


def stepper(count=1, **options):
    model, example = build()
    optimizer = torch.optim.AdamW(model.parameters())
    aliquot.prepare(model, optimizer, example=example, **options)
    return model, lambda: aliquot.train_step(model, optimizer, loss_fn, [example[1]] * count)


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def check_page(path):
    page = Page(path)
    assert {"svg", "polygon", "table"} <= page.tags
    assert not page.tags & {"script", "link", "img", "iframe"}
    assert not page.attributes & {"src", "href"}
    assert "the backward pass of " + NAME.replace("\x01", "\ufffd") in page.text
    return page


def read_trace(path):
    """By rank and lane, the names in order. Perfetto drops slices that overlap and do not nest."""
    events = json.loads(path.read_text())["traceEvents"]
    lanes = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["ph"] == "M"}
    names, ends = defaultdict(list), defaultdict(list)
    for event in sorted((e for e in events if e["ph"] == "X"), key=lambda e: (e["ts"], -e["dur"])):
        thread = event["pid"], event["tid"]
        ends[thread] = [end for end in ends[thread] if end > event["ts"]]
        assert all(event["ts"] + event["dur"] <= end + 0.005 for end in ends[thread])
        ends[thread].append(event["ts"] + event["dur"])
        names[lanes[event["pid"], 0], lanes[thread]].append(event["name"])
    assert any(e["ph"] == "C" and e["args"]["activations"] > 0 for e in events)
    return names


@pytest.mark.ranks(2)
def test_a_run_shows_each_ranks_memory_and_time(tmp_path):
    model, step = stepper(transport="c10d")
    step()
    with aliquot.record(model, report=tmp_path / "run.html", trace=tmp_path / "run.json") as peaks:
        step()
    own = peaks[rank()]
    assert own.cause == f"the backward pass of {NAME}"
    assert own.bytes == sum(own.by_kind.values())
    assert own.by_kind["optimizer"] == aliquot.stats(model).memory["host"]["optimizer"]
    # Tanh's result, its gradient, and that of its input.
    assert own.by_kind["activations"] == pytest.approx(3 * ROWS * 16 * WIDTH * 4, rel=0.1)

    page = check_page(tmp_path / "run.html")
    for expected in ("Rank 0 peaks", "Rank 1 peaks", "gathered: first"):
        assert expected in page.text
    assert f"weights: 100% of {NAME[:8]}" not in page.text
    names = read_trace(tmp_path / "run.json")
    layers = [name for name in dict.fromkeys(names["rank 1", "compute"]) if " of " in name]
    forward = ["first", NAME, "last"]
    assert [name.split(" of ")[1] for name in layers] == forward + forward[::-1]
    assert {"gather", "reduce", "wait", "update"} <= set(names["rank 1", "engine and waiting"])
    assert {"gather", "sum"} <= set(names["rank 1", "communication"])


@pytest.mark.ranks(2)
def test_a_pipelines_schedule_is_as_it_was_planned(tmp_path):
    model, step = stepper(4, pipeline=2, schedule="gpipe")
    with aliquot.record(model, report=tmp_path / "run.svg", trace=tmp_path / "run.json"):
        step()
    if rank() == 0:
        texts = [each.text for each in ET.parse(tmp_path / "run.svg").iter()]
        assert "The schedule, by micro-batch" in texts
        options = {"ranks": 2, "pipeline": 2, "schedule": "gpipe", "batch": 4, "device": "cpu"}
        aliquot.plan(build, **options, report=tmp_path / "plan.html", trace=tmp_path / "plan.json")
        check_page(tmp_path / "plan.html")
        run, plan = (read_trace(tmp_path / name) for name in ("run.json", "plan.json"))
        for each in ("rank 0", "rank 1"):
            # A run leaves its last weight gradients until it has sent the others.
            passes = [name.replace(" for the inputs", "") for name in run[each, "passes"][:8]]
            assert len(passes) == 8
            assert passes == plan[each, "passes"]


@pytest.mark.ranks(2)
def test_recording_changes_no_weight(stage):
    model, optimizer = Scenario().prepared(stage=stage, activations="recompute")
    with aliquot.record(model):
        Scenario().run(model, optimizer, [rank()], None)
    expected, _ = Scenario().sharded(stage=stage, activations="recompute")
    assert_identical(aliquot.full_state_dict(model), aliquot.full_state_dict(expected))


@pytest.mark.ranks(2)
def test_faults_are_raised_on_all_ranks_and_end_the_recording(tmp_path):
    model, step = stepper()
    for files, message in [
        ({"report": tmp_path / "missing" / "run.html"}, "cannot be written"),
        ({"trace": tmp_path}, "not the name of a file"),
        ({"trace": tmp_path / "run", "report": tmp_path / "run"}, "name two files"),
    ]:
        with pytest.raises(aliquot.OptionError, match=message), aliquot.record(model, **files):
            pytest.fail("the run would have been lost")
    with (
        pytest.raises(aliquot.OptionError, match="being recorded already"),
        aliquot.record(model, report=tmp_path / "run.html"),
        aliquot.record(model),
    ):
        pass
    assert not list(tmp_path.iterdir())
    with aliquot.record(model) as peaks:
        step()
    assert len(peaks) == 2


@pytest.mark.ranks(2)
def test_the_engines_phases_show_in_torchs_profiler():
    _, step = stepper(transport="c10d", activations="recompute")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step()
    phases = ("forward", "backward", "gather", "reduce", "wait", "update", "recompute")
    assert {f"aliquot::{name}" for name in phases} <= {each.name for each in profile.events()}


def test_the_pictures_of_the_manual_can_be_made_again(tmp_path):
    with Job(2, [ROOT / "examples" / "pictures.py", tmp_path]) as job:
        job.succeed()
    made = {path.name: ET.parse(path) for path in tmp_path.iterdir()}
    assert set(made) == {path.name for path in (ROOT / "docs" / "images").iterdir()}
    for stage in range(4):
        texts = {each.text for each in made[f"stage-{stage}.svg"].iter()}
        whole = {
            kind
            for kind in ("optimizer", "gradients", "weights")
            if f"{kind}: 100% of first" in texts
        }
        assert whole == set(("optimizer", "gradients", "weights")[stage:])
        assert ("gathered: 100% of first" in texts) == (stage == 3)
