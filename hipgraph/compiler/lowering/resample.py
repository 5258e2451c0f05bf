"""Pooling and unpooling."""

import math
from collections.abc import Sequence

import numpy as np

from hipgraph import ops
from hipgraph.compiler import ir
from hipgraph.compiler.ir import Buffer, Expr, Store, Type
from hipgraph.compiler.lowering.context import Lowering, axes, lowers
from hipgraph.compiler.lowering.movement import checked_index
from hipgraph.plugin import DataType

Windowed = ops.ResampleFwd | ops.MaxUnpool


def _cell(op: Windowed, window: Sequence[Expr], tap: Sequence[Expr]) -> list[Expr]:
    """The input position of a window's tap."""
    return [o * s + t - p for o, s, t, p in zip(window, op.stride, tap, op.pre_padding, strict=True)]


def inside(position: Sequence[Expr], plane: Sequence[Expr]) -> Expr:
    return ir.every(ir.within(p, extent) for p, extent in zip(position, plane, strict=True))


def _extents(op: Windowed) -> list[Expr]:
    return [ir.const(extent) for extent in op.window]


@lowers(ops.ResampleFwd)
def pool(at: Lowering, op: ops.ResampleFwd) -> None:
    position, taps, plane = axes("a", at.dims("y")), axes("r", op.window), at.dims("x")[2:]
    cell = _cell(op, position[2:], taps)
    is_real = inside(cell, plane)
    x = at.read("x", [*position[:2], *cell], is_real)
    starts = _cell(op, position[2:], [ir.ZERO] * len(taps))
    if op.resample_mode is not ops.ResampleMode.MAXPOOL:
        count = ir.volume(_extents(op))
        if op.resample_mode is ops.ResampleMode.AVGPOOL_EXCLUDE_PADDING:
            ends = (ir.apply("min", s + w, d) for s, w, d in zip(starts, op.window, plane, strict=True))
            count = ir.volume(ir.apply("max", e - ir.apply("max", s, 0), 1) for s, e in zip(starts, ends, strict=True))
        at.emit(position, at.store("y", position, ir.SUM.over(taps, x)[0] / ir.cast(count, at.type)))
        return
    competes = ir.TRUE if op.padding_mode is ops.PaddingMode.ZERO_PAD else is_real
    stores = []
    if "index" in at.node.outputs:
        tap = ir.cast(ir.ravel(taps, _extents(op)), Type.I32)
        peak, winner = ir.FIRST_MAX.over(taps, *ir.FIRST_MAX.where(competes, (x, tap)))
        stores = _index_stores(at, op, position, ir.select(winner.equals(ir.NOWHERE), 0, winner))
    else:
        (peak,) = ir.MAX.over(taps, *ir.MAX.where(competes, (x,)))
    if competes is not ir.TRUE:
        has_cells = ir.every((s > -w) & (s < d) for s, w, d in zip(starts, op.window, plane, strict=True))
        peak = ir.select(has_cells, peak, _lowest_finite(at))
    at.emit(position, at.store("y", position, peak), *stores)


def _lowest_finite(at: Lowering) -> float:
    compute, result = at.node.compute_data_type, at.node.outputs["y"].data_type
    if compute.is_float:
        return float(np.finfo(compute.numpy).min)
    return np.iinfo((result if result.is_integer else compute).numpy).min if result is not DataType.BOOLEAN else 0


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


@lowers(ops.MaxUnpool)
def unpool(at: Lowering, op: ops.MaxUnpool) -> None:
    index = at.node.inputs["index"]
    if op.index_mode is ops.IndexMode.WINDOW:
        _gather_unpool(at, op, at.buffer("index"))
        return
    source = at.part.producer(index)
    if source and index in at.window_indices and _geometry(source.op) == _geometry(op):
        counted_in = tuple(map(ir.const, op.index_plane)) if op.index_plane else at.dims("y")[2:]
        if counted_in == at.dims_of(source.inputs["x"])[2:]:
            _gather_unpool(at, op, at.window_indices[index])
            return
    _scatter_unpool(at, op)


def _geometry(op: ops.Op) -> object:
    assert isinstance(op, Windowed)
    return op.window, op.stride, op.pre_padding


def _gather_unpool(at: Lowering, op: ops.MaxUnpool, index: Buffer) -> None:
    """Each point writes one stride-sized block of the result, from the few windows that reach it."""
    sources, plane = at.dims("x")[2:], at.dims("y")[2:]
    counts = [ir.ceildiv(d + p, s) for d, p, s in zip(plane, op.pre_padding, op.stride, strict=True)]
    outer, offset = axes("a", [*at.dims("y")[:2], *counts]), axes("j", op.stride)
    lead, block = outer[:2], outer[2:]
    back = axes("r", [-(-w // s) for w, s in zip(op.window, op.stride, strict=True)])
    window = [b - r for b, r in zip(block, back, strict=True)]
    tap = [j + r * s for j, r, s in zip(offset, back, op.stride, strict=True)]
    exists, chosen = inside(window, sources), index.load([*lead, *window], inside(window, sources))
    hits = exists & inside(tap, _extents(op)) & chosen.equals(ir.cast(ir.ravel(tap, _extents(op)), chosen.type))
    cell = _cell(op, block, offset)
    if ir.loops(back):
        # The last source is the one that lies fewest windows back.
        reach = [ir.ONE if r.is_const else r.extent for r in back]
        (nearest,) = ir.MIN.over(back, *ir.MIN.where(hits, [ir.cast(ir.ravel(back, reach), Type.I32)]))
        steps, is_hit = checked_index(nearest, ir.volume(reach))
        window = [b - r for b, r in zip(block, ir.unravel(steps, reach), strict=True)]
        value, outer, offset = at.stored("x", [*lead, *window], is_hit), outer + offset, []
    else:
        value = ir.select(hits, at.stored("x", [*lead, *window], exists), 0)
    store = at.store("y", [*lead, *cell], value, mask=inside(cell, plane), order=at.buffer("x").order)
    at.emit(outer, store, inner=offset)


def _scatter_unpool(at: Lowering, op: ops.MaxUnpool) -> None:
    """A flat index may name any cell. Each cell first learns its last source, which is the same on every run."""
    sources, plane = at.dims("x")[2:], at.dims("y")[2:]
    counted_in = tuple(map(ir.const, op.index_plane)) if op.index_plane else plane
    position, source = axes("a", at.dims("y")), axes("a", at.dims("x"))
    winners = at.tabulate(ir.const(-1, Type.I32), position, DataType.INT32, at.buffer("x").order)
    winners.is_pinned = True
    flat, is_valid = checked_index(at.stored("index", source), ir.volume(counted_in))
    cell, number = ir.unravel(flat, counted_in), ir.cast(ir.ravel(source[2:], sources), Type.I32)
    at.emit(source, Store(winners, (*source[:2], *cell), number, is_valid & inside(cell, plane), keeps_max=True))
    last, is_hit = checked_index(winners.load(position), ir.volume(sources))
    value = at.stored("x", [*position[:2], *ir.unravel(last, sources)], is_hit)
    at.emit(position, at.store("y", position, value, order=winners.order))
