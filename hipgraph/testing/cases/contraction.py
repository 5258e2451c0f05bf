"""Convolutions and matrix products, from one element to several tensor-core tiles with ragged edges."""

import math

import numpy as np

from hipgraph.graph.layout import Dims
from hipgraph.graph.tensor import Tensor
from hipgraph.testing.cases.case import FLOATS, Case, Options, case, cases

LAST, PACKED = "channels_last", "packed"

# Type, layout, image, weight and attributes.
CONVOLUTIONS = {
    "3x3-tiles": ("float16", LAST, (2, 64, 16, 16), (128, 64, 3, 3), {"padding": 1}),
    "3x3-ragged": ("float16", LAST, (3, 40, 13, 11), (72, 40, 3, 3), {"padding": 1}),
    "3x3-odd-channels": ("float16", LAST, (2, 19, 12, 9), (37, 19, 3, 3), {"padding": 1}),
    "3x3-nchw": ("float16", PACKED, (2, 32, 14, 14), (48, 32, 3, 3), {"padding": 1}),
    "3x3-stride": ("bfloat16", LAST, (2, 32, 15, 17), (80, 32, 3, 3), {"padding": 1, "stride": 2}),
    "3x3-float32": ("float32", PACKED, (2, 24, 14, 19), (40, 24, 3, 3), {"padding": 1}),
    "3x3-float32-nhwc": ("float32", LAST, (1, 32, 9, 10), (48, 32, 3, 3), {}),
    "3x3-float64": ("float64", PACKED, (2, 17, 8, 9), (20, 17, 3, 3), {"padding": 1}),
    "1x1": ("float16", LAST, (3, 96, 14, 14), (136, 96, 1, 1), {}),
    "1x1-stride": ("float16", LAST, (2, 64, 15, 14), (96, 64, 1, 1), {"stride": 2}),
    "1x1-padded": ("float32", PACKED, (2, 20, 7, 9), (33, 20, 1, 1), {"padding": (2, 1)}),
    "stem": ("float16", LAST, (2, 3, 45, 40), (64, 3, 7, 7), {"padding": 3, "stride": 2}),
    "stem-float32": ("float32", PACKED, (1, 3, 33, 38), (32, 3, 7, 7), {"padding": 3, "stride": 2}),
    "one-channel": ("float16", PACKED, (3, 1, 28, 28), (20, 1, 5, 5), {}),
    "one-filter": ("float32", LAST, (2, 48, 9, 9), (1, 48, 3, 3), {"padding": 1}),
    "long-k": ("float16", LAST, (1, 512, 4, 4), (64, 512, 3, 3), {"padding": 1}),
    "whole-image": ("float32", PACKED, (3, 16, 5, 6), (24, 16, 5, 6), {}),
    "patches": ("bfloat16", PACKED, (2, 3, 32, 48), (48, 3, 8, 8), {"stride": 8}),
    "dilated": ("float16", LAST, (1, 32, 17, 19), (40, 32, 3, 2), {"dilation": (2, 3), "padding": (2, 1)}),
    "uneven": (
        "float16",
        LAST,
        (2, 16, 11, 12),
        (32, 16, 2, 4),
        {"pre_padding": (0, 5), "post_padding": (3, 1), "stride": (3, 2)},
    ),
    "flipped": ("float32", PACKED, (2, 16, 9, 8), (18, 16, 3, 2), {"conv_mode": "convolution", "pre_padding": (2, 0)}),
    "flipped-half": ("float16", LAST, (2, 32, 9, 8), (32, 32, 3, 3), {"conv_mode": "convolution", "dilation": 2}),
    "groups": ("float16", LAST, (2, 96, 10, 9), (144, 32, 3, 3), {"padding": 1}),
    "small-groups": ("float32", PACKED, (2, 24, 10, 9), (18, 4, 3, 3), {"padding": 1, "stride": (1, 2)}),
    "depthwise": ("float16", LAST, (2, 48, 15, 14), (48, 1, 3, 3), {"padding": 1}),
    "depthwise-nchw": ("float32", PACKED, (2, 7, 19, 24), (7, 1, 5, 5), {"padding": 2, "stride": 2}),
    "depthwise-multiplier": ("bfloat16", LAST, (1, 6, 9, 11), (18, 1, 3, 3), {"dilation": 2}),
    "1d": ("float16", LAST, (3, 32, 101), (48, 32, 5), {"padding": 4, "dilation": 2}),
    "1d-float32": ("float32", PACKED, (2, 10, 257), (12, 5, 7), {"stride": 3, "post_padding": 4}),
    "3d": ("float16", LAST, (1, 16, 6, 9, 10), (40, 16, 3, 3, 3), {"padding": 1, "stride": (1, 2, 1)}),
    "3d-float32": ("float32", PACKED, (2, 6, 5, 7, 8), (8, 3, 2, 3, 1), {"pre_padding": (1, 0, 2), "dilation": 2}),
    "gaps": ("float16", "gaps", (2, 16, 9, 10), (24, 16, 3, 3), {"padding": 1}),
    "reversed": ("float16", "reversed", (2, 16, 9, 10), (24, 16, 3, 3), {"padding": 1}),
    "zero-stride": ("float32", "broadcast", (3, 8, 7, 6), (5, 8, 3, 3), {"stride": 2}),
    "int8": ("int8", LAST, (2, 64, 9, 10), (48, 64, 3, 3), {"padding": 1}),
    "uint8": ("uint8", PACKED, (2, 10, 9, 10), (6, 5, 3, 3), {"padding": 1}),
    "int32": ("int32", PACKED, (1, 4, 6, 7), (5, 4, 2, 2), {}),
}


@cases(CONVOLUTIONS)
def conv(g: Case, dtype: str, form: str, image: Dims, weight: Dims, attributes: Options) -> None:
    """The weight is an input in one convolution and a constant, which engines may repack, in the other."""
    x, spread = g.draw(image, dtype, form), math.prod(weight[1:]) ** -0.5
    g.out(g.conv_fprop(x, g.draw(weight, dtype, form, spread=spread), **attributes))
    if form in (LAST, PACKED):
        w, bias = g.draw(weight, dtype, spread=spread, constant=True), g.draw(weight[:1], dtype, constant=True)
        g.out(g.relu(g.conv_fprop(x, w, bias=bias, **attributes)))


@case
def conv_changes_layout_and_type(g: Case) -> None:
    x, w = g.draw((2, 32, 9, 9), "float16", LAST), g.draw((40, 32, 3, 3), "float16", spread=0.06)
    g.out(g.conv_fprop(x, w, padding=1), "float32", PACKED)
    g.out(g.conv_fprop(x, g.draw((8, 32, 1, 1), "float32", spread=0.2)), "float16", "gaps")


@cases([("float16", LAST), ("float32", PACKED)])
def conv_keeps_nan_local(g: Case, dtype: str, form: str) -> None:
    """Padding a tile with zero weights must not spread a NaN to outputs that do not read it."""
    x = g.sprinkled((2, 19, 12, 13), [np.nan], dtype, form, share=0.001)
    g.out(g.conv_fprop(x, g.draw((24, 19, 3, 3), dtype, spread=0.08, constant=True), padding=1))


# Type, A, its layout, B and its layout.
MATMULS = {
    **{f"ragged-{dtype}": (dtype, (150, 77), PACKED, (77, 139), PACKED) for dtype in FLOATS},
    "large-ragged": ("float16", (411, 405), PACKED, (405, 407), PACKED),
    "large-ragged-left": ("float16", (3, 290, 301), PACKED, (301, 264), PACKED),
    "tiles": ("float16", (256, 128), PACKED, (128, 256), PACKED),
    "aligned-edges": ("bfloat16", (200, 136), PACKED, (136, 72), "transposed"),
    "a-transposed": ("float16", (72, 48), "transposed", (48, 88), PACKED),
    "both-transposed": ("float32", (65, 40), "transposed", (40, 48), "transposed"),
    "padded-rows": ("float16", (70, 64), "padded_rows", (64, 40), "padded_rows"),
    "gaps-reversed": ("float16", (33, 47), "gaps", (47, 35), "reversed"),
    "zero-stride": ("float32", (3, 20, 33), "broadcast", (3, 33, 18), PACKED),
    "long-k": ("float16", (3, 4100), PACKED, (4100, 40), "transposed"),
    "long-k-float32": ("float32", (5, 3001), PACKED, (3001, 17), PACKED),
    "vector-matrix": ("float16", (1, 512), PACKED, (512, 1000), "transposed"),
    "matrix-vector": ("float32", (300, 129), PACKED, (129, 1), PACKED),
    "outer": ("float16", (67, 1), PACKED, (1, 45), PACKED),
    "one": ("float32", (1, 1), PACKED, (1, 1), PACKED),
    "batched": ("float16", (2, 3, 50, 32), PACKED, (2, 3, 32, 41), "transposed"),
    "batch-broadcast": ("bfloat16", (3, 1, 33, 24), PACKED, (1, 4, 24, 40), PACKED),
    "batch-divides": ("float16", (2, 6, 17, 32), PACKED, (4, 2, 32, 24), PACKED),
    "lower-rank": ("float32", (3, 21, 40), PACKED, (40, 32), PACKED),
    "int8": ("int8", (70, 1100), PACKED, (1100, 48), "transposed"),
    "uint8": ("uint8", (33, 600), PACKED, (600, 35), PACKED),
    "int32": ("int32", (9, 20), PACKED, (20, 11), PACKED),
    "int64": ("int64", (9, 20), PACKED, (20, 11), PACKED),
    "bool": ("bool", (9, 20), PACKED, (20, 11), PACKED),
}


@cases(MATMULS)
def matmul(g: Case, dtype: str, a: Dims, a_form: str, b: Dims, b_form: str) -> None:
    g.out(g.draw(a, dtype, a_form) @ g.draw(b, dtype, b_form, spread=a[-1] ** -0.5))


@cases(["float16", "float32"])
def matmul_epilogue(g: Case, dtype: str) -> None:
    x, w = g.draw((2, 45, 64), dtype), g.draw((64, 72), dtype, spread=1 / 8, constant=True)
    linear = g.out(x @ w + g.draw((72,), dtype, constant=True))
    g.out(g.gelu(linear) * g.uniform((2, 45, 1), 0.25, 1, dtype) + g.draw((2, 45, 72), dtype), form="transposed")


@case
def matmul_mixed_types(g: Case) -> None:
    a = g.draw((40, 48), "float16")
    g.out(a @ g.draw((48, 24), "float16"), "float32")
    g.out(a @ g.draw((48, 24), "bfloat16"))
    g.out(a @ g.whole((48, 24), -3, 3, "int8"))
    g.out(g.draw((40, 48), "uint8") @ g.draw((48, 24), "int8"))


@case
def matmul_float32_is_not_tf32(g: Case) -> None:
    """These operands need 13 bits, and their products and sums are exact in float32."""
    g.out(g.whole((64, 64), 4097, 8191) @ g.whole((64, 64), -3, 3), exact=True)


@case
def conv_with_small_indices(g: Case) -> None:
    """Under 128 pixels in two images, so that a compiler may narrow the padding masks' arithmetic to bytes."""
    x = g.draw((2, 512, 7, 7), "float16", "channels_last")
    g.out(g.conv_fprop(x, g.draw((512, 512, 3, 3), "float16", spread=1 / 64, constant=True), padding=1))


@case
def matmul_keeps_all_of_float32(g: Case) -> None:
    """A permutation matrix must pass every bit through, from the largest finite values to tiny ones."""
    values = g.rng.normal(size=(64, 48)) * 10.0 ** g.rng.integers(-30, 30, (64, 48))
    values[0, :2] = np.finfo(np.float32).max, np.finfo(np.float32).min
    x, shuffle = g.feed(values, "float32"), np.eye(48)[g.rng.permutation(48)]
    g.out(x @ g.feed(shuffle, "float32"), exact=True)
    g.out(g.feed(shuffle, "float32") @ g.transpose(x), exact=True)
    g.out(g.sprinkled((64, 48), [np.inf, -np.inf, np.nan], share=0.005) @ g.draw((48, 40)))


@cases([1, 2])
def shortcut_convolution(g: Case, stride: int) -> None:
    """Two products of different depths whose results meet, which an engine may sum in one kernel."""
    x, y = g.draw((2, 24, 9 * stride, 11 * stride), "float16", LAST), g.draw((2, 80, 9, 11), "float16", LAST)
    shortcut = g.conv_fprop(x, g.draw((72, 24, 1, 1), "float16", spread=0.2, constant=True), stride=stride)
    branch = g.conv_fprop(y, g.draw((72, 80, 1, 1), "float16", spread=0.1), bias=g.draw((72,), "float16"))
    g.out(g.relu(branch + shortcut * g.draw((1, 72, 1, 1), "float16")))


@case
def gated_linear(g: Case) -> None:
    x = g.draw((2, 37, 96), "float16")
    gate, up = (x @ g.draw((96, 136), "float16", spread=0.1, constant=True) for _ in range(2))
    g.out(g.sigmoid(gate) * up)
    square = [g.draw((48, 48), "float16", spread=0.3) for _ in range(4)]
    g.out(square[0] @ square[1] + g.transpose(square[2] @ square[3]))


@cases(["float16", "float32"])
def projections(g: Case, dtype: str) -> None:
    """Three products of one input, which an engine may make as one."""
    x = g.draw((2, 21, 48), dtype)

    def heads(count: int) -> Tensor:
        weight, bias = (g.draw(dim, dtype, spread=0.15, constant=True) for dim in ((16 * count, 48), (16 * count,)))
        return g.transpose(g.reshape(x @ g.transpose(weight) + bias, (2, 21, count, 16)), (0, 2, 1, 3))

    g.out(g.sdpa(heads(4), heads(2), heads(2))[0])
