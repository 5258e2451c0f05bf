"""A group's tile of results, and how the pixels under it lie in shared memory."""

from dataclasses import dataclass

from hipgraph.compiler import ir
from hipgraph.compiler.ir import Expr
from hipgraph_cupy.operand_writer import CELL
from hipgraph_cupy.window.shape import PIXELS, TERMS, Shape

LINE = 8  # the cells that span the banks of shared memory


@dataclass(frozen=True)
class Patch:
    """Each run of channels has a plane, and with a stride the odd columns have their own.

    If the image is computed, the planes of what it is computed from come last.
    """

    shape: Shape
    tile_rows: int  # of 8 pixels
    warps: int  # with 16 filters each
    uses_warpgroups: bool  # four warps make one product, with Hopper's own instruction

    def __str__(self) -> str:
        return f"window of {self.tile_rows}x{PIXELS} pixels, {self.warps} warps" + ", wgmma" * self.uses_warpgroups

    @property
    def tile_counts(self) -> list[Expr]:
        """Along the images, the height, the width and the filters."""
        extents = (*self.shape.extents, ir.const(self.shape.blocks))
        return list(map(ir.ceildiv, extents, (1, self.tile_rows, PIXELS, self.warps)))

    @property
    def rows(self) -> int:
        return (self.tile_rows - 1) * self.shape.window.stride[0] + self.shape.tap_rows

    @property
    def columns(self) -> int:
        last_tap = (self.shape.steps * TERMS - CELL) // self.shape.span
        return PIXELS + last_tap // self.shape.window.stride[1]

    @property
    def phases(self) -> int:
        return 1 if self.shape.span < CELL else self.shape.window.stride[1]

    @property
    def chunks(self) -> int:
        """The cells of one pixel."""
        return 2 * self.warps if self.shape.is_diagonal else -(-self.shape.span // CELL)

    @property
    def run(self) -> int:
        """The cells of a pixel that stay together. An asynchronous copy that parts them is three times slower."""
        return 1 << (self.chunks - 1).bit_length() if self.uses_warpgroups else 1

    @property
    def pitch(self) -> int:
        return self.columns * self.run

    @property
    def plane(self) -> int:
        """In cells. Runs fill whole swizzles. Single cells are padded, so that the planes start in different banks."""
        size = self.rows * self.pitch
        if self.run > 1:
            return size + -size % (LINE * self.run)
        return size + ((1 if self.shape.source_steps else max(1, LINE // (self.phases * self.chunks))) - size) % LINE

    @property
    def nbytes(self) -> int:
        planes = self.phases * (-(-self.chunks // self.run) + 2 * self.shape.source_steps)
        return planes * self.plane * 2 * CELL

    def cell(self, phase: Expr, chunk: Expr, row: Expr, column: Expr) -> Expr:
        """Before swizzling."""
        plane = chunk // self.run * self.phases + phase
        return plane * self.plane + row * self.pitch + column * self.run + chunk % self.run

    def swizzled(self, cell: str) -> str:
        """As `wgmma` expects runs, so that a column of cells spans the banks."""
        return f"{cell} ^ ({cell} >> 3 & {self.run - 1})" if self.run > 1 else cell

    def cell_of(self, term: Expr) -> Expr:
        """Where the tile's first pixel has this term of its first row of taps."""
        span, stride = self.shape.span, self.shape.window.stride[1]
        return self.cell(term // span % self.phases, term % span // CELL, ir.ZERO, term // span // stride)
