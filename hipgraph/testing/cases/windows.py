"""16-bit convolutions as tensor cores meet them: few channels, small groups, and inverted residuals."""

import math
from typing import Any

import numpy as np

from hipgraph.graph.layout import Dims
from hipgraph.graph.tensor import Tensor
from hipgraph.testing.cases.case import Case, Options, case, cases
from hipgraph.testing.cases.contraction import LAST, PACKED

# Type, layout, image, weight and attributes.
WINDOWS = {
    "7x7": ("float16", LAST, (1, 64, 9, 11), (64, 64, 7, 7), {"padding": 3}),
    "tall": ("bfloat16", LAST, (1, 16, 67, 9), (48, 16, 3, 3), {"padding": 1}),
    "slabs": ("float16", LAST, (2, 136, 6, 9), (130, 136, 3, 3), {"padding": 1}),
    "8-channels": ("float16", LAST, (2, 8, 12, 19), (64, 8, 3, 5), {"padding": 2, "stride": (1, 2)}),
    "3-channels": ("bfloat16", PACKED, (2, 3, 11, 13), (64, 3, 7, 7), {"padding": 3}),
    "row": ("float16", LAST, (2, 32, 5, 20), (50, 32, 1, 5), {"padding": (0, 2)}),
    "column": ("float16", LAST, (2, 32, 20, 1), (49, 32, 4, 1), {"stride": (2, 1)}),
    "groups-of-2": ("float16", LAST, (2, 36, 9, 10), (36, 2, 2, 2), {"conv_mode": "convolution"}),
    "groups-of-4": ("float16", LAST, (2, 128, 17, 9), (128, 4, 3, 3), {"padding": 1}),
    "groups-of-8": ("bfloat16", LAST, (1, 88, 18, 19), (88, 8, 3, 3), {"padding": 1, "stride": 2}),
    "groups-of-16": ("float16", PACKED, (2, 48, 7, 9), (48, 16, 3, 3), {"padding": 1}),
    "depthwise-7x7": ("float16", LAST, (1, 96, 20, 9), (96, 1, 7, 7), {"padding": 3}),
    "depthwise-odd": ("float16", LAST, (2, 21, 13, 18), (21, 1, 5, 5), {"padding": 2, "stride": 2}),
}


@cases(WINDOWS)
def window(g: Case, dtype: str, form: str, image: Dims, weight: Dims, attributes: Options) -> None:
    """With a residual, and with its data gradient."""
    w = g.draw(weight, dtype, spread=math.prod(weight[1:]) ** -0.5, constant=True)
    y = g.conv_fprop(g.draw(image, dtype, form), w, bias=g.draw(weight[:1], dtype, constant=True), **attributes)
    residual = g.draw(y.dim, dtype, form)
    g.out(g.relu(y + residual))
    g.out(g.conv_dgrad(residual, w, output_dim=image, **attributes))


@cases({"groups": (24, (24, 4, 3, 3)), "depthwise": (24, (24, 1, 3, 3)), "stem": (3, (64, 3, 3, 3))})
def window_keeps_infinity_local(g: Case, channels: int, weight: Dims) -> None:
    """A product that is filled up with zero weights must not turn a neighbour's infinity into NaN."""
    x = g.sprinkled((2, channels, 12, 13), [np.inf, np.nan], "float16", LAST, share=0.003)
    for stride in 1, 2:
        g.out(g.conv_fprop(x, g.draw(weight, "float16", spread=0.2, constant=True), padding=1, stride=stride))


def _normalized(g: Case, x: Tensor, weight: Dims, dtype: str, **attributes: Any) -> Tensor:
    w = g.draw(weight, dtype, spread=math.prod(weight[1:]) ** -0.5, constant=True)
    bias = g.draw(weight[:1], dtype, constant=True)
    return g.relu(g.conv_fprop(x, w, bias=bias, **attributes), upper_clip=6)


@cases(
    {
        "3x3": ("float16", LAST, (2, 24, 17, 10), (144, 1, 3, 3), {"padding": 1}),
        "stride": ("float16", LAST, (1, 16, 19, 21), (96, 1, 3, 3), {"padding": 1, "stride": 2}),
        "5x5": ("bfloat16", LAST, (1, 40, 7, 7), (120, 1, 5, 5), {"padding": 2}),
        "odd": ("float16", PACKED, (2, 19, 6, 11), (37, 1, 2, 4), {}),
        "groups": ("float16", LAST, (1, 160, 7, 9), (64, 16, 3, 3), {"pre_padding": (2, 0), "post_padding": (0, 1)}),
    }
)
def inverted_residual(g: Case, dtype: str, form: str, image: Dims, weight: Dims, attributes: Options) -> None:
    """The padding is of the expanded tensor, so it is zero and not the bias."""
    wide = _normalized(g, g.draw(image, dtype, form), (weight[0], image[1], 1, 1), dtype)
    g.out(_normalized(g, wide, weight, dtype, **attributes))


@case
def inverted_residual_keeps_nan_local(g: Case) -> None:
    x, gain = g.draw((2, 16, 9, 12), "float16", LAST), np.ones((1, 32, 1, 1))
    gain[0, 5], gain[0, 20] = np.inf, np.nan
    wide = g.conv_fprop(x, g.draw((32, 16, 1, 1), "float16", spread=0.25)) * g.feed(gain, "float16")
    g.out(g.conv_fprop(wide, g.uniform((32, 1, 3, 3), 0.1, 0.3, "float16"), padding=1))
