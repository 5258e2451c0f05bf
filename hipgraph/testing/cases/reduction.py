"""Every reduction mode, over rows, columns and both, long and wide."""

import numpy as np

from hipgraph.graph.layout import Dims
from hipgraph.ops import ReductionMode
from hipgraph.testing.cases.case import FLOATS, INTEGERS, Case, case, cases

MODES = [str(mode) for mode in ReductionMode]


@cases([("float32", -1), ("float16", 1), ("bfloat16", -1), ("float64", 0)])
def reduction_modes(g: Case, dtype: str, axis: int) -> None:
    """Magnitudes near 1 keep the products in range. A few rows hold special values."""
    dim = (12, 20, 24)
    values = g.rng.uniform(0.7, 1.4, dim) * g.rng.choice([1, -1], dim, p=[0.8, 0.2])
    values.flat[g.rng.permutation(values.size)[:20]] = [np.nan, np.inf, -np.inf, 0, 0] * 4
    values[3, :, 2] = values[4, 5, :] = values[:, 6, 7] = 0
    values[5, :, 4] = values[6, 7, :] = values[:, 8, 9] = -np.inf
    x = g.feed(values, dtype)
    for mode in MODES:
        g.out(g.reduction(x, mode, axis))


@cases([*INTEGERS, "bool"])
def reduction_of_integers(g: Case, dtype: str) -> None:
    x = g.draw((7, 45), dtype)
    for mode in {"int8": MODES, "int64": ["add", "mul", "max"]}.get(dtype, ["add", "min", "max"]):
        g.out(g.reduction(x, mode, 1))


# Type, layout, dims and axes.
SHAPES = {
    "long-row": ("float32", "packed", (2, 300007), (1,)),
    "everything": ("float16", "packed", (64, 64, 65), (0, 1, 2)),
    "long-column": ("float32", "packed", (40001, 3), (0,)),
    "wide-column": ("float16", "packed", (300, 2048), (0,)),
    "short-rows": ("float32", "packed", (20011, 3), (1,)),
    "vector-rows": ("bfloat16", "packed", (70, 1024), (1,)),
    "per-channel": ("float32", "packed", (6, 10, 17, 19), (0, 2, 3)),
    "per-channel-nhwc": ("float16", "channels_last", (6, 24, 17, 19), (0, 2, 3)),
    "plane-nhwc": ("float16", "channels_last", (3, 256, 7, 7), (2, 3)),
    "alternate-axes": ("float64", "gaps", (5, 6, 7, 8), (1, 3)),
    "reversed": ("float32", "reversed", (5, 33, 40), (2,)),
    "zero-stride": ("float32", "broadcast", (50, 33), (0,)),
    "size-one": ("float32", "packed", (9, 1, 5), (1,)),
}


@cases(SHAPES)
def reduction(g: Case, dtype: str, form: str, dim: Dims, axes: Dims) -> None:
    x = g.draw(dim, dtype, form, mean=1)
    g.out(g.reduction(x, "avg", axes))
    g.out(g.reduction(x, "max", axes))


@cases(FLOATS[:2])
def reduction_counts_each_element_once(g: Case, dtype: str) -> None:
    """Exact sums show one lost or repeated element, which a tolerance would hide."""
    x = g.whole((131, 1031), 1, 9, dtype)
    for axes in (0, 1, (0, 1)):
        g.out(g.reduction(x, "add", axes), "float32", exact=True)


@case
def reduction_by_result_dims(g: Case) -> None:
    x = g.draw((4, 6, 10), mean=1)
    g.out(g.reduction(x, "norm2").set_dim((1, 6, 1)), form="gaps")


@case
def reduction_keeps_every_nan(g: Case) -> None:
    """Each column has its NaN in another row, so whichever thread meets it must hand it on."""
    for length in (64, 128):
        x = g.feed(np.where(np.eye(length, length - 3), np.nan, 1), "float32")
        g.outs([g.reduction(x, "max", 0), g.reduction(g.abs(x), "min", 0)], exact=True)
