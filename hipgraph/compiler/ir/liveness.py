"""Reads from a reduction's mask which part of its loop can matter, so that causal attention skips the rest."""

from collections.abc import Collection, Iterator
from functools import reduce
from typing import NamedTuple

from hipgraph.compiler.ir import index
from hipgraph.compiler.ir.algebra import every, select
from hipgraph.compiler.ir.expr import TRUE, ZERO, Expr, Type, const
from hipgraph.compiler.ir.reducer import SUM, Softmax


class LiveRange(NamedTuple):
    """For the last var of a reduction, over all the points of a tile."""

    begin: Expr  # every term before this is the identity
    end: Expr
    full_begin: Expr  # from here to full_end, all of `conditions` hold
    full_end: Expr
    conditions: list[Expr]


def live_range(reduction: Expr, tile: Collection[Expr]) -> LiveRange:
    """`tile` holds the vars that differ between the points which share the loop."""
    *others, variable = reduction.attr[1]
    lower: list[tuple[Expr, Expr]] = [(ZERO, ZERO)]
    upper, conditions, possible = [(variable.extent, variable.extent)], [], []
    for condition in _conjuncts(_gate(reduction)):
        if condition.op != "lt" or condition.args[0].type is not Type.INDEX or not condition.vars.isdisjoint(others):
            continue
        excess = condition.args[0] - condition.args[1]  # negative where the condition holds
        slope = index.terms(excess)[0].get(variable, 0)
        least, most = (_extreme(excess - variable * slope, tile, sign) for sign in (-1, 1))
        if abs(slope) > 1 or not least.vars.isdisjoint([variable, *tile]):
            continue
        if slope:
            conditions.append(condition)
            upper += [(-least, -most)] * (slope > 0)
            lower += [(least + 1, most + 1)] * (slope < 0)
        else:
            possible.append(least < 0)
    begin, full_begin = (reduce(index.maximum, bounds) for bounds in zip(*lower, strict=True))
    end, full_end = (index.maximum(reduce(index.minimum, bounds), ZERO) for bounds in zip(*upper, strict=True))
    return LiveRange(begin, select(every(possible), end, 0), full_begin, full_end, conditions)


def _gate(reduction: Expr) -> Expr:
    """The mask of the term, or of its first factor."""
    reducer, term = reduction.attr[0], reduction.args[0]
    if reducer is SUM and term.op in ("mul", "byte_dot"):
        term = term.args[0]
    is_selected = term.op == "select" and term.args[2] is reducer.identity(reduction.args)[0]
    if (is_selected and (reducer is SUM or isinstance(reducer, Softmax))) or (term.op == "load" and reducer is SUM):
        return term.args[0]
    return TRUE


def _conjuncts(mask: Expr) -> Iterator[Expr]:
    if mask.op == "and":
        for part in mask.args:
            yield from _conjuncts(part)
    else:
        yield mask


def _extreme(expr: Expr, tile: Collection[Expr], sign: int) -> Expr:
    """The largest value over the tile, or with sign -1 the smallest. Vars inside other terms stay."""
    steps, constant = index.terms(expr)
    parts = ((const(term.hi if c * sign > 0 else 0) if term in tile else term, c) for term, c in steps.items())
    return index.weighted_sum(parts, constant)
