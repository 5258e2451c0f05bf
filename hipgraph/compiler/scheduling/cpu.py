"""Schedules for a few cores with wide vectors."""

from collections.abc import Sequence

from hipgraph.compiler import ir
from hipgraph.compiler.ir import Expr, Stage
from hipgraph.compiler.passes.contraction import Contraction
from hipgraph.compiler.scheduling.accesses import Access, buffers_of, run_axis
from hipgraph.compiler.scheduling.schedule import WIDEST_STEP, Schedule, register_tiles
from hipgraph.compiler.target import Target

CORE_CACHE_BYTES = 2**19  # that most CPUs keep close to one core


def cpu_rows(stage: Stage, target: Target, width: int) -> Schedule:
    order, tiles = stage.outer, {}
    if contraction := Contraction.of(stage):
        sides = ((contraction.rows, 4), (contraction.columns, 4 if target.vector_bytes >= 64 else 2))
        tiles = {axes[-1]: min(axes[-1].hi + 1, n) for axes, n in sides if axes and axes[-1].extent.is_const}
        order = _cache_order(stage, contraction)
    at_once = 4 if not tiles and len(ir.postorder(stage.reductions)) < 24 else 1  # or else latency is hidden
    return Schedule(order, None, True, width, tiles, items=run_count(target), at_once=at_once)


def cpu_map(stage: Stage, target: Target, vector: Expr | None, width: int, moves: Sequence[Access]) -> Schedule:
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
    tiles = register_tiles(contraction, vector, width, sums, vectors, 7)
    if contraction:
        order = _cache_order(stage, contraction)
    result = max((access for access in moves if access.is_store), key=lambda access: access.footprint)
    across = run_axis(result, [axis for axis in stage.outer if axis.extent.is_const])
    if across and vector and width > 1 and across is not vector and not contraction and not stage.nested_reductions:
        tiles = {
            across: across.hi + 1 if across.hi < WIDEST_STEP else min(1 << (across.hi + 1).bit_length() - 1, width)
        }
    most_terms = 9 * sums if contraction and not contraction.columns else Schedule.most_terms  # a 3x3 window, whole
    return Schedule(order, vector, False, width, tiles, items=run_count(target), most_terms=most_terms)


def run_count(target: Target) -> int:
    return 8 * target.cores


def _cache_order(stage: Stage, contraction: Contraction) -> tuple[Expr, ...]:
    """Rows go first, so a core finds those that it wrote for the layer before. Large weights go a panel at a time."""
    if _footprint(contraction.right) <= CORE_CACHE_BYTES or not contraction.columns:
        return stage.outer
    return tuple(sorted(stage.outer, key=lambda axis: (axis not in contraction.batch, axis in contraction.rows)))


def _footprint(operand: Expr) -> int:
    return sum(buffer.tensor.nbytes for buffer in buffers_of(operand))
