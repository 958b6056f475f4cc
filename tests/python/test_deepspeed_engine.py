"""`aliquot.deepspeed` against plain PyTorch."""

import copy
import pickle

import pytest
import torch
from reference import Turn, assert_same_weights, rank, size
from torch import nn

import aliquot
import aliquot.deepspeed as deepspeed
from aliquot.deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec

SGD = {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.5}}
HALVING = {"type": "StepLR", "params": {"step_size": 1, "gamma": 0.5}}


def net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(9, 7), nn.Tanh(), nn.Linear(7, 1))


def start(model, stage=3, **keys):
    config = {"train_batch_size": 12, "train_micro_batch_size_per_gpu": 2, "optimizer": SGD}
    config |= {"scheduler": HALVING, "zero_optimization": {"stage": stage}} | keys
    return deepspeed.initialize(model=model, config=config)[0]


def loss_of(model, x):
    return (model(x).float() - 5 * x[:, :1]).square().mean()


def train(engine, until):
    for step in range(engine.global_steps, until):
        for x in Turn(0, step).numbers(12, 9)[rank() :: size()].split(2):
            engine.backward(loss_of(engine, x))
            engine.step()
    return engine


def plainly(model, steps, make=lambda weights: torch.optim.SGD(weights, **SGD["params"])):
    optimizer = make(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, **HALVING["params"])
    for step in range(steps):
        loss_of(model, Turn(0, step).numbers(12, 9)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return model


@pytest.mark.ranks(1, 2)
def test_it_accumulates_clips_and_schedules(stage):
    engine = train(start(net(), stage), 3)
    assert_same_weights(engine.module, plainly(net(), 3))
    assert (engine.global_samples, engine.get_lr()) == (36, [0.0125])
    assert engine.get_global_grad_norm() > 1


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["Lamb", "Lion"])
def test_deepspeeds_own_optimizers_shard(name):
    engine = train(start(net(), optimizer={"type": name, "params": {"lr": 0.01}}), 3)
    kind = getattr(getattr(deepspeed.ops, name.lower()), f"Fused{name}")
    assert_same_weights(engine.module, plainly(net(), 3, lambda weights: kind(weights, 0.01)))


def save_after_two(folder):
    train(start(net()), 2).save_checkpoint(folder, client_state={"epoch": 7})


def resume(folder):
    engine = start(net(seed=1), stage=2)
    assert engine.load_checkpoint(folder / "nothing") == (None, None)
    path, state = engine.load_checkpoint(folder)
    assert (path, state["epoch"]) == (str(folder / "global_step2"), 7)
    assert_same_weights(train(engine, 4).module, plainly(net(), 4))
    if rank() == 0:
        engine.save_16bit_model(folder)
        saved = torch.load(folder / "pytorch_model.bin")
        torch.testing.assert_close(saved, plainly(net(), 4).state_dict())
    with pytest.raises(aliquot.Error, match="load_module_strict=False is only"):
        start(net()[:1]).load_checkpoint(folder, load_module_strict=False, load_module_only=True)


def test_it_resumes_on_another_rank_count(on_ranks, tmp_path):
    on_ranks(2, save_after_two, folder=tmp_path)
    on_ranks(3, resume, folder=tmp_path)


@pytest.mark.ranks(2)
def test_a_save_between_micro_batches_resumes_with_the_next(tmp_path):
    def run(engine, batches):
        for x in batches:
            engine.backward(loss_of(engine, x))
            engine.step()
        return engine

    first, *rest = Turn(0, 1).numbers(12, 9)[rank() :: size()].split(2)
    run(train(start(net()), 1), [first]).save_checkpoint(tmp_path)
    engine = start(net(seed=1), stage=1)
    engine.load_checkpoint(tmp_path)
    assert_same_weights(train(run(engine, rest), 3).module, plainly(net(), 3))
    with pytest.raises(aliquot.Error, match="after 1 of a step's 3 micro-batches"):
        start(net(), train_micro_batch_size_per_gpu=3).load_checkpoint(tmp_path)


@pytest.mark.ranks(2)
def test_a_run_without_its_file_latest_does_not_start_afresh(tmp_path):
    engine = start(net())
    engine.save_checkpoint(tmp_path / "run", "best", save_latest=False)
    with pytest.raises(aliquot.Error, match="tag='best'"):
        engine.load_checkpoint(tmp_path / "run")
    if rank() == 0:
        (tmp_path / "link").symlink_to(tmp_path / "unmounted")
    torch.distributed.barrier()
    with pytest.raises(aliquot.Error, match="link"):
        engine.load_checkpoint(tmp_path / "link")


@pytest.mark.ranks(2)
@pytest.mark.parametrize("layout", [{}, {"staleness": 1, "stage": None}, {"pipeline": 2}])
def test_saving_whole_weights_takes_one_tensor_at_a_time(layout, tmp_path):
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(16)))
    expected = {name: value.bfloat16() for name, value in model.state_dict().items()}
    if layout.get("pipeline"):
        model, layout = PipelineModule(list(model.bfloat16()), 2, loss_fn=nn.MSELoss()), {}
    config = {"train_batch_size": 2, "optimizer": SGD, "zero_optimization": {"stage": 3}}
    options = {"transport": "c10d", "unit_bytes": 2**15, "max_grad_norm": None} | layout
    engine, *_ = deepspeed.initialize(model=model.bfloat16(), config=config, aliquot=options)
    before = aliquot.stats(model).peak_bytes
    engine.save_16bit_model(tmp_path)
    assert aliquot.stats(model).peak_bytes - before < sum(x.nbytes for x in expected.values()) / 2
    if rank() == 0:
        saved = torch.load(tmp_path / "pytorch_model.bin")
        torch.testing.assert_close(saved, expected, rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_a_skipped_step_does_not_move_the_schedule():
    engine = start(net(), train_batch_size=4)
    engine.backward(engine(torch.ones(2, 9)).sum() * float("inf"))
    engine.step()
    assert not engine.was_step_applied()
    assert (engine.global_steps, engine.skipped_steps, engine.get_lr()) == (1, 1, [0.1])


@pytest.mark.ranks(2)
def test_without_a_schedule_a_step_still_says_whether_it_was_applied():
    engine = start(net(), train_batch_size=4, scheduler=None)
    for factor in (1, float("inf"), 1):
        engine.backward(engine(torch.ones(2, 9)).sum() * factor)
        engine.step()
        assert engine.was_step_applied() == (factor == 1)


@pytest.mark.ranks(2)
def test_an_engine_without_an_optimizer_can_be_copied():
    engine = start(net(), train_batch_size=4, optimizer=None, scheduler=None)
    x = torch.ones(2, 9)
    assert torch.equal(copy.deepcopy(engine)(x), net()(x))


@pytest.mark.ranks(2)
def test_loops_whose_result_would_differ_are_refused(stage):
    engine, x = start(net(), stage), torch.ones(2, 9)
    engine(x).sum().backward()
    with pytest.raises(aliquot.Error, match=r"call engine\.backward"):
        engine.step()
    engine.backward(engine(x).sum())
    engine(x).sum().backward()
    with pytest.raises(aliquot.Error, match=r"call engine\.backward"):
        engine.step()


@pytest.mark.ranks(2)
@pytest.mark.parametrize("managed", [True, False])
@pytest.mark.parametrize(("part", "to_none"), [("module", True), ("optimizer", False)])
def test_clearing_between_micro_batches_is_refused(stage, managed, part, to_none):
    engine, x = start(net(), stage, managed_gradient_accumulation=managed), torch.ones(2, 9)
    engine.backward(engine(x).sum())
    if managed:
        engine.step()
    getattr(engine, part).zero_grad(to_none)
    with pytest.raises(aliquot.Error, match="cleared between two micro-batches"):
        engine.backward(engine(x).sum())


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("precision", "listed", "kept"),
    [
        ("bf16", "auto", [False, False]),
        ("fp16", "auto", [False, True]),
        ("bf16", ["0.*"], [True, False]),
        ("fp16", [], [False, False]),
    ],
)
def test_half_precision_keeps_the_named_layers_in_fp32(precision, listed, kept):
    model = net()
    model._keep_in_fp32_modules = ["2"]
    keys = {precision: {"enabled": True}, "data_types": {"keep_in_fp32_modules": listed}}
    engine = start(model, **keys)
    assert [model[i].weight.dtype == torch.float32 for i in (0, 2)] == kept
    while engine.global_steps - engine.skipped_steps < 1:
        for x in Turn(0, 0).numbers(12, 9)[rank() :: size()].split(2):
            engine.backward(loss_of(engine, x))
            engine.step()
    assert_same_weights(model, plainly(net(), 1), 3e-3)


@pytest.mark.ranks(2)
def test_the_offload_sections_change_no_weight(tmp_path):
    disk = {"device": "nvme", "nvme_path": str(tmp_path)}
    zero = {"stage": 3, "offload_param": {"device": "cpu"}, "offload_optimizer": disk}
    engine = train(start(net(), zero_optimization=zero), 3)
    assert aliquot.stats(engine).disk_bytes_written > 0
    assert_same_weights(engine.module, plainly(net(), 3))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("writer", [0, 1])
def test_one_rank_sets_weights_before_and_after_initialize(writer):
    def fill(weight, value):
        with deepspeed.zero.GatheredParameters(weight, modifier_rank=writer):
            if rank() == writer:
                weight.data.fill_(value)

    expected = net()
    nn.init.constant_(expected[0].bias, 3)
    nn.init.constant_(expected[2].weight, 4)
    with deepspeed.zero.Init(config_dict_or_path={}):
        model = net()
    fill(model[0].bias, 3)
    start(model)
    fill(model[2].weight, 4)
    assert_same_weights(model, expected, 0)
    with deepspeed.zero.GatheredParameters([model[0].bias]):
        assert model[0].bias.tolist() == [3] * 7
        with deepspeed.zero.GatheredParameters(model.parameters()):
            assert model[2].weight.tolist() == [[4] * 7]
    assert deepspeed.utils.safe_get_full_fp32_param(model[0].bias).tolist() == [3] * 7


@pytest.mark.ranks(2)
def test_autocast_keeps_fp32_weights_and_computes_in_bf16():
    engine = start(net(), torch_autocast={"enabled": True, "dtype": "bfloat16"})
    assert engine(torch.ones(2, 9)).dtype == torch.bfloat16
    assert_same_weights(train(engine, 3).module, plainly(net(), 3), 3e-3)


@pytest.mark.ranks(2)
def test_the_callers_optimizer_and_scheduler_override_the_configs():
    config = {"train_batch_size": 2, "optimizer": {"type": "OneBitAdam"}, "scheduler": HALVING}
    _, optimizer, _, scheduler = deepspeed.initialize(
        model=net(),
        optimizer=torch.optim.Adagrad,
        lr_scheduler=torch.optim.lr_scheduler.ConstantLR,
        config=config,
    )
    assert isinstance(optimizer, torch.optim.Adagrad)
    assert isinstance(scheduler, torch.optim.lr_scheduler.ConstantLR)


def layers():
    def project(module, x):
        return x @ module.weight.T

    block = [LayerSpec(nn.Linear, 8, 8), torch.tanh]
    return [
        TiedLayerSpec("words", nn.Embedding, 11, 8),
        *block * 3,
        TiedLayerSpec("words", nn.Embedding, 11, 8, forward_fn=project),
    ]


def plain_layers():
    built = {}
    for index in (0, 1, 3, 5):
        torch.manual_seed(1234 + index)
        built[str(index)] = nn.Linear(8, 8) if index else nn.Embedding(11, 8)
    return nn.ModuleDict(built | {"7": built["0"]})


def plain_loss(model, tokens, labels):
    x = model["0"](tokens)
    for name in "135":
        x = model[name](x).tanh()
    return nn.functional.cross_entropy(x @ model["0"].weight.T, labels)


@pytest.mark.ranks(1, 3, 4)
@pytest.mark.parametrize("method", ["parameters", "uniform", "type:linear"])
def test_a_pipeline_module_trains_as_its_layers_would(method):
    stages = {1: 1, 3: 3, 4: 2}[size()]
    tokens, labels = torch.randint(11, (2, 24), generator=torch.Generator().manual_seed(0))
    module = PipelineModule(
        layers(), stages, loss_fn=nn.CrossEntropyLoss(), seed_layers=True, partition_method=method
    )
    config = {"train_batch_size": 12, "train_micro_batch_size_per_gpu": 2, "optimizer": SGD}
    data = torch.utils.data.TensorDataset(tokens, labels)
    engine, *_ = deepspeed.initialize(model=module, config=config, training_data=data)
    grid = pickle.loads(pickle.dumps(engine.grid))
    assert (grid.get_stage_id(), grid.get_pipe_parallel_world_size()) == (engine.stage_id, stages)

    plain = plain_layers()
    optimizer = torch.optim.SGD(plain.parameters(), **SGD["params"])
    for rows in (slice(12), slice(12, 24), slice(12)):
        loss = plain_loss(plain, tokens[rows], labels[rows])
        loss.backward()
        nn.utils.clip_grad_norm_(plain.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        assert engine.train_batch().item() == pytest.approx(loss.item(), abs=1e-5)
    assert_same_weights(module, plain)

    # Only the ends of a pipeline have data, and each only its own half.
    batch = (tokens * engine.is_first_stage(), labels * engine.is_last_stage())
    source = iter([batch]) if engine.is_first_stage() or engine.is_last_stage() else None
    loss = engine.eval_batch(source, num_micro_batches=1).item()
    assert loss == pytest.approx(plain_loss(plain, tokens, labels).item(), abs=1e-5)
    with pytest.raises(StopIteration):
        engine.train_batch(iter([]))
    with pytest.raises(aliquot.Error, match="train_batch"):
        engine(tokens)


class Decoder(nn.Linear):
    def forward(self, x):
        return x @ self.weight


@pytest.mark.ranks(2)
def test_tied_layers_of_two_classes_each_run_their_own():
    specs = [TiedLayerSpec("w", kind, 3, 4, bias=False) for kind in (nn.Linear, Decoder)]
    specs.insert(1, LayerSpec(nn.Linear, 4, 4))
    module = PipelineModule(specs, 2, loss_fn=nn.MSELoss())
    engine, x = start(module, 1, train_batch_size=2), Turn(0, 0).numbers(2, 3)
    tied, middle, bias, again = aliquot.full_state_dict(module).values()
    expected = ((x @ tied.T @ middle.T + bias) @ tied - x).square().mean()
    assert again is tied
    assert engine.train_batch(iter([(x, x)])).item() == pytest.approx(expected.item(), abs=1e-6)


@pytest.mark.ranks(2)
def test_a_model_that_is_evaluated_first_trains_from_its_unrounded_weights():
    from aliquot._training._prepare_again import may_be_trained

    config = {"train_batch_size": 2, "bf16": {"enabled": True}, "zero_optimization": {"stage": 3}}
    trained = []
    for evaluated in (False, True):
        torch.manual_seed(0)
        model, x = torch.nn.Linear(8, 8), torch.ones(8)
        if evaluated:
            may_be_trained.add(model)
            deepspeed.initialize(model=model, config=config)[0](x)
        optimizer = torch.optim.SGD(model.parameters(), 1e-3)
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        engine.backward(engine(x).sum())
        engine.step()
        trained.append(aliquot.full_state_dict(model))
    torch.testing.assert_close(*trained, rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_the_engines_whole_state_dict_is_a_copy():
    config = {"train_batch_size": 2, "zero_optimization": {"stage": 3}}
    engine, *_ = deepspeed.initialize(model=torch.nn.Linear(8, 8), config=config)
    whole, before = engine._zero3_consolidated_16bit_state_dict(), engine.weight.clone()
    assert (whole is None) == (engine.global_rank > 0)
    if whole is not None:
        assert torch.equal(whole["weight"].neg_(), -before)
    assert torch.equal(engine.weight, before)
