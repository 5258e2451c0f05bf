"""Index arithmetic, kept as sums of terms with known bounds.

The simplifier lets schedules be written naively: it cancels the divisions of a reshape against the
strides of a dense tensor, drops masks that cannot fail, and exposes contiguous, aligned runs.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

from hipgraph.compiler.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, Type, const, node, postorder, remembered

Terms = dict[Expr, int]


def terms(expr: Expr) -> tuple[Terms, int]:
    """The coefficient of each term, and the constant."""
    if expr.op == "sum":
        return dict(zip(expr.args, expr.attr[0], strict=True)), expr.attr[1]
    return ({}, expr.attr) if expr.is_const else ({expr: 1}, 0)


def weighted_sum(parts: Iterable[tuple[Expr, int]], constant: int = 0) -> Expr:
    total: Terms = {}
    for part, weight in parts:
        inner, offset = terms(part)
        constant += offset * weight
        for term, coefficient in inner.items():
            total[term] = total.get(term, 0) + coefficient * weight
    total = {term: coefficient for term, coefficient in total.items() if coefficient}
    for term, coefficient in total.items():
        if term.op == "mod" and term.args[1].is_const:  # (a // d) * d + a % d is a
            (dividend, divisor), quotient = term.args, term.attr
            if total.get(quotient) == coefficient * divisor.attr:
                rest = [(t, c) for t, c in total.items() if t is not term and t is not quotient]
                return weighted_sum([*rest, (dividend, coefficient)], constant)
    if not total:
        return const(constant)
    if not constant and list(total.values()) == [1]:
        return next(iter(total))
    ordered = sorted(total.items(), key=lambda item: (-abs(item[1]), item[0].rank))
    lo = constant + sum(c * (t.lo if c > 0 else t.hi) for t, c in ordered)
    hi = constant + sum(c * (t.hi if c > 0 else t.lo) for t, c in ordered)
    return node("sum", Type.INDEX, tuple(t for t, _ in ordered), (tuple(c for _, c in ordered), constant), (lo, hi))


@remembered
def add(a: Expr, b: Expr) -> Expr:
    return weighted_sum([(a, 1), (b, 1)])


@remembered
def subtract(a: Expr, b: Expr) -> Expr:
    return weighted_sum([(a, 1), (b, -1)])


@remembered
def multiply(a: Expr, b: Expr) -> Expr:
    (left, left_constant), (right, right_constant) = terms(a), terms(b)
    parts = [(term, c * right_constant) for term, c in left.items()]
    parts += [(term, c * left_constant) for term, c in right.items()]
    parts += [(_product(x, y), c * d) for x, c in left.items() for y, d in right.items()]
    return weighted_sum(parts, left_constant * right_constant)


def _product(a: Expr, b: Expr) -> Expr:
    factors = sorted((f for x in (a, b) for f in (x.args if x.op == "product" else [x])), key=lambda f: f.rank)
    corners = [x * y for x in (a.lo, a.hi) for y in (b.lo, b.hi)]
    return node("product", Type.INDEX, tuple(factors), bounds=(min(corners), max(corners)))


def floordiv(a: Expr, divisor: Expr) -> Expr:
    return _divide(a, divisor)[0]


def mod(a: Expr, divisor: Expr) -> Expr:
    return _divide(a, divisor)[1]


@remembered
def _divide(a: Expr, divisor: Expr) -> tuple[Expr, Expr]:
    """Quotient and remainder. What is left to divide at run time is never negative."""
    if a is divisor:
        return ONE, ZERO
    if not divisor.is_const:
        a = maximum(a, ZERO)  # a negative index is always masked, so any result will do for it
        if a.hi < divisor.lo:
            return ZERO, a
        return (
            node("floordiv", Type.INDEX, (a, divisor), bounds=(0, a.hi // max(divisor.lo, 1))),
            node("mod", Type.INDEX, (a, divisor), bounds=(0, min(a.hi, divisor.hi - 1))),
        )
    d = divisor.attr
    coefficients, constant = terms(a)
    rest = weighted_sum(((t, c) for t, c in coefficients.items() if c % d), constant)
    whole = weighted_sum(((t, c // d) for t, c in coefficients.items() if not c % d), rest.lo // d)
    rest -= rest.lo // d * d
    if rest.hi < d:
        return whole, rest
    # The low part of g * high + low, with low < g, only ever lands in the remainder.
    coefficients, constant = terms(rest)
    for g in sorted({math.gcd(c, d) for c in coefficients.values()} - {1}, reverse=True):
        low = weighted_sum(((t, c) for t, c in coefficients.items() if c % g), constant % g)
        if low.lo >= 0 and low.hi < g:
            high = weighted_sum(((t, c // g) for t, c in coefficients.items() if not c % g), constant // g)
            quotient, remainder = _divide(high, const(d // g))
            return whole + quotient, remainder * g + low
    if rest.op == "floordiv" and rest.args[1].is_const:
        quotient = floordiv(rest.args[0], rest.args[1] * d)
    else:
        quotient = node("floordiv", Type.INDEX, (rest, divisor), bounds=(0, rest.hi // d))
    return whole + quotient, node("mod", Type.INDEX, (rest, divisor), quotient, (0, d - 1))


def minimum(a: Expr, b: Expr) -> Expr:
    difference = a - b
    if difference.hi <= 0 or difference.lo >= 0:
        return a if difference.hi <= 0 else b
    return node("min", Type.INDEX, (a, b), bounds=(min(a.lo, b.lo), min(a.hi, b.hi)))


def maximum(a: Expr, b: Expr) -> Expr:
    difference = a - b
    if difference.hi <= 0 or difference.lo >= 0:
        return b if difference.hi <= 0 else a
    return node("max", Type.INDEX, (a, b), bounds=(max(a.lo, b.lo), max(a.hi, b.hi)))


@remembered
def less(a: Expr, b: Expr) -> Expr:
    if a.op == "var" and a.extent is b:
        return TRUE
    difference = a - b
    if difference.hi < 0 or difference.lo >= 0:
        return TRUE if difference.hi < 0 else FALSE
    coefficients, constant = terms(difference)
    if len(coefficients) > 1:  # a lane's place in its vector may not matter, and then the lanes share one mask
        low = min(coefficients, key=lambda term: abs(coefficients[term]))
        unit = math.gcd(*(c for term, c in coefficients.items() if term is not low))
        least, most = ((constant + coefficients[low] * end) // unit for end in (low.lo, low.hi))
        if least == most:
            return less(weighted_sum(((t, c // unit) for t, c in coefficients.items() if t is not low), least), ZERO)
    left = weighted_sum((t, c) for t, c in coefficients.items() if c > 0)
    right = weighted_sum(((t, -c) for t, c in coefficients.items() if c < 0), -constant)
    return node("lt", Type.BOOL, (left, right))


def within(position: Expr, extent: Expr) -> Expr:
    return (position >= 0) & (position < extent)


def ceildiv(a: Expr, divisor: int) -> Expr:
    return (a + (divisor - 1)) // divisor


def volume(extents: Iterable[Expr]) -> Expr:
    return math.prod(extents, start=ONE)


def ravel(position: Sequence[Expr], extents: Sequence[Expr]) -> Expr:
    """The row-major position."""
    flat = ZERO
    for coordinate, extent in zip(position, extents, strict=True):
        flat = flat * extent + coordinate
    return flat


def unravel(flat: Expr, extents: Sequence[Expr]) -> list[Expr]:
    """The coordinates of a row-major position that is in range."""
    position = [ZERO] * len(extents)
    axes = [axis for axis, extent in enumerate(extents) if extent is not ONE]
    for axis in reversed(axes[1:]):
        flat, position[axis] = _divide(flat, extents[axis])
    for axis in axes[:1]:
        position[axis] = flat
    return position


def alignment(expr: Expr) -> int:
    """The largest known divisor; 0 for the constant 0, which everything divides."""
    coefficients, constant = terms(expr)
    return math.gcd(constant, *coefficients.values())


def reach(expr: Expr) -> int:
    """A bound on the magnitude of the index and of its partial sums."""
    coefficients, constant = terms(expr)
    return abs(constant) + sum(abs(c) * max(term.hi, -term.lo) for term, c in coefficients.items())


def run_along(offset: Expr, lane: Expr) -> Expr | None:
    """The offset of lane 0, if successive lanes have successive offsets."""
    start = offset - lane
    return None if lane in start.vars else start


def value_at(expr: Expr, values: Mapping[Expr, int]) -> int:
    """An index as a number. Launch arguments not in `values` are at their limit, and other unknowns are 0."""
    known = dict(values)
    for e in postorder([expr], lambda e: e in values or e.type is not Type.INDEX):
        args = [known.get(arg, 0) for arg in e.args]
        match e.op:
            case "const" | "param":
                known[e] = e.hi
            case "sum":
                known[e] = e.attr[1] + sum(c * arg for c, arg in zip(e.attr[0], args, strict=True))
            case "product":
                known[e] = math.prod(args)
            case "floordiv" | "mod":
                known[e] = divmod(args[0], max(args[1], 1))[e.op == "mod"]
            case "min" | "max":
                known[e] = min(args) if e.op == "min" else max(args)
    return known.get(expr, 0)


@remembered
def step_along(offset: Expr, variable: Expr) -> int:
    """About how far `offset` moves for each step of `variable`."""
    return abs(value_at(offset, {variable: 1}) - value_at(offset, {})) if variable in offset.vars else 0
