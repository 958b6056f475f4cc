"""Each rule that divides an operator, against plain PyTorch, on tiles of a few dozen elements."""

import pytest
import torch
import torch.nn.functional as F
from reference import to_device
from tiling import check

import aliquot

VOLUME, IMAGE, SIGNAL, ROWS = (2, 4, 9, 7, 8), (2, 4, 19, 17), (2, 4, 131), (2, 37, 24)
HEADS, KV = (2, 4, 37, 8), (2, 2, 37, 8)


def numbers(high, *shape, low=0):
    return to_device(torch.randint(low, high, shape, generator=torch.Generator().manual_seed(2)))


def written(write):
    def function(x, *others):
        x = x.clone()
        write(x, *others)
        return x

    return function


def assigned(index):
    return written(lambda x, y: x.__setitem__(index, y[index] * 3))


def through_a_view(x):
    y = x * 2
    y.permute(0, 2, 1).add_(1)
    y.view(-1)[5:900:7].mul_(3)
    y[1, 3:].add_(y[0, 3:])
    return y


def batch_norm(training):
    def function(x, weight, bias):
        mean, variance = bias.detach() * 1, weight.detach().abs() + 1
        return F.batch_norm(x + 3, mean, variance, weight, bias, training), mean, variance

    return function


def attention(**options):
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)


def masked_attention(q, k, v):
    mask = (numbers(4, 2, 1, 37, 37) > 0).tril()
    mask[:, :, :, :13] = False
    return attention(attn_mask=mask)(q, k, v)


def attention_on_padding(q, k, v):
    mask = q.new_zeros(2, 1, 37, 37)
    mask[:, :, :5] = torch.finfo(q.dtype).min
    return attention(attn_mask=mask)(q.detach(), k.detach(), v.detach())


def causal_attention_on_padding(q, k, v):
    results = []
    for least in (-1e9, torch.finfo(q.dtype).min):
        mask = q.new_full((2, 1, 37, 37), -torch.inf).triu(1)
        mask[0, :, :, :20] += least
        results.append(attention(attn_mask=mask)(q.detach(), k.detach(), v.detach()))
    return results


def rearranged_layouts(x):
    both = to_device(torch.tensor([True, True]))
    last = x.contiguous(memory_format=torch.channels_last)
    return [
        *(x.mT[both], last[:, :, x[0, 0] > 0], x[:, :, numbers(19, 9, 10).T]),
        *(last.roll(5), last.roll((0, 3), (2, 3)), last.roll((3, 0), (2, 3))),
        x[:1].mT.expand(3, -1, -1, -1).flip(1),
        F.max_pool1d(x.detach().flatten(2).mT, 2),
    ]


def empty_views(x):
    none = x.detach()[:0]
    loss = F.mse_loss(none, none, reduction="sum")
    return none.normal_(), torch.native_dropout(none, 0.5, True)[0], loss


def with_infinities(x):
    low = x.detach().masked_fill(x > 1.9, -torch.inf)
    pooled = F.max_pool2d(x.detach() - torch.inf, 3, 1, 1, 2, return_indices=True)
    return F.avg_pool2d(low, 3, 1, 1), *pooled, low.neg().flatten(2).softmax(-1)


def hardest(x):
    return [
        x.flatten().topk(400, largest=each, sorted=False)[0].square().mean()
        for each in (True, False)
    ]


def in_other_layouts(x):
    results = []
    for volume in (x.transpose(1, 4), x.contiguous(memory_format=torch.channels_last_3d)):
        image, weight = (
            volume[:, :, 1],
            x.detach()[0, :, :1, :1, :1].repeat(1, volume.size(1), 1, 1),
        )
        results += [F.batch_norm(volume, None, None, training=True), F.group_norm(volume, 2)]
        results += [
            F.max_pool3d(volume, 2, 1),
            F.avg_pool3d(volume, 2, 1),
            F.avg_pool2d(image, 2, 1),
        ]
        results += [F.conv3d(volume, weight[..., None]), F.interpolate(volume, scale_factor=2)]
        results += [volume[:, :, numbers(7, 5)], torch.randn_like(volume), volume.roll(1, 2)]
        results += [F.pad(volume, [1] * 6, "reflect"), volume.softmax(1), torch.cat([volume] * 2)]
    return results


def cross_entropy(*target, **options):
    def function(x):
        weight = to_device(torch.linspace(1, 2, x.size(1), dtype=x.dtype))
        return F.cross_entropy(x, numbers(x.size(1), *target), weight, ignore_index=1, **options)

    return function


def resized(**options):
    return lambda x: F.interpolate(x, **options)


def convolved(convolve, **options):
    return lambda x, weight, bias: convolve(x, weight, bias, **options)


CASES = {
    "pointwise": (lambda x, y: F.gelu(x * y - 2).where(x > 0, y.exp()), VOLUME, (4, 1, 7, 1)),
    "activations": (lambda x, w: F.prelu(F.elu(F.mish(F.logsigmoid(x))) + 0.3, w), IMAGE, (4,)),
    "in place": (lambda x: F.leaky_relu_(x * 2).clamp(max=1).mul_(x.detach()), IMAGE),
    "casts": (lambda x: (x.float().double(), (x * 9).long() // 2, x.view(torch.int64)), ROWS),
    "complex": (
        lambda x: torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))).conj() * 1j),
        ROWS,
    ),
    "views": (lambda x: x.permute(3, 0, 4, 1, 2)[1:, :, ::3].reshape(12, -1).T * 2, VOLUME),
    "overlapping views": (lambda x: x.detach().unfold(2, 5, 2) + x.diagonal(0, 2, 3).sum(), IMAGE),
    "channels last": (lambda x: x.contiguous(memory_format=torch.channels_last).exp(), IMAGE),
    "slice assigned": (assigned((slice(None), slice(1, 3), slice(2, None, 3))), VOLUME, VOLUME),
    "select assigned": (assigned((1, Ellipsis, 4)), VOLUME, VOLUME),
    "written through views": (through_a_view, ROWS),
    "cat": (lambda x, y: (torch.cat([x, y, x], 2), torch.stack([x, y], -1)), IMAGE, IMAGE),
    "split": (lambda x: [each * 2 for each in (*x.chunk(3, 1), x.unbind(0)[1])], ROWS),
    "repeat": (lambda x: (x.repeat(2, 1, 2), x.repeat_interleave(2, 1)), ROWS),
    "triangles": (lambda x: (x.tril(2), x.triu(-3)), ROWS),
    "roll": (lambda x: (x.roll((2, -11), (2, 4)), x.roll(77)), VOLUME),
    "pixel shuffles": (lambda x: F.pixel_unshuffle(F.pixel_shuffle(x, 2)[..., 2:, 1:], 3), IMAGE),
    "nonzero": (lambda x: (x > 1).nonzero(), IMAGE),
    "hardest voxels": (hardest, VOLUME),
    "other layouts": (in_other_layouts, VOLUME),
    "attention on padding": (attention_on_padding, HEADS, KV, KV),
    "causal attention on padding": (causal_attention_on_padding, HEADS, KV, KV),
    "rearranged layouts": (rearranged_layouts, IMAGE),
    "empty views": (empty_views, ROWS),
    "infinities": (with_infinities, IMAGE),
    "equal numbers": (lambda x: (x * 0 + 0.1).float().std(2).double(), ROWS),
    "noise in a slice": (written(lambda x: x.detach()[:, :20].normal_()), ROWS),
    "strided copy": (lambda x: torch.as_strided_copy(x.detach()[1], (5, 5), (24, 1), 3), ROWS),
    "scaled bmm": (lambda x, y: x[..., :1].baddbmm(x, y.mT, beta=2, alpha=0.3), ROWS, ROWS),
    "conv1d over rows": (lambda x, w: F.conv1d(x.mT[:, :, 1:], w), ROWS, (24, 24, 3)),
    "long rows": (lambda x: (x.max(1)[0], x.gather(1, numbers(1100, 2, 7, 3))), (2, 1100, 3)),
    "global max pool": (lambda x: F.adaptive_max_pool2d(x, 1, return_indices=True), (2, 3, 40, 30)),
    "rot90": (lambda x: x.rot90(1, (2, 3)), IMAGE),
    "flip": (lambda x: x.flip(2, 4), VOLUME),
    "sums": (lambda x: (x.sum(), x.sum(1), x.mean((2, 4), True), (x > 0).sum(3)), VOLUME),
    "spreads": (lambda x: (x.var(), x.std((2, 3)), *torch.var_mean(x + 1e3, 1)), VOLUME),
    "norms": (lambda x: (x.norm(), x.norm(1, (2, 3)), F.normalize(x), x.logsumexp((1, 2))), IMAGE),
    "extremes": (lambda x: (x.max(), *x.min(2), x.amax((0, 2)), x.argmax(), x.argmin(1)), SIGNAL),
    "ties": (lambda x: (x.round().argmax(2), (x > 1.9).any(2), (x > -2).all(), x.prod(1)), SIGNAL),
    "short softmax": (lambda x: (x.softmax(1), x.log_softmax(1)), VOLUME),
    "long softmax": (lambda x: (x.softmax(-1), x.log_softmax(-1)), SIGNAL),
    "masked softmax": (lambda x: x.masked_fill(x < 1.8, -1e300).softmax(-1), SIGNAL),
    "rows": (lambda x: (x.cumsum(-1), *x.topk(3), *x.sort(), F.glu(x)), ROWS),
    "gather": (lambda x: x.gather(1, numbers(4, 2, 3, 19, 17)), IMAGE),
    "one-hot": (lambda x: F.one_hot(x.argmax(1), 5) + x.new_zeros(2, 19, 17, 5), IMAGE),
    "scatter": (lambda x, y: x.scatter_add(1, numbers(4, *IMAGE), y), IMAGE, IMAGE),
    "mask": (lambda x: (x[x > 0], x[:, :, x[0, 0] > 0], x.masked_select(x[0] < 1)), IMAGE),
    "empty mask": (lambda x: x[x > 9], IMAGE),
    "mask assigned": (written(lambda x: x.__setitem__(x > 1, 0.5)), IMAGE),
    "masked scatter": (lambda x, y: x.masked_scatter(x > 0, y), IMAGE, IMAGE),
    "indices": (lambda x: x[numbers(2, 30, 1), :, numbers(19, 9, low=-19)], IMAGE),
    "index select": (lambda x: x.index_select(1, numbers(37, 50)), ROWS),
    "index add": (lambda x, y: x.index_add(1, numbers(37, 37), y, alpha=2), ROWS, ROWS),
    "index copy": (
        lambda x, y: x.index_copy(1, numbers(999, 37).argsort()[:30], y),
        ROWS,
        (2, 30, 24),
    ),
    "embedding": (lambda table: F.embedding(numbers(90, 3, 40), table, 5), (90, 12)),
    "linear": (F.linear, ROWS, (50, 24), (50,)),
    "bmm": (lambda x, y: (x @ y.mT).relu() @ y, ROWS, ROWS),
    "vectors": (lambda x, y: (x @ y, y @ y), (9, 300), (300,)),
    "conv3d": (convolved(F.conv3d, padding=1), VOLUME, (3, 4, 3, 3, 3), (3,)),
    "strided conv3d": (convolved(F.conv3d, stride=(2, 1, 3)), VOLUME, (3, 4, 3, 1, 2), (3,)),
    "grouped conv2d": (convolved(F.conv2d, padding=(4, 0), groups=2), IMAGE, (6, 2, 3, 2), (6,)),
    "dilated conv1d": (convolved(F.conv1d, dilation=40, padding=40), SIGNAL, (4, 4, 3), (4,)),
    "dilated conv2d": (convolved(F.conv2d, dilation=7, stride=2), IMAGE, (4, 4, 2, 3), (4,)),
    "transposed conv3d": (convolved(F.conv_transpose3d, stride=2), VOLUME, (4, 2, 2, 2, 2), (2,)),
    "overlapping transposed conv3d": (
        convolved(F.conv_transpose3d, stride=2, padding=1, output_padding=1, groups=2),
        *((1, 4, 5, 4, 6), (4, 1, 3, 3, 3), (2,)),
    ),
    "transposed conv1d": (convolved(F.conv_transpose1d, groups=2), SIGNAL, (4, 3, 4), (6,)),
    "sparse transposed conv1d": (convolved(F.conv_transpose1d, stride=9), SIGNAL, (4, 1, 2), (1,)),
    "max pool3d": (lambda x: F.max_pool3d(x, 2, return_indices=True), VOLUME),
    "max pool2d": (lambda x: F.max_pool2d(x, 3, 2, 1, (1, 2), ceil_mode=True), IMAGE),
    "max pool1d": (lambda x: (F.max_pool1d(x, 2, 1, 0, 50), F.max_pool1d(x.detach(), 3)), SIGNAL),
    "avg pool3d": (lambda x: F.avg_pool3d(x, 3, 2, 1, True, False), VOLUME),
    "avg pool2d": (
        lambda x: (F.avg_pool2d(x, 3, 2, 1, True), F.avg_pool2d(x, 2, 3, 0, divisor_override=5)),
        IMAGE,
    ),
    "adaptive pool": (
        lambda x: (F.adaptive_avg_pool3d(x, (4, 9, 3)), F.adaptive_avg_pool3d(x, 1)),
        VOLUME,
    ),
    "nearest": (resized(scale_factor=(2, 1.5, 0.7)), VOLUME),
    "nearest exact": (resized(size=(30, 11), mode="nearest-exact"), IMAGE),
    "trilinear": (resized(scale_factor=1.6, mode="trilinear"), VOLUME),
    "linear resize": (resized(size=50, mode="linear", align_corners=True), SIGNAL),
    "bicubic": (resized(scale_factor=2, mode="bicubic"), IMAGE),
    "constant pad": (lambda x: F.pad(x, (1, 2, -1, 0, 3, 1), value=0.5), VOLUME),
    "reflection pad": (lambda x: F.pad(x, (3, 2, 6, 0, 1, 8), "reflect"), VOLUME),
    "replication pad": (lambda x: F.pad(x, (3, -2, 1, 4), "replicate"), IMAGE),
    "circular pad": (lambda x: F.pad(x, (3, 2, 1, 4), "circular"), IMAGE),
    "batch norm": (batch_norm(True), VOLUME, (4,), (4,)),
    "frozen batch norm": (batch_norm(False), IMAGE, (4,), (4,)),
    "instance norm": (lambda x, w: F.instance_norm(x, weight=w).relu_(), VOLUME, (4,)),
    "group norm": (lambda x, w, b: F.group_norm(x, 2, w, b), VOLUME, (4,), (4,)),
    "layer norm": (lambda x, w, b: F.layer_norm(x, (24,), w, b), ROWS, (24,), (24,)),
    "long layer norm": (lambda x, w: F.layer_norm(x, (37, 24), w), ROWS, (37, 24)),
    "rms norm": (lambda x, w: F.rms_norm(x, (24,), w), ROWS, (24,)),
    "attention": (attention(scale=0.2), HEADS, (2, 2, 50, 8), (2, 2, 50, 8)),
    "causal attention": (attention(is_causal=True), HEADS, KV, KV),
    "causal attention on fewer keys": (attention(is_causal=True), HEADS, *[(2, 2, 20, 8)] * 2),
    "masked attention": (masked_attention, HEADS, KV, KV),
    "attention with dropout": (attention(is_causal=True, dropout_p=0.3), HEADS, KV, KV),
    "dropout": (lambda x: (F.dropout(x, 0.3), F.dropout3d(x), F.dropout(x.mT)), VOLUME),
    "fused dropout": (lambda x: torch.native_dropout(x, 0.3, True), ROWS),
    "noise": (lambda x: x + torch.randn_like(x) * torch.rand_like(x), (3, 7, 45)),
    "cross-entropy": (cross_entropy(2, 9, 7, 8), VOLUME),
    "cross-entropy of each": (cross_entropy(2, 19, 17, reduction="none"), IMAGE),
    "cross-entropy of many classes": (cross_entropy(9, label_smoothing=0.1), (9, 300)),
    "regression losses": (
        lambda x, y: (F.mse_loss(x, y), F.huber_loss(x, y), F.l1_loss(x, y)),
        ROWS,
        ROWS,
    ),
    "binary losses": (
        lambda x, y: (
            F.binary_cross_entropy_with_logits(x, y.sigmoid()),
            F.binary_cross_entropy(x.sigmoid(), y.detach().sigmoid(), reduction="sum"),
        ),
        *(ROWS, ROWS),
    ),
}

# These run other kernels than in fp64.
IN_FP32 = [name for name in CASES if "conv" in name or "attention" in name]


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", CASES)
def test_an_operator_gives_the_values_and_gradients_of_running_whole(name):
    function, *shapes = CASES[name]
    check(function, shapes, 2048)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", IN_FP32)
def test_so_do_the_quick_kernels_of_fp32(name):
    function, *shapes = CASES[name]
    check(function, shapes, 1024, torch.float32, 2e-4)


@pytest.mark.ranks(1)
@pytest.mark.parametrize(
    "name", ["conv3d", "causal attention", "group norm", "linear", "trilinear"]
)
def test_half_precision_is_as_near_as_its_rounding(name):
    function, *shapes = CASES[name]
    check(function, shapes, 1024, torch.bfloat16, 0.25)


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", ["dropout", "noise"])
def test_numbers_that_are_drawn_again_with_no_disk_are_the_same(name):
    function, *shapes = CASES[name]
    check(function, shapes, 2048, memory="1GiB")


@pytest.mark.ranks(1)
def test_a_product_is_scaled_before_it_could_overflow_fp16():
    def scores(x):
        return x.new_zeros(()).baddbmm(x * 100, x.mT * 100, alpha=1e-3).detach()

    check(scores, [ROWS], 1024, torch.half, 0.25)


# Each with how many operators it runs whole.
UNDIVIDED = {
    "no rule": (lambda x: (x.cummax(1).values * 2).sum(0), 1),
    "quantile": (lambda x: x[1].quantile(0.9, 1), 0),
    "resized out": (lambda x: torch.add(x.detach(), 1, out=x.new_empty(0)), 1),
    "overlapping writes": (
        written(lambda x: torch._foreach_add_([x.detach()[:, :30], x.detach()[:, 10:]], 1)),
        0,
    ),
    "bicubic to the same size": (lambda x: resized(scale_factor=1.02, mode="bicubic")(x[None]), 2),
}


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", UNDIVIDED)
def test_an_operator_that_cannot_be_divided_runs_whole(name):
    function, whole = UNDIVIDED[name]
    check(function, [ROWS], 2048, whole=whole)


WRONG = {
    "sizes": (lambda x: x + x.mT, "must match"),
    "cat": (lambda x: torch.cat([x, x.mT]), "must match"),
    "matmul": (lambda x: x @ x, "cannot be multiplied|Expected size"),
    "dtype": (lambda x: x.long().add_(x), "can't be cast"),
    "index": (lambda x: F.embedding(numbers(80, 99), x.flatten(0, 1)), "out of range"),
    "target": (lambda x: F.cross_entropy(x, numbers(38, 2, 24, low=30)), "out of bounds"),
    "bias": (lambda x: F.conv_transpose1d(x, x[0, :, :9].view(37, 3, 3), x[0, 0, :1], 2), "bias"),
    "norm": (lambda x: F.layer_norm(x, (24,), x[0, 0, :1]), "same shape"),
    "channels": (lambda x: F.conv1d(x, x[:, :5, :3]), "channel"),
}


@pytest.mark.ranks(1)
@pytest.mark.parametrize("name", WRONG)
def test_a_wrong_call_raises_at_once(name):
    function, error = WRONG[name]
    model, _ = aliquot.prepare(torch.nn.Linear(24, 24), tile_bytes=1024)
    x = model(torch.randn(ROWS))
    with pytest.raises((RuntimeError, IndexError), match=error):
        function(x)
