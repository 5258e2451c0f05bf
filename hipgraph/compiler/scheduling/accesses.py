"""A flat stage's loads and stores, as choosing a schedule sees them."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hipgraph.compiler import ir
from hipgraph.compiler.ir import Buffer, Expr, Stage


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


def run_axis(access: Access, axes: Iterable[Expr]) -> Expr | None:
    return next((axis for axis in axes if ir.step_along(access.offset, axis) == 1), None)


def buffers_of(operand: Expr) -> list[Buffer]:
    return [expr.attr for expr in ir.postorder([operand]) if expr.op == "load"]
