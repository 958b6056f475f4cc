"""Crashes, full disks, damaged files and mistakes cost no finished checkpoint."""

import contextlib
import functools
import pickle
import random
import resource
import shutil

import pytest
import torch
from processes import HERE, Job
from reference import assert_identical, mlp, rank
from saved import Run, Varied, command, flip_a_byte, names_in, on_rank_0, two_groups
from torch import nn

import aliquot


def test_jobs_killed_at_random_moments_lose_no_finished_save(tmp_path):
    with Job(1, [HERE / "crash_program.py", tmp_path]) as job:
        job.succeed()
        assert "every finished save survived" in job.output(0)


WITHOUT_NUMPY = """
import sys
sys.modules["numpy"] = None  # Importing it now fails, as where it is not installed.
import random, torch, aliquot
model = torch.nn.Linear(2, 2)
extra = aliquot.load(sys.argv[1], *aliquot.prepare(model, torch.optim.SGD(model.parameters())))
assert torch.equal(aliquot.full_state_dict(model)["weight"], extra["weight"])
assert (random.random(), torch.rand(1).item()) == extra["next"]
"""


def save_with_numpy(folder):
    model = nn.Linear(2, 2)
    model, optimizer = aliquot.prepare(model, torch.optim.SGD(model.parameters()))
    states = random.getstate(), torch.get_rng_state()
    extra = aliquot.full_state_dict(model) | {"next": (random.random(), torch.rand(1).item())}
    random.setstate(states[0]), torch.set_rng_state(states[1])
    manifest = aliquot.save(folder, model, optimizer, extra) / "manifest.json"
    assert "random/numpy" in manifest.read_text()


def test_numpys_random_state_is_skipped_where_there_is_no_numpy(on_ranks, tmp_path):
    on_ranks(1, save_with_numpy, folder=tmp_path)
    with Job(1, ["-c", WITHOUT_NUMPY, tmp_path], fresh=True) as job:
        job.succeed()


DAMAGE = {
    "a byte of data": lambda file, old: flip_a_byte(file, file.stat().st_size // 2 + 3000),
    "a byte of the header": lambda file, old: flip_a_byte(file, 90),
    "cut": lambda file, old: file.write_bytes(file.read_bytes()[:-1]),
    "empty": lambda file, old: file.write_bytes(b""),
    "longer": lambda file, old: file.write_bytes(file.read_bytes() + b"\0"),
    "gone": lambda file, old: file.unlink(),
    "from another save": lambda file, old: shutil.copy(old / file.name, file),
    "from another rank": lambda file, old: shutil.copy(file.with_stem("rank-00000"), file),
    "a pickle": lambda file, old: file.write_bytes(pickle.dumps(torch.ones(3))),
}


@pytest.mark.ranks(2)
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_refused_by_name_and_changes_nothing(damage, tmp_path):
    run = Run()
    sound, older, newest = (run.train(step).save(tmp_path) for step in (1, 2, 3))
    file = newest / "rank-00001.safetensors"
    on_rank_0(lambda: DAMAGE[damage](file, older))
    on_rank_0(lambda: flip_a_byte(older / "rank-00000.safetensors", -1))

    other = Run(1, stage=2).train(1)
    with pytest.raises(aliquot.Error, match=f"{file}.*sound checkpoint before it is {sound}"):
        other.load(tmp_path)
    assert_identical(other.train(2).weights(), Run(1, stage=2).train(2).weights())
    code, _, message = command("verify", tmp_path)
    assert code == 1 and str(file) in message and str(sound) in message

    other.load(sound).train(3).save(tmp_path)
    assert Run(2).load(tmp_path).step == 3


def save_a_step(folder):
    Run().train(1).save(folder)


def refuse_damage_anywhere(folder):
    run, file = Run(), folder / "save-000001" / "rank-00002.safetensors"
    for at in range(0, file.stat().st_size, 500):
        on_rank_0(functools.partial(flip_a_byte, file, at))
        with pytest.raises(aliquot.Error, match=file.name):
            run.load(folder)
        on_rank_0(functools.partial(flip_a_byte, file, at))


def test_fewer_ranks_find_damage_in_what_they_do_not_need(on_ranks, tmp_path):
    on_ranks(3, save_a_step, folder=tmp_path)
    on_ranks(2, refuse_damage_anywhere, folder=tmp_path)


@pytest.mark.ranks(2)
def test_a_damaged_manifest_is_refused_by_name(tmp_path):
    run = Run().train(1)
    manifest = run.save(tmp_path) / "manifest.json"
    on_rank_0(lambda: manifest.write_text(manifest.read_text().replace('"steps": 1', '"steps": 7')))
    with pytest.raises(aliquot.Error, match=f"{manifest} is damaged.*no sound checkpoint before"):
        run.load(tmp_path)


@pytest.mark.ranks(2)
def test_an_unfinished_save_is_passed_over_and_then_cleared(tmp_path):
    run = Run()
    run.train(2).save(tmp_path)
    unfinished = run.train(4).save(tmp_path)
    partial = unfinished / "manifest.json.0123456789abcdef.partial"
    on_rank_0(lambda: (unfinished / "manifest.json").rename(partial))
    resumed = Run(1).load(tmp_path)
    assert resumed.step == 2
    assert names_in(resumed.train(4).save(tmp_path)) == names_in(tmp_path / "save-000001")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["save-000001", "save-000002"]


@contextlib.contextmanager
def no_room(here):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]) if here else limits)
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("culprit", [0, 1])
@pytest.mark.parametrize("background", [False, True])
def test_a_full_disk_raises_on_all_ranks_and_training_goes_on(culprit, background, tmp_path):
    run = Run()
    run.train(1).save(tmp_path)
    before = names_in(tmp_path)
    message = rf"was not saved.*cannot write [\d.]+ KiB to {tmp_path}.*rank-0000{culprit}"
    with no_room(rank() == culprit), pytest.raises(aliquot.Error, match=message):
        run.train(2).save(tmp_path, keep=1, background=background)
        aliquot.wait_for_save(run.model)
    assert names_in(tmp_path) == before
    assert Run(1).load(tmp_path).step == 1
    run.train(3).save(tmp_path)
    assert Run(1).load(tmp_path).step == 3


@pytest.mark.ranks(2)
@pytest.mark.parametrize("background", [False, True])
def test_keep_removes_only_what_save_wrote(background, tmp_path):
    run = Run()
    first = run.save(tmp_path)
    theirs = [
        "checkpoint-500/rank-00000.safetensors",
        "manifest.json",
        "save-000001/notes.txt",
        "save-000002/manifest.json",
        "save-000003",
        "save-1/rank-00000.safetensors",
    ]

    def add_theirs():
        shutil.copytree(first, tmp_path / "save-000001-best")
        for name in theirs:
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text("{}")

    on_rank_0(add_theirs)
    paths = [run.train(step).save(tmp_path, keep=2, background=background) for step in (1, 2, 3)]
    aliquot.wait_for_save(run.model)
    assert [path.exists() for path in paths] == [False, True, True]
    assert names_in(first) == ["notes.txt"]
    assert all((tmp_path / name).read_text() == "{}" for name in theirs)
    assert Run(1).load(tmp_path / "save-000001-best").step == 0
    assert Run(1).load(f"{paths[1]}/").step == 2


@pytest.mark.ranks(2)
def test_keep_leaves_another_models_checkpoints(tmp_path):
    theirs = aliquot.save(tmp_path, aliquot.prepare(mlp())[0])
    Run().save(tmp_path, keep=1)
    assert command("verify", theirs)[0] == 0


@pytest.mark.ranks(2)
def test_a_folder_with_no_checkpoint(tmp_path):
    run = Run()
    for folder in (tmp_path, tmp_path / "missing"):
        assert aliquot.load(folder, run.model, run.optimizer, missing_ok=True) is None
        with pytest.raises(aliquot.Error, match=f"there is no .*checkpoint in {folder}"):
            run.load(folder)
    assert names_in(tmp_path) == []


@pytest.mark.ranks(2)
def test_another_model_is_refused_with_every_difference(tmp_path):
    def changed():
        model = Varied()
        model.added, model.head = nn.Linear(1, 1, bias=False), nn.Linear(131, 2)
        model.wide.bias = None
        model.second.bias = model.first.bias
        return model

    Run().save(tmp_path)
    with pytest.raises(aliquot.Error) as raised:
        Run(build=changed).load(tmp_path)
    assert str(raised.value).splitlines()[1:] == [
        "  missing from the file: added.weight",
        "  extra in the file: wide.bias",
        "  misshapen: second.bias (tied to first.bias in the model, and not in the file), "
        "head.weight ([1, 131] in the file, [2, 131] in the model) and "
        "head.bias ([1] in the file, [2] in the model)",
    ]


@pytest.mark.ranks(2)
def test_another_optimizer_is_refused(tmp_path):
    def regrouped(model):
        optimizer = two_groups(model)
        optimizer.param_groups[0]["params"].append(optimizer.param_groups[1]["params"].pop(0))
        return optimizer

    run = Run()
    run.save(tmp_path)
    for optimizer, message in [
        (
            lambda m: two_groups(m, torch.optim.SGD),
            "saved with AdamW, and is being loaded into SGD",
        ),
        (lambda m: torch.optim.AdamW(m.parameters()), "2 parameter groups for AdamW"),
        (regrouped, "group 0 of AdamW: the group now also has gain"),
    ]:
        with pytest.raises(aliquot.Error, match=message):
            Run(optimizer=optimizer).load(tmp_path)
    aliquot.save(tmp_path, run.model)
    with pytest.raises(aliquot.Error, match="saved with no optimizer"):
        run.load(tmp_path)


@pytest.mark.ranks(2)
def test_mistakes_are_named_and_write_nothing(tmp_path):
    run, cycle = Run(), []
    cycle.append(cycle)
    on_rank_0((tmp_path / "file").touch)
    for changes, message in [
        ({"folder": run.model}, "folder is a Varied; it must be a path"),
        ({"folder": ""}, "is not a path"),
        ({"folder": tmp_path / "file" / "x"}, "cannot make the folder"),
        ({"model": mlp()}, "has not been through aliquot.prepare"),
        ({"model": run.model.head}, "save and load the whole model"),
        ({"optimizer": Run().optimizer}, "the optimizer that was prepared with this model"),
        ({"keep": 0}, "keep=0 is not at least 1"),
        ({"keep": "2"}, "must be a whole number"),
        ({"keep": 1 + rank()}, "on rank 0 keep=1, but on rank 1 keep=2"),
        ({"extra": [1]}, "must be a dict"),
        ({"extra": {"a": [run.schedule]}}, r"extra\['a'\]\[0\] is a MultiStepLR.*its state_dict"),
        ({"extra": {"a": cycle if rank() else 0}}, "on rank 1.*holds itself"),
        ({"extra": {"a": torch.ones(1, device="meta" if rank() else "cpu")}}, "on rank 1.*extra/a"),
    ]:
        with pytest.raises(aliquot.Error, match=message):
            aliquot.save(**{"folder": tmp_path, "model": run.model} | changes)
    with pytest.raises(aliquot.Error, match="all ranks must save to the same folder"):
        aliquot.save(tmp_path / str(rank()), run.model)
    assert not list(tmp_path.rglob("*.*"))
    run.train(1).save(tmp_path)
