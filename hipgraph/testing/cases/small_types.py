"""Floats of 8, 6 and 4 bits, and int4."""

import ml_dtypes
import numpy as np

from hipgraph.testing.cases.case import SMALL_FLOATS, Array, Case, case, cases, dtype_of


def every_value(dtype: str) -> Array:
    bits = 4 if dtype == "int4" else ml_dtypes.finfo(dtype_of(dtype)).bits
    return np.arange(2**bits, dtype=np.uint8).view(dtype_of(dtype))


def hard_values(dtype: str) -> Array:
    """Every value, every midpoint and its float32 neighbours, and what lies out of range."""
    values = np.unique(every_value(dtype).astype(np.float64))
    values = values[np.isfinite(values)]
    middles = ((values[1:] + values[:-1]) / 2).astype(np.float32)
    beside = [np.nextafter(middles, np.float32(side)) for side in (-np.inf, np.inf)]
    outside = np.array([0, 1e-30, 1.2 * values[-1], 3e38, np.inf, np.nan])
    return np.concatenate([values, middles, *beside, outside, -outside]).astype(np.float32)


@cases([*SMALL_FLOATS, "int4"])
def small_types(g: Case, dtype: str) -> None:
    x = g.feed(hard_values(dtype))
    g.out(g.cast(x, dtype))
    g.out(g.cast(g.cast(-x, dtype), "float32"))
    g.out(g.cast(g.feed(every_value(dtype)), "float64"))


@case
def small_types_among_other_ops(g: Case) -> None:
    x, nibbles = g.draw((2, 6, 9, 10), "fp8_e4m3", "channels_last", spread=3), g.draw((2, 6, 9, 10), "int4", "gaps")
    g.out(x * g.draw((10,), "fp4_e2m1"), "fp6_e3m2", exact=True)
    g.out(nibbles * 3 + 1)
    g.out(g.cast(x, "int4"))
    g.out(g.cast(g.whole(x.dim, -500, 500, "int32"), "fp8_e4m3"))
    g.outs(g.resample(x, "maxpool", 3, 2, 1, generate_index=True))
    g.out(g.gather(x, g.whole((7,), -12, 12, "int32"), 2))
    g.out(g.reduction(nibbles, "add", 3))


@case
def small_types_in_products(g: Case) -> None:
    g.out(g.draw((70, 96), "fp8_e4m3") @ g.draw((96, 40), "fp8_e5m2", "transposed"))
    g.out(g.draw((33, 48), "float16") @ g.draw((48, 24), "int4", constant=True))
    g.out(g.conv_fprop(g.draw((1, 16, 8, 9), "fp8_e4m3_fnuz"), g.draw((20, 16, 3, 3), "fp8_e4m3_fnuz"), padding=1))
