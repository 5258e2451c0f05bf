"""Views, gathers, slices, padding and joins."""

from hipgraph.graph.layout import Dims
from hipgraph.testing.cases.case import LAYOUTS, TYPES, Case, case, cases


@cases(list(zip(LAYOUTS, ("float32", "float16", "int64", "bool", "uint8", "bfloat16"), strict=True)))
def views(g: Case, form: str, dtype: str) -> None:
    x = g.draw((4, 6, 5, 8), dtype, form)
    g.out(g.reshape(x, (15, -1, 2)))
    g.out(g.transpose(g.reshape(g.transpose(x, (2, 0, 3, 1)), (10, 4, 24)), (1, -1, 0)))


@cases({"tiles": ((128, 256), "float16"), "ragged": ((3, 67, 131), "float32")})
def transpose(g: Case, dim: Dims, dtype: str) -> None:
    g.out(g.transpose(g.draw(dim, dtype)))


@case
def moving_converts(g: Case) -> None:
    """Large integers and doubles arrive unrounded, and an output of another type is converted once."""
    for dtype, result in zip(TYPES, (*TYPES[1:], TYPES[0]), strict=True):
        x = g.draw((6, 8), dtype, spread=100)
        g.out(g.transpose(x))
        g.out(g.transpose(x), result)


# Type, layout, dims, axis, and the dims and type of the index.
GATHERS = {
    "embedding": ("float16", "packed", (100, 64), 0, (3, 17), "int64"),
    "last-axis": ("float32", "packed", (5, 7, 33), -1, (40,), "int32"),
    "middle-axis": ("int64", "channels_last", (3, 200, 5), 1, (2, 1, 9), "int8"),
    "reversed": ("bool", "reversed", (150, 6), 0, (31,), "uint8"),
}


@cases(GATHERS)
def gather(g: Case, dtype: str, form: str, dim: Dims, axis: int, index_dim: Dims, index_type: str) -> None:
    """Some indices are negative, and some out of range, even by a multiple of 2^32."""
    index = g.rng.integers(-dim[axis] - 10, dim[axis] + 10, index_dim)
    index.flat[:4] = [-dim[axis] - 1, -dim[axis], dim[axis], 2**32 + 1]
    g.out(g.gather(g.draw(dim, dtype, form), g.feed(index, index_type), axis))


@case
def gather_between_arithmetic(g: Case) -> None:
    """An index out of range gives 0, and not the producer's value at 0."""
    table, index = g.draw((20, 16), constant=True), g.whole((4, 9), -12, 12, "int32")
    g.out(g.gather(g.exp(g.draw((20, 16))), index * 2) + g.gather(table, index))
    g.out(g.gather(table, g.gather(g.whole((13,), 0, 25, "int64"), index)))


@cases(list(zip(LAYOUTS, ("float16", "float32", "int64", "uint8", "float64", "bool"), strict=True)))
def regions(g: Case, form: str, dtype: str) -> None:
    x = g.draw((3, 32, 5, 19), dtype, form)
    g.out(g.slice(x, (1, None, -4, 99), (None, 16, -1, 0), (1, 1, 2, -3)))
    g.out(g.pad(x, (0, 16, 1, 2), (1, 0, 0, 3), value=7, interior=(0, 0, 2, 0)))
    g.out(g.concat([x, g.draw((3, 16, 5, 19), dtype), g.slice(x, (0, 3, 0, 0), (3, 8, 5, 19))], 1))
    g.out(g.take_along_axis(x, g.whole((2, 32, 9, 17), -7, 7, "int32"), 2))


@cases(["reflect", "edge", "wrap"])
def pad(g: Case, mode: str) -> None:
    """Some widths go round the axis more than once."""
    g.out(g.pad(g.draw((1, 3, 21)), (2, 7, 1), (1, 0, 20), mode))


@case
def regions_between_arithmetic(g: Case) -> None:
    """Padding is not the producer's value at 0, and each side of a join keeps its own."""
    x = g.whole((6, 40), -9, 9)
    halves = [g.slice(x + 1, (0, start), (6, start + 20)) for start in (20, 0)]
    g.out(g.concat([-halves[0], halves[1]], -1) * g.broadcast_to(g.whole((40,), 1, 3), (2, 6, 40)), exact=True)
    g.out(g.reduction(g.pad(x + 1, 1, 2), "add", 1), exact=True)
    g.out(g.cumsum(x), exact=True)
    g.out(g.concat([g.whole((2, 3), 0, 9, "int8"), g.whole((1, 3), 0, 9, "float16")]), exact=True)
