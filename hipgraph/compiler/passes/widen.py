"""Small matrix products that differ only in their constants become one with all their columns, to fill the device.

Attention's three projections are such products, and so are the first convolutions of parallel branches.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from hipgraph.compiler import ir
from hipgraph.compiler.ir import Buffer, Expr, Stage, Store
from hipgraph.compiler.passes.contraction import Contraction
from hipgraph.compiler.target import Target
from hipgraph.plugin import HOST, SMALL_TYPES

MOST_RESULTS = 2**15  # for each core; a larger product fills the device alone
MOST_SIBLINGS = 8  # since their results are all live at once
COLUMN_UNIT = 16  # so that each one's results start on a whole vector


class _Sibling(NamedTuple):
    stage: Stage
    column: Expr
    constants: dict[Expr, int]  # each load that moves with the column, and along which axis


class _Slice(NamedTuple):
    whole: Buffer
    axis: int
    start: int


def widen_products(stages: Sequence[Stage], target: Target) -> list[Stage]:
    families: dict[Hashable, list[_Sibling]] = defaultdict(list)
    images = {buffer for stage in stages if stage.window for buffer in stage.reads}  # whose layout is settled
    for stage in stages:
        if images.isdisjoint(stage.writes) and (sibling := _sibling(stage, target)):
            families[_pattern(sibling)].append(sibling)
    widened: dict[Stage, Stage | None] = {}
    slices: dict[Buffer, _Slice] = {}
    for family in families.values():
        for first in range(0, len(family) - 1, MOST_SIBLINGS):
            siblings = family[first : first + MOST_SIBLINGS]
            widened |= {sibling.stage: None for sibling in siblings}
            widened[siblings[0].stage] = _widened(siblings, slices)

    def moved(expr: Expr) -> Expr:
        if expr.op != "load" or expr.attr not in slices:
            return expr
        (whole, axis, start), (mask, *position) = slices[expr.attr], expr.args
        return whole.load(_with(position, axis, position[axis] + start), mask)

    kept = filter(None, (widened.get(stage, stage) for stage in stages))
    return [s if slices.keys().isdisjoint(s.reads) else s.mapped(lambda roots: ir.rewrite(roots, moved)) for s in kept]


def _sibling(stage: Stage, target: Target) -> _Sibling | None:
    product, result = None if stage.window else Contraction.of(stage), stage.writes[0]
    if not (product and product.is_dense and target.has_matrix_kernel(product.reduction.type.storage)):
        return None
    if not stage.is_plain or result.is_external or result.is_pinned or result.size > MOST_RESULTS * target.cores:
        return None
    column = product.columns[-1]
    users = [expr for expr in stage.exprs if column in expr.args]
    if not column.extent.is_const or column.extent.hi % COLUMN_UNIT or not all(_is_stackable(e, column) for e in users):
        return None
    return _Sibling(stage, column, {load: load.args.index(column) - 1 for load in users})


def _is_stackable(expr: Expr, column: Expr) -> bool:
    if expr.op != "load" or expr.attr.data is None or expr.attr.data_type in SMALL_TYPES:
        return False
    moving = [arg for arg in expr.args if column in arg.vars]
    return moving == [column] and expr.attr.dims[expr.args.index(column) - 1] is column.extent


def _pattern(sibling: _Sibling) -> Hashable:
    """All that the stage does and reads, but for its number of columns and the values of its constants."""
    stage, column, constants = sibling
    (store,), blanks = stage.stores, {}
    for number, (load, axis) in enumerate(constants.items()):
        form = number, axis, load.attr.data_type, _with(load.attr.dims, axis, ir.ZERO)
        blanks[load] = ir.node("register", load.type, _with(load.args, axis + 1, ir.ZERO), form)
    places = tuple(None if axis is column else axis for axis in (*store.position, *stage.outer))
    return ir.substitute([store.value], blanks)[0], places, store.buffer.data_type, store.buffer.order


def _widened(siblings: Sequence[_Sibling], slices: dict[Buffer, _Slice]) -> Stage:
    """Notes in `slices` where each one's result now lies."""
    *starts, total = accumulate((sibling.column.hi + 1 for sibling in siblings), initial=0)
    stage, old, constants = siblings[0]
    (store,), column = stage.stores, ir.var(old.attr[0], total)

    def wider(buffer: Buffer, axis: int) -> Buffer:
        return Buffer.temporary(_with(buffer.dims, axis, column.extent), buffer.data_type, buffer.order)

    loads = {}
    for (load, axis), *alike in zip(constants.items(), *(sibling.constants for sibling in siblings), strict=True):
        stacked = wider(load.attr, axis)
        data = np.concatenate([each.attr.data for each in alike], axis, out=HOST.empty(stacked.tensor))
        stacked.tensor = replace(stacked.tensor, data=data)
        loads[load] = stacked.load(_with(load.args[1:], axis, column), load.args[0])
    axis = store.position.index(old)
    whole = wider(store.buffer, axis)
    slices |= {s.stage.writes[0]: _Slice(whole, axis, start) for s, start in zip(siblings, starts, strict=True)}
    return replace(
        stage,
        outer=_with(stage.outer, stage.outer.index(old), column),
        stores=(Store(whole, _with(store.position, axis, column), ir.substitute([store.value], loads)[0]),),
        nodes=tuple(dict.fromkeys(node for sibling in siblings for node in sibling.stage.nodes)),
    )


def _with(values: Sequence[Expr], place: int, value: Expr) -> tuple[Expr, ...]:
    return (*values[:place], value, *values[place + 1 :])
