"""Where a thread of the window kernel stands, in terms of the stage's own vars."""

from hipgraph.compiler import ir
from hipgraph.compiler.ir import Expr
from hipgraph_cupy.operand_writer import PAIR
from hipgraph_cupy.positions import Values, inside
from hipgraph_cupy.window.patch import Patch
from hipgraph_cupy.window.shape import FILTERS, PIXELS


class Frame:
    def __init__(self, patch: Patch) -> None:
        self.patch, self.shape, self.window = patch, patch.shape, patch.shape.window
        self.size, counts = self.shape.extents[1:], patch.tile_counts
        self.groups, self.threads = ir.volume(counts), 32 * patch.warps
        self.group, self.thread = ir.var("group", self.groups), ir.var("thread", self.threads)
        self.image, row, column, bank = ir.unravel(self.group, counts)
        self.corner, self.first_block = (row * patch.tile_rows, column * PIXELS), bank * patch.warps
        self.warp, self.g, self.t = self.thread // 32, self.thread // 4 % 8, self.thread % 4
        self.block = self.first_block + self.warp
        self.first_filter = self.block * FILTERS + self.g * 2  # of this thread's two
        self.own_cells = patch.cell(ir.ZERO, self.warp * 2 * self.shape.is_diagonal, ir.ZERO, ir.ZERO)

    def reaching(self, row: Expr, column: Expr) -> tuple[Values, Expr]:
        """A pixel and a tap that reach so far into the patch, and whether any do."""
        window = self.window
        values, is_reached = {window.image: self.image}, ir.TRUE
        for axis, offset in enumerate((row, column)):
            pixel, tap, stride, last = window.pixel[axis], window.taps[axis], window.stride[axis], self.size[axis] - 1
            reached = self.corner[axis] * stride + offset
            nearest = reached if tap.is_const else ir.apply("min", reached // stride, last)
            values |= {pixel: nearest, tap: reached - nearest * stride}
            is_reached &= reached <= last * stride + tap.hi
        return _of_vars(values), is_reached

    def channel(self, place: Expr) -> Values:
        return _of_vars(dict(zip((self.window.group, self.window.channel), self.shape.split(place), strict=True)))

    def result(self, row: Expr, column: Expr, place: Expr) -> tuple[Values, Expr]:
        """The results at a pixel of the tile and a place among the filters, and whether they exist.

        Those that do not are moved inside the edges, so that what the epilogue loads for them needs no mask.
        """
        window, wanted = self.window, (self.corner[0] + row, self.corner[1] + column, place)
        pairs = list(zip(wanted, (*self.size, ir.const(self.shape.filters)), strict=True))
        y, x, place = (inside(position, extent, PAIR) for position, extent in pairs)
        values = (self.image, y, x, *self.shape.split(place))
        variables = (window.image, *window.pixel, window.group, window.filter)
        return _of_vars(dict(zip(variables, values, strict=True))), ir.every(p < extent for p, extent in pairs)


def _of_vars(values: Values) -> Values:
    """An axis of one point has no var."""
    return {variable: value for variable, value in values.items() if not variable.is_const}
