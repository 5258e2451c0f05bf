"""Schedules for many light threads in groups."""

import math
from collections.abc import Sequence
from dataclasses import replace

from hipgraph.compiler import ir
from hipgraph.compiler.ir import Expr, Stage
from hipgraph.compiler.passes.contraction import Contraction
from hipgraph.compiler.scheduling.accesses import Access, run_axis
from hipgraph.compiler.scheduling.schedule import SHORTEST_ROW, Schedule, register_tiles
from hipgraph.compiler.target import Target


def gpu_rows(stage: Stage, target: Target, length: int, width: int) -> Schedule:
    # A thread takes a few vectors of its row, and only one while the device has threads to spare.
    is_crowded = ir.points(stage.outer) * length // width > 4096 * target.cores
    team = max(_power_of_two(length / width / (4 if is_crowded else 1)), min(_power_of_two(length / width), 8))
    team = min(team, target.max_threads, 512) if length >= SHORTEST_ROW else 1
    return Schedule(stage.outer, None, True, width, team=team, threads=max(team, min(128, target.max_threads)))


def gpu_map(
    stage: Stage, target: Target, length: int, vector: Expr | None, width: int, moves: Sequence[Access]
) -> Schedule:
    contraction = Contraction.of(stage)
    if contraction and width > 4 and not contraction.columns:
        width = 4  # leaves the registers for a tile of sums
    points, wanted = ir.points(stage.outer) // width, 1024 * target.cores
    largest_team = 1 if length < 2 * SHORTEST_ROW or stage.nested_reductions else min(_power_of_two(length / 8), 32)
    spare = points * (largest_team if length >= 32 * SHORTEST_ROW else 1) * 4 // wanted
    tiles = register_tiles(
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
    schedule = Schedule(order, vector, False, width, tiles, team, threads)
    if not contraction:
        return _for_latency(schedule, stage, target, length, points) if length >= 8 else schedule
    first, *rest = contraction.depth
    is_patched = team > 1 and first.hi >= SHORTEST_ROW >= ir.points(rest)  # neighbouring terms share their loads
    return replace(schedule, unrolled={v: v.hi + 1 for v in rest if v.extent.is_const}) if is_patched else schedule


def _for_latency(schedule: Schedule, stage: Stage, target: Target, length: int, points: int) -> Schedule:
    """Keeps many loads of a column reduction in flight: several in each thread, and large teams if points are few."""
    if stage.nested_reductions:
        return schedule
    team = min(_power_of_two(min(256 * target.cores / points, length / 4, 128)), target.max_threads // 2)
    if team > schedule.team:
        schedule = replace(schedule, team=team, threads=min(max(4 * team, 128), target.max_threads))
    members = sum(len(reduction.args) for reduction in stage.reductions)
    return replace(schedule, at_once=max(1, 8 // members)) if schedule.team > 1 else schedule


def _transposed_axis(stage: Stage, vector: Expr, moves: Sequence[Access]) -> Expr | None:
    """The var along which a large access is contiguous, if the lanes cut across it."""
    largest = max(access.footprint for access in moves)
    for access in moves:
        if 4 * access.footprint > largest and ir.step_along(access.offset, vector) >= 8:
            return run_axis(access, [axis for axis in stage.outer if axis.hi >= 7])
    return None


def _sharing_tile(stage: Stage, vector: Expr | None, moves: Sequence[Access]) -> dict[Expr, int]:
    """Two points for each thread, along an axis on which they share loads such as per-channel parameters."""
    for axis in reversed(stage.outer):
        if axis is not vector and axis.extent.is_const and any(axis not in move.offset.vars for move in moves):
            return {axis: 2}
    return {}


def _power_of_two(least: float) -> int:
    return 1 << max(0, math.ceil(least) - 1).bit_length()
