"""What goes wrong only on a GPU, or only with NCCL."""

import contextlib
import copy
import ctypes
import io
import re
import runpy
import sys
import time

import networks
import torch
import torch.distributed as dist
from networks import assert_near, gradient, prepare, train
from rank import FOLDER, ON_GPUS, RANK, has, need, note
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel


def fp32_mask(device):
    """Beside bf16 queries, one back end refuses such a mask and another reads it as bf16."""
    torch.manual_seed(0)
    model = nn.TransformerEncoderLayer(128, 2, 256, dropout=0.0, batch_first=True)
    x, target = torch.randn(2, 2, 64, 128).to(device)
    mask = nn.Transformer.generate_square_subsequent_mask(64) + torch.randn(64, 64)
    mask = mask.clamp(min=torch.finfo(torch.float32).min).to(device)

    def loss(model):
        return functional.mse_loss(model(x, src_mask=mask).float(), target)

    plain = gradient(model, loss, device)
    for first in (SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
        with sdpa_kernel([first, SDPBackend.MATH], set_priority=True):
            assert_near(gradient(model, loss, device, precision="bf16"), plain, 0.1)


def negate_in_place(tensor):
    """Behind autograd's back, as the kernels of Liger do."""
    if ON_GPUS:
        from raw_kernels import negate

        negate[(-(-tensor.numel() // 256),)](tensor, tensor.numel(), 256)
    else:
        # On torch 2.11, taking the address queues a copy, which a real kernel would follow.
        negated, address = (-tensor).cpu(), tensor.data_ptr()
        torch.accelerator.synchronize()  # The simulated device's memory is the host's.
        ctypes.memmove(address, negated.data_ptr(), tensor.nbytes)


class Negate(torch.autograd.Function):
    @staticmethod
    def forward(_context, x):
        negate_in_place(x)
        return x.view_as(x)

    @staticmethod
    def backward(_context, given):
        return -given


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(64, 64) for _ in range(4))

    def forward(self, x):
        parts = (Negate.apply(self.q(x)), self.k(x), self.v(x))
        heads = (each.unflatten(2, (4, 16)).transpose(1, 2) for each in parts)
        mixed = functional.scaled_dot_product_attention(*heads)
        return x + self.out(mixed.transpose(1, 2).flatten(2))


def kernel_that_writes_its_input(device):
    if ON_GPUS:
        need("triton")
    torch.manual_seed(0)
    model = nn.Sequential(*(Attention() for _ in range(4)))
    x = 3 * torch.randn(2, 32, 64).to(device)

    def loss(model):
        return model(x).square().mean()

    plain = gradient(model, loss, device)
    for activations in ("keep", "recompute", "swap"):
        assert_near(gradient(model, loss, device, activations=activations), plain, 1e-4)


def trained_and_whole(device):
    workload = networks.llama()
    model, optimizer = prepare(workload.model(), device, unit_bytes=2**14)
    train(workload, model, optimizer, device, [0])
    return workload, model.eval(), copy.deepcopy(model)


@torch.no_grad()
def assert_evaluates(workload, model, whole, batches):
    for batch in batches:
        torch.testing.assert_close(*(workload.loss(each, batch).cpu() for each in (model, whole)))


def rank_0_outlives_the_group(device):
    """It needs the shards of ranks that have ended with the usual line."""
    workload, model, whole = trained_and_whole(device)
    if RANK == 0:
        while not (FOLDER / "ended").exists():
            time.sleep(0.05)
        assert_evaluates(workload, model, whole, workload.batches(device, 0, 1))
    dist.destroy_process_group()
    (FOLDER / "ended").touch()


def uneven_evaluation(device):
    """Rank 1 queues a collective and loads new kernels, while rank 0 still needs its shards."""
    workload, model, whole = trained_and_whole(device)
    total = torch.ones(1, device=device)
    dist.all_reduce(total)
    assert_evaluates(workload, model, whole, workload.batches(device, RANK, 1))
    if RANK == 0:
        time.sleep(1)  # The other rank cannot say that it is stuck.
        assert_evaluates(workload, model, whole, workload.batches(device, 0, 2))
    dist.all_reduce(total)
    fresh = torch.rand(999, device=device).erfinv().sort().values.cumprod(0)
    torch.accelerator.empty_cache()
    assert total.item() == 4 and fresh.isfinite().all()


def run_example(name, *arguments):
    sys.argv = [f"examples/{name}.py", *map(str, arguments)]
    sys.path.insert(0, "examples")  # As python does for a script.
    output = io.StringIO()
    try:
        with contextlib.redirect_stdout(output):
            runpy.run_path(sys.argv[0], run_name="__main__")
    finally:
        print(output.getvalue())
    return output.getvalue()


def finetune_example(device):
    steps = 40 if ON_GPUS else 6
    arguments = ["--from-scratch", "--steps", steps, "--length", 32, "--checkpoints", FOLDER]
    output = run_example("finetune", *arguments)
    if RANK == 0:
        first, *_, last = map(float, re.findall(r"held-out loss (\S+)", output))
        note(f"the held-out loss went from {first} to {last}")
        assert f" on {device.type}," in output and "Sample:" in output
        assert last < 0.9 * first


def segment3d_example(_device):
    """On a GPU with its defaults, whose budget has to hold cuDNN's workspace too."""
    for package in ("nibabel", "PIL"):
        need(package)
    own = ["--steps", 30] if ON_GPUS else ["--steps", 8, "--size", 12, "--width", 4, "--lr", 0.02]
    own += [] if has("monai") else ["--network", "dilated"]
    output = run_example("segment3d", *own, "--offload-dir", FOLDER, "--picture", FOLDER / "a.png")
    first, *_, last = map(float, re.findall(r"loss (\S+)", output))
    note(f"the loss went from {first} to {last}")
    assert last < first and (FOLDER / "a.png").exists()
