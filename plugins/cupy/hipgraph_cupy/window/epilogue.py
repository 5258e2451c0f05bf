"""Runs the window kernel's epilogue on the sums where they lie."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import NamedTuple

from hipgraph.compiler import ir
from hipgraph.compiler.ir import Expr, Stage, Store
from hipgraph_cupy.operand_writer import CELL, PAIR, ROLLED, UNROLL, OperandWriter
from hipgraph_cupy.positions import Values
from hipgraph_cupy.window.frame import Frame

SPOTS_AT_ONCE = 16  # whose loads are in flight together


class _Spot(NamedTuple):
    """Two of a thread's results: in a row of the tile, whether each is its odd pixel and its odd filter."""

    row: Expr
    pixel: Expr
    filter: Expr


class Epilogue:
    def __init__(self, out: OperandWriter, frame: Frame, stage: Stage) -> None:
        self.out, self.frame, self.stage = out, frame, stage
        self.reduction = stage.reductions[-1]
        largest = max(stage.stores, key=lambda store: store.buffer.size)
        self.is_planar = ir.step_along(largest.position[0], frame.window.pixel[1]) == 1

    def start_loads(self) -> None:
        """Of what all pixels share, so that its wait passes during the sum."""
        window = self.frame.window
        for load in self.stage.early_loads:
            for odd in (ir.ZERO, ir.ONE) if load.vars <= {window.group, window.filter} else ():
                self.out.value(ir.substitute([load], self._result(self._spot(ir.ZERO, odd))[0])[0])

    def finish(self, sums: Expr, slot: Expr) -> None:
        """`sums` has a slot for each pixel, and a lane for each filter."""
        if self.frame.shape.has_false_terms:
            self._redo_nan(sums, slot)

        def held(spot: _Spot) -> Expr:
            even, odd = (ir.substitute([sums], {slot: spot.row * 2 + n, PAIR: spot.filter})[0] for n in (0, 1))
            return ir.select(spot.pixel < 1, even, odd)

        spots = [self._spot(ir.const(number // 2), ir.const(number % 2)) for number in range(slot.hi + 1)]
        for first in range(0, len(spots), SPOTS_AT_ONCE):
            self._store({spot: held(spot) for spot in spots[first : first + SPOTS_AT_ONCE]})

    def _spot(self, row: Expr, odd: Expr) -> _Spot:
        """The lanes run along whichever pair is adjacent in the result."""
        return _Spot(row, PAIR, odd) if self.is_planar else _Spot(row, odd, PAIR)

    def _result(self, spot: _Spot) -> tuple[Values, Expr]:
        frame = self.frame
        return frame.result(spot.row, frame.t * 2 + spot.pixel, frame.first_filter + spot.filter)

    def _store(self, sums: Mapping[_Spot, Expr]) -> None:
        stores: list[Store] = []
        for spot, total in sums.items():
            values, exists = self._result(spot)
            placed = self.stage.substituted({ir.picks(self.reduction)[0]: total}).substituted(values)
            stores += [store._replace(mask=store.mask & exists) for store in placed.stores]
        self.out.store_together(stores)

    def _redo_nan(self, sums: Expr, slot: Expr) -> None:
        """A NaN may come from a false term. The thread then sums again from the patch, slowly, without those."""
        out, total = self.out, self.out.zeros()
        with out.loop(slot.extent, UNROLL) as index:
            out.assign([total], [total + ir.substitute([sums], {slot: index})[0]])
        with out.block(f"if (isnan({total.attr}[0] + {total.attr}[1]))"):
            with out.loop(slot.extent, ROLLED) as index:
                spot = self._spot(index // 2, index % 2)
                self._store({spot: self._true_sum(spot)})
            out.line("return;")

    def _true_sum(self, spot: _Spot) -> Expr:
        out, frame, total = self.out, self.frame, self.out.zeros()
        shape, window, patch = frame.shape, frame.window, frame.patch
        with ExitStack() as loops:
            depth = {v: loops.enter_context(out.loop(v.extent, ROLLED)) for v in self.reduction.attr[1]}
            tap_row, tap, channel = ir.substitute([*window.taps, window.channel], depth)
            if shape.is_diagonal:
                channel += (frame.g * 2 + spot.filter) // shape.channels * shape.channels
            term = tap * shape.span + channel
            cell = patch.cell(ir.ZERO, ir.ZERO, spot.row * window.stride[0] + tap_row, frame.t * 2 + spot.pixel)
            cell += frame.own_cells + patch.cell_of(term // CELL * CELL)
            (weight,) = ir.substitute(self.reduction.args[0].args[1:], self._result(spot)[0] | depth)
            out.assign([total], [total + out.element(cell * CELL + term % CELL, window.data_type) * weight])
        return total
