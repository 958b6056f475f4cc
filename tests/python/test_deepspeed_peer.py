"""Against DeepSpeed itself: one script under both, its schedules, keys and checkpoints."""

import itertools
import json
import os
import pickle
import shutil
import zipfile

import pytest
import torch
from deepspeed_program import MIDWAY, Net, start
from forked_ranks import run_jobs
from safetensors.torch import load_file
from saved import command, flip_a_byte, merge
from torch import nn

import aliquot
from aliquot.deepspeed import lr_schedules
from aliquot.deepspeed._keys import KEYS, OLD_NAMES, SECTIONS

ADAM = {"type": "Adam", "params": {"lr": 0.01, "eps": 1e-3, "torch_adam": True}}
WARMUP = {"warmup_max_lr": 0.02, "warmup_num_steps": 3, "total_num_steps": 9}
BASE = {
    "train_batch_size": 12,
    "train_micro_batch_size_per_gpu": 2,
    "optimizer": ADAM,
    "scheduler": {"type": "WarmupDecayLR", "params": WARMUP},
}


def with_optimizer(kind, **params):
    return {"optimizer": {"type": kind, "params": params}, "zero_allow_untested_optimizer": True}


SGD = with_optimizer("SGD", lr=0.1, momentum=0.5)
FUSED = with_optimizer("AdamW", lr=0.01, eps=1e-3, weight_decay=0.1)
SUB_GROUPS = {"zero_optimization": {"stage": 3, "sub_group_size": 3}}
CONFIGS = {
    **{f"stage{stage}": BASE | {"zero_optimization": {"stage": stage}} for stage in range(4)},
    "sgd": BASE | SGD | {"gradient_clipping": 0, "zero_optimization": {"stage": 2}},
    "aligned": BASE | FUSED | {"zero_optimization": {"stage": 1, "parameter_alignment": True}},
    "fused0": BASE | FUSED,
    "lean": BASE | with_optimizer("NAdam", lr=0.01, eps=1e-3) | SUB_GROUPS,
    "half0": BASE | {"bf16": {"enabled": True}},
    "half0fused": BASE | FUSED | {"bf16": {"enabled": True}},
    "half2": BASE | {"bf16": {"enabled": True}, "zero_optimization": {"stage": 2}},
    "half3": BASE | {"bf16": {"enabled": True}, "zero_optimization": {"stage": 3}},
}
EXACT = [name for name in CONFIGS if "half" not in name]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    for name, config in CONFIGS.items():
        (folder / f"{name}.json").write_text(json.dumps(config))
    modules = ("deepspeed", "aliquot.deepspeed")
    calls = ("deepspeed_program.run", "deepspeed_program.run_trainer")
    jobs = [(2, [(call, module) for call in calls]) for module in modules]
    return run_jobs(folder, (0, [("deepspeed_program.import_libraries", "")]), *jobs)


def seen(runs, name, module="deepspeed"):
    return torch.load(runs / name / module / "seen.pt")


@pytest.mark.parametrize("name", EXACT)
def test_one_script_gives_the_same_rates_and_weights(runs, name):
    theirs, ours = seen(runs, name), seen(runs, name, "aliquot.deepspeed")
    assert ours["counts"] == theirs["counts"] == [8, 96, 3]
    assert ours["boundaries"] == theirs["boundaries"]
    torch.testing.assert_close(ours["rates"], theirs["rates"], rtol=1e-12, atol=0)
    torch.testing.assert_close(ours["weights"], theirs["weights"], rtol=0, atol=2e-6)


@pytest.mark.parametrize("module", ["deepspeed", "aliquot.deepspeed"])
@pytest.mark.parametrize("name", [name for name in CONFIGS if "half0" not in name])
def test_merge_follows_latest_and_gives_the_master_weights(runs, name, module, tmp_path):
    merged = load_file(merge(runs / name / module, tmp_path / "model.safetensors"))
    weights = seen(runs, name, module)["weights"]
    rounded = {key: value.to(weights[key].dtype) for key, value in merged.items()}
    torch.testing.assert_close(rounded, weights, rtol=0, atol=0)
    assert not torch.equal(merged["head.weight"], merged["head.weight"].bfloat16().float())
    assert torch.equal(merged["head.weight"], merged["again.weight"])


def test_trainable_only_leaves_out_the_rest(runs, tmp_path):
    out = merge(runs / "stage3" / "deepspeed", tmp_path / "m.safetensors", "--trainable-only")
    layers = ("first", "second", "head", "again")
    assert set(load_file(out)) == {f"{a}.{b}" for a in layers for b in ("weight", "bias")}


def plain_net():
    net = nn.Module()
    net.frozen, net.head = nn.Linear(9, 7), nn.Linear(7, 1)
    net.first, net.second = nn.Linear(7, 7), nn.Linear(7, 7)
    net.again = net.head
    net.register_buffer("scale", torch.zeros(7))
    net.register_buffer("calls", torch.tensor(0))
    return net


def read_into_shards(folder):
    expected = torch.load(folder / "seen.pt")["weights"]
    with aliquot.empty_weights():
        model = plain_net()
    aliquot.prepare(model, weights=folder, unit_bytes=64)
    torch.testing.assert_close(dict(aliquot.full_state_dict(model)), expected, rtol=0, atol=0)

    engine, *_ = aliquot.deepspeed.initialize(model=plain_net(), config=CONFIGS["stage3"])
    with pytest.raises(aliquot.Error, match=r"2 parameter groups.*load_module_only=True"):
        engine.load_checkpoint(folder)
    with pytest.raises(aliquot.Error, match="tag='global_step8'"):
        engine.load_checkpoint(folder / "global_step8")
    engine.load_checkpoint(folder, load_module_only=True)
    loaded = dict(aliquot.full_state_dict(engine.module))
    torch.testing.assert_close(loaded, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["stage1", "stage2", "stage3"])
def test_its_weights_are_read_on_another_rank_count(runs, name, on_ranks):
    on_ranks(3, read_into_shards, folder=runs / name / "deepspeed")


def resume(runs, name, stage):
    config = CONFIGS[name] | {"zero_optimization": {"stage": stage}}
    engine, loader = start(aliquot.deepspeed, config)
    folder, theirs = runs / name / "deepspeed" / "midway", seen(runs, name)
    if name == "lean":
        with pytest.raises(aliquot.Error, match="pass load_module_strict=False"):
            engine.load_checkpoint(folder)
    else:
        nn.init.zeros_(engine.module.frozen.weight)
    engine.module.scale.zero_()
    _, state = engine.load_checkpoint(folder, load_module_strict=name != "lean")
    assert state.pop("best").tolist() == [0, 1, 2]
    assert state == {"global_steps": MIDWAY, "global_samples": 12 * MIDWAY, "seen": {3, 4}}
    assert aliquot.stats(engine.module).steps == MIDWAY
    master = aliquot.full_state_dict(engine.module)["second.weight"]
    assert not torch.equal(master, master.bfloat16().float())
    for (x,) in itertools.islice(loader, engine.micro_steps, None):
        assert engine.get_lr() == pytest.approx(theirs["rates"][3 * engine.global_steps])
        engine.backward(engine(x))
        engine.step()
    assert [engine.global_steps, engine.global_samples] == theirs["counts"][:2]
    ours = dict(aliquot.full_state_dict(engine.module))
    close = {"rtol": 0, "atol": 2e-6 if name in EXACT else 4e-3, "check_dtype": False}
    torch.testing.assert_close(ours, theirs["weights"], **close)


@pytest.mark.parametrize(("name", "stage"), list(zip(CONFIGS, itertools.cycle([3, 2, 0, 1]))))
def test_its_run_goes_on_at_another_stage_and_rank_count(runs, name, stage, on_ranks):
    on_ranks(3, resume, runs=runs, name=name, stage=stage)


def test_a_trainer_resumes_what_transformers_saved_under_it(runs):
    def adapters(module, step):
        return load_file(runs / "trainer" / module / f"checkpoint-{step}/adapter_model.safetensors")

    ours, theirs = adapters("aliquot.deepspeed", 4), adapters("deepspeed", 4)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-6)
    assert not (runs / "trainer" / "aliquot.deepspeed" / "checkpoint-2").exists()


def refuse_and_then_load(runs, damaged):
    def prepared(kind, dims=(1, 2), **settings):
        model = Net()
        trainable = [p for p in model.parameters() if p.requires_grad]
        optimizer = kind(
            [{"params": [p for p in trainable if p.dim() == d]} for d in dims], **settings
        )
        aliquot.prepare(model, optimizer, precision="bf16")
        return model, optimizer

    folder = runs / "half3" / "deepspeed"
    for (model, optimizer), source, words in [
        (prepared(torch.optim.SGD), folder, "another optimizer than SGD"),
        (prepared(torch.optim.RAdam), folder, "another optimizer than RAdam"),
        (prepared(torch.optim.Adam), folder, "its weight decay is decoupled"),
        (prepared(torch.optim.AdamW, (2, 1)), folder, "'first.bias' and 2 more in group 0"),
        (prepared(torch.optim.AdamW, (2, 1)), runs / "half0" / "deepspeed", "other parameters"),
        (prepared(torch.optim.AdamW), damaged, "optim_states.pt: it is damaged"),
    ]:
        before = dict(aliquot.full_state_dict(model))
        with pytest.raises(aliquot.Error, match=words):
            aliquot.load(source, model, optimizer)
        torch.testing.assert_close(dict(aliquot.full_state_dict(model)), before, rtol=0, atol=0)
        assert not optimizer.state_dict()["state"]

    # DeepSpeed drops an empty group. The masters and the moments come back bit for bit.
    model, optimizer = prepared(torch.optim.AdamW, (3, 1, 2))
    extra = aliquot.load(folder, model, optimizer)
    assert extra["client_state"] == {"epoch": 1}
    assert extra["lr_scheduler"] == {"last_batch_iteration": 7}
    saved = [own_state(path) for path in sorted(folder.glob("*/*optim_states.pt"))]
    state, master = optimizer.state[model.first.bias], aliquot.full_state_dict(model)["first.bias"]
    held = master, state["exp_avg"], state["exp_avg_sq"]
    for ours, *theirs in zip(held, *saved, strict=True):
        assert torch.equal(ours, torch.cat([each[:4] for each in theirs])[:7])
    assert state["step"] == 8

    # A job that has moved over finds its own later checkpoints beside DeepSpeed's.
    aliquot.save(damaged, model, optimizer, {"own": True})
    assert aliquot.load(damaged, model, optimizer) == {"own": True}


def own_state(path):
    """A rank's masters and moments of the first sub-group, as torch reads them."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    stubs = [(type("Stub", (), {"__init__": lambda *_: None}), name) for name in names]
    with torch.serialization.safe_globals(stubs):
        saved = torch.load(path)["optimizer_state_dict"]
    state = saved["optimizer_state_dict"]["state"][0]
    return saved["fp32_flat_groups"][0].detach(), state["exp_avg"], state["exp_avg_sq"]


def test_load_takes_its_state_exactly_or_changes_nothing(runs, on_ranks, tmp_path):
    damaged = shutil.copytree(runs / "half3" / "deepspeed", tmp_path / "copy")
    path = next(damaged.glob("global*/*rank_1_*optim_states.pt"))
    flip_a_byte(path, path.read_bytes().index(own_state(path)[2].numpy().tobytes()))
    on_ranks(3, refuse_and_then_load, runs=runs, damaged=damaged)


def replace_pickle(path, change):
    with zipfile.ZipFile(path) as old:
        members = {name: old.read(name) for name in old.namelist()}
    with zipfile.ZipFile(path, "w") as new:
        for name, data in members.items():
            new.writestr(name, change(data) if name.endswith("data.pkl") else data)


def test_pickled_code_is_not_run(runs, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = shutil.copytree(runs / "stage2" / "deepspeed", tmp_path / "copy")
    call = pickle.dumps(Trap(), 2)[:-1] + pickle.POP
    for path in folder.glob("*/*_states.pt"):
        replace_pickle(path, lambda data: call + data)
    merged = load_file(merge(folder, tmp_path / "model.safetensors"))
    assert torch.equal(merged["head.bias"], seen(runs, "stage2")["weights"]["head.bias"])
    assert not (tmp_path / "ran").exists()


def flip_a_weight(path, runs):
    weight = seen(runs, "stage3")["weights"]["head.weight"][0, -1:].numpy().tobytes()
    flip_a_byte(path, path.read_bytes().index(weight))


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path, _: path.unlink(), "saved by 2 ranks"),
        (lambda path, _: os.truncate(path, 900), "optim_states.pt: it is damaged"),
        (flip_a_weight, "optim_states.pt: it is damaged"),
        (lambda path, _: replace_pickle(path, lambda _: pickle.dumps([1])), "not as DeepSpeed"),
        (lambda path, _: (path.parent / "layer_01-model_states.pt").touch(), "of a pipeline"),
        (lambda path, _: (path.parents[1] / "latest").write_text("gone"), "'gone', which is not"),
    ],
)
def test_a_damaged_checkpoint_is_refused(runs, damage, words, tmp_path):
    folder = shutil.copytree(runs / "stage3" / "deepspeed", tmp_path / "copy")
    damage(next(folder.glob("*/zero_pp_rank_1_*optim_states.pt")), runs)
    code, _, err = command("merge", folder, tmp_path / "model.safetensors")
    assert code == 1
    assert words in err
    assert not (tmp_path / "model.safetensors").exists()


CYCLE = {"cycle_min_lr": 0.01, "cycle_max_lr": [0.1, 0.2], "cycle_first_step_size": 7}
SCHEDULES = [
    ("WarmupLR", {"warmup_num_steps": 1}),
    ("WarmupLR", {"warmup_num_steps": 9, "warmup_min_lr": 0.01, "warmup_type": "linear"}),
    ("WarmupDecayLR", {"total_num_steps": 20, "warmup_num_steps": 5, "warmup_min_lr": 1e-4}),
    ("WarmupDecayLR", {"total_num_steps": 3, "warmup_num_steps": 5}),
    ("WarmupCosineLR", {"total_num_steps": 20, "warmup_num_steps": 5, "warmup_min_ratio": 0.1}),
    ("LRRangeTest", {"lr_range_test_step_size": 4}),
    ("LRRangeTest", {"lr_range_test_step_size": 4, "lr_range_test_staircase": True}),
    ("OneCycle", CYCLE),
    ("OneCycle", CYCLE | {"cycle_second_step_size": 9, "cycle_first_stair_count": 3}),
    ("OneCycle", CYCLE | {"decay_step_size": 2, "decay_lr_rate": 0.5, "decay_mom_rate": 0.01}),
]


@pytest.fixture(scope="module")
def peer():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DS_ACCELERATOR", "cpu")
        import deepspeed
    return deepspeed


@pytest.mark.parametrize(("name", "settings"), SCHEDULES)
def test_schedules_give_its_rates_and_betas(peer, name, settings):
    def follow(module):
        groups = [{"params": [nn.Parameter(torch.ones(1))], "lr": lr} for lr in (0.3, 0.5)]
        optimizer = torch.optim.Adam(groups)
        schedule, values = getattr(module, name)(optimizer, **settings), []
        for _ in range(30):
            values += [x for g in optimizer.param_groups for x in (g["lr"], *g["betas"])]
            schedule.step()
        return values

    assert follow(lr_schedules) == pytest.approx(follow(peer.runtime.lr_schedules), abs=1e-14)


def test_every_key_of_its_strict_sections_is_known(peer):
    zero, offload = peer.runtime.zero.config, peer.runtime.zero.offload_config
    sections = {
        "zero_optimization": zero.DeepSpeedZeroConfig,
        "zero_optimization.offload_param": offload.DeepSpeedZeroOffloadParamConfig,
        "zero_optimization.offload_optimizer": offload.DeepSpeedZeroOffloadOptimizerConfig,
        "fp16": peer.runtime.precision_config.DeepSpeedFP16Config,
        "bf16": peer.runtime.precision_config.DeepSpeedBF16Config,
    }
    theirs = {
        f"{section}.{spelt}"
        for section, model in sections.items()
        for name, field in model.model_fields.items()
        for spelt in (name, field.alias or name)
    }
    assert theirs - {*KEYS, *SECTIONS, *OLD_NAMES} == set()
