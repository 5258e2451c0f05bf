"""Splits a reduction that has too few results to fill the device into partial results, combined in a fixed order."""

from collections.abc import Sequence
from dataclasses import replace

from hipgraph.compiler import ir
from hipgraph.compiler.ir import Buffer, Expr, Stage, Store
from hipgraph.compiler.passes.contraction import FEW_ROWS, Contraction
from hipgraph.compiler.target import Target

BAND = 64  # rows of a matrix that a CPU reads side by side
FEW_PARTS = 4  # so many are added up with no loop
LONGEST_CHAIN = 4096  # additions in a row, beyond which a float32 sum loses too much


def split_reductions(stages: Sequence[Stage], target: Target) -> list[Stage]:
    return [piece for stage in stages for piece in _pieces(stage, target)]


def _pieces(stage: Stage, target: Target) -> list[Stage]:
    sweeps = {reduction.attr[1] for reduction in stage.reductions}
    depends = any(e.op == "reduce" for reduction in stage.reductions for e in ir.postorder(reduction.args))
    if len(sweeps) != 1 or depends or stage.inner or stage.scatters or stage.window:
        return [stage]
    variables = stage.reductions[0].attr[1]
    contraction = Contraction.of(stage)
    if contraction and contraction.is_dense and target.has_matrix_kernel(contraction.left.type.storage):
        wanted = target.contraction_parts(*contraction.size)
        options = [(v, parts) for v in variables for parts in _even_cuts(v, wanted, v is variables[-1])]
    else:
        wanted = _parts_wanted(stage, target)
        options = [(v, min(wanted, v.hi + 1)) for v in variables]
    variable, parts = max(options, key=lambda option: option[1], default=(None, 1))
    if variable is None or parts < 2:
        return [stage]
    first, second = _split(stage, variable, parts, target.is_gpu and not (contraction or _is_along_rows(stage)))
    return [first, *_pieces(second, target)]


def _even_cuts(variable: Expr, most: int, is_contiguous: bool) -> list[int]:
    """The numbers of parts that leave whole tiles, or so many that one ragged tile does not matter."""
    extent, unit = variable.hi + 1, 64 if is_contiguous else 1
    is_even = variable.extent.is_const
    return [n for n in range(2, most + 1) if (is_even and extent % (n * unit) == 0) or extent >= 8 * 64 * n]


def _parts_wanted(stage: Stage, target: Target) -> int:
    reduction = stage.reductions[0]
    length, results = ir.points(reduction.attr[1]), ir.points(stage.outer)
    if (contraction := Contraction.of(stage)) and (rows := contraction.size[0]) <= 9:
        results //= rows  # a thread's tile takes them all
    along_rows = _is_along_rows(stage)
    if target.is_gpu:
        groups, least = (results, 8192) if along_rows else (-(-results // 64), 512)
        parts = min(4 * target.cores // groups, length // least)
    elif contraction and _leaps(contraction):
        parts = length // BAND
    else:
        parts = min(target.cores // (results if along_rows else -(-results // 16)), length // 16384)
    return max(parts, length // (4 * LONGEST_CHAIN if along_rows or stage.is_contraction else LONGEST_CHAIN))


def _is_along_rows(stage: Stage) -> bool:
    variables = stage.reductions[0].attr[1]
    swept = [e.attr.offset(e.args[1:]) for e in ir.postorder(stage.reductions) if e.op == "load"]
    return all(min(filter(None, (ir.step_along(offset, v) for v in variables)), default=1) == 1 for offset in swept)


def _leaps(contraction: Contraction) -> bool:
    """Whether a few rows would walk down the columns of a large matrix. A CPU would rather read bands of its rows."""
    right, (rows, columns, depth, _) = contraction.right, contraction.size
    loads = [e.attr.offset(e.args[1:]) for e in ir.postorder([right]) if e.op == "load"]
    return (
        rows <= FEW_ROWS
        and columns * depth >= 2**20
        and any(ir.step_along(o, contraction.depth[-1]) >= 512 for o in loads)
    )


def _split(stage: Stage, variable: Expr, parts: int, interleaves: bool) -> tuple[Stage, Stage]:
    """Parts that interleave pass through memory together, so the cache ends up with the last of it."""
    extent = variable.hi + 1
    chunk = -(-extent // parts)
    chunk += -chunk % 64 if chunk > 128 and extent % (64 * parts) else 0  # keeps each part's vectors and tiles whole
    part, step = ir.var("part", -(-extent // chunk)), ir.var(variable.attr[0], chunk)
    run = 64 if interleaves and chunk % 64 == 0 else chunk
    reached = (step // run * part.extent + part) * run + step % run
    sweep, is_real = ir.var("r0", part.extent), reached < variable.extent
    result = stage.stores[0]
    offset = result.buffer.offset(result.position)
    outer = sorted(stage.outer, key=lambda axis: -ir.step_along(offset, axis))
    dims = [part.extent, *(axis.extent for axis in outer)]
    stores: list[Store] = []
    totals: dict[Expr, Expr] = {}
    for reduction in stage.reductions:
        reducer, variables = reduction.attr
        values = tuple(ir.guarded(ir.substitute(reduction.args, {variable: reached}), is_real))
        terms = reducer.where(is_real, values)
        if reducer is ir.SUM and values[0].op == "mul":  # it stays a product; a load is 0 outside already
            a, b = (v if v.op == "load" else ir.select(is_real, v, 0) for v in values[0].args)
            terms = (a * b,) if stage.is_contraction or (a, b) == values[0].args else terms
        partials = reducer.over([step if v is variable else v for v in variables], *terms)
        stores += [Store(Buffer.temporary(dims, value.type.storage), (part, *outer), value) for value in partials]
        loads = [store.buffer.load([sweep, *outer]) for store in stores[-len(partials) :]]
        unordered = replace(reducer, append=None)  # the parts interleave in the order of the original sweep
        combined = unordered.over([sweep], *loads)
        if sweep.hi < FEW_PARTS:  # a map, which what follows can join
            each = [tuple(ir.substitute(loads, {sweep: ir.const(n)})) for n in range(sweep.hi + 1)]
            combined = unordered.absorb(None, each, in_order=False)
        totals |= dict(zip(ir.picks(reduction), combined, strict=True))
    first = replace(stage, outer=(part, *stage.outer), stores=tuple(stores))
    return first, replace(stage.substituted(totals), is_contraction=False)
