"""Loading, saving and generating hold and fetch no more than they must."""

import pytest
import safetensors.torch
import torch
from reference import rank
from saved import on_rank_0, peak_growth
from torch import nn

import aliquot

MIB = 2**20


def tables(count, rows):
    return nn.ParameterList(torch.empty(rows, 1024) for _ in range(count))


def values(count, rows, dtype=torch.float32):
    ramp = torch.arange(rows * 1024).view(rows, 1024) % 1021 / 7
    return {str(i): (ramp + i).to(dtype) for i in range(count)}


def loaded(file, count, rows, through=torch.float32):
    with aliquot.empty_weights():
        model = tables(count, rows)
        read = {k: v.to(through).float() for k, v in safetensors.torch.load_file(file).items()}
        model.load_state_dict(read, assign=True)
    return model


@pytest.mark.ranks(2)
def test_a_rank_reads_only_its_shard_of_a_files_tensor(tmp_path):
    file = tmp_path / "one.safetensors"
    on_rank_0(lambda: safetensors.torch.save_file(values(1, 2**14, torch.bfloat16), file))
    model = loaded(file, 1, 2**14)
    with peak_growth() as growth:
        aliquot.prepare(model, transport="c10d")
    assert growth.bytes < 56 * MIB  # Of a tensor of 64 MiB.
    assert torch.equal(model[0], values(1, 2**14, torch.bfloat16)["0"].float())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("stage", [1, 3])
def test_casts_round_as_they_did_and_rank_0_decides(stage, tmp_path):
    file = tmp_path / f"{rank()}.safetensors"
    safetensors.torch.save_file({k: v + rank() for k, v in values(2, 4).items()}, file)
    torch.distributed.barrier()
    expected = {k: v.bfloat16().float() for k, v in values(2, 4).items()}
    for source in (file, tmp_path / "0.safetensors"):
        model, _ = aliquot.prepare(loaded(source, 2, 4, torch.bfloat16), stage=stage)
        torch.testing.assert_close(aliquot.full_state_dict(model), expected, rtol=0, atol=0)


@pytest.mark.ranks(2)
def test_safetensors_writes_one_weight_at_a_time(tmp_path):
    model, file = tables(32, 512), tmp_path / "all.safetensors"
    model.load_state_dict(values(32, 512))
    aliquot.prepare(model, transport="c10d", unit_bytes="2MiB")
    with peak_growth() as growth:
        on_rank_0(lambda: safetensors.torch.save_file(model.state_dict(), file, {"a": "b"}))
    assert growth.bytes < 32 * MIB  # Of 64 MiB.
    torch.testing.assert_close(safetensors.torch.load_file(file), values(32, 512), rtol=0, atol=0)
    assert safetensors.safe_open(file, "pt").metadata() == {"a": "b"}


@pytest.mark.ranks(2)
def test_tied_weights_are_told_apart_without_being_gathered(tmp_path):
    model, file = tables(1, 2**13), tmp_path / "tied.safetensors"
    model.load_state_dict(values(1, 2**13))
    model.append(model[0])
    aliquot.prepare(model, transport="c10d")
    on_rank_0(lambda: safetensors.torch.save_model(model, file))
    assert aliquot.stats(model).peak_gathered_bytes == 0
    torch.testing.assert_close(safetensors.torch.load_file(file), values(1, 2**13), rtol=0, atol=0)


@pytest.mark.ranks(1)
def test_a_model_that_is_never_prepared_works_and_stops_reading_its_file(tmp_path):
    file, copy = tmp_path / "two.safetensors", tmp_path / "copy"
    safetensors.torch.save_file(expected := values(2, 4), file)
    model = loaded(file, 2, 4)
    file.unlink()  # As save_pretrained does, in the folder that the model came from.
    safetensors.torch.save_file(model.state_dict(), copy)
    torch.testing.assert_close(safetensors.torch.load_file(copy), expected)
    torch.save(model.state_dict(), copy)
    torch.testing.assert_close(torch.load(copy), expected)
    assert model[0].tolist() == expected["0"].tolist()
    sums = [[each.sum().item() for each in model] for _ in range(10)]
    assert not aliquot._engine.is_deferred(model[0])
    assert [each.sum().item() for each in model] == sums[0]


class Talker(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Linear(256, 256) for _ in range(16)))

    @torch.no_grad()
    def generate(self, x, tokens):
        for _ in range(tokens):
            x = self(x).tanh()
        return x


@pytest.mark.ranks(2)
def test_generate_gathers_each_weight_once_and_lets_go():
    torch.manual_seed(0)
    model, x = Talker(), torch.ones(256)
    expected, whole = model.generate(x, 4 + rank()), 4 * sum(p.numel() for p in model.parameters())
    aliquot.prepare(model, transport="c10d", unit_bytes="256KiB")
    before = aliquot.stats(model)
    assert torch.equal(model.generate(x, 4 + rank()), expected)
    after = aliquot.stats(model)
    assert after.bytes_received - before.bytes_received == pytest.approx(whole / 2, rel=0.1)
    assert sum(after.memory["host"].values()) == sum(before.memory["host"].values())
    torch.distributed.barrier()


class Greedy(Talker):
    def generate(self, x, tokens):
        x = super().generate(x + torch.rand(()), tokens)
        if aliquot.stats(self).gathered_bytes > 3 * MIB:
            raise torch.OutOfMemoryError
        return x


@pytest.mark.ranks(2)
def test_generate_that_runs_out_of_memory_goes_without_the_kept_weights():
    model, _ = aliquot.prepare(Greedy(), transport="c10d", unit_bytes="256KiB")
    torch.manual_seed(0)
    expected = Talker.generate(model, torch.ones(256) + torch.rand(()), 2)
    torch.manual_seed(0)
    assert torch.equal(model.generate(torch.ones(256), 2), expected)


@pytest.mark.ranks(1)
def test_generate_keeps_no_weights_that_would_pass_the_budget(tmp_path):
    model = Talker()
    model.extend(nn.Linear(256, 256) for _ in range(240))  # 64 MiB
    options = {"offload": "disk", "offload_dir": tmp_path, "unit_bytes": "1MiB"}
    aliquot.prepare(model, memory="96MiB", **options)
    before = aliquot.stats(model).disk_bytes_read
    model.generate(torch.ones(256), 2)
    assert aliquot.stats(model).disk_bytes_read - before > 120 * MIB
