"""Reductions. Their state is a tuple, so that an argmax carries its position along."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from hipgraph.compiler.ir.algebra import apply, highest, is_nan, lowest, select
from hipgraph.compiler.ir.expr import Expr, Type, const, node

State = tuple[Expr, ...]
NOWHERE = highest(Type.I32)  # the position of an argmax that has seen nothing


@dataclass(frozen=True)
class Reducer:
    identity: Callable[[Type], State]  # from the type of the first member
    combine: Callable[[State, State], State]  # associative and commutative
    append: Callable[[State, State], State] | None = None  # cheaper, if the second comes later in the sweep

    def over(self, variables: Iterable[Expr], *values: Expr) -> State:
        bound = tuple(variable for variable in variables if not variable.is_const)
        if not bound:
            return values
        whole = node("reduce", values[0].type, values, (self, bound))
        return picks(whole)

    def where(self, mask: Expr, values: Sequence[Expr]) -> State:
        """`values` with the identity in their place where `mask` fails."""
        return tuple(select(mask, v, rest) for v, rest in zip(values, self.identity(values[0].type), strict=True))


def picks(reduction: Expr) -> State:
    return tuple(node("pick", value.type, (reduction,), member) for member, value in enumerate(reduction.args))


def _add(a: State, b: State) -> State:
    is_product = b[0].op == "mul" and b[0].type.is_float
    return (apply("fma", *b[0].args, a[0]) if is_product else a[0] + b[0],)


def _beats(b: Expr, a: Expr) -> Expr:
    """Whether b is greater, with NaN above every number."""
    return ~(b <= a) & ~is_nan(a)


def _take(condition: Expr, a: State, b: State) -> State:
    return tuple(select(condition, y, x) for x, y in zip(a, b, strict=True))


SUM = Reducer(lambda type: (const(0, type),), lambda a, b: (a[0] + b[0],), _add)
PRODUCT = Reducer(lambda type: (const(1, type),), lambda a, b: (a[0] * b[0],))
MAX = Reducer(lambda type: (lowest(type),), lambda a, b: (apply("max", a[0], b[0]),))
MIN = Reducer(lambda type: (highest(type),), lambda a, b: (apply("min", a[0], b[0]),))
FIRST_MAX = Reducer(
    lambda type: (lowest(type), NOWHERE),
    lambda a, b: _take(_beats(b[0], a[0]) | (~_beats(a[0], b[0]) & (b[1] < a[1])), a, b),
    lambda a, b: _take(_beats(b[0], a[0]) | a[1].equals(NOWHERE), a, b),
)
