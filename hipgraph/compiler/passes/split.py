"""Splits a reduction that has too few results to fill the device into partial results, combined in a fixed order."""

from collections.abc import Sequence
from dataclasses import replace

from hipgraph.compiler import ir
from hipgraph.compiler.ir import Buffer, Expr, Stage, Store
from hipgraph.compiler.passes.contraction import Contraction
from hipgraph.compiler.target import Target

LONGEST_CHAIN = 4096  # additions in a row, beyond which a float32 sum loses too much


def split_reductions(stages: Sequence[Stage], target: Target) -> list[Stage]:
    return [piece for stage in stages for piece in _pieces(stage, target)]


def _pieces(stage: Stage, target: Target) -> list[Stage]:
    if len(stage.reductions) != 1 or stage.inner:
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
    first, second = _split(stage, variable, parts)
    return [first, *_pieces(second, target)]


def _even_cuts(variable: Expr, most: int, is_contiguous: bool) -> list[int]:
    """The numbers of parts that leave whole tiles."""
    extent, unit = variable.hi + 1, 64 if is_contiguous else 1
    return [parts for parts in range(2, most + 1) if variable.extent.is_const and extent % (parts * unit) == 0]


def _parts_wanted(stage: Stage, target: Target) -> int:
    reduction = stage.reductions[0]
    length, results = ir.points(reduction.attr[1]), ir.points(stage.outer)
    swept = [e.attr.offset(e.args[1:]) for e in ir.postorder([reduction]) if e.op == "load"]
    along_rows = all(any(ir.step_along(offset, v) == 1 for v in reduction.attr[1]) for offset in swept)
    if target.is_gpu:
        groups, least = (results, 8192) if along_rows else (-(-results // 64), 512)
        parts = min(4 * target.cores // groups, length // least)
    else:
        parts = min(target.cores // (results if along_rows else -(-results // 16)), length // 16384)
    return max(parts, length // (4 * LONGEST_CHAIN if along_rows or stage.is_contraction else LONGEST_CHAIN))


def _split(stage: Stage, variable: Expr, parts: int) -> tuple[Stage, Stage]:
    (reduction,) = stage.reductions
    reducer, variables = reduction.attr
    chunk = -(-(variable.hi + 1) // parts)
    chunk += -chunk % 16 if chunk > 64 and (variable.hi + 1) % chunk else 0  # keeps each part's vectors aligned
    parts = -(-(variable.hi + 1) // chunk)
    if parts < 2:
        parts, chunk = 2, -(-(variable.hi + 1) // 2)
    part, step = ir.var("part", parts), ir.var(variable.attr[0], chunk)
    is_real = part * chunk + step < variable.extent
    values = ir.guarded(ir.substitute(reduction.args, {variable: part * chunk + step}), is_real)
    partials = reducer.over([step if v is variable else v for v in variables], *reducer.where(is_real, values))
    result = stage.stores[0]
    offset = result.buffer.offset(result.position)
    outer = sorted(stage.outer, key=lambda axis: -ir.step_along(offset, axis))
    dims = [part.extent, *(axis.extent for axis in outer)]
    stores = tuple(Store(Buffer.temporary(dims, p.type.storage), (part, *outer), p) for p in partials)
    sweep = ir.var("r0", parts)
    unordered = replace(reducer, append=None)  # the parts interleave in the order of the original sweep
    totals = unordered.over([sweep], *(store.buffer.load([sweep, *outer]) for store in stores))
    second = stage.substituted(dict(zip(ir.picks(reduction), totals, strict=True)))
    return replace(stage, outer=(part, *stage.outer), stores=stores), replace(second, is_contraction=False)
