"""The Triton template for attention's chains of two products: the forward pass, dq, and dk with dv."""

from collections.abc import Sequence
from functools import partial

from hipgraph.compiler import Chain, Kernel, ir
from hipgraph.compiler.ir import Expr, Stage, Type
from hipgraph.compiler.kernel import parameters
from hipgraph.compiler.passes.chain import factors
from hipgraph_cupy.attention import Blocks, Tiling, matrices, without_scale
from hipgraph_cupy.hardware import Hardware
from hipgraph_cupy.positions import count, place
from hipgraph_cupy.tiles import Tile, operand_bytes
from hipgraph_cupy.triton_printer import Printer, storage_type
from hipgraph_cupy.triton_template import finish, operand_block, within_edges, write_stores


def render(stage: Stage, chain: Chain, tile: Tile, gpu: Hardware) -> Kernel:
    return _Template(stage, chain, tile).kernel(gpu)


class _Template:
    def __init__(self, stage: Stage, chain: Chain, tile: Tile) -> None:
        self.stage, self.chain, self.tile = stage, chain, tile
        self.out = out = Printer(parameters(stage))
        self.row = out.down("row", tile.rows)
        self.across, self.down = out.across("across", tile.depth), out.down("down", tile.depth)
        tiling = Tiling(chain, tile.rows)
        self.groups, group = tiling.tiles, ir.var("group", tiling.tiles)
        self._heads: dict[Expr, str] = {}
        self.edges = {self.row: tiling.top(group) + self.row < tiling.rows}
        self.outer = tiling.values(group, self.row) | {chain.columns[0]: self._head_block(chain.columns[0])}
        self.itemsize = operand_bytes(matrices(chain))
        self.dot = "tl.dot" if self.itemsize == 2 else "float32_dot"
        self.sums = {sweep: f"sums{n}" for n, sweep in enumerate(chain.sweeps) if factors(sweep)[1]}
        reducer = chain.sweeps[0].attr[0]
        self.softmax = reducer if isinstance(reducer, ir.Softmax) else None

    def _head_block(self, variable: Expr) -> Expr:
        """The block var along a head's depth. Equal depths get one var, so a matrix used twice is loaded once."""
        size = max(16, 1 << variable.hi.bit_length())
        block = self.out.across(self._heads.setdefault(variable.extent, f"head{len(self._heads)}"), size)
        self.edges[block] = block < variable.extent
        return block

    def kernel(self, gpu: Hardware) -> Kernel:
        out, tile, column = self.out, self.tile, self.outer[self.chain.columns[0]]
        for name in self.sums.values():
            out.line(f"{name} = tl.zeros([{tile.rows}, {column.hi + 1}], tl.float32)")
        if self.softmax:
            out.line(f'peak = tl.full([{tile.rows}], float("-inf"), tl.float32)')
            out.line(f"total = tl.zeros([{tile.rows}], tl.float32)")
        self._loops()
        statistics = [ir.node("register", Type.F32, (self.row,), f"{name}[:, None]") for name in ("peak", "total")]
        results: dict[Expr, Expr] = {}
        for sweep in self.chain.sweeps:
            sums = [ir.node("register", Type.F32, (self.row, column), self.sums[sweep])] if sweep in self.sums else []
            results |= dict(zip(ir.picks(sweep), (statistics if self.softmax else []) + sums, strict=True))
        write_stores(out, self.stage.substituted(results).substituted(self.outer), self.edges)
        return finish(out, self.stage, self.groups, tile, gpu)

    def _loops(self) -> None:
        """The blocks that the mask leaves whole run without it. Those at its two edges share a second loop."""
        size, (*others, depth) = self.tile.depth, self.chain.depth
        sweeps = ir.substitute(self.chain.sweeps, self.outer)
        begin, first, last, end, known = Blocks.of(sweeps, self.row, size)
        most = partial(ir.apply, "max")
        whole, before = most(last - first, 0), first - begin
        ragged = most(before + end - last, 0)
        for name, length, skips in (("inner", whole, True), ("edge", ragged, False)):
            if length is ir.ZERO:
                continue
            extent = count(others) * (depth.extent // size)
            with self.out.loop(name, extent, ir.ZERO, count(others) * length) as step:
                other, trip = ir.unravel(step, [count(others), most(length, 1)]) if others else (ir.ZERO, step)
                block = first + trip if skips else ir.select(trip < before, begin + trip, last + trip - before)
                self._step(ir.substitute(sweeps, known) if skips else sweeps, place(others, other), block * size)

    def _step(self, sweeps: Sequence[Expr], others: dict[Expr, Expr], start: Expr) -> None:
        out, depth = self.out, self.chain.depth[-1]

        def block(matrix: Expr, inner: dict[Expr, Expr], shape: Sequence[Expr]) -> str:
            (value,) = ir.substitute([matrix], others | inner | {depth: start + self.down})
            return operand_block(out, value, self.edges, shape, self.itemsize)

        products: dict[Expr, Expr] = {}
        for dot in (e for e in ir.postorder(sweeps) if e.op == "reduce" and e not in sweeps):
            (inner,), (left, right) = dot.attr[1], dot.args[0].args
            head, name = self._head_block(inner), f"dots{len(out.lines)}_{len(products)}"
            operands = block(left, {inner: head}, (self.row, head)), block(right, {inner: head}, (self.down, head))
            zeros = f"tl.zeros([{self.tile.rows}, {self.tile.depth}], tl.float32)"
            out.line(f"{name} = {self.dot}({operands[0]}, tl.trans({operands[1]}), {zeros})")
            products[ir.picks(dot)[0]] = ir.node("register", Type.F32, (self.row, self.across, *out.moving), name)

        def weight(expr: Expr) -> str:
            (value,) = ir.substitute(ir.substitute([expr], products), others | {depth: start + self.across})
            return out.value(within_edges(value, self.edges))

        if self.softmax:
            exp = "tl.exp2" if self.softmax.exp == "exp2" else "libdevice.exp"
            scores, scale = without_scale(sweeps[0].args[0])
            out.line(f"base, grown = softmax_base({weight(scores)}, {scale}, peak)")
            out.line(f"weights, decay = {exp}({weight(scores)} * {scale} - base[:, None]), {exp}(peak - base)")
            out.line("peak, total = grown, total * decay + tl.sum(weights, 1)")
        for original, sweep in zip(self.chain.sweeps, sweeps, strict=True):
            factor, operand = factors(sweep)
            if operand is None:
                continue
            name, column = self.sums[original], self.outer[self.chain.columns[0]]
            text = weight(factor)
            if self.softmax:
                text = "weights" if factor is ir.const(1, Type.F32) else f"(weights * {text})"
            text += f".to({storage_type(matrices(self.chain)[0].attr.data_type)})" if self.itemsize == 2 else ""
            earlier = f"{name} * decay[:, None]" if self.softmax else name
            out.line(f"{name} = {self.dot}({text}, {block(operand, {}, (self.down, column))}, {earlier})")
