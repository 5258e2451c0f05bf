"""How a convolution is cut into tensor-core products, and how its operands lie for them.

A warp multiplies 16 filters by 8 pixels of a row, 16 terms at a time. Its thread 4g + t holds the weights of filters
2g and 2g + 1, and their sums at pixels 2t and 2t + 1. A cell is the 8 terms, or 16 bytes, that one pixel gives.
"""

from dataclasses import dataclass

from hipgraph.compiler import WeightLayout, ir
from hipgraph.compiler.ir import Expr, Window
from hipgraph.plugin import DataType
from hipgraph_cupy.operand_writer import CELL

FILTERS, PIXELS, TERMS = 16, 8, 16
WIDEST_SLAB = 64  # channels in a patch; more are taken in turn
MOST_TAPS = 11  # along an axis; the weights of a column of taps are in registers together
MOST_SOURCE_STEPS = 16  # and so are all those of a source


@dataclass(frozen=True)
class Shape:
    """Small groups share a warp's product, in which their weights make a block diagonal."""

    window: Window

    @property
    def is_possible(self) -> bool:
        window = self.window
        return (
            window.data_type in (DataType.HALF, DataType.BFLOAT16)
            and all(stride <= min(2, tap.hi + 1) for stride, tap in zip(window.stride, window.taps, strict=True))
            and ir.points(window.taps) > 1
            and all(tap.hi < MOST_TAPS for tap in window.taps)
            and (window.source is None or (self.is_diagonal and self.source_steps <= MOST_SOURCE_STEPS))
            and not (self.is_diagonal and (window.filter.hi != window.channel.hi or FILTERS % self.channels))
        )

    @property
    def is_diagonal(self) -> bool:
        return self.window.group.hi > 0

    @property
    def extents(self) -> list[Expr]:
        """The images, the height and the width of the result."""
        return [ir.ONE if axis.is_const else axis.extent for axis in (self.window.image, *self.window.pixel)]

    @property
    def channels(self) -> int:
        return self.window.channel.hi + 1

    @property
    def filters(self) -> int:
        return ir.points([self.window.group, self.window.filter])

    @property
    def blocks(self) -> int:
        return -(-self.filters // FILTERS)

    @property
    def tap_rows(self) -> int:
        return self.window.taps[0].hi + 1

    @property
    def slabs(self) -> int:
        return -(-self.channels // WIDEST_SLAB)

    @property
    def span(self) -> int:
        """The terms that one tap has in one slab. With 4, a cell holds two pixels."""
        if self.is_diagonal or self.channels > CELL:
            return -(-self.channels // (self.slabs * TERMS)) * TERMS
        return 4 if self.channels <= 4 else CELL

    @property
    def steps(self) -> int:
        """The products along one row of taps, in one slab."""
        return -(-(self.window.taps[1].hi + 1) * self.span // TERMS)

    @property
    def source_steps(self) -> int:
        """The products that make a pixel of the image, if the kernel computes that too."""
        return -(-(self.window.source.hi + 1) // TERMS) if self.window.source else 0

    @property
    def stored_terms(self) -> int:
        """Of a product, for each filter. Those off the diagonal are left out."""
        return max(2, self.channels) if self.is_diagonal else TERMS

    @property
    def has_false_terms(self) -> bool:
        """Whether zero weights meet pixels that are not theirs, which turns an infinity there into NaN."""
        return self.stored_terms < TERMS or self.steps * TERMS > (self.window.taps[1].hi + 1) * self.span

    def split(self, place: Expr) -> tuple[Expr, Expr]:
        """A place among all the filters or channels, as a group and a place in it."""
        return (place // self.channels, place % self.channels) if self.is_diagonal else (ir.ZERO, place)

    def weight_layout(self) -> WeightLayout:
        """Each thread's share of a product is adjacent, in the order of its registers."""
        halves = -(-self.stored_terms // CELL)
        extents = (
            self.blocks,
            self.slabs,
            self.steps,
            self.tap_rows,
            8,
            self.stored_terms // halves // 2,
            halves,
            2,
            2,
        )
        variables = [ir.var(f"a{number}", extent) for number, extent in enumerate(extents)]
        block, slab, step, tap_row, g, t, half, odd_filter, odd_term = variables
        place, term = block * FILTERS + g * 2 + odd_filter, step * TERMS + half * CELL + t * 2 + odd_term
        tap, channel = term // self.span, slab * self.span + term % self.span
        if self.is_diagonal and self.channels == 1:  # two groups share a pair of terms
            channel, is_own = ir.ZERO, odd_term.equals(odd_filter)
        else:
            is_own = channel < self.channels
        is_real = is_own & (place < self.filters) & (tap < self.window.taps[1].hi + 1)
        return WeightLayout(variables, *self.split(place), channel, (tap_row, tap), is_real)
