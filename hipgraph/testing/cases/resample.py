"""Pooling and unpooling. Small whole numbers make ties common."""

from typing import Any

import numpy as np

from hipgraph.graph.layout import Dims
from hipgraph.graph.tensor import Tensor
from hipgraph.testing.cases.case import Case, Options, case, cases

LAST, PACKED = "channels_last", "packed"

# Type, layout, dims and geometry.
POOLS = {
    "2x2": ("float32", PACKED, (2, 3, 16, 32), {"window": 2}),
    "2x2-nhwc": ("float16", LAST, (2, 32, 12, 14), {"window": 2}),
    "2x2-uint8": ("uint8", PACKED, (2, 3, 9, 33), {"window": 2, "post_padding": 1}),
    "3x3-nhwc": ("bfloat16", LAST, (2, 16, 15, 13), {"window": 3, "stride": 2, "padding": 1}),
    "3x3-int8": ("int8", LAST, (1, 19, 9, 10), {"window": 3, "stride": 1, "padding": 1}),
    "uneven": ("float64", "gaps", (2, 3, 9, 10), {"window": (2, 4), "stride": (3, 1), "pre_padding": (1, 2)}),
    "1d": ("int32", "reversed", (2, 5, 67), {"window": 5, "stride": 3, "padding": 2}),
    "3d": ("float32", LAST, (2, 4, 5, 7, 6), {"window": (2, 3, 2), "stride": (1, 2, 2), "padding": (1, 1, 0)}),
    "global": ("float16", LAST, (3, 40, 7, 7), {"window": 7}),
    "wide-window": ("float32", "broadcast", (2, 2, 30, 33), {"window": (15, 16), "stride": 7, "padding": 4}),
}


def _ties(g: Case, dim: Dims, dtype: str, form: str = PACKED) -> Tensor:
    low = 0 if dtype == "uint8" else -5
    return g.whole(dim, low, low + 6, dtype, form)


def _max_pool(g: Case, x: Tensor, **options: Any) -> list[Tensor]:
    return g.outs(g.indexed_pool(x, **options))


@cases(POOLS)
def pool(g: Case, dtype: str, form: str, dim: Dims, geometry: Options) -> None:
    x = _ties(g, dim, dtype, form)
    _max_pool(g, x, **geometry)
    _max_pool(g, x, **geometry, padding_mode="zero_pad", index_mode="window")
    g.out(g.avg_pool(x, **geometry, count_include_pad=form == LAST))


@cases(["float32", "float16", "int8"])
def pool_of_only_padding(g: Case, dtype: str) -> None:
    """The padding is wider than the window, and real cells hold the lowest value there is."""
    lowest = -128 if dtype == "int8" else -np.inf
    x = g.feed(g.rng.choice([lowest, lowest, -3, 0], (2, 3, 5, 6)), dtype)
    geometry: Options = {"window": 2, "padding": 3}
    for padding_mode in ("neg_inf_pad", "zero_pad"):
        for index_mode in ("flat", "window"):
            _max_pool(g, x, **geometry, padding_mode=padding_mode, index_mode=index_mode)
    g.out(g.avg_pool(x, **geometry, count_include_pad=False))


@cases([("float32", PACKED), ("float16", LAST)])
def pool_special_values(g: Case, dtype: str, form: str) -> None:
    x = g.sprinkled((2, 8, 12, 16), [np.nan, np.inf, -np.inf, -np.inf], dtype, form, share=0.3)
    _max_pool(g, x, window=3, stride=2, padding=1)
    g.out(g.max_pool(x, 2))


@case
def pool_to_chosen_dims(g: Case) -> None:
    x = _ties(g, (2, 3, 8, 9), "float32")
    y, index = g.indexed_pool(x, 3, 2)
    g.out(y.set_dim((2, 3, 6, 2)))
    g.out(index, "int8")
    g.out(g.avg_pool(x, 3, 2, 1).set_dim((2, 3, 2, 7)))
    g.out(g.max_pool(x, (9, 10), 2))  # too large by less than the stride


@cases(["int64", "bool"])
def pool_other_types(g: Case, dtype: str) -> None:
    _max_pool(g, g.draw((2, 3, 7, 8), dtype), window=2, padding=1)


# Type, layout, dims, index mode and geometry.
ROUND_TRIPS = {
    "2x2": ("float32", PACKED, (2, 3, 16, 32), "flat", {"window": 2}),
    "2x2-nhwc": ("float16", LAST, (2, 32, 12, 14), "flat", {"window": 2}),
    "2x2-odd": ("uint8", PACKED, (2, 3, 9, 35), "window", {"window": 2}),
    "overlapping": ("float32", LAST, (2, 8, 11, 10), "flat", {"window": 3, "stride": 2, "padding": 1}),
    "sparse-windows": ("bfloat16", "gaps", (1, 3, 14, 13), "window", {"window": 2, "stride": 3, "pre_padding": 1}),
    "1d": ("int8", PACKED, (2, 3, 41), "window", {"window": 4, "stride": 1, "padding": 2}),
    "3d": ("float64", LAST, (1, 3, 6, 7, 5), "flat", {"window": (2, 3, 2), "stride": 2}),
}


@cases(ROUND_TRIPS)
def pool_unpool(g: Case, dtype: str, form: str, dim: Dims, index_mode: str, geometry: Options) -> None:
    x = _ties(g, dim, dtype, form)
    y, index = g.indexed_pool(x, index_mode=index_mode, **geometry)
    g.out(g.max_unpool(y, index, **geometry))
    g.out(g.max_unpool(g.draw(y.dim, dtype), index, **geometry))  # other values show which source wins


@cases(["flat", "window"])
def pool_unpool_resized(g: Case, index_mode: str) -> None:
    """Padding wins some windows, and the output is cropped on one axis and extended on the other."""
    geometry: Options = {"window": 3, "stride": 2, "padding": 1}
    x = _ties(g, (2, 3, 9, 10), "float32")
    y, index = g.indexed_pool(x, index_mode=index_mode, padding_mode="zero_pad", **geometry)
    g.out(index)
    g.out(g.max_unpool(y + g.uniform(y.dim, 10, 20), index, **geometry, output_dim=(12, 7)))


@case
def unpool_with_another_window(g: Case) -> None:
    """A flat index need not lie in the window that the unpool names."""
    y, index = g.indexed_pool(g.draw((2, 3, 12, 12)), 4)
    g.out(g.max_unpool(y, index, 2))


@cases([("float32", "int32", PACKED), ("float16", "int64", LAST), ("uint8", "int8", "gaps")])
def unpool_flat(g: Case, dtype: str, index_type: str, form: str) -> None:
    """The indices point anywhere, collide, and fall outside the plane."""
    dim = (2, 8, 6, 7)
    values = g.rng.integers(-8, 100, dim)
    values.flat[::11] += 2**32 if index_type == "int64" else 0
    g.out(g.max_unpool(g.draw(dim, dtype, form), g.feed(values, index_type, form), 2, output_dim=(9, 10)))


@cases([("float32", "uint8", PACKED), ("float16", "uint8", LAST), ("int32", "int32", "reversed")])
def unpool_window(g: Case, dtype: str, index_type: str, form: str) -> None:
    dim = (2, 16, 5, 8)
    x = g.draw(dim, dtype, form)
    index = g.whole(dim, 0 if index_type == "uint8" else -1, 6, index_type, form)
    g.out(g.max_unpool(x, index, 2, index_mode="window"))
    g.out(g.max_unpool(x, index, (3, 2), (2, 1), pre_padding=(1, 0), index_mode="window", output_dim=(9, 11)))
