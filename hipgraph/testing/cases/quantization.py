"""Quantize and dequantize, alone and around other ops. Scales that are powers of two keep a chain exact."""

import numpy as np

from hipgraph import Quantization, Tensor
from hipgraph.graph.layout import Dims
from hipgraph.testing.cases.case import Case, Options, case, cases


@cases(["float32", "float16", "float64"])
def quantize(g: Case, dtype: str) -> None:
    """Halves are ties under the first scale. Under the second, a multiplication by 1 / scale would round otherwise."""
    halves = np.arange(-300, 300) / 2
    x = g.feed([np.nan, np.inf, -np.inf, 6e4, -6e4, -0.0, 1e-3, 0.49, *halves / 4, *halves * 0.3], dtype)
    for stored, zero_point in (("uint8", 101), ("int8", -3), ("int32", 7)):
        for scale in (0.25, 0.3):
            g.out(g.quantize(x, Quantization(scale, zero_point), stored))
    g.out(g.quantize(x, Quantization(1e-5), "int32"))


@case
def dequantize(g: Case) -> None:
    for stored, zero_point in (("uint8", 200), ("int8", -100), ("int32", 0)):
        x = g.draw((7, 48), stored)
        for result in ("float32", "bfloat16", "float64"):
            g.out(g.dequantize(x, Quantization(0.037, zero_point)), result)


@cases(["packed", "channels_last"])
def quantize_per_axis(g: Case, form: str) -> None:
    x = g.draw((3, 16, 5, 4), "float32", form, spread=4)
    for axis in (0, 1, -1):
        count = x.dim[axis]
        q = Quantization(g.rng.uniform(0.02, 0.2, count), g.rng.integers(-20, 20, count), axis)
        g.out(g.dequantize(g.out(g.quantize(x, q, "int8"))))


@cases([("uint8", "packed"), ("int8", "channels_last")])
def quantized_pool_unpool(g: Case, stored: str, form: str) -> None:
    """Empty cells and zero padding hold real zero, which is the zero point."""
    q, other = Quantization(0.1, 90), Quantization(0.23, 17)
    x = g.draw((2, 16, 10, 16), stored, form, quantization=q)
    y, index = g.indexed_pool(x, 2, index_mode="window")
    y.set_quantization(q, stored)
    g.out(g.max_unpool(y, index, 2).set_quantization(q, stored))
    g.out(g.max_unpool(y, index, 2).set_quantization(other, stored))
    g.out(g.max_pool(x, 2, padding=1, padding_mode="zero_pad").set_quantization(q, stored))


@cases({"exact": (2**-4, 2**-7), "inexact": (0.05, 0.011)})
def quantized_conv(g: Case, x_scale: float, w_scale: float) -> None:
    """Padding is real zero, and the weight has a scale for each filter."""
    w_scales = w_scale * 2.0 ** g.rng.integers(-1, 1, 24)
    x = g.draw((2, 32, 9, 10), "uint8", "channels_last", quantization=Quantization(x_scale, 120))
    w = g.whole((24, 32, 3, 3), -20, 20, "int8", constant=True, quantization=Quantization(w_scales, 0, 0))
    bias = g.whole((24,), -999, 999, "int32", constant=True, quantization=Quantization(x_scale * w_scales, 0, 0))
    y = g.relu(g.conv_fprop(x, w, bias=bias, padding=1))
    g.out(y.set_quantization(Quantization(2 * x_scale, 5), "uint8"), exact=x_scale == 2**-4)


@case
def quantized_chain(g: Case) -> None:
    """Each virtual quantized tensor rounds and saturates on the way."""
    x = g.draw((20, 64), "int8", quantization=Quantization(2**-5, -7))
    w = g.whole((64, 40), 100, 140, "uint8", constant=True, quantization=Quantization(2**-6, 120))
    hidden = (x @ w).set_quantization(Quantization(2**-4, 3), "int8")
    summed = hidden + g.draw((20, 40), "uint8", quantization=Quantization(2**-3, 128))
    g.out(g.relu(summed.set_quantization(Quantization(2**-2, 100), "uint8")), exact=True)
    g.out(g.sigmoid(hidden).set_quantization(Quantization(1 / 255), "uint8"))


def _operands(
    g: Case, dims: tuple[Dims, Dims], types: tuple[str, str], form: str, axis: int | None, constant: bool
) -> tuple[Tensor, Tensor]:
    """Bytes of the whole range. An int8 weight is symmetric; a uint8 one has a zero point for each scale."""
    x_zero, count = 3 if types[0] == "uint8" else -100, 1 if axis is None else dims[1][axis]
    w_zeros = g.rng.integers(0, 256, count) if types[1] == "uint8" else 0
    w_quantization = Quantization(2.0 ** g.rng.integers(-8, -6, count), w_zeros, axis)
    x = g.draw(dims[0], types[0], form, quantization=Quantization(2**-4, x_zero))
    return x, g.draw(dims[1], types[1], constant=constant, quantization=w_quantization)


def _requantized(g: Case, y: Tensor) -> None:
    """The sums are below 2 ** 24, so exact in float32 too. Some results saturate, and some are ties."""
    g.out(y, exact=True)
    g.out(g.quantize(y, Quantization(0.5, 7), "int8"), exact=True)


FILTERS = {
    "dense": ((2, 16, 9, 15), (64, 16, 3, 3), ("uint8", "int8"), "channels_last", 0, True, {"padding": 1}),
    "asymmetric": ((1, 20, 8, 9), (40, 20, 3, 3), ("uint8", "uint8"), "channels_last", None, True, {"padding": 2}),
    "signed": ((2, 32, 7, 9), (32, 32, 1, 3), ("int8", "uint8"), "channels_last", 0, True, {"padding": (0, 1)}),
    "stem": ((1, 3, 19, 37), (32, 3, 3, 3), ("int8", "int8"), "packed", 0, True, {"padding": 1, "stride": 2}),
    "input-weight": ((2, 8, 9, 9), (16, 8, 3, 3), ("uint8", "uint8"), "packed", None, False, {"dilation": 2}),
    "grouped": ((2, 24, 11), (48, 8, 3), ("uint8", "int8"), "channels_last", 0, True, {"pre_padding": 2}),
    "odd-groups": ((1, 10, 6, 7), (18, 5, 2, 2), ("int8", "uint8"), "gaps", 0, True, {"padding": 1}),
    "depthwise": ((2, 40, 9, 11), (40, 1, 3, 3), ("uint8", "int8"), "channels_last", 0, True, {"padding": 1}),
    "depthwise-planar": ((1, 3, 8, 37), (6, 1, 3, 3), ("int8", "uint8"), "packed", 0, False, {"padding": 1}),
}


@cases(FILTERS)
def quantized_filter(
    g: Case, x: Dims, w: Dims, types: tuple[str, str], form: str, axis: int | None, constant: bool, options: Options
) -> None:
    _requantized(g, g.conv_fprop(*_operands(g, (x, w), types, form, axis, constant), **options))


@cases({"phases": ("int8", 1, 1), "dilated": ("uint8", 2, None), "scales-in-the-sum": ("int8", 1, 0)})
def quantized_transposed_conv(g: Case, w_type: str, dilation: int, axis: int | None) -> None:
    x, w = _operands(g, ((1, 16, 5, 6), (16, 24, 3, 3)), ("uint8", w_type), "channels_last", axis, True)
    _requantized(g, g.conv_dgrad(x, w, padding=1, stride=2, dilation=dilation))


PRODUCTS = {
    "linear": ((30, 64), (96, 64), ("uint8", "int8"), 0, True),
    "one-row": ((1, 128), (50, 128), ("int8", "uint8"), 0, True),
    "inputs": ((2, 33, 48), (2, 40, 48), ("int8", "uint8"), None, False),
    "odd": ((9, 37), (21, 37), ("uint8", "uint8"), None, True),
}


@cases(PRODUCTS)
def quantized_matmul(g: Case, a: Dims, b: Dims, types: tuple[str, str], axis: int | None, constant: bool) -> None:
    x, w = _operands(g, (a, b), types, "packed", axis, constant)
    _requantized(g, x @ g.transpose(w, (*range(len(b) - 2), len(b) - 1, len(b) - 2)))


@case
def quantized_sum_past_int32(g: Case) -> None:
    a, b = (g.whole(dim, 250, 255, "uint8", quantization=Quantization(2**-8)) for dim in ((2, 36000), (36000, 8)))
    g.out(a @ b)


@cases(["uint8", "int8"])
def quantized_rows(g: Case, stored: str) -> None:
    """Averages, a softmax, and a change of type and zero point that keeps the scale."""
    x = g.draw((2, 20, 9, 18), stored, "channels_last", quantization=Quantization(0.04, 11))
    g.out(g.avg_pool(x, 3, 2, 1).set_quantization(Quantization(0.03, 100), stored))
    g.out(g.softmax(x, 1).set_quantization(Quantization(1 / 256), "uint8"))
    g.out(g.quantize(g.max_pool(x, 3, 2, 1), Quantization(0.04, -60), "int8"))
