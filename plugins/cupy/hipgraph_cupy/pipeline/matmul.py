"""The pipelined matrix product. The two sides take whole tiles in turn, so one's epilogue passes in the other's sum."""

from collections.abc import Sequence
from typing import NamedTuple

from hipgraph.compiler import Contraction, Dialect, Kernel, ir
from hipgraph.compiler.ir import Expr, Stage, Type
from hipgraph_cupy.hardware import Hardware
from hipgraph_cupy.operand_writer import CELL, ROLLED, TERM, masked
from hipgraph_cupy.pipeline import instructions
from hipgraph_cupy.pipeline.crew import CELLS, PANEL, ROWS, STEP, Crew, Ring, UnsuitedError, padded
from hipgraph_cupy.positions import Values, count, inside, place, tile_position

QUAD_COLUMNS = 4 * CELL  # that four neighbouring threads hold
MOST_SLOTS = 8
REGISTERS = 192  # for a thread's sums, and what its epilogue loads before them


class Tile(NamedTuple):
    rows: int
    columns: int


def whole_loads(stage: Stage, product: Contraction) -> list[Expr]:
    """The epilogue's operands that differ for each result, such as a residual."""
    sides = product.rows, product.columns
    return [load for load in stage.early_loads if not any(map(load.vars.isdisjoint, sides))]


def render(stage: Stage, products: Sequence[Contraction], tile: Tile, gpu: Hardware, dialect: Dialect) -> Kernel:
    """The products have one shape, and are summed one after the other."""
    return _Product(stage, products, tile, gpu, dialect).kernel()


class _Product:
    def __init__(self, stage: Stage, products: Sequence[Contraction], tile: Tile, gpu: Hardware, dialect: Dialect):
        self.stage, self.products, self.tile, self.shape = stage, products, tile, products[0]
        self.height, self.width, self.bands = count(self.shape.rows), count(self.shape.columns), tile.rows // ROWS
        self.counts = count(self.shape.batch), ir.ceildiv(self.height, tile.rows), ir.ceildiv(self.width, tile.columns)
        is_turned = any(_is_turned(product, product.right) for product in products)
        cells = (tile.rows + padded(tile.columns, PANEL if is_turned else 1)) * CELLS
        ring = Ring(min(MOST_SLOTS, gpu.shared_bytes // 16 // (cells + 1)), cells, readers=1)
        self.crew = Crew(stage, dialect, ir.volume(self.counts), gpu.cores, {"ring": ring})
        self.out = self.crew.out

    def kernel(self) -> Kernel:
        crew, out = self.crew, self.out
        with crew.loading(), crew.tiles() as number:
            for product in self.products:
                self._load(product, number)
        with crew.multiplying(TERM):
            steps = out.value(sum((ir.volume(_chunks(product)) for product in self.products), ir.ZERO))
            out.line(f"ring.skip(side * {steps});")
            with crew.tiles(alternates=True) as number:
                self._start_loads(number)
                out.line("take_turn(side);")
                for label, product in enumerate(self.products):
                    self._sum(product, f"sums{label}")
                out.line(f"ring.skip({steps});")
                self._finish(number)
        return crew.kernel(*self.tile)

    def _corner(self, number: Expr) -> tuple[Values, Expr, Expr]:
        batch, row, column = tile_position(number, *self.counts)
        return place(self.shape.batch, batch), row * self.tile.rows, column * self.tile.columns

    def _load(self, product: Contraction, number: Expr) -> None:
        (batch, top, left), (*taps, run), terms = self._corner(number), product.depth, _terms(product)

        def copy(operand: Expr, axes: Sequence[Expr], first: Expr, size: int, start: int) -> None:
            def element(line: Expr, term: Expr) -> Expr:
                line, term = first + line, chunk * PANEL + term
                values = batch | place(axes, line) | dict(zip(taps, tap, strict=True)) | {run: term}
                return masked(ir.substitute([operand], values)[0], (line < count(axes)) & (term < run.extent))

            if _is_turned(product, operand):
                self.crew.copy(lambda term, line: element(line, term), terms, size, start)
            else:
                self.crew.copy(lambda line, term: element(_column(line) if start else line, term), size, terms, start)

        with self.out.loop(ir.volume(_chunks(product)), ROLLED) as step, self.crew.filling("ring"):
            *tap, chunk = ir.unravel(step, _chunks(product))
            copy(product.left, product.rows, top, self.tile.rows, 0)
            copy(product.right, product.columns, left, self.tile.columns, self.tile.rows * CELLS)

    def _sum(self, product: Contraction, sums: str) -> None:
        out, tile, terms, name = self.out, self.tile, _terms(product), f"multiply_{sums}"
        turned = [_is_turned(product, operand) for operand in (product.left, product.right)]
        out.helpers[instructions.product(name, tile.columns, product.left.attr.data_type, *turned)] = None
        out.line(f"float {sums}[{self.bands}][{tile.columns // 4}][2];")
        with out.loop(ir.volume(_chunks(product)), ROLLED) as step:
            follows = out.value(step > 0)
            out.line("auto slot = ring.to_read(); begin_products();")
            for term in range(0, terms, STEP):
                for band in range(self.bands):
                    a = instructions.operand(band * ROWS, term, terms if turned[0] else tile.rows, turned[0])
                    b = instructions.operand(0, term, terms if turned[1] else tile.columns, turned[1])
                    adds = "true" if term else follows
                    out.line(f"{name}({sums}[{band}], slot + {a}, slot + {b + tile.rows * CELLS}, {adds});")
            out.line(f"commit_products(); await_products<1>(); if ({follows}) ring.read();")
        if product is self.products[-1]:
            out.line("pass_turn(side);")
        out.line(f"await_products<0>(); pin({sums}); ring.read();")
        if turned[1]:  # its columns could not be shuffled as they were copied
            out.helpers[instructions.GATHER_COLUMNS] = None
            out.line(" ".join(f"gather_columns({sums}[{band}]);" for band in range(self.bands)))

    def _spot(self, number: Expr, quad: int, half: int) -> tuple[Values, Expr]:
        """The vars of one of this thread's cells, and whether it exists. One that does not is moved inside."""
        (batch, top, left), crew = self._corner(number), self.crew
        row, column = (
            top + half // 2 * ROWS + crew.row + half % 2 * 8,
            left + quad * QUAD_COLUMNS + crew.t * CELL + TERM,
        )
        rows, columns = inside(row, self.height, TERM), inside(column, self.width, TERM)
        values = batch | place(self.shape.rows, rows) | place(self.shape.columns, columns)
        return values, (row < self.height) & (column < self.width)

    def _cells(self, run: int) -> list[tuple[int, int]]:
        """This thread's, by quad and half of a band. So many quads of a row follow each other."""
        cells = [(quad, half) for half in range(2 * self.bands) for quad in range(self.tile.columns // QUAD_COLUMNS)]
        return sorted(cells, key=lambda cell: cell[0] // run)

    def _start_loads(self, number: Expr) -> None:
        """So that their wait passes during the sum."""
        held = self.bands * self.tile.columns // 2
        spare = REGISTERS - held * len(self.products)
        for load in whole_loads(self.stage, self.shape):
            if (spare := spare - held * load.attr.data_type.itemsize // 4) >= 0:
                for cell in self._cells(self.tile.columns):
                    self.out.start_load(ir.substitute([load], self._spot(number, *cell)[0])[0])

    def _finish(self, number: Expr) -> None:
        out = self.out
        for quad, half in self._cells(2):  # two quads fill a line of the cache
            totals = {ir.picks(product.reduction)[0]: out.register(Type.F32, True) for product in self.products}
            for label, total in enumerate(totals.values()):
                out.set(total, f"sums{label}[{half // 2}][{8 * quad + half % 2} + l / 2 * 2][l % 2]")
            for store in self.stage.stores:
                if store.value in totals:  # or the assembler rounds it too early, and so runs products one by one
                    totals[store.value] += 0
            values, exists = self._spot(number, quad, half)
            placed = self.stage.substituted(totals).substituted(values)
            stores = [store._replace(mask=store.mask & exists) for store in placed.stores]
            if not all(map(out.is_run, stores)):
                raise UnsuitedError
            out.store_together(stores)


def _chunks(product: Contraction) -> list[Expr]:
    *taps, run = product.depth
    return [*(tap.extent for tap in taps), ir.ceildiv(run.extent, PANEL)]


def _terms(product: Contraction) -> int:
    """That a slot holds."""
    return min(PANEL, padded(product.depth[-1].hi + 1, STEP))


def _is_turned(product: Contraction, operand: Expr) -> bool:
    """Whether its terms lie apart in memory, so that each makes a row of a panel."""
    return ir.step_along(operand.args[1], product.depth[-1]) != 1


def _column(place: Expr) -> Expr:
    """The column to put at `place` of the product, so that each thread's sums make whole cells of the result."""
    return place // QUAD_COLUMNS * QUAD_COLUMNS + place // 2 % 4 * CELL + place // CELL % 4 * 2 + place % 2
