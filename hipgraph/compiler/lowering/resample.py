"""Pooling, its gradient, and unpooling."""

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from hipgraph import ops
from hipgraph.compiler import ir
from hipgraph.compiler.ir import Buffer, Expr, Store, Type, Writes
from hipgraph.compiler.lowering.context import Lowering, axes, checked_index, inside, lowers
from hipgraph.compiler.lowering.quantization import Choice, choosing
from hipgraph.plugin import DataType

UNROLLED_WINDOWS = 9  # that overlap on one cell
Windowed = ops.ResampleFwd | ops.ResampleBwd | ops.MaxUnpool


def _cell(op: Windowed, window: Sequence[Expr], tap: Sequence[Expr]) -> list[Expr]:
    """The input position of a window's tap."""
    return [o * s + t - p for o, s, t, p in zip(window, op.stride, tap, op.pre_padding, strict=True)]


def _extents(op: Windowed) -> list[Expr]:
    return [ir.const(extent) for extent in op.window]


@lowers(ops.ResampleFwd)
def pool(at: Lowering, op: ops.ResampleFwd) -> None:
    position, taps, plane = axes("a", at.dims("y")), axes("r", op.window), at.dims("x")[2:]
    cell = _cell(op, position[2:], taps)
    source, is_real = [*position[:2], *cell], inside(cell, plane)
    if op.resample_mode is not ops.ResampleMode.MAXPOOL:
        (total,) = ir.SUM.over(taps, at.read("x", source, is_real))
        at.emit(position, at.store("y", position, total / _divisor(at, op, position[2:], plane)))
        return
    competes = ir.TRUE if op.padding_mode is ops.PaddingMode.ZERO_PAD else is_real
    starts = _cell(op, position[2:], [ir.ZERO] * len(taps))
    has_cells = ir.every((s > -w) & (s < d) for s, w, d in zip(starts, op.window, plane, strict=True))
    has_cells = ir.TRUE if competes is ir.TRUE else has_cells
    first = [ir.ZERO if competes is ir.TRUE else ir.apply("max", -start, 0) for start in starts]  # tap that competes
    # A cell seen twice changes nothing. Finding the nearest costs less than a mask, if a vector of channels shares it.
    if at.target.is_gpu and competes is not ir.TRUE and at.buffer("x").order[-1] == 1:
        cell = [ir.apply("max", ir.apply("min", c, extent - 1), 0) for c, extent in zip(cell, plane, strict=True)]
        source, is_real, competes = [*position[:2], *cell], ir.TRUE, ir.TRUE
    with choosing(at, keeps_values=has_cells is ir.TRUE) as choice:
        x, stores = choice.read(source, is_real) if choice.codes else at.read("x", source, is_real), []
        if "index" in at.node.outputs:
            seen = [c - start for c, start in zip(cell, starts, strict=True)]
            tap, first_tap = (ir.cast(ir.ravel(place, _extents(op)), Type.I32) for place in (seen, first))
            peak, winner = ir.FIRST_MAX.over(taps, *ir.FIRST_MAX.where(competes, (x, tap)))
            winner = ir.select(peak.equals(ir.lowest(peak.type)), first_tap, winner)
            stores = _index_stores(at, op, position, ir.select(has_cells, winner, 0))
        else:
            (peak,) = ir.MAX.over(taps, *ir.MAX.where(competes, (x,)))
        peak = peak if has_cells is ir.TRUE else ir.select(has_cells, peak, _lowest_finite(at))
        at.emit(position, choice.store(position, peak), *stores)


def _divisor(
    at: Lowering, op: ops.ResampleFwd | ops.ResampleBwd, window: Sequence[Expr], plane: Sequence[Expr]
) -> Expr:
    if op.resample_mode is ops.ResampleMode.AVGPOOL_INCLUDE_PADDING:
        return ir.const(math.prod(op.window), at.type)
    spans = zip(_cell(op, window, [ir.ZERO] * len(window)), op.window, plane, strict=True)
    counts = (ir.apply("min", start + extent, end) - ir.apply("max", start, 0) for start, extent, end in spans)
    return ir.cast(ir.volume(ir.apply("max", count, 1) for count in counts), at.type)


def _lowest_finite(at: Lowering) -> float:
    compute, result = at.node.compute_data_type, at.node.outputs["y"].data_type
    if compute.is_float:
        return float(np.finfo(compute.numpy).min)
    return (
        ml_dtypes.iinfo((result if result.is_integer else compute).numpy).min if result is not DataType.BOOLEAN else 0
    )


def _index_stores(at: Lowering, op: ops.ResampleFwd, position: list[Expr], winner: Expr) -> list[Store]:
    """The declared index, and a byte-wide twin for the unpools in this part. Whichever is unread is dropped."""
    plane, index = at.dims("x")[2:], at.node.outputs["index"]
    cell = _cell(op, position[2:], ir.unravel(ir.bounded(winner, ir.volume(_extents(op))), _extents(op)))
    if op.index_mode is ops.IndexMode.WINDOW:
        return [at.store("index", position, winner)]
    is_real = inside(cell, plane)
    stores = [at.store("index", position, ir.select(is_real, ir.cast(ir.ravel(cell, plane), Type.I32), -1))]
    twin_type = DataType.UINT8 if math.prod(op.window) < 256 else DataType.INT32
    twin = at.window_indices[index] = Buffer.temporary(at.dims("index"), twin_type, at.buffer("x").order)
    return [*stores, Store(twin, tuple(position), ir.select(is_real, winner, math.prod(op.window)))]


class _Blocks:
    """The input side of a pool, in stride-sized blocks. A point writes one from the few windows that reach it."""

    def __init__(self, at: Lowering, op: Windowed, pooled: str, result: str) -> None:
        self.at, self.op, self.pooled = at, op, pooled
        self.plane = at.dims(result)[2:]
        counts = [ir.ceildiv(d + p, s) for d, p, s in zip(self.plane, op.pre_padding, op.stride, strict=True)]
        self.outer, self.offset = axes("a", [*at.dims(result)[:2], *counts]), axes("j", op.stride)
        self.cell = _cell(op, self.outer[2:], self.offset)
        self.reach = [ir.const(-(-w // s)) for w, s in zip(op.window, op.stride, strict=True)]

    def source(self, back: Sequence[Expr]) -> tuple[list[Expr], Expr]:
        """The position of the window so many steps back, and whether there is one."""
        window = [block - steps for block, steps in zip(self.outer[2:], back, strict=True)]
        return [*self.outer[:2], *window], inside(window, self.at.dims(self.pooled)[2:])

    def hits(self, back: Sequence[Expr], index: Buffer | None, is_flat: bool = False) -> Expr:
        """Whether that window covers this cell, and its index, if it has one, names it."""
        tap, extents = [j + r * s for j, r, s in zip(self.offset, back, self.op.stride, strict=True)], _extents(self.op)
        position, exists = self.source(back)
        if index is None:
            return exists & inside(tap, extents)
        chosen, mine = (
            index.load(position, exists),
            ir.ravel(self.cell, self.plane) if is_flat else ir.ravel(tap, extents),
        )
        return exists & inside(tap, extents) & chosen.equals(ir.cast(mine, chosen.type))

    @property
    def target(self) -> tuple[list[Expr], Expr]:
        """The cell's position in the result, and whether it has one."""
        return [*self.outer[:2], *self.cell], inside(self.cell, self.plane)

    def emit(self, store: Store, is_swept: bool) -> None:
        """A sweep over the windows depends on the cell, so then each cell is a point of its own."""
        self.at.emit(self.outer + self.offset * is_swept, store, inner=self.offset * (not is_swept))


def _window_index(at: Lowering, op: ops.MaxUnpool | ops.ResampleBwd, counted_in: Sequence[Expr]) -> Buffer | None:
    """The index as a position in its window, if it is one or its pool made a twin that is."""
    if op.index_mode is ops.IndexMode.WINDOW:
        return at.buffer("index")
    index = at.node.inputs["index"]
    source = at.part.producer(index)
    if not (source and index in at.window_indices and _geometry(source.op) == _geometry(op)):
        return None
    return at.window_indices[index] if tuple(counted_in) == at.dims_of(source.inputs["x"])[2:] else None


def _geometry(op: ops.Op) -> object:
    assert isinstance(op, Windowed)
    return op.window, op.stride, op.pre_padding


@lowers(ops.ResampleBwd)
def pool_gradient(at: Lowering, op: ops.ResampleBwd) -> None:
    blocks = _Blocks(at, op, "dy", "dx")
    local = _window_index(at, op, blocks.plane) if "index" in at.node.inputs else None
    index = local or (at.buffer("index") if "index" in at.node.inputs else None)

    def share(back: Sequence[Expr]) -> Expr:
        position, exists = blocks.source(back)
        dy = at.read("dy", position, exists)
        dy = dy if index else dy / _divisor(at, op, position[2:], blocks.plane)
        return ir.select(blocks.hits(back, index, is_flat=local is None), dy, 0)

    count = ir.volume(blocks.reach).hi
    if is_swept := count > UNROLLED_WINDOWS:
        back = axes("r", blocks.reach)
        (total,) = ir.SUM.over(back, share(back))
    else:
        first, *rest = (share(ir.unravel(ir.const(number), blocks.reach)) for number in range(count))
        total = sum(rest, first)
    position, exists = blocks.target
    blocks.emit(at.store("dx", position, total, mask=exists, order=at.buffer("dy").order), is_swept)


@lowers(ops.MaxUnpool)
def unpool(at: Lowering, op: ops.MaxUnpool) -> None:
    counted_in = tuple(map(ir.const, op.index_plane)) if op.index_plane else at.dims("y")[2:]
    index = _window_index(at, op, counted_in)
    with choosing(at) as choice:
        if index is None:
            _scatter_unpool(at, choice, counted_in)
        else:
            _gather_unpool(_Blocks(at, op, "x", "y"), choice, index)


def _gather_unpool(blocks: _Blocks, choice: Choice, index: Buffer) -> None:
    back, (position, exists) = axes("r", blocks.reach), blocks.target
    hits = blocks.hits(back, index)
    if is_swept := bool(ir.loops(back)):  # the last source is the one that lies fewest windows back
        (nearest,) = ir.MIN.over(back, *ir.MIN.where(hits, [ir.cast(ir.ravel(back, blocks.reach), Type.I32)]))
        steps, is_hit = checked_index(nearest, ir.volume(blocks.reach))
        value = choice.read(blocks.source(ir.unravel(steps, blocks.reach))[0], is_hit)
    else:
        value = choice.kept(hits, choice.read(*blocks.source(back)), position)
    blocks.emit(choice.store(position, value, exists), is_swept)


def _scatter_unpool(at: Lowering, choice: Choice, counted_in: Sequence[Expr]) -> None:
    """A flat index may name any cell. Each cell first learns its last source, which is the same on every run."""
    sources, plane = at.dims("x")[2:], at.dims("y")[2:]
    position, source = axes("a", at.dims("y")), axes("a", at.dims("x"))
    winners = at.tabulate(ir.const(-1, Type.I32), position, DataType.INT32, at.buffer("x").order, is_pinned=True)
    flat, is_valid = checked_index(at.stored("index", source), ir.volume(counted_in))
    cell, number = ir.unravel(flat, counted_in), ir.cast(ir.ravel(source[2:], sources), Type.I32)
    at.emit(source, Store(winners, (*source[:2], *cell), number, is_valid & inside(cell, plane), Writes.LARGEST))
    last, is_hit = checked_index(winners.load(position), ir.volume(sources))
    at.emit(position, choice.store(position, choice.read([*position[:2], *ir.unravel(last, sources)], is_hit)))
