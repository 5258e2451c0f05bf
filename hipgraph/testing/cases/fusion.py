"""Graphs of several nodes, where a compiler has choices."""

import math
from typing import Any

from hipgraph.graph.tensor import Tensor
from hipgraph.testing.cases.case import Case, case, cases


def conv(g: Case, x: Tensor, filters: int, size: int, dtype: str, constant: bool = True, **attributes: Any) -> Tensor:
    weight = (filters, x.dim[1], size, size)
    w = g.draw(weight, dtype, spread=math.prod(weight[1:]) ** -0.5, constant=constant)
    return g.conv_fprop(x, w, padding=size // 2, **attributes)


def _batchnorm(g: Case, x: Tensor) -> Tensor:
    mean, scale, bias = (g.draw(x.dim[1:2], mean=centre, spread=0.2, constant=True) for centre in (0, 1, 0))
    return g.batchnorm_inference_variance_ext(x, mean, g.uniform(x.dim[1:2], 0.5, 2, constant=True), scale, bias)


@cases([("float16", "channels_last"), ("float32", "packed")])
def residual_network(g: Case, dtype: str, form: str) -> None:
    x = g.draw((2, 3, 33, 31), dtype, form)
    x = g.max_pool(g.relu(_batchnorm(g, conv(g, x, 32, 3, dtype, stride=2))), 3, 2, 1)
    y = _batchnorm(g, conv(g, g.relu(_batchnorm(g, conv(g, x, 16, 1, dtype))), 32, 3, dtype))
    features = g.reshape(g.reduction(g.out(g.relu(x + y)), "avg", (2, 3)), (2, 32))
    g.out(features @ g.transpose(g.draw((10, 32), dtype, spread=0.2, constant=True)))


@case
def shared_convolution(g: Case) -> None:
    """A batch norm cannot fold into a weight whose convolution is also read as it is."""
    y = conv(g, g.draw((2, 16, 8, 8), "float16", "channels_last"), 16, 3, "float16")
    g.out(_batchnorm(g, y))
    g.out(g.tanh(y))


@case
def padding_follows_the_producer(g: Case) -> None:
    """Padding is zero after the exponential, and not before it."""
    x = g.exp(g.draw((2, 16, 7, 8), spread=0.5))
    g.out(conv(g, x, 16, 3, "float32"))
    g.out(g.avg_pool(x, 3, 1, 1))
    g.out(g.max_pool(-x, 3, 1, 1, padding_mode="zero_pad"))


@cases(["float16", "float32"])
def encoder_decoder(g: Case, dtype: str) -> None:
    """Small whole numbers keep the sums exact, so every engine finds the same indices."""
    x, w = g.whole((2, 16, 12, 12), -2, 2, dtype, "channels_last"), g.whole((16, 16, 3, 3), -1, 1, dtype, constant=True)
    y, index = g.indexed_pool(g.relu(g.conv_fprop(x, w, padding=1)), 2)
    g.out(g.max_unpool(y * 2 - 1, index, 2) + x, exact=True)


@cases(["float16", "float32"])
def attention(g: Case, dtype: str) -> None:
    x = g.draw((2, 19, 64), dtype)
    normal = g.layernorm(x, g.draw((64,), dtype, mean=1, spread=0.1), g.draw((64,), dtype, spread=0.1))[0]
    heads = g.transpose(g.reshape(normal, (2, 19, 4, 16)), (0, 2, 1, 3))
    scores = heads @ g.transpose(heads, (0, 1, 3, 2)) * 0.125
    causal = g.cmp_ge(g.gen_index(scores, 2), g.gen_index(scores, 3))
    mixed = g.softmax(g.binary_select(scores, -math.inf, causal)) @ heads
    g.out(x + g.reshape(g.transpose(mixed, (0, 2, 1, 3)), x.dim))


@cases([0, 1])
def reductions_feed_each_other(g: Case, axis: int) -> None:
    x = g.draw((45, 70), mean=1)
    centred = x - g.out(g.reduction(x, "avg", axis))
    variance = g.reduction(centred * centred, "avg", axis)
    g.out(centred * g.rsqrt(variance + 1e-5))
    g.out(g.reduction(variance, "max", 1 - axis))


@case
def reads_its_own_transpose(g: Case) -> None:
    y = g.out(g.tanh(g.draw((40, 40))))
    g.out(y + g.transpose(y))
    g.out(g.reduction(y, "max", 0) * g.reduction(y, "max", 1))


@case
def deep_diamonds(g: Case) -> None:
    """Inlining without sharing would double the expression at each level."""
    x = g.draw((300,))
    for _ in range(40):
        x = g.max(g.abs(x), -x)
    g.out(x)


@case
def many_inputs(g: Case) -> None:
    """More pointers than the arguments of one OpenCL kernel hold."""
    first, *others = (g.whole((5, 8), -9, 9) for _ in range(150))
    g.out(sum(others, 0 + first), exact=True)


@case
def views_into_masked_loads(g: Case) -> None:
    """A narrow view under a mask simplifies to its load, which must not be given its strides twice."""
    index = g.whole((5,), -2, 9, "int32")
    g.out(g.gather(g.cast(g.draw((8,), "float16", "gaps"), "half"), index))
    g.out(g.gather(g.reshape(g.draw((8,), "uint8", "reversed"), [8]), index))
    g.out(g.max_pool(g.reshape(g.draw((1, 4, 4), "uint8"), [1, 1, 4, 4]), 3, 1, 1))


@case
def chain_of_views(g: Case) -> None:
    x = g.draw((6, 35))
    for step in range(40):
        x = g.transpose(g.reshape(x, [(6, 35), (10, 21), (14, 15)][step % 3]))
    g.out(x)


@case
def scatter_into_one_cell(g: Case) -> None:
    g.out(g.max_unpool(g.draw((2, 3, 4, 4)), g.whole((2, 3, 4, 4), -1, 1, "int32"), 1, output_dim=1))
