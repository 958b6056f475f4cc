"""Runs a function on tiled tensors and on ordinary ones, and compares values and gradients."""

import torch
from reference import to_device
from torch import nn

import aliquot


class Applies(nn.Module):
    """Calls a function on its weights. Each is first made an activation, which can be tiled."""

    def __init__(self, function, shapes, dtype):
        super().__init__()
        self.function = function
        self.weights = nn.ParameterList(torch.randn(shape, dtype=dtype) for shape in shapes)

    def forward(self):
        results = self.function(*(weight.tanh() * 2 for weight in self.weights))
        return results if isinstance(results, tuple | list) else [results]


class AppliesToShared(Applies):
    """Gives it tensors that the ranks share, each along the dimension that `dim` picks."""

    def __init__(self, function, shapes, dtype, dim, zigzag=False):
        super().__init__(function, shapes, dtype)
        self.dim, self.zigzag = dim, zigzag
        self.one = nn.Parameter(torch.ones(1, 1, 1, dtype=dtype), requires_grad=False)
        self.zero = nn.Parameter(torch.zeros(1, 1, dtype=dtype), requires_grad=False)

    def share(self, x):
        if x.dim() == 0:
            return x
        moved = x.movedim(self.dim(x), -1)
        rows = moved.reshape(-1, 1, moved.shape[-1])
        if self.zigzag:
            tokens = torch.zeros(rows.shape[1:], dtype=torch.long, device=x.device)
            rows = rows + nn.functional.embedding(tokens, self.zero)[..., 0]
        shared = nn.functional.conv1d(rows, self.one).view(moved.shape).movedim(-1, self.dim(x))
        return shared.clone(memory_format=torch.contiguous_format)

    def forward(self):
        results = self.function(*(self.share(weight.tanh() * 2) for weight in self.weights))
        return results if isinstance(results, tuple | list) else [results]


def run(model):
    """The results and the random state after them. A backward pass weighs each element."""
    torch.manual_seed(1)
    results = model()
    state = torch.get_rng_state()
    terms = [
        (each * to_device(torch.randn(each.shape, dtype=each.dtype))).sum()
        for each in results
        if each.requires_grad
    ]
    if terms:
        sum(terms).backward()
    return results, state


def strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def check(
    function,
    shapes,
    tile_bytes,
    dtype=torch.float64,
    tolerance=1e-9,
    whole=0,
    kind=Applies,
    **options,
):
    """`whole` is how many operators may run undivided, unless it is None."""

    def build():
        torch.manual_seed(0)
        return kind(function, shapes, dtype).to(to_device(torch.zeros(())).device)

    plain, model = build(), build()
    expected, state = run(plain)
    aliquot.prepare(model, torch.optim.SGD(model.parameters()), tile_bytes=tile_bytes, **options)
    results, own_state = run(model)
    stats = aliquot.stats(model)
    assert stats.divided_operators > 0
    assert whole in (None, stats.undivided_operators)
    assert torch.equal(own_state, state)
    close = {"atol": tolerance, "rtol": tolerance, "equal_nan": True}
    for index, (result, wanted) in enumerate(zip(results, expected, strict=True)):
        # A later view, and the order in which dropout draws, depend on them.
        assert wanted.numel() == 0 or strides(result) == strides(wanted), index
        torch.testing.assert_close(aliquot.untile(result).detach(), wanted.detach(), **close)
    for name, weight in plain.named_parameters():
        gradient = aliquot.full_grad(model, name)
        assert (gradient is None) == (weight.grad is None)
        if gradient is not None:
            torch.testing.assert_close(gradient.cpu().to(dtype), weight.grad.cpu(), **close)
    return stats
