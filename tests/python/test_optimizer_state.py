"""`optimizer.state` reads and changes as PyTorch's does, and plain objects in it are saved."""

import copy
import json
import sys

import pytest
import torch
from optimizer_zoo import Elementwise, Noting, Projecting, Shifting
from reference import Scenario, adamw, assert_identical, rank, sgd
from test_tensor import pair
from torch import optim

import aliquot
from aliquot import _engine
from aliquot._checkpoint import _classes, _object_document


def nadam(model):
    return optim.NAdam(model.parameters(), 0.01, eps=1e-3)


def moment(entry):
    return "exp_avg" if "exp_avg" in entry else "momentum_buffer"


def pop(state, p):
    old = state.pop(p)
    assert old[moment(old)].shape == p.shape and p not in state and state.pop(p, 7) == 7


def delete(state, p):
    before = len(state)
    del state[p]
    assert len(state) == before - 1 and state.get(p) is None


def empty(state, p):
    state[p] = {}
    assert p in state and not state[p]


def zero(state, p):
    for value in state[p].values():
        value.zero_()


def edit_views(state, p):
    name = moment(state[p])
    state[p][name].data.view(-1)[::2] = 0
    state[p][name] *= 0.5
    for row in state[p][name][:2]:
        row.add_(p[0].detach(), alpha=0.01)


def take_out_and_put_back(state, p):
    entry = state[p]
    name, tensor = moment(entry), entry[moment(entry)]
    del state[p]
    entry[name] = tensor * 2
    for key, value in entry.items():
        state[p][key] = value


def clear_and_fill(state, p):
    saved = {each: copy.deepcopy(entry) for each, entry in state.items() if each is not p}
    state.clear()
    state.update(saved)


CHANGES = [pop, delete, empty, lambda state, p: state[p].clear(), zero, edit_views]
CHANGES += [take_out_and_put_back, clear_and_fill, lambda *_: None]


def changing(matrix, changes=CHANGES):
    return lambda model, optimizer, step: changes[step](optimizer.state, matrix(model))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("make", [adamw, sgd, nadam])
def test_one_parameters_state_may_be_dropped_or_changed(make, stage):
    after_step = changing(lambda model: model[3].weight)
    Scenario(optimizer=make, after_step=after_step, steps=len(CHANGES)).check(stage=stage)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("make", [adamw, nadam])
def test_also_when_it_is_split_and_offloaded(make, tmp_path):
    changes = [each for each in CHANGES if each is not edit_views]
    after_step = changing(lambda model: model.down.weight, changes)
    scenario = pair(optimizer=make, after_step=after_step, steps=len(changes))
    scenario.check(offload="disk", offload_dir=tmp_path)


@pytest.mark.ranks(2)
def test_also_when_backward_updates():
    after_step = changing(lambda model: model[3].weight, [pop, zero, empty])
    Scenario(optimizer=adamw, after_step=after_step, steps=3).check(update_in_backward=True)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("make", [adamw, nadam])
def test_a_tensor_of_the_state_follows_the_steps(make):
    scenario = Scenario(optimizer=make, steps=1)
    seen = []
    for model, optimizer, ranks in ((*scenario.plain(), [0, 1]), (*scenario.sharded(), [rank()])):
        assert list(map(id, optimizer.state)) == list(map(id, model.parameters()))
        entry = optimizer.state[model[0].weight]
        mean, step = entry["exp_avg"], entry["step"]
        scenario.run(model, optimizer, ranks, None)
        assert int(step) == 2 and (mean.shape, mean.dtype) == ((31, 9), torch.float32)
        seen.append((mean.clone(), mean.norm().item(), mean[3].tolist(), sorted(entry)))
    torch.testing.assert_close(seen[0][:3], seen[1][:3])
    assert seen[0][3] == seen[1][3]


@pytest.mark.ranks(2)
def test_one_rank_may_read_a_fused_optimizers_state():
    scenario = Scenario(optimizer=adamw, steps=1)
    (plain, expected), (model, optimizer) = scenario.plain(), scenario.sharded()
    if rank() == 0:
        got = optimizer.state[model[3].weight]["exp_avg_sq"].sum()
        torch.testing.assert_close(got, expected.state[plain[3].weight]["exp_avg_sq"].sum())
    scenario.run(model, optimizer, [rank()], None)


@pytest.mark.ranks(2)
def test_what_the_shards_cannot_follow_raises():
    model, optimizer = Scenario(optimizer=adamw).fresh()
    plain_step = optimizer.step
    Scenario(steps=1).run(*aliquot.prepare(model, optimizer), [rank()], None)
    entry = optimizer.state[model[0].weight]
    mean = entry["exp_avg"]
    for use, message in [
        (lambda: entry.update(mask=torch.ones(1)), "no place for 'mask'"),
        (lambda: optimizer.state["count"], "only for the parameters"),
        (mean.data_ptr, "no memory of its own"),
        (mean.t_, "no memory of its own"),
        (lambda: mean.numpy().fill(0), "read-only"),
        (plain_step, "was taken before the optimizer was prepared"),
    ]:
        with pytest.raises((aliquot.Error, ValueError), match=message):
            use()
    entry.update(exp_avg=torch.ones(1))
    with pytest.raises(aliquot.Error, match="in its parameter's shape"):
        optimizer.step()
    del entry["step"]
    with pytest.raises(aliquot.Error, match="with 'exp_avg', 'exp_avg_sq', is incomplete"):
        optimizer.step()
    variance = optimizer.state[model[3].weight]["exp_avg_sq"]
    optimizer.state.clear()
    with pytest.raises(aliquot.Error, match="look it up again"):
        variance.zero_()


class OwnSgd(optim.SGD):
    pass


@pytest.mark.ranks(1)
@pytest.mark.parametrize("kind", [optim.AdamW, optim.Adagrad, OwnSgd])
def test_a_scaler_is_not_told_that_the_step_unscales(kind):
    scenario = Scenario(optimizer=lambda model: kind(model.parameters(), fused=True))
    # Torch 2.11's Adagrad does not say so yet.
    assert kind is optim.Adagrad or scenario.fresh()[1]._step_supports_amp_scaling
    assert not scenario.prepared()[1]._step_supports_amp_scaling


def using(kind, steps):
    return Scenario(optimizer=lambda model: kind(model.parameters()), steps=steps)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("kind", "tier"), [(Projecting, None), (Projecting, "disk"), (Noting, None), (Shifting, "disk")]
)
def test_plain_objects_resume_with_the_same_bits(kind, tier, tmp_path):
    options = {"offload": tier, "offload_dir": tmp_path / "swap"}
    first, second = using(kind, 2).sharded(**options), using(kind, 2).prepared(**options)
    aliquot.load(aliquot.save(tmp_path / "run", *first), *second)
    for model, optimizer in (first, second):
        using(kind, 4).run(model, optimizer, [rank()], None)
    assert_identical(aliquot.full_state_dict(first[0]), aliquot.full_state_dict(second[0]))


@pytest.mark.ranks(1)
def test_a_class_that_a_file_names_is_never_imported(tmp_path):
    class Local:
        __module__, __qualname__ = "this", "Local"

    class Keeping(Elementwise):
        def directions(self, parameters):
            self.state[parameters[0]].setdefault("note", Local())
            return super().directions(parameters)

    saved = using(Keeping, 1).sharded()
    aliquot.load(aliquot.save(tmp_path, *saved), *saved)
    assert type(saved[1].state[saved[0][0].weight]["note"]) is Local
    model, optimizer = using(type("Keeping", (Elementwise,), {}), 1).prepared()
    before = aliquot.full_state_dict(model)
    with pytest.raises(aliquot.Error, match=r"has a this\.Local, and that class is neither"):
        aliquot.load(tmp_path, model, optimizer)
    assert "this" not in sys.modules
    assert_identical(aliquot.full_state_dict(model), before)


@pytest.mark.parametrize("tag", ["$tuple", "$set", "$float", "$path", "$size"])
def test_a_file_cannot_have_an_objects_method_called(tag):
    calls = []
    methods = ("__iter__", "__hash__", "__float__", "__fspath__")
    kind = type("Local", (), dict.fromkeys(methods, lambda _: calls.append(tag)))
    made = {"$object": [_classes.name_of(kind), 0, {}]}
    document = _engine.Document(json.dumps({"x": {tag: [made] if tag == "$set" else made}}), [])
    vocabulary = _object_document.Vocabulary(_classes.known_classes(Elementwise, {kind}), {}, [])
    with pytest.raises(aliquot.Error, match="cannot be read"):
        _object_document.decode(document, vocabulary)
    assert not calls


class KeepsAFunction(Elementwise):
    def directions(self, parameters):
        return [self.state[p].setdefault("rule", torch.tanh)(p.grad) for p in parameters]


@pytest.mark.ranks(1)
def test_prepare_refuses_state_that_cannot_be_saved():
    with pytest.raises(aliquot.OptionError, match=r"\['rule'\] is a builtin_function.*state_dict"):
        using(KeepsAFunction, 1).prepared()
