"""Grouped matrix products, with empty groups and routing that points anywhere."""

from collections.abc import Sequence

import numpy as np

from hipgraph.graph.layout import Dims
from hipgraph.graph.tensor import Tensor
from hipgraph.testing.cases.case import Array, Case, case, cases


def _offsets(g: Case, values: Sequence[int], dtype: str = "int32") -> Tensor:
    return g.feed(np.reshape(values, (-1, 1, 1)), dtype)


def _routing(g: Case, values: Array) -> Tensor:
    return g.feed(np.reshape(values, (1, -1, 1)), "int32")


# Type, layout, tokens, weight and offsets.
GROUPS = {
    "tiles": ("float16", "packed", 300, (4, 64, 136), [0, 150, 150, 171]),
    "ragged": ("bfloat16", "transposed", 141, (3, 77, 45), [0, 1, 140]),
    "float32": ("float32", "packed", 150, (5, 40, 72), [0, 0, 70, 99, 150]),
    "stray-offsets": ("float64", "gaps", 37, (6, 9, 11), [3, -5, 20, 11, 2**31 - 1, 30]),
    "int8": ("int8", "reversed", 40, (2, 64, 24), [-4, 17]),
}


@cases(GROUPS)
def moe(g: Case, dtype: str, form: str, tokens: int, weight: Dims, starts: Sequence[int]) -> None:
    token, offsets = g.draw((1, tokens, weight[1]), dtype), _offsets(g, starts)
    g.out(g.moe_grouped_matmul(token, g.draw(weight, dtype, form, spread=weight[1] ** -0.5), offsets))
    g.out(g.moe_grouped_matmul_bwd(g.draw((1, tokens, weight[2]), dtype, form), token, offsets))


@cases(["float16", "float32"])
def moe_layer(g: Case, dtype: str) -> None:
    """Each of 70 tokens goes to two experts and comes back. Six groups share three experts."""
    order, offsets = g.rng.permutation(140), _offsets(g, [0, 20, 21, 90, 90, 133])
    index, ks = _routing(g, order // 2), _routing(g, order % 2)
    up, down = (g.draw(dim, dtype, spread=0.15, constant=True) for dim in ((3, 48, 72), (3, 72, 48)))
    hidden = g.swish(g.moe_grouped_matmul(g.draw((1, 70, 48), dtype), up, offsets, index))
    g.out(g.moe_grouped_matmul(hidden, down, offsets, index, ks, top_k=2))


@case
def moe_stray_routing(g: Case) -> None:
    """The first rows belong to no group. Destinations repeat, and some would wrap into range in 32 bits."""
    token, weight = g.draw((1, 90, 32), "float16"), g.draw((4, 32, 40), "float16", spread=0.2)
    offsets, index = _offsets(g, [9, 30, 20, 70], "int64"), g.rng.integers(-5, 28, 90)
    index[-3:] = 2**30 + 1, -(2**31), 2**31 - 1
    g.out(g.moe_grouped_matmul(token, weight, offsets, _routing(g, index * 4)))
    g.out(
        g.moe_grouped_matmul(token, weight, offsets, _routing(g, index), g.whole((1, 90, 1), -1, 4, "int32"), top_k=4)
    )


@cases(["float16", "float32"])
def moe_keeps_nan_local(g: Case, dtype: str) -> None:
    rows, doutput, weight = (g.rng.normal(size=dim) for dim in ((1, 80, 32), (1, 80, 24), (4, 32, 24)))
    rows[0, :2] = rows[0, 21:30] = doutput[0, :2] = doutput[0, 21:30] = weight[1:3] = np.nan
    token, offsets = g.feed(rows, dtype), _offsets(g, [2, 21, 30, 30])
    g.out(g.moe_grouped_matmul(token, g.feed(weight, dtype), offsets))
    g.out(g.moe_grouped_matmul_bwd(g.feed(doutput, dtype), token, offsets), form="packed")
