"""Each converter, and a sample of the decompositions, against eager PyTorch.

A case returns many results, since compiling costs more than an op does.
"""

import math

import pytest
from torch_backend.harness import assert_same, error, gradients, leaves, leaving, on, torch

F, aten = torch.nn.functional, torch.ops.aten
CASES = {}


def case(*shapes, trains=True):
    def register(function):
        CASES[function.__name__] = function, shapes, trains
        return function

    return register


@case((3, 5))
def functions(x):
    unit, large = x.tanh() * 0.9, x.abs() + 1.5
    return (
        [f(x) for f in (torch.neg, torch.exp, torch.expm1, torch.erf, torch.sin, torch.cos, torch.atan, torch.asinh)],
        [f(x) for f in (torch.sinh, torch.cosh, torch.ceil, torch.floor, torch.round, torch.trunc, torch.sign)],
        [f(unit) for f in (torch.asin, torch.acos, torch.atanh, torch.tan, torch.log1p)],
        [f(large) for f in (torch.log, torch.log2, torch.sqrt, torch.rsqrt, torch.reciprocal, torch.acosh)],
        [large**p for p in (1, 2, 3, 0.5, -0.5, -1, 1.7, unit)] + [2**x, x.exp2()],
    )


@case((3, 5))
def activations(x):
    x = x * 4
    return (
        [f(x) for f in (F.relu, F.relu6, F.gelu, F.silu, F.sigmoid, F.mish, F.selu, F.hardswish, F.hardsigmoid)],
        [F.gelu(x, approximate="tanh"), F.leaky_relu(x, 0.2), F.elu(x, 0.7), F.hardtanh(x, -1.5, 0.3), F.logsigmoid(x)],
        [F.softplus(x, 2), F.softplus(x, 1, 2), F.threshold(x, 0.5, 3), F.glu(x[:, :4]), F.celu(x, 2)],
    )


@case((3, 5), (5,), ())
def arithmetic(x, y, s):
    return (
        [x + y, x - s, 2 - x, x * y, x / y, s * s, torch.add(x, y, alpha=3), torch.sub(x, 2, alpha=0.5)],
        [x.maximum(y), x.minimum(s), x.clamp(-0.5, 0.5), x.clamp(max=y), x.where(x > y, 2), x.masked_fill(y < 0, 7)],
        [x.addcmul(y, y, value=2), x.lerp(y, 0.3), x.fmod(0.7), x % -0.7, x.tril(1), x.triu()],
    )


@case((4, 6), trains=False)
def integers(x):
    n, mask = (x * 9).long(), x > 0
    d, small = n[0].abs() + 1, n.to(torch.int8)
    return (
        [n // d, n // -3, n % d, n % -4, n.fmod(d), n.div(d, rounding_mode="trunc"), n / d, n * 0.5, n**2, n + 2**40],
        [n & 5, n | d, n ^ d, ~n, ~mask, mask & (x < 1), mask + mask, mask * x, mask.logical_xor(n), small * small],
        [small.to(torch.uint8) - 3, ~small.to(torch.uint8), n == 2.5, n >= x, n != d, small < n[0, 0], n.clamp(-2, 3)],
        [n.sum(), mask.sum(0), small.sum(1), mask.cumsum(1), n.amax(0), mask.any(), mask.all(1), n.relu(), n.abs()],
        [x // 0.3, x.div(0.3, rounding_mode="trunc"), (x * 0 + 1) // 0.1, x // 0, x.bool(), x.half(), n.double()],
        [(n == n[1]).any(0, keepdim=True), (2.0 ** n.abs()).log2().long(), torch.isin(n, d)],
    )


@case((2, 4), trains=False)
def non_finite(x):
    x = x / torch.arange(4, device=x.device) * (x.cumsum(0) != x)
    x = torch.cat([x, 1 / (x * 0)])
    return (
        [x.isnan(), x.isinf(), x.isfinite(), x.nan_to_num(), x.sign(), x.relu(), x.clamp(-1, 1), x.amax(1)],
        [x.argmax(1), torch.addmm(x[:, :1], x.isnan().float(), x.isinf().float(), beta=0)],
    )


@case((2, 3, 4))
def reductions(x):
    return (
        [x.sum(), x.sum((0, -1), keepdim=True), x.mean(), x.mean(1), x.amax((1, 2)), x.amin(0), x.max(), x.min()],
        [*x.max(1), *x.min(-1, keepdim=True), x.argmax(), x.argmin(1), x.sum(0, dtype=torch.float64), x.cumsum(1)],
        [x.var(1), x.std((0, 2), correction=0), *torch.var_mean(x, 2, correction=2), x.norm(dim=1), x.logsumexp(2)],
        [x.softmax(1), x.log_softmax(-1), F.normalize(x, dim=2), x[0, 0, 0].sum(), x[0, 0, 0].softmax(0)],
    )


@case((2, 3, 4), trains=False)
def products(x):
    return (
        x.prod(),
        x.prod(1),
        x.norm(1),
        x.norm(math.inf, 1),
        torch.cdist(x, x * 2, compute_mode="use_mm_for_euclid_dist"),
    )


@case((2, 3, 8))
def views(x):
    parts = [x.permute(2, 0, 1), x.mT, x[1].t(), x.view(6, 8), x[:, None], x[:1].squeeze(), x[-1, :, -1], x[1, 2, 3]]
    parts += [x[..., 1:7:2], x[:, -2:], x[:, :1].expand(4, 2, 5, 8), *x.split(3, 2), *x.split([1, 2], 1), *x.unbind(1)]
    parts += [x.flip(0, 2), x.roll((3, 1), (2, 1)), x.repeat(2, 1, 2, 1), x.repeat_interleave(2, 1), x.mT.reshape(-1)]
    parts += [torch.cat([x, x[:, :1] * 2], 1), torch.stack([x, x], -1), torch.cat([x.new_zeros(0), x], -2)]
    parts += [F.pad(x, (2, -1, 0, 1), value=3), F.pixel_shuffle(x.view(4, 3, 4), 2)]
    return [part * 2 for part in parts]


@case((2, 3, 8), trains=False)
def windows(x):
    parts = [x.unfold(2, 3, 2), x.unfold(0, 2, 1), (x + 1).as_strided((3, 4), (5, 2), 7), x[0, :, :3].tril()]
    parts += [F.pad(x, (2, 3), mode) for mode in ("reflect", "replicate", "circular")] + [F.unfold(x[None], 2)]
    return [part * 2 for part in parts]


@case((4, 6), (6,))
def assignments(x, row):
    y = x.clone()
    y[1] = row
    y[2:, ::2] *= 3
    y[:, -1] = 0
    y[x > 1] = 5
    return y


@case((4, 5, 6), trains=False)
def indexing(x):
    i, j = (x[0, :2, :3].abs() * 9).long() % 4, torch.arange(-2, 1, device=x.device)
    return (
        [
            x[i],
            x[:, j],
            x[i, j],
            x[:, i, j],
            x[i, :, j],
            x[j[0, None], 1],
            x.index_select(2, i[0]),
            F.embedding(i, x[0]),
        ],
        [x[0].gather(1, i), x[0].gather(0, i), x[0, :2].scatter(1, i[:, :1], 2.0)],
    )


@case((2, 3, 4, 6), trains=False)
def resizing(x):
    return (
        [F.interpolate(x, scale_factor=2), F.interpolate(x, (5, 7), mode="bilinear")],
        [F.interpolate(x, (7, 3), mode="bicubic", align_corners=True), F.adaptive_avg_pool2d(x, (3, 4))],
    )


@case((3,), trains=False)
def creation(x):
    here = {"device": x.device}
    return (
        [torch.zeros(2, 3, **here), torch.ones_like(x), torch.full((), 2.5, **here), x.new_full((2,), 7), x[:0] + 1],
        [torch.arange(5, **here), torch.arange(9, 0, -2, **here), torch.arange(0.5, 2, 0.1, **here)],
        [torch.eye(3, **here), torch.linspace(0, 1, 7, **here), x + torch.tensor([1, 2, 3], **here)],
    )


@case((2, 3, 4), (5, 4), (5,))
def matrices(x, w, b):
    return (
        [F.linear(x, w, b), x @ w.T, x @ x.mT, x[0] @ w[0], w[0] @ w[1], torch.addmm(b, x[0], w.T, beta=2, alpha=3)],
        [torch.baddbmm(b[:3], x, x.mT, alpha=0.5), torch.einsum("abc,dc->dba", x, w), torch.outer(b, b)],
    )


@case((2, 4, 7, 8), (4, 2, 3, 3), (4,))
def convolutions(x, w, b):
    return (
        [F.conv2d(x, w, b, 2, 1, groups=2), F.conv2d(x[:, :2], w, None, (1, 2), (2, 0), (2, 1))],
        [F.conv_transpose2d(x, w, b, 2, 1, 1, groups=2), F.conv1d(x[:, :, 0], w[:, :, 0], b, groups=2)],
        [F.conv3d(x[:, None], w[:, None], b, padding=1), F.conv2d(x[0], w[..., :2], padding="same", groups=2)],
    )


@case((2, 3, 8, 9))
def pools(x):
    return (
        [
            F.max_pool2d(x, 3, 2, 1),
            *F.max_pool2d(x, 2, ceil_mode=True, return_indices=True),
            F.max_pool2d(x[0], (2, 3)),
        ],
        [F.max_pool1d(x[0], 2), F.max_pool3d(x, 2), F.avg_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 2, ceil_mode=True)],
        [F.avg_pool2d(x, 3, 2, 1, True, False), F.avg_pool2d(x, 2, divisor_override=3), F.avg_pool3d(x, 2)],
        [F.adaptive_avg_pool2d(x, 1), F.adaptive_avg_pool2d(x, (2, 3)), F.adaptive_avg_pool1d(x[0].mT, 1)],
        F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=(8, 9)),
        F.max_unpool2d(*F.max_pool2d(x[..., :8], 2, return_indices=True), 2, output_size=(9, 8)),
    )


@case((3, 4, 5, 4), (4,), (4,))
def norms(x, w, b):
    mean, variance = b.detach() * 2, w.detach().exp()
    return (
        [F.batch_norm(x, mean, variance, w, b), F.batch_norm(x, None, None, w, b, True, eps=0.1)],
        [F.batch_norm(x[..., 0, 0], None, None, training=True), F.instance_norm(x, weight=w), F.group_norm(x, 2, w, b)],
        [F.layer_norm(x, (4,), w, b, 0.1), F.layer_norm(x, (5, 4)), F.rms_norm(x, (4,), w), F.rms_norm(x, (5, 4))],
    )


@case((5, 7), (5, 7))
def losses(x, y):
    labels = y.argmax(1)
    return (
        [F.cross_entropy(x, labels), F.cross_entropy(x, labels, y[0].detach().abs(), ignore_index=2, reduction="sum")],
        [F.cross_entropy(x, labels, label_smoothing=0.1), F.mse_loss(x, y), F.smooth_l1_loss(x, y)],
        F.binary_cross_entropy_with_logits(x, y.sigmoid()),
    )


@case((2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 8))
def attention(q, k, v):
    attend, bias = F.scaled_dot_product_attention, (q @ k.mT).detach() / 4
    mask = (q[..., :7] > 0.5) | (torch.arange(7, device=q.device) == 3)
    return (
        [attend(q, k, v), attend(q, k, v, is_causal=True, scale=0.2), attend(k, k, v, is_causal=True)],
        [
            attend(q, k, v, bias[:, :1]),
            attend(q, k, v, mask),
            attend(q, k[:, :2], v[:, :2], enable_gqa=True),
        ],
        [attend(q, k, v, q @ k.mT / 4), attend(q[0], k[0], v[0])],
    )


@case((2, 4, 5, 8), (2, 4, 7, 8))
def queries_that_see_no_key(q, k):
    """Apart, since PyTorch's own 16-bit and float32 kernels for CUDA disagree on them."""
    return F.scaled_dot_product_attention(q, k, k, q[..., :7] > 1)


def operands(name, target, dtype=torch.float32):
    _, shapes, trains = CASES[name]
    return [target.randn(*shape).to(dtype).requires_grad_(trains) for shape in shapes]


@on("numpy")
@pytest.mark.parametrize("name", CASES)
def test_results_and_gradients_match_eager(target, name):
    function, inputs = CASES[name][0], operands(name, target)
    with leaving():
        got, expected = target.compile(function)(*inputs), function(*inputs)
        assert_same(got, expected)
        if inputs[0].requires_grad:
            for ours, theirs in zip(gradients(got, inputs), gradients(expected, inputs), strict=True):
                assert error(ours, theirs) < 1e-5


@on("opencl")
@pytest.mark.parametrize("name", ["integers", "indexing", "creation", "windows", "assignments"])
def test_indices_and_integers_survive_the_compiler(target, name):
    function, inputs = CASES[name][0], operands(name, target)
    with leaving(), torch.no_grad():
        assert_same(target.compile(function)(*inputs), function(*inputs))


@on("numpy")
@pytest.mark.parametrize("name", ["activations", "arithmetic", "attention"])
def test_doubles_keep_their_precision(target, name):
    function, inputs = CASES[name][0], operands(name, target, torch.float64)
    with leaving(), torch.inference_mode():
        got = target.compile(function)(*inputs)
    # PyTorch's CUDA hardswish rounds its sixth to float32, so the CPU is the judge.
    wanted = function(*(x.detach().cpu() for x in inputs))
    torch.testing.assert_close(got, wanted, rtol=1e-12, atol=1e-12, check_device=False)


@on("numpy")
@pytest.mark.parametrize("name", ["matrices", "convolutions", "norms", "attention"])
def test_bfloat16_is_as_close_to_float32_as_its_rounding_allows(target, name):
    function, inputs = CASES[name][0], operands(name, target, torch.bfloat16)
    wide = [x.detach().float().requires_grad_() for x in inputs]
    with leaving():
        got, expected = target.compile(function)(*inputs), function(*wide)
        got, expected = [*leaves(got), *gradients(got, inputs)], [*leaves(expected), *gradients(expected, wide)]
    for ours, theirs in zip(got, expected, strict=True):
        assert ours.dtype is torch.bfloat16
        assert error(ours, theirs) < 4 * torch.finfo(torch.bfloat16).eps


def _flash(q, k, v, bias):
    return aten._scaled_dot_product_flash_attention(q, k, v, is_causal=True, scale=0.3)[0]


def _efficient(q, k, v, bias):
    return aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, is_causal=True, scale=0.3)[0]


def _cudnn(q, k, v, bias):
    return aten._scaled_dot_product_cudnn_attention(q, k, v, bias.detach(), True, is_causal=True, scale=0.3)[0]


@on("numpy")
@pytest.mark.parametrize("kernel", [_flash, _efficient, _cudnn])
def test_each_of_cudas_attention_kernels_is_taken(target, kernel):
    """Only their tracing runs, so they need no GPU."""
    shapes = [(2, 3, 8, 16), (2, 3, 16, 16), (2, 3, 16, 16), (2, 3, 8, 16)]
    q, k, v, bias = inputs = [target.randn(*shape, requires_grad=True) for shape in shapes]
    scores = q @ k.mT * 0.3 + {_flash: 0, _efficient: bias, _cudnn: bias.detach()}[kernel]
    is_seen = torch.ones_like(scores, dtype=torch.bool).tril(8 if kernel is _flash else 0)
    expected = scores.where(is_seen, -math.inf).softmax(-1) @ v
    with leaving():
        got = target.compile(kernel)(*inputs)
        assert error([got, gradients(got, inputs)], [expected, gradients(expected, inputs)]) < 1e-5


def test_every_converter_names_an_op():
    from hipgraph.torch.converters import CONVERTERS

    for name in CONVERTERS:
        namespace, op, overload = name.split(".")
        assert overload in getattr(getattr(torch.ops, namespace), op).overloads(), name
