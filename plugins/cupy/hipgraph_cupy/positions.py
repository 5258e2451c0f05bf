"""How the kernels for tensor cores find the tile of a group, and the vars of a place in it."""

from collections.abc import Sequence

from hipgraph.compiler import ir
from hipgraph.compiler.ir import Expr

Values = dict[Expr, Expr]
_BAND = 8  # row tiles that sweep the columns together, so that both operands stay in L2


def count(variables: Sequence[Expr]) -> Expr:
    return ir.volume(variable.extent for variable in variables)


def place(variables: Sequence[Expr], flat: Expr) -> Values:
    return dict(zip(variables, ir.unravel(flat, [variable.extent for variable in variables]), strict=True))


def tile_position(number: Expr, batches: Expr, row_tiles: Expr, column_tiles: Expr) -> tuple[Expr, Expr, Expr]:
    band = _BAND if column_tiles.hi > _BAND and ir.alignment(row_tiles) % _BAND == 0 else 1
    batch, bands, column, row = ir.unravel(number, [batches, row_tiles // band, column_tiles, ir.const(band)])
    return batch, bands * band + row, column


def inside(position: Expr, extent: Expr, lane: Expr) -> Expr:
    """The nearest position below `extent`. If that is a multiple of the lanes, they stay adjacent."""
    start, width = ir.run_along(position, lane), lane.hi + 1
    if start is None or ir.alignment(start) % width or ir.alignment(extent) % width:
        return ir.apply("min", position, extent - 1)
    return ir.apply("min", start // width, extent // width - 1) * width + lane
