"""Quantize and dequantize, alone and around other ops. Scales that are powers of two keep a chain exact."""

import numpy as np

from hipgraph import Quantization
from hipgraph.testing.cases.case import Case, case, cases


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
