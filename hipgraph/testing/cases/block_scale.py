"""Quantization with one scale for each block."""

import numpy as np

from hipgraph.graph.layout import Dims
from hipgraph.graph.tensor import Tensor
from hipgraph.testing.cases.case import Case, Options, case, cases

# Type, layout, dims, block size, axis, the types of y and scale, and whether they are transposed.
BLOCKS = {
    "mxfp8": ("bfloat16", "packed", (37, 256), 32, None, "fp8_e4m3", "fp8_e8m0", False),
    "nvfp4": ("float16", "packed", (3, 20, 96), 16, -1, "fp4_e2m1", "fp8_e4m3", False),
    "columns": ("float32", "packed", (2, 64, 5, 7), 32, 1, "fp6_e2m3", "fp8_e8m0", True),
    "int8": ("float32", "channels_last", (2, 21, 4, 5), 7, 1, "int8", "float32", False),
    "int4": ("float32", "reversed", (256, 19), 128, 0, "int4", "float16", False),
    "float64": ("float64", "gaps", (23, 15), 3, 1, "fp8_e5m2", "bfloat16", True),
}


@cases(BLOCKS)
def block_scale(
    g: Case,
    dtype: str,
    form: str,
    dim: Dims,
    size: int,
    axis: int | None,
    y_type: str,
    scale_type: str,
    transpose: bool,
) -> None:
    """Blocks range from zeros to what the scale cannot cover, and a few are not finite."""
    axis_index, decades = len(dim) - 1 if axis in (None, -1) else axis, 4 if dtype == "float16" else 9
    sizes = [size if a == axis_index else 1 for a in range(len(dim))]
    levels = 10.0 ** g.rng.integers(-decades, decades, np.floor_divide(dim, sizes), endpoint=True)
    levels.flat[3] = 0
    values = g.rng.normal(size=dim) * levels.repeat(size, axis_index)
    values.flat[g.rng.integers(values.size, size=3)] = np.nan, np.inf, -np.inf
    options: Options = {"data_type": y_type, "scale_data_type": scale_type, "transpose": transpose}
    y, scale = g.outs(g.block_scale_quantize(g.feed(values, dtype, form), size, axis, **options))
    g.out(g.identity(g.block_scale_dequantize(y, scale, sizes)))


@case
def block_scale_ties(g: Case) -> None:
    """Quarters up to 6 make scales that are exact, and quotients halfway between two values."""
    x = g.feed(g.rng.integers(-24, 25, (50, 32)) / 4, "float32")
    g.out(g.identity(g.block_scale_dequantize(*g.block_scale_quantize(x, 8, data_type="fp4_e2m1"), 8)))
    g.outs(g.block_scale_quantize(x, 1, data_type="uint8"))


@case
def block_scale_partial_blocks(g: Case) -> None:
    x = g.draw((3, 21, 37), "fp8_e4m3", "transposed")
    g.out(g.identity(g.block_scale_dequantize(x, g.draw((3, 3, 3), "float16"), (8, 16))))
    exponents = g.whole((3, 21, 2), -9, 9, "int8")
    g.out(g.identity(g.block_scale_dequantize(x, exponents, 32, is_negative_scale=True)))


@cases(["float16", "float32"])
def block_scale_matmul(g: Case, dtype: str) -> None:
    def operand(dim: Dims, stored: str, blocks: Dims, constant: bool) -> Tensor:
        scale = g.feed(2.0 ** g.rng.integers(-3, 1, np.floor_divide(dim, blocks)), "fp8_e8m0", constant=constant)
        return g.block_scale_dequantize(g.draw(dim, stored, constant=constant), scale, blocks).set_data_type(dtype)

    a = operand((70, 128), "fp8_e4m3", (1, 32), False)
    g.out(a @ operand((128, 72), "fp4_e2m1", (32, 1), dtype == "float16"))
