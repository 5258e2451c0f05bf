"""Batch norm inference, layer norm and softmax."""

import numpy as np

from hipgraph.graph.layout import Dims
from hipgraph.testing.cases.case import Case, case, cases, wide

LAST, PACKED = "channels_last", "packed"


@cases(
    {
        "nchw": ("float32", PACKED, (2, 5, 7, 9), False),
        "nhwc": ("float16", LAST, (2, 32, 6, 7), True),
        "rank-2": ("bfloat16", PACKED, (9, 24), False),
        "rank-5": ("float64", "gaps", (2, 3, 2, 4, 5), True),
        "int8": ("int8", "reversed", (2, 4, 19), False),
    }
)
def batchnorm(g: Case, dtype: str, form: str, dim: Dims, constant: bool) -> None:
    x, channels = g.draw(dim, dtype, form), dim[1:2]
    mean, scale, bias = (g.draw(channels, wide(dtype), constant=constant) for _ in range(3))
    spread = g.uniform(channels, 0.2, 3, wide(dtype), constant=constant)
    g.out(g.batchnorm_inference(x, mean, spread, scale, bias))
    epsilon = 1e-3 if constant else g.parameter(0.1, "float32")
    g.out(g.batchnorm_inference_variance_ext(x, mean, spread, scale, bias, epsilon), form=PACKED)


# Type, layout, dims, and the dims of the scale.
LAYERNORMS = {
    "rows": ("float16", PACKED, (3, 11, 768), (768,)),
    "odd-rows": ("float32", PACKED, (37, 131), (1, 131)),
    "short-rows": ("float32", PACKED, (1001, 6), (6,)),
    "long-rows": ("bfloat16", PACKED, (3, 20000), (20000,)),
    "three-axes": ("float32", LAST, (3, 8, 5, 6), (1, 8, 5, 6)),
    "columns": ("float64", "transposed", (2, 33, 20), (20,)),
    "gaps": ("float16", "gaps", (5, 40), (40,)),
    "one-element": ("float32", PACKED, (7, 1), (1,)),
}


@cases(LAYERNORMS)
def layernorm(g: Case, dtype: str, form: str, dim: Dims, scale_dim: Dims) -> None:
    x = g.draw(dim, dtype, form, mean=1)
    scale, bias = (g.draw(scale_dim, dtype, constant=form == PACKED) for _ in range(2))
    g.outs(g.layernorm(x, scale, bias, forward_phase="training"))


@case
def layernorm_special_rows(g: Case) -> None:
    values = g.rng.normal(size=(12, 64))
    values[1], values[2, 5], values[3, 63] = 0, np.nan, np.inf
    g.out(g.layernorm(g.feed(values, "float32"), g.draw((64,)), g.draw((64,)), g.parameter(0.01, "float32"))[0])


# Type, layout, dims and axis.
SOFTMAXES = {
    "rows": ("float16", PACKED, (2, 3, 17, 128), -1),
    "odd-rows": ("float32", PACKED, (13, 1001), 1),
    "short-rows": ("float32", PACKED, (2003, 3), 1),
    "long-rows": ("bfloat16", PACKED, (2, 50257), 1),
    "channels": ("float32", PACKED, (2, 21, 9, 12), 1),
    "channels-nhwc": ("float16", LAST, (2, 24, 5, 7), 1),
    "first-axis": ("float64", "reversed", (300, 5), 0),
    "one-element": ("float32", PACKED, (6, 1), 1),
    "int8": ("int8", "gaps", (5, 3), 0),
}


@cases(SOFTMAXES)
def softmax(g: Case, dtype: str, form: str, dim: Dims, axis: int) -> None:
    g.out(g.softmax(g.whole(dim, -3, 3, dtype, form) if dtype == "int8" else g.draw(dim, dtype, form), axis))


@cases([40, 5000])
def softmax_special_rows(g: Case, length: int) -> None:
    """A running maximum must get past leading -inf, and large scores must not overflow."""
    values = g.rng.integers(-8, 8, (8, length)) / 4
    values[0], values[1, :-3], values[2, 3:] = -np.inf, -np.inf, -np.inf
    values[3, 7], values[4, 9] = np.nan, np.inf
    values[5:7] += [[1e4], [-1e4]]
    g.out(g.softmax(g.feed(values, "float32")))
