"""The NumPy engine against PyTorch in float64, over random shapes, layouts and attributes."""

import math

import numpy as np
import pytest
from ops.trial import padded, random_convolution

import hipgraph as hg
from hipgraph.testing.cases.case import LAYOUTS

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def g(trial):
    return trial


def test_convolution(g, F):
    x_dim, w_dim, stride, dilation, pre, post = random_convolution(g)
    rank, groups = len(stride), x_dim[1] // w_dim[1]
    (x, tx), (w, tw) = g.pair(x_dim), g.pair(w_dim)
    bias, tbias = g.pair(w_dim[:1])
    for mode, weight in (("cross_correlation", tw), ("convolution", tw.flip(list(range(2, rank + 2))))):
        y = g.conv_fprop(x, w, 0, stride, dilation, bias=bias, pre_padding=pre, post_padding=post, conv_mode=mode)
        g.expect(y, getattr(F, f"conv{rank}d")(padded(F, tx, pre, post), weight, tbias, stride, 0, dilation, groups))
    g.check()


def test_matmul(g):
    rows, depth, columns = g.ints(1, 9, 3)
    batches = [g.pick([(1, 1), (3, 3), (1, 4), (2, 1), (2, 6), (4, 2)]) for _ in range(g.pick([0, 1, 2]))]
    a, ta = g.pair([pair[0] for pair in batches] + [rows, depth])
    b, tb = g.pair([pair[1] for pair in batches] + [depth, columns])
    for axis, pair in enumerate(batches):
        ta, tb = (t.repeat_interleave(max(pair) // t.shape[axis], axis) for t in (ta, tb))
    g.expect(a @ b, ta @ tb)
    g.check()


def test_max_pool_and_unpool(g, F):
    rank = g.pick([1, 2, 3])
    window, stride = g.ints(1, 4, rank), g.ints(1, 3, rank)
    padding = [g.pick(range(size // 2 + 1)) for size in window]
    dim = g.ints(1, 3, 2) + g.ints(4, 9, rank)
    x, tx = g.twin(g.whole(dim, -4, 1, "float64", g.pick(LAYOUTS)))
    y, index = g.resample(x, "maxpool", window, stride, padding, generate_index=True)
    ty, tindex = getattr(F, f"max_pool{rank}d")(tx, window, stride, padding, return_indices=True)
    unpooled = tx.new_zeros(dim).flatten(2).scatter(2, tindex.flatten(2), ty.flatten(2)).reshape(dim)
    g.expect(y, ty)
    g.expect(index, tindex)
    g.expect(g.max_unpool(y, index, window, stride, padding), unpooled)
    local = g.resample(x, "maxpool", window, stride, padding, generate_index=True, index_mode="window")
    g.expect(g.max_unpool(*local, window, stride, padding), unpooled)
    g.check()


def test_pools_with_uneven_padding(g, F):
    rank = g.pick([1, 2, 3])
    window, stride = g.ints(1, 4, rank), g.ints(1, 3, rank)
    pre, post = ([g.pick(range(size)) for size in window] for _ in range(2))
    x, tx = g.pair(g.ints(1, 3, 2) + g.ints(4, 9, rank))
    geometry = {"window": window, "stride": stride, "pre_padding": pre, "post_padding": post}

    def pooled(kind, values, fill=0.0):
        return getattr(F, f"{kind}_pool{rank}d")(padded(F, values, pre, post, fill), window, stride)

    g.expect(g.max_pool(x, **geometry), pooled("max", tx, -math.inf))
    g.expect(g.max_pool(x, **geometry, padding_mode="zero_pad"), pooled("max", tx))
    g.expect(g.avg_pool(x, **geometry), pooled("avg", tx))
    g.expect(g.avg_pool(x, **geometry, count_include_pad=False), pooled("avg", tx) / pooled("avg", tx * 0 + 1))
    g.check()


def test_unary_modes(g, torch):
    x, tx = g.pair(g.ints(1, 6, g.pick([1, 2, 4])), spread=3)
    for mode in ("abs", "ceil", "erf", "exp", "floor", "log", "neg", "reciprocal", "rsqrt", "sin", "sqrt", "tan"):
        g.expect(g.pointwise(mode, x), getattr(torch, mode)(tx))
    g.expect(g.logical_not(g.floor(x)), tx.floor().logical_not())
    g.check()


def test_activations_and_their_derivatives(g, torch, F):
    dim = g.ints(2, 6, 3)
    (x, tx), (dy, tdy) = g.pair(dim, spread=2), g.pair(dim)
    c = g.pick([0.25, 0.5, 1.5])
    activations = [
        ("relu", {}, F.relu),
        ("relu", {"relu_lower_clip_slope": c}, lambda t: F.leaky_relu(t, c)),
        ("relu", {"relu_lower_clip": -c, "relu_upper_clip": 2}, lambda t: t.clamp(-c, 2)),
        ("sigmoid", {}, torch.sigmoid),
        ("tanh", {}, torch.tanh),
        ("gelu", {}, F.gelu),
        ("gelu_approx_tanh", {}, lambda t: F.gelu(t, approximate="tanh")),
        ("swish", {}, F.silu),
        ("swish", {"swish_beta": c}, lambda t: F.silu(c * t) / c),
        ("elu", {"elu_alpha": c}, lambda t: F.elu(t, c)),
        ("softplus", {"softplus_beta": c}, lambda t: F.softplus(t, c)),
    ]
    for mode, settings, function in activations:
        ty = function(tx.requires_grad_())
        g.expect(g.pointwise(mode, x, **settings), ty)
        g.expect(g.pointwise(f"{mode}_bwd", dy, x, **settings), torch.autograd.grad(ty, tx, tdy)[0])
    g.check()


def test_binary_modes_broadcast(g, torch):
    dim = g.ints(1, 6, 4)
    shapes = [[g.pick([1, d, d]) for d in dim][g.pick([0, 0, 2]) :] for _ in range(3)]
    (a, ta), (b, tb), (c, tc) = (g.twin(g.whole(shape, -3, 3, "float64", g.pick(LAYOUTS))) for shape in shapes)
    names = {"max": "maximum", "min": "minimum", "cmp_neq": "ne"}
    comparisons = [f"cmp_{relation}" for relation in ("eq", "neq", "ge", "gt", "le", "lt")]
    for mode in ("add", "sub", "mul", "div", "max", "min", "logical_and", "logical_or", *comparisons):
        g.expect(g.pointwise(mode, a, b), getattr(torch, names.get(mode, mode.removeprefix("cmp_")))(ta, tb))
    g.expect(g.add_square(a, b), ta + tb**2)
    g.expect(g.binary_select(a, b, c), torch.where(tc != 0, ta, tb))
    g.check()


def test_reduction(g, torch):
    dim = g.ints(1, 5, g.pick([1, 3, 4]))
    axes = g.rng.permutation(len(dim))[: g.pick(range(len(dim))) + 1].tolist()
    x, tx = g.twin(g.feed(g.rng.normal(size=dim).round(1), form=g.pick(LAYOUTS)))

    def product(t):
        for axis in axes:
            t = t.prod(axis, True)
        return t

    expected = {
        "add": tx.sum(axes, True),
        "mul": product(tx),
        "min": tx.amin(axes, True),
        "max": tx.amax(axes, True),
        "avg": tx.mean(axes, True),
        "amax": torch.linalg.vector_norm(tx, math.inf, axes, True),
        "norm1": torch.linalg.vector_norm(tx, 1, axes, True),
        "norm2": torch.linalg.vector_norm(tx, 2, axes, True),
        "mul_no_zeros": product(tx.masked_fill(tx == 0, 1)),
    }
    for mode, value in expected.items():
        g.expect(g.reduction(x, mode, axes), value)
    g.check()


def test_normalization(g, torch, F):
    dim = g.ints(2, 6, g.pick([2, 3, 4, 5]))
    x, tx = g.pair(dim, mean=1)
    (mean, tmean), (scale, tscale), (bias, tbias) = (g.pair(dim[1:2]) for _ in range(3))
    variance, tvariance = g.twin(g.uniform(dim[1:2], 0.1, 2, "float64"))
    ty = F.batch_norm(tx, tmean, tvariance, tscale, tbias, eps=0.01)
    g.expect(g.batchnorm_inference_variance_ext(x, mean, variance, scale, bias, 0.01), ty)
    g.expect(g.batchnorm_inference(x, mean, g.rsqrt(variance + 0.01), scale, bias), ty)

    trailing = dim[g.pick(range(1, len(dim))) :]
    (scale, tscale), (bias, tbias) = g.pair(trailing), g.pair(trailing)
    results = g.layernorm(x, scale, bias, 0.01, forward_phase="training")
    for result, value in zip(results, torch.native_layer_norm(tx, trailing, tscale, tbias, 0.01), strict=True):
        g.expect(result, value)

    axis = g.pick(range(-len(dim), len(dim)))
    g.expect(g.softmax(x, axis), tx.softmax(axis))
    g.check()


def test_movement(g):
    dim = g.ints(1, 5, 4)
    x, tx = g.pair(dim)
    order, axis = g.rng.permutation(4).tolist(), g.pick(range(4))
    index, tindex = g.twin(g.whole(g.ints(1, 4, 2), -dim[axis], dim[axis] - 1, "int64", g.pick(LAYOUTS)))
    g.expect(g.transpose(x, order), tx.permute(order))
    g.expect(g.reshape(x, (dim[3], -1, dim[0])), tx.reshape(dim[3], -1, dim[0]))
    g.expect(g.gather(x, index, axis), tx[(slice(None),) * axis + (tindex,)])
    g.check()


def test_quantization(g, torch):
    """PyTorch multiplies by 1 / scale, which equals the division only for powers of two."""
    dim, axis, stored = g.ints(1, 6, 3), g.pick(range(3)), g.pick(["uint8", "int8"])
    x, tx = g.twin(g.feed(g.rng.integers(-400, 400, dim) / 8, form=g.pick(LAYOUTS)))
    limits = np.iinfo(stored)
    scale, zero = [2.0**-bits for bits in g.ints(0, 3, dim[axis])], g.ints(limits.min, limits.max, dim[axis])
    y = g.dequantize(g.quantize(x, hg.Quantization(scale, zero, axis), stored))
    parameters = torch.tensor(scale), torch.tensor(zero, dtype=torch.int32), axis, limits.min, limits.max
    g.expect(y, torch.fake_quantize_per_channel_affine(tx.float(), *parameters))
    g.check()
