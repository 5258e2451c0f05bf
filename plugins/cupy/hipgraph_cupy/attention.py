"""What the kernels for attention share: the form of chain that they take, its tiles, and their blocks."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from hipgraph.compiler import Chain, ir
from hipgraph.compiler.ir import Expr
from hipgraph.compiler.passes.chain import factors
from hipgraph_cupy.positions import Values, count, place
from hipgraph_cupy.tiles import AttentionProblem, operand_bytes


def matrices(chain: Chain) -> list[Expr]:
    """The operands of all its products."""
    inner = [side for dot in chain.dots for side in dot.args[0].args]
    return inner + [operand for sweep in chain.sweeps if (operand := factors(sweep)[1])]


def fits(chain: Chain) -> bool:
    """Whether the chain has the form of attention. It may not, if fusion or a size of 1 has changed it."""
    depth = chain.depth[-1]
    return (
        bool(chain.dots)
        and len(chain.columns) == 1
        and ir.alignment(depth.extent) % 128 == 0
        and all(dot.args[0].op == "mul" and len(dot.attr[1]) == 1 for dot in chain.dots)
        and all(
            depth not in dot.args[0].args[0].vars and dot.args[0].args[1].vars.isdisjoint(chain.rows)
            for dot in chain.dots
        )
    )


def problem(chain: Chain) -> AttentionProblem:
    batch, rows = _split_rows(chain)
    head = max(variable.hi + 1 for variable in (*chain.columns, *(dot.attr[1][0] for dot in chain.dots)))
    sums = sum(factors(sweep)[1] is not None for sweep in chain.sweeps)
    return AttentionProblem(
        ir.points(rows), ir.points(batch), head, len(chain.dots), sums, operand_bytes(matrices(chain))
    )


def _split_rows(chain: Chain) -> tuple[Sequence[Expr], Sequence[Expr]]:
    """The batch and the rows of a tile. Heads that share keys fill a tile together only if one has few queries."""
    if chain.rows and (longest := max(chain.rows, key=lambda axis: axis.hi)).hi >= 63:
        return [*chain.batch, *(axis for axis in chain.rows if axis is not longest)], [longest]
    return chain.batch, chain.rows


class Tiling:
    def __init__(self, chain: Chain, height: int) -> None:
        self._batch, self._rows = _split_rows(chain)
        self._height, self.rows = height, count(self._rows)
        self._counts = count(self._batch), ir.ceildiv(self.rows, height)
        self.tiles = ir.volume(self._counts)
        # Under a causal mask the last queries have most keys, and the longest tiles should start first.
        self._is_reversed = not ir.live_range(chain.sweeps[0], []).end.vars.isdisjoint(self._rows)

    def top(self, tile: Expr) -> Expr:
        number = ir.unravel(tile, self._counts)[1]
        return (self._counts[1] - 1 - number if self._is_reversed else number) * self._height

    def values(self, tile: Expr, row: Expr) -> Values:
        """Of the batch and the rows, at a row of the tile."""
        return place(self._batch, ir.unravel(tile, self._counts)[0]) | place(self._rows, self.top(tile) + row)


class Blocks(NamedTuple):
    """Those of the depth that matter to a tile. From `first` to `last`, all of `known` holds."""

    begin: Expr
    first: Expr
    last: Expr
    end: Expr
    known: Values

    @classmethod
    def of(cls, sweeps: Sequence[Expr], row: Expr, size: int) -> "Blocks":
        live, *others = (ir.live_range(sweep, [row]) for sweep in sweeps)
        if any(other[:4] != live[:4] for other in others):
            live = ir.LiveRange(ir.ZERO, sweeps[0].attr[1][-1].extent, ir.ZERO, ir.ZERO, [])
        least, most = partial(ir.apply, "min"), partial(ir.apply, "max")
        end = ir.ceildiv(live.end, size)
        begin = least(live.begin // size, end)
        first = least(most(ir.ceildiv(live.full_begin, size), begin), end)
        last = most(least(live.full_end // size, end), first)
        return cls(begin, first, last, end, dict.fromkeys(live.conditions, ir.TRUE))


def without_scale(scores: Expr) -> tuple[Expr, float]:
    """The scores and a positive factor of them, which then scales one peak, and fuses into the rest."""
    if scores.op == "select" and scores.args[2] is ir.lowest(scores.type):
        unmasked, scale = without_scale(scores.args[1])
        return ir.select(scores.args[0], unmasked, scores.args[2]), scale
    if scores.op == "mul" and scores.args[1].is_const and 0 < scores.args[1].attr < math.inf:
        return scores.args[0], scores.args[1].attr
    return scores, 1.0
