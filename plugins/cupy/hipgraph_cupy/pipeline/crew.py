"""The frame of a pipelined kernel: its three warpgroups, the rings between them, and the walk through the tiles."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple

from hipgraph.compiler import Dialect, Kernel, ir
from hipgraph.compiler.codegen.writer import INDEX
from hipgraph.compiler.ir import Expr, Stage
from hipgraph_cupy.operand_writer import CELL, PAIR, ROLLED, TERM, UNROLL, OperandWriter
from hipgraph_cupy.pipeline import instructions

WARPGROUP, ROWS = 128, 64  # its threads, and the rows of its product
PANEL, CELLS = 64, 8  # the terms of a row that lie together, and their cells
STEP = 16  # the terms of one product
_LOADER_REGISTERS, _MULTIPLIER_REGISTERS = 56, 224  # together, three times the 168 that each thread starts with

Element = Callable[[Expr, Expr], Expr]  # an operand's, by row and term. It is 0 beyond the edges


class UnsuitedError(Exception):
    """An operand or a result does not lie in whole, aligned cells."""


class Ring(NamedTuple):
    slots: int
    cells: int  # in each
    readers: int = 2  # warpgroups that read each


class Crew:
    def __init__(self, stage: Stage, dialect: Dialect, tiles: Expr, cores: int, rings: Mapping[str, Ring]) -> None:
        self.out = out = OperandWriter(stage, dialect, resident=1)
        self._tiles, self._cores, self._groups = tiles, cores, ir.apply("min", tiles, cores)
        self._group = ir.var("group", self._groups)
        self.thread, self.side = ir.var("thread", WARPGROUP), ir.var("side", 2)
        self.row, self.t = self.thread // 32 * 16 + self.thread // 4 % 8, self.thread % 4  # see `instructions.product`
        out.helpers.update(dict.fromkeys(instructions.COMMON))
        out.bind_group(self._group, self._groups, is_backward=False)
        out.bind(self.thread, f"(({INDEX})threadIdx.x % {WARPGROUP})")
        out.bind(self.side, "side")
        out.line(f"int side = __shfl_sync(0xffffffff, threadIdx.x / {WARPGROUP}, 0);")  # now known to be uniform
        start, self._cells = 0, sum(ring.slots * ring.cells for ring in rings.values())
        for name, ring in rings.items():
            out.line(
                f"Ring<{ring.slots}, {ring.cells}> {name}{{cells + {start}, shared_address(cells + {self._cells})}};"
            )
            out.line(f"if (threadIdx.x == 0) {name}.start({4 * ring.readers});")
            start, self._cells = start + ring.slots * ring.cells, self._cells + ring.slots
        out.line(dialect.barrier)

    def kernel(self, rows: int, columns: int) -> Kernel:
        return self.out.finished(self._groups, 3 * WARPGROUP, f"pipeline of {rows}x{columns}", self._cells * 16)

    @contextmanager
    def loading(self) -> Iterator[None]:
        with self.out.block("if (side == 2)"), self.out.along(TERM):
            self.out.line(f'asm volatile("setmaxnreg.dec.sync.aligned.u32 {_LOADER_REGISTERS};");')
            yield
            self.out.line("finish_copies();")

    @contextmanager
    def multiplying(self, lane: Expr = PAIR) -> Iterator[None]:
        """Side 0 has the first turn."""
        with self.out.block("else"), self.out.along(lane):
            self.out.line(f'asm volatile("setmaxnreg.inc.sync.aligned.u32 {_MULTIPLIER_REGISTERS};");')
            self.out.line("if (side == 1) pass_turn(side);")
            yield

    @contextmanager
    def tiles(self, alternates: bool = False) -> Iterator[Expr]:
        """Each tile of this group, or every other for each side. Dealing them back and forth evens their cost."""
        out, cores, tile = self.out, self._cores, ir.var("tile", self._tiles)
        with out.loop(ir.ceildiv(self._tiles, cores * (1 + alternates)), ROLLED) as trip:
            lap = trip * 2 + self.side if alternates else trip
            number = lap * cores + ir.select(lap % 2 < 1, self._group, cores - 1 - self._group)
            out.line(f"if (!{out.value(number < self._tiles)}) break;")
            out.bind(tile, out.value(self._tiles - 1 - number if out.stage.is_backward else number))
            yield tile

    @contextmanager
    def filling(self, ring: str) -> Iterator[None]:
        with self.out.block(""):
            self.out.line(f"uint4* slot = {ring}.to_fill();")
            yield
            self.out.line(f"{ring}.filled();")

    def copy(self, element: Element, rows: int, terms: int, start: int = 0) -> None:
        """Starts to copy an operand into the open slot, from its cell `start`. Eight threads take a row of a panel."""
        out, at_once = self.out, WARPGROUP // CELLS
        cell, row = self.thread % CELLS, self.thread // CELLS
        own = f"{out.value(row * CELLS)} + ({out.value(cell)} ^ {out.value(row % CELLS)})"
        with out.loop(ir.const(rows // at_once), UNROLL) as band:
            for panel in range(-(-terms // PANEL)):
                term = panel * PANEL + cell * CELL
                value = element(band * at_once + row, term + TERM)
                source = out.copy_source(value, value.attr.data_type) if value.op == "load" else None
                if source is None:
                    raise UnsuitedError
                place = out.value(start + (panel * rows + band * at_once) * CELLS)
                out.line(f"if ({out.value(term < terms)}) start_copy(slot + {place} + {own}, {source});")


def padded(size: int, unit: int) -> int:
    return -(-size // unit) * unit
