"""Attention's forward pass, pipelined. The softmax of a block runs beside the products of its neighbours."""

import math

from hipgraph.compiler import Chain, Dialect, Kernel, ir
from hipgraph.compiler.ir import Expr, Stage, Type
from hipgraph.compiler.passes.chain import factors
from hipgraph_cupy.attention import Blocks, Tiling, matrices, without_scale
from hipgraph_cupy.hardware import Hardware
from hipgraph_cupy.operand_writer import PAIR, ROLLED, UNROLL, masked
from hipgraph_cupy.pipeline import instructions
from hipgraph_cupy.pipeline.crew import CELLS, PANEL, ROWS, STEP, Crew, Ring, padded
from hipgraph_cupy.positions import Values, inside

BLOCK = 2 * ROWS  # queries in a tile, and keys in a step
DEEPEST_HEAD = 128
_ROW, _SLOT = ir.var("row", BLOCK), ir.var("slot", BLOCK // 4)


def render(stage: Stage, chain: Chain, gpu: Hardware, dialect: Dialect) -> Kernel:
    return _Attention(stage, chain, gpu, dialect).kernel()


class _Attention:
    def __init__(self, stage: Stage, chain: Chain, gpu: Hardware, dialect: Dialect) -> None:
        self.stage, self.chain, self.tiling = stage, chain, Tiling(chain, BLOCK)
        (self.dot,), (self.column,), (self.key,) = chain.dots, chain.columns, chain.depth
        self.sweep = next(sweep for sweep in chain.sweeps if factors(sweep)[1])
        self.terms, self.columns = padded(self.dot.attr[1][0].hi + 1, STEP), padded(self.column.hi + 1, PANEL)
        sizes = {"queries": self.terms, "keys": self.terms, "values": self.columns}
        rings = {name: Ring(2, BLOCK * padded(size, PANEL) // CELLS) for name, size in sizes.items()}
        self.crew = Crew(stage, dialect, self.tiling.tiles, gpu.cores, rings)
        self.out, data_type = self.crew.out, self.dot.args[0].args[0].attr.data_type
        unit = 1.0 if self.sweep.attr[0].exp == "exp2" else math.log2(math.e)
        definitions = (
            instructions.product("multiply", BLOCK, data_type, False, False),
            instructions.product("accumulate", self.columns, data_type, None, True),
            instructions.softmax(without_scale(self.sweep.args[0])[1], unit),
            instructions.packing(data_type),
        )
        self.out.helpers.update(dict.fromkeys(definitions))

    def kernel(self) -> Kernel:
        with self.crew.loading(), self.crew.tiles() as tile:
            self._load(tile)
        with self.crew.multiplying(), self.crew.tiles() as tile:
            self._finish(tile, self._sum(tile))
        return self.crew.kernel(BLOCK, BLOCK)

    def _placed(self, tile: Expr) -> tuple[Expr, Blocks]:
        """The sweep in this tile, at `_ROW`."""
        (sweep,) = ir.substitute([self.sweep], self.tiling.values(tile, _ROW))
        return sweep, Blocks.of([sweep], _ROW, BLOCK)

    def _load(self, tile: Expr) -> None:
        (query, key, value), (inner,), tiling = matrices(self.chain), self.dot.attr[1], self.tiling

        def copy(ring: str, matrix: Expr, axis: Expr, terms: int, block: Expr = ir.ZERO) -> None:
            def element(row: Expr, term: Expr) -> Expr:
                values = tiling.values(tile, row) | {self.key: block * BLOCK + row, axis: term}
                exists = tiling.top(tile) + row < tiling.rows if matrix is query else ir.TRUE
                return masked(ir.substitute([matrix], values)[0], exists & (term < axis.extent))

            with self.crew.filling(ring):
                self.crew.copy(element, BLOCK, terms)

        copy("queries", query, inner, self.terms)
        blocks = self._placed(tile)[1]
        with self.out.loop(self.key.extent // BLOCK, ROLLED, (blocks.begin, blocks.end)) as block:
            copy("keys", key, inner, self.terms, block)
            copy("values", value, self.column, self.columns, block)

    def _sum(self, tile: Expr) -> Expr:
        out, blocks = self.out, self._placed(tile)[1]
        sums, scores = out.zeros(ir.var("slot", self.columns // 4)), out.register(Type.F32, True, _SLOT)
        lowest = out.value(ir.lowest(Type.F32))
        out.line(f"float peak[2] = {{{lowest}, {lowest}}}, total[2] = {{}}, decay[2]; unsigned weights[{BLOCK // 4}];")
        out.line(f"auto q = queries.to_read() + side * {ROWS * CELLS};")
        cells = [instructions.operand(0, term, BLOCK, False) for term in range(0, self.terms, STEP)]
        multiply = " ".join(
            f"multiply({scores.attr}, q + {cell}, k + {cell}, {int(cell != cells[0])});" for cell in cells
        )
        multiply = f"begin_products(); {multiply} commit_products();"
        accumulate = f"LANES({BLOCK // STEP}) accumulate({sums.attr}, weights + 4 * l, v + l * {STEP * CELLS}, 1);"
        accumulate = f"pin({sums.attr}); pin(weights); begin_products(); {accumulate} commit_products();"
        accumulated = f"await_products<0>(); pin({sums.attr}); pin(weights); values.read();"
        value = f"auto v = values.to_read() + {instructions.operand(0, 0, BLOCK, True)};"
        pack = f"LANES({BLOCK // 4}) weights[l] = pack({scores.attr}[l][0], {scores.attr}[l][1]);"
        with out.block(f"if ({out.value(blocks.begin < blocks.end)})"):
            out.line(f"auto k = keys.to_read(); take_turn(side); {multiply} pass_turn(side); await_products<0>();")
            self._weigh(tile, blocks.begin, scores)
            out.line(pack)
            with out.loop(self.key.extent // BLOCK + 1, ROLLED, (blocks.begin + 1, blocks.end)) as block:
                out.line(value)
                out.line(f"take_turn(side); {multiply} {accumulate} pass_turn(side); await_products<1>();")
                self._weigh(tile, block, scores)
                out.line(f"{accumulated} {pack}")
                out.line(f"LANES({self.columns // 2}) {sums.attr}[l / 2][l % 2] *= decay[l / 2 % 2];")
            out.line(f"{value} {accumulate} {accumulated}")
        out.line("queries.read();")
        return sums

    def _weigh(self, tile: Expr, block: Expr, scores: Expr) -> None:
        """The blocks that the mask leaves whole run without it."""
        out, (sweep, blocks) = self.out, self._placed(tile)
        (dot,) = (expr for expr in ir.postorder(sweep.args[:1]) if expr.op == "reduce")

        def update(value: Expr) -> None:
            with out.loop(_SLOT.extent, UNROLL) as slot:
                key = block * BLOCK + slot // 2 * 8 + self.crew.t * 2 + PAIR
                values = {_SLOT: slot, _ROW: self._row(tile, slot % 2)[0], self.key: key}
                out.assign(ir.substitute([scores], values), ir.substitute([value], values))

        out.line(f"pin({scores.attr}); keys.read();")
        (score,) = ir.substitute([without_scale(sweep.args[0])[0]], {ir.picks(dot)[0]: scores})
        with out.block(f"if ({out.value((blocks.first <= block) & (block < blocks.last))})"):
            update(ir.substitute([score], blocks.known)[0])
        with out.block("else"):
            update(score)
        out.line(f"soften({scores.attr}, peak, total, decay);")
        update(scores * factors(sweep)[0])  # dropout's factor, or 1
        # This branch also keeps the assembler from awaiting the products that run beside the softmax before it.
        out.line(f"pin({scores.attr}); if ({out.value(block + 1 < blocks.end)}) k = keys.to_read();")

    def _row(self, tile: Expr, half: Expr) -> tuple[Expr, Expr]:
        """One of this thread's two rows of the tile, moved inside the edge, and whether it exists."""
        row, rest = self.crew.side * ROWS + self.crew.row + half * 8, self.tiling.rows - self.tiling.top(tile)
        return ir.apply("min", row, rest - 1), row < rest

    def _finish(self, tile: Expr, sums: Expr) -> None:
        out, slot = self.out, sums.args[1]
        out.line("LANES(4) total[l % 2] += __shfl_xor_sync(0xffffffff, total[l % 2], 1 << l / 2);")
        for half in (0, 1):
            row, exists = self._row(tile, ir.const(half))
            state = [
                *(ir.node("register", Type.F32, (ir.FALSE, ir.FALSE), f"{n}[{half}]") for n in ("peak", "total")),
                sums,
            ]
            results = {
                p: value for sweep in self.chain.sweeps for p, value in zip(ir.picks(sweep), state, strict=False)
            }
            stage = self.stage.substituted(results).substituted(self.tiling.values(tile, row))
            for number in range(-(-(self.column.hi + 1) // 8)):
                column = number * 8 + self.crew.t * 2 + PAIR
                values: Values = {
                    slot: ir.const(2 * number + half),
                    self.column: inside(column, self.column.extent, PAIR),
                }
                masks = [
                    column < self.column.extent if self.column in store.vars else self.crew.t + number < 1
                    for store in stage.stores
                ]
                placed = zip(stage.substituted(values).stores, masks, strict=True)
                out.store_together([store._replace(mask=store.mask & exists & mask) for store, mask in placed])
