"""Chooses how a stage's loops map onto a device."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from hipgraph.compiler import ir
from hipgraph.compiler.ir import Buffer, Expr, Stage, Type
from hipgraph.compiler.passes.chain import Chain
from hipgraph.compiler.passes.contraction import Contraction
from hipgraph.compiler.target import Target

MOST_HELD = 512  # sums in one thread's array
CORE_CACHE_BYTES = 2**19  # that most CPUs keep close to one core
WIDEST_STEP = 4  # between lanes that a CPU still picks from whole vectors
SHORTEST_ROW = 16  # a shorter sweep stays inside one thread


@dataclass(frozen=True)
class Schedule:
    """One family covers maps, register-tiled windows, row and column reductions, and blocked contractions."""

    order: tuple[Expr, ...]  # the outer vars, slowest first
    vector: Expr | None = None  # the outer var that vector lanes run along
    along_rows: bool = False  # or else lanes and the team run along the reductions and inner loops
    width: int = 1
    tiles: Mapping[Expr, int] = field(default_factory=dict)  # points, or vectors, that a thread takes along a var
    team: int = 1  # threads that share the sweeps of one point
    threads: int = 1  # in a group
    items: int = 0  # on a CPU, the points are cut into this many runs
    unrolled: Mapping[Expr, int] = field(default_factory=dict)  # terms in one pass of a long sweep
    held: Expr | None = None  # an outer var that one thread covers, with its sums in an array
    at_once: int = 1  # vectors of a long row that one pass of its reductions takes
    most_terms: int = 80  # copies of a short sweep's body, over all the points of a tile
    far: Collection[Buffer] = ()  # those not likely to be in a cache, which a CPU fetches ahead
    streamed: Collection[Buffer] = ()  # results so large that they would only push the inputs out of the cache

    def __str__(self) -> str:
        parts = [f"{'row' if self.along_rows else 'map'} of {self.width}-wide vectors"]
        if math.prod(self.tiles.values()) > 1:
            parts.append("tile " + "x".join(str(size) for size in self.tiles.values() if size > 1))
        return ", ".join(parts + [f"teams of {self.team}"] * (self.team > 1))


class Access(NamedTuple):
    offset: Expr
    mask: Expr
    itemsize: int
    trips: int  # how often it runs for one outer point
    footprint: int  # the bytes that it touches in all
    is_store: bool


def accesses(stage: Stage) -> list[Access]:
    found = [(e.args[1], e.args[0], e.attr, False) for e in stage.loads]
    found += [(store.position[0], store.mask, store.buffer, True) for store in stage.stores]
    return [
        Access(offset, mask, size, ir.points(offset.vars - set(stage.outer)), buffer.size * size, is_store)
        for offset, mask, buffer, is_store in found
        for size in [buffer.data_type.itemsize]
    ]


def memory_order(variables: Sequence[Expr], moves: Sequence[Access]) -> list[Expr]:
    """The vars from slowest to fastest, as the largest access that runs along them has them."""
    users = [access for access in moves if not access.offset.vars.isdisjoint(variables)]
    offset = max(users, key=lambda access: access.footprint).offset if users else ir.ZERO
    return sorted(variables, key=lambda variable: -(ir.step_along(offset, variable) or math.inf))


def choose_schedule(stage: Stage, target: Target) -> Schedule:
    schedule, contraction = _loop_schedule(stage, target), Contraction.of(stage)
    read, written = (sum(buffer.tensor.nbytes for buffer in side) for side in (stage.reads, stage.writes))
    far = [*stage.reads, *stage.writes] if 0 < target.cache_bytes < read + written else []
    far += _buffers(contraction.right) if contraction else []  # a network's weights leave the cache between calls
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
            return _row_schedule(stage, target, length, row_width)
    if not target.is_gpu:
        return _cpu_schedule(stage, target, vector, width, moves)
    return _map_schedule(stage, target, length, vector, width, moves)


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
            total += access.trips / (3 if access.is_store and _run_axis(access, access.offset.vars) else 1)
    overhead = 1 if target.is_gpu else sum(access.trips for access in moves)  # indexing; on a CPU, arithmetic too
    return total + overhead / width


def _row_schedule(stage: Stage, target: Target, length: int, width: int) -> Schedule:
    if not target.is_gpu:
        order, tiles = stage.outer, {}
        if contraction := Contraction.of(stage):
            sides = ((contraction.rows, 4), (contraction.columns, 4 if target.vector_bytes >= 64 else 2))
            tiles = {axes[-1]: min(axes[-1].hi + 1, n) for axes, n in sides if axes and axes[-1].extent.is_const}
            order = _cache_order(stage, contraction)
        at_once = 4 if not tiles and len(ir.postorder(stage.reductions)) < 24 else 1  # or else latency is hidden
        return Schedule(order, None, True, width, tiles, items=_items(target), at_once=at_once)
    # A thread takes a few vectors of its row, and only one while the device has threads to spare.
    is_crowded = ir.points(stage.outer) * length // width > 4096 * target.cores
    team = max(_power_of_two(length / width / (4 if is_crowded else 1)), min(_power_of_two(length / width), 8))
    team = min(team, target.max_threads, 512) if length >= SHORTEST_ROW else 1
    return Schedule(stage.outer, None, True, width, team=team, threads=max(team, min(128, target.max_threads)))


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
        items=0 if target.is_gpu else 4 * _items(target),
        unrolled={depth: math.gcd(8 if holds and not target.is_gpu else 2, ir.alignment(depth.extent))},
        held=column if holds else None,
    )


def _cpu_schedule(stage: Stage, target: Target, vector: Expr | None, width: int, moves: Sequence[Access]) -> Schedule:
    contraction, order, has_32_registers = Contraction.of(stage), stage.outer, target.vector_bytes >= 64
    if contraction and contraction.columns and vector in contraction.rows:
        contraction = contraction.transposed
    vectors, sums = 2, 14 if has_32_registers else 12
    if contraction and vector in contraction.columns:
        rows, count = contraction.size[0], -(-(vector.hi + 1) // width)
        if has_32_registers and count % 6 == 3:
            vectors, sums = 3, 21
        elif count > 2 and rows <= (12 if has_32_registers else 6):  # one pass, along as much of each row as fits
            vectors = min((24 if has_32_registers else 12) // rows, 8, (vector.hi + 1) // width)
            sums = vectors * rows
    elif contraction and not contraction.columns and vector in contraction.rows:
        sums = 4  # a window along a plane's rows has edges to test in every load
    tiles = _register_tiles(contraction, vector, width, sums, vectors, 7)
    if contraction:
        order = _cache_order(stage, contraction)
    result = max((access for access in moves if access.is_store), key=lambda access: access.footprint)
    across = _run_axis(result, [axis for axis in stage.outer if axis.extent.is_const])
    if across and vector and width > 1 and across is not vector and not contraction and not stage.nested_reductions:
        tiles = {
            across: across.hi + 1 if across.hi < WIDEST_STEP else min(1 << (across.hi + 1).bit_length() - 1, width)
        }
    most_terms = 9 * sums if contraction and not contraction.columns else Schedule.most_terms  # a 3x3 window, whole
    return Schedule(order, vector, False, width, tiles, items=_items(target), most_terms=most_terms)


def _cache_order(stage: Stage, contraction: Contraction) -> tuple[Expr, ...]:
    """Rows go first, so a core finds those that it wrote for the layer before. Large weights go a panel at a time."""
    if _footprint(contraction.right) <= CORE_CACHE_BYTES or not contraction.columns:
        return stage.outer
    return tuple(sorted(stage.outer, key=lambda axis: (axis not in contraction.batch, axis in contraction.rows)))


def _run_axis(access: Access, axes: Iterable[Expr]) -> Expr | None:
    return next((axis for axis in axes if ir.step_along(access.offset, axis) == 1), None)


def _map_schedule(
    stage: Stage, target: Target, length: int, vector: Expr | None, width: int, moves: Sequence[Access]
) -> Schedule:
    contraction = Contraction.of(stage)
    if contraction and width > 4 and not contraction.columns:
        width = 4  # leaves the registers for a tile of sums
    points, wanted = ir.points(stage.outer) // width, 1024 * target.cores
    largest_team = 1 if length < 2 * SHORTEST_ROW or stage.nested_reductions else min(_power_of_two(length / 8), 32)
    spare = points * (largest_team if length >= 32 * SHORTEST_ROW else 1) * 4 // wanted
    tiles = _register_tiles(
        contraction, vector, width, min(36 // width, 9 if length >= 32 * SHORTEST_ROW else 8, max(1, spare)), 1
    )
    fastest = vector
    if not stage.reductions and not stage.inner and vector is not None:
        if width > 1 and (across := _transposed_axis(stage, vector, moves)):
            # Neighbouring threads cover the gathered side's runs, and each one's vectors fill a sector of the other.
            fastest, tiles = across, {vector: math.gcd(2, ir.alignment(vector.extent) // width)}
        elif points > 4 * wanted:
            tiles = _sharing_tile(stage, vector, moves)
    team = min(_power_of_two(wanted * math.prod(tiles.values()) / points), largest_team, target.max_threads)
    team = 1 if tiles and length < 32 * SHORTEST_ROW else team
    threads = min(256 if points > wanted or team > 16 else 128, target.max_threads)
    order = tuple(sorted(stage.outer, key=lambda axis: (axis is fastest, axis is vector)))
    return Schedule(order, vector, False, width, tiles, team, threads)


def _register_tiles(
    contraction: Contraction | None, vector: Expr | None, width: int, sums: int, vectors: int, window: int = 4
) -> dict[Expr, int]:
    """Up to `sums` accumulators for each thread, so that a loaded value is used several times."""
    if contraction is None:
        return {}
    tiles = {}
    if vector is not None and width > 1 and vector in contraction.columns and vector.hi + 1 >= vectors * width:
        tiles[vector] = vectors if vector.extent.is_const else 1
        sums //= tiles[vector]
    rows = [axis for axis in reversed(contraction.rows) if axis is not vector and axis.extent.is_const][:2]
    is_window = not contraction.columns and len(rows) == 2
    for axis in rows:
        most = min(sums, axis.hi + 1, window if is_window else sums)
        tiles[axis] = min(range(most, 0, -1), key=lambda size: -(-(axis.hi + 1) // size) * (size + 2))
        sums = min(sums // tiles[axis], 3 if is_window else sums)
    return {axis: size for axis, size in tiles.items() if size > 1}


def _transposed_axis(stage: Stage, vector: Expr, moves: Sequence[Access]) -> Expr | None:
    """The var along which a large access is contiguous, if the lanes cut across it."""
    largest = max(access.footprint for access in moves)
    for access in moves:
        if 4 * access.footprint > largest and ir.step_along(access.offset, vector) >= 8:
            return _run_axis(access, [axis for axis in stage.outer if axis.hi >= 7])
    return None


def _sharing_tile(stage: Stage, vector: Expr | None, moves: Sequence[Access]) -> dict[Expr, int]:
    """Two points for each thread, along an axis on which they share loads such as per-channel parameters."""
    for axis in reversed(stage.outer):
        if axis is not vector and axis.extent.is_const and any(axis not in move.offset.vars for move in moves):
            return {axis: 2}
    return {}


def _footprint(operand: Expr) -> int:
    return sum(buffer.tensor.nbytes for buffer in _buffers(operand))


def _buffers(operand: Expr) -> list[Buffer]:
    return [expr.attr for expr in ir.postorder([operand]) if expr.op == "load"]


def _items(target: Target) -> int:
    return 8 * target.cores


def _power_of_two(least: float) -> int:
    return 1 << max(0, math.ceil(least) - 1).bit_length()
