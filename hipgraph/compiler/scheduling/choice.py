"""Chooses the direction of the lanes, and with it the kind of schedule."""

import math
from collections.abc import Sequence
from dataclasses import replace

from hipgraph.compiler import ir
from hipgraph.compiler.ir import Expr, Stage, Type
from hipgraph.compiler.passes.chain import Chain
from hipgraph.compiler.passes.contraction import Contraction
from hipgraph.compiler.scheduling.accesses import Access, accesses, buffers_of, memory_order, run_axis
from hipgraph.compiler.scheduling.cpu import CORE_CACHE_BYTES, cpu_map, cpu_rows, run_count
from hipgraph.compiler.scheduling.gpu import gpu_map, gpu_rows
from hipgraph.compiler.scheduling.schedule import SHORTEST_ROW, WIDEST_STEP, Schedule
from hipgraph.compiler.target import Target

MOST_HELD = 512  # sums in one thread's array


def choose_schedule(stage: Stage, target: Target) -> Schedule:
    schedule, contraction = _loop_schedule(stage, target), Contraction.of(stage)
    read, written = (sum(buffer.tensor.nbytes for buffer in side) for side in (stage.reads, stage.writes))
    far = [*stage.reads, *stage.writes] if 0 < target.cache_bytes < read + written else []
    far += buffers_of(contraction.right) if contraction else []  # a network's weights leave the cache between calls
    streams = 0 < target.cache_bytes < min((read + written) / 1.5, 2 * written)
    far = [buffer for buffer in far if buffer.tensor.nbytes >= CORE_CACHE_BYTES // 2]
    return replace(schedule, far=far, streamed=stage.writes if streams else ())


def _loop_schedule(stage: Stage, target: Target) -> Schedule:
    """Runs the lanes along whichever var needs the fewest memory instructions."""
    moves = accesses(stage)
    widest = _widest_vector(stage, moves, target)
    if (chain := Chain.of(stage)) and chain.columns:
        return _chain_schedule(stage, chain, target, widest)
    cost, vector, width = math.inf, None, 1
    for axis in reversed(stage.outer):
        for size in dict.fromkeys([_width(axis, widest, target), 1]):
            if (price := _cost(moves, {axis}, size, target)) < cost:
                cost, vector, width = price, axis, size
    sweeps = [reduction.attr[1] for reduction in stage.reductions]
    length = max(map(ir.points, sweeps), default=1)
    sweeps += [inner for store in stage.stores if (inner := [v for v in stage.inner if v in store.vars])]
    if sweeps and not stage.nested_reductions and (target.is_gpu or length >= SHORTEST_ROW):
        fastest = [memory_order(sweep, moves)[-1] for sweep in sweeps]
        sizes = [1 << n for n in range(_width(fastest[0], widest, target).bit_length())]
        price, row_width = min((_cost(moves, set(fastest), size, target), size) for size in sizes)
        if price < cost and (row_width > 1 or length >= SHORTEST_ROW):
            return gpu_rows(stage, target, length, row_width) if target.is_gpu else cpu_rows(stage, target, row_width)
    if not target.is_gpu:
        return cpu_map(stage, target, vector, width, moves)
    return gpu_map(stage, target, length, vector, width, moves)


def _widest_vector(stage: Stage, moves: Sequence[Access], target: Target) -> int:
    if not target.is_gpu:
        is_wide = any(expr.type in (Type.F64, Type.I64) for expr in stage.exprs)
        return min(16, target.vector_bytes // (8 if is_wide else 4))
    heaviest = max(moves, key=lambda access: access.footprint)
    return min(16 if len(stage.exprs) < 40 else 8, target.vector_bytes // heaviest.itemsize)


def _width(axis: Expr, widest: int, target: Target) -> int:
    """A GPU's vectors must be aligned. A CPU's last vector may instead overlap the one before it."""
    if target.is_gpu or not axis.extent.is_const:
        return math.gcd(widest, ir.alignment(axis.extent))
    return min(widest, 1 << (axis.hi + 1).bit_length() - 1)


def _cost(moves: Sequence[Access], along: set[Expr], width: int, target: Target) -> float:
    """Roughly the memory instructions for one point, when lanes and neighbouring threads run along these vars."""
    lane, total = ir.var("lane", width), 0.0
    split = {axis: ir.var(f"{axis.attr[0]}_vector", ir.ceildiv(axis.extent, width)) * width + lane for axis in along}
    for access in moves:
        step = max(ir.step_along(access.offset, axis) for axis in along)
        offset, mask = ir.substitute([access.offset, access.mask], split)
        is_run = width > 1 and lane not in mask.vars and ir.run_along(offset, lane) is not None
        if is_run or access.offset.vars.isdisjoint(along):
            total += access.trips / width
        elif target.is_gpu:
            total += access.trips * min(max(step * width * access.itemsize / 4, 1), 8)
        elif lane not in offset.vars or lane in (offset - lane * ir.terms(offset)[0].get(lane, 0)).vars:
            total += access.trips
        elif step <= WIDEST_STEP:
            total += access.trips * min((step + 2 * (lane in mask.vars)) / width, 1)
        else:  # a tile of stores can be turned in registers
            total += access.trips / (3 if access.is_store and run_axis(access, access.offset.vars) else 1)
    overhead = 1 if target.is_gpu else sum(access.trips for access in moves)  # indexing; on a CPU, arithmetic too
    return total + overhead / width


def _chain_schedule(stage: Stage, chain: Chain, target: Target, widest: int) -> Schedule:
    """A thread sums many columns at once, since the weights that they share cost far more than a sum."""
    column, depth = chain.columns[-1], chain.depth[-1]
    vector = max(chain.rows, key=lambda axis: axis.hi) if chain.dots and chain.rows else column
    width = 1 if target.is_gpu and vector is not column else _width(vector, widest, target)
    step = width if vector is column else 1
    vectors = math.gcd(8 * step, ir.alignment(column.extent)) // step or 1
    holds = vector is not column and column.hi < MOST_HELD
    return Schedule(
        tuple(sorted(stage.outer, key=lambda axis: axis is vector)),
        vector,
        width=width,
        tiles={} if holds else {column: vectors},
        threads=min(64, target.max_threads) if target.is_gpu else 1,
        items=0 if target.is_gpu else 4 * run_count(target),
        unrolled={depth: math.gcd(8 if holds and not target.is_gpu else 2, ir.alignment(depth.extent))},
        held=column if holds else None,
    )
