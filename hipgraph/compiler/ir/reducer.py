"""Reductions. Their state is a tuple, as argmax, Welford's variance and the online softmax need."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce

from hipgraph.compiler.ir.algebra import apply, highest, is_nan, lowest, select
from hipgraph.compiler.ir.expr import Expr, Type, const, node

State = tuple[Expr, ...]


@dataclass(frozen=True)
class Reducer:
    """Each member of the state depends only on those before it, so reductions that start alike share them."""

    neutral: Callable[[Type], State]  # from the type of the first member
    combine: Callable[[State, State], State]  # associative and commutative
    append: Callable[[State, State], State] | None = None  # cheaper, if the second comes later in the sweep

    def over(self, variables: Iterable[Expr], *values: Expr) -> State:
        bound = tuple(variable for variable in variables if not variable.is_const)
        return picks(node("reduce", values[0].type, values, (self, bound))) if bound else values

    def identity(self, values: Sequence[Expr]) -> State:
        return self.neutral(values[0].type)[: len(values)]

    def where(self, mask: Expr, values: Sequence[Expr]) -> State:
        """`values` with the identity in their place where `mask` fails."""
        return tuple(select(mask, value, rest) for value, rest in zip(values, self.identity(values), strict=True))

    def absorb(self, state: State | None, terms: Sequence[State], in_order: bool) -> State:
        """The state after `terms`. None is the state before any."""
        if state is None or in_order:
            step = self.append if in_order and self.append else self.combine
            return reduce(step, terms if state is None else [state, *terms])
        return self.combine(state, reduce(self.combine, terms))  # the next pass then waits for only one step


@dataclass(frozen=True)
class Softmax(Reducer):
    """(score, 1, value) gives the largest score, and the sums of 1 and of value, weighted by exp(score - largest)."""

    exp: str = "exp"  # or "exp2", for scores in base 2

    def absorb(self, state: State | None, terms: Sequence[State], in_order: bool) -> State:
        """Rescales the sums once for all the terms."""
        return _weighted(self.exp, state or self.identity(terms[0]), terms)


def picks(reduction: Expr) -> State:
    return tuple(node("pick", value.type, (reduction,), member) for member, value in enumerate(reduction.args))


def _add(a: State, b: State) -> State:
    if b[0].op == "byte_dot":
        return (apply("byte_dot", *b[0].args[:2], a[0] + b[0].args[2]),)
    is_product = b[0].op == "mul" and b[0].type.is_float
    return (apply("fma", *b[0].args, a[0]) if is_product else a[0] + b[0],)


def _add_exactly(a: State, b: State) -> State:
    """Knuth's two-sum: the second member collects what each addition to the first rounds away."""
    total = a[0] + b[0]
    taken = total - a[0]
    return total, a[1] + (b[1] + ((a[0] - (total - taken)) + (b[0] - taken)))


def _beats(b: Expr, a: Expr) -> Expr:
    """Whether b is greater, with NaN above every number."""
    return ~(b <= a) & ~is_nan(a)


def _take(condition: Expr, a: State, b: State) -> State:
    return tuple(select(condition, y, x) for x, y in zip(a, b, strict=True))


def _pooled_moments(a: State, b: State) -> State:
    """Chan's update of (count, mean, sum of squared deviations)."""
    count, gap = a[0] + b[0], b[1] - a[1]
    shift = gap * (b[0] / apply("max", count, 1))
    return count, a[1] + shift, a[2] + b[2] + gap * a[0] * shift


def _weighted(exp: str, state: State, terms: Sequence[State]) -> State:
    peak = reduce(lambda a, b: apply("max", a, b), (term[0] for term in terms), state[0])
    base = select(peak.equals(lowest(peak.type)), 0, peak)
    sums = [member * apply(exp, state[0] - base) for member in state[1:]]
    for score, *values in terms:
        for place, value in enumerate(values):
            weight = apply(exp, score - base)
            weight, value = (weight * value.args[0], value.args[1]) if value.op == "mul" else (weight, value)
            sums[place] = apply("fma", weight, value, sums[place])
    return (peak, *sums)


def _softmax(exp: str) -> Softmax:
    return Softmax(lambda t: (lowest(t), const(0, t), const(0, t)), lambda a, b: _weighted(exp, a, [b]), exp=exp)


SUM = Reducer(lambda type: (const(0, type),), lambda a, b: (a[0] + b[0],), _add)
COMPENSATED_SUM = Reducer(lambda type: (const(0, type),) * 2, _add_exactly)
PRODUCT = Reducer(lambda type: (const(1, type),), lambda a, b: (a[0] * b[0],))
MAX = Reducer(lambda type: (lowest(type),), lambda a, b: (apply("max", a[0], b[0]),))
MIN = Reducer(lambda type: (highest(type),), lambda a, b: (apply("min", a[0], b[0]),))
FIRST_MAX = Reducer(
    lambda type: (lowest(type), highest(Type.I32)),
    lambda a, b: _take(_beats(b[0], a[0]) | (~_beats(a[0], b[0]) & (b[1] < a[1])), a, b),
    lambda a, b: _take(_beats(b[0], a[0]), a, b),  # so the position means nothing if every value is the lowest
)
MOMENTS = Reducer(lambda type: (const(0, type),) * 3, _pooled_moments)
SOFTMAX, SOFTMAX_BASE_2 = _softmax("exp"), _softmax("exp2")
