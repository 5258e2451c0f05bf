"""Turns positions into offsets, and merges the axes that are contiguous in every buffer."""

from dataclasses import replace

from hipgraph.compiler import ir
from hipgraph.compiler.ir import Expr, Stage, Store, Type, small_types
from hipgraph.plugin import SMALL_TYPES


def flatten(stage: Stage) -> Stage:
    """Afterwards each load and store has one index, small types move as bytes, and `outer` is in memory order."""
    stage = stage.mapped(lambda roots: ir.rewrite(roots, _flat_expr))
    stage = replace(stage, stores=tuple(map(_flat_store, stage.stores)))
    largest = max(stage.stores, key=lambda store: store.buffer.size)
    offset = ir.ZERO if largest.writes is ir.Writes.LARGEST else largest.position[0]
    used = frozenset().union(*(store.vars for store in stage.stores))
    outer = sorted(stage.outer, key=lambda axis: -ir.step_along(offset, axis))
    stage = replace(stage, outer=tuple(outer), inner=tuple(v for v in stage.inner if v in used))
    for slow_axis in reversed(range(0 if stage.nested_reductions or stage.window else len(stage.outer) - 1)):
        stage = _merged(stage, slow_axis) or stage
    return stage


def _flat_expr(expr: Expr) -> Expr:
    if expr.op == "narrow" and expr.args[0].op == "load" and expr.args[0].attr.data_type is expr.attr:
        return expr.args[0]
    if expr.op == "narrow" and expr.attr in SMALL_TYPES:
        return small_types.rounded(expr.args[0], expr.attr)
    if expr.op != "load":
        return expr
    mask, data_type = expr.args[0], expr.attr.data_type
    type = Type.I32 if expr.type is Type.BOOL or data_type in SMALL_TYPES else expr.type
    load = ir.node("load", type, (mask, expr.attr.offset(expr.args[1:])), expr.attr)
    return (
        ir.select(mask, small_types.decoded(load, data_type), 0)
        if data_type in SMALL_TYPES
        else ir.cast(load, expr.type)
    )


def _flat_store(store: Store) -> Store:
    value = store.value
    if value.op == "narrow" and value.attr is store.buffer.data_type:
        value = value.args[0]  # storing narrows anyway
    if store.buffer.data_type in SMALL_TYPES:
        value = small_types.encoded(value, store.buffer.data_type)
    value = ir.cast(value, Type.I32) if value.type is Type.BOOL else value
    return store._replace(position=(store.buffer.offset(store.position),), value=value)


def _merged(stage: Stage, slow_axis: int) -> Stage | None:
    slow, fast = stage.outer[slow_axis : slow_axis + 2]
    if not fast.extent.is_const:
        return None
    both = ir.var(f"{slow.attr[0]}_{fast.attr[0]}", slow.extent * fast.extent)
    quotient, remainder = both // fast.extent, both % fast.extent
    indices = [e for access in stage.loads for e in access.args] + [e for s in stage.stores for e in s.exprs[1:]]
    if not {quotient, remainder}.isdisjoint(ir.postorder(ir.substitute(indices, {slow: quotient, fast: remainder}))):
        return None
    merged = stage.substituted({slow: quotient, fast: remainder})
    return replace(merged, outer=(*stage.outer[:slow_axis], both, *stage.outer[slow_axis + 2 :]))
