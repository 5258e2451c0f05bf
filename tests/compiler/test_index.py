"""The index simplifier, against Python's own arithmetic."""

import itertools
import operator
import random

import pytest

from hipgraph.compiler import ir

EXTENTS = (7, 12, 4)
VARS = [ir.var(name, extent) for name, extent in zip("xyz", EXTENTS, strict=True)]


def random_formula(rng, depth):
    """A function that works on plain integers and on expressions alike."""
    if not depth:
        return operator.itemgetter(rng.randrange(len(VARS)))
    a, b = random_formula(rng, depth - 1), random_formula(rng, rng.randrange(depth))
    c, d, shift = rng.choice([1, 2, 3, 4, 8, 12, -1, -4]), rng.choice([1, 2, 3, 4, 6, 8, 12, 48]), rng.randint(-9, 9)
    return rng.choice(
        [
            lambda p: a(p) * c + b(p) + shift,
            lambda p: a(p) * c + b(p),
            lambda p: a(p) // d,
            lambda p: (a(p) + shift) % d,
            lambda p: a(p) // d * d * c + a(p) % d * c,
            lambda p: a(p) * b(p),
        ]
    )


@pytest.mark.parametrize("seed", range(150))
def test_simplified_indices_keep_their_value_and_bounds(seed):
    formula = random_formula(random.Random(seed), 4)
    expr = formula(VARS)
    for point in itertools.product(*map(range, EXTENTS)):
        assert expr.lo <= formula(point) <= expr.hi
        assert ir.value_at(expr, dict(zip(VARS, point, strict=True))) == formula(point)
    # C and Triton divide toward zero, so they agree with Python only on these.
    assert all(e.args[0].lo >= 0 for e in ir.postorder([expr]) if e.op in ("floordiv", "mod"))


def test_a_reshape_of_dense_memory_cancels():
    flat, dims = ir.var("flat", 3 * 5 * 14), [ir.const(d) for d in (3, 1, 5, 14)]
    assert ir.ravel(ir.unravel(flat, dims), dims) is flat


def test_lanes_stay_contiguous_through_a_division():
    chunk, lane = ir.var("chunk", 100), ir.var("lane", 8)
    position = chunk * 8 + lane
    start = ir.run_along(position // 64 * 72 + position % 64, lane)
    assert ir.alignment(start) == 8


def test_masks_that_cannot_fail_vanish():
    assert ir.within(VARS[0] * 2 + 1, ir.const(14)) is ir.TRUE
    assert ir.within(VARS[0] * 2 + 2, ir.const(14)) is not ir.TRUE
    assert ir.within(VARS[0] + 14, ir.const(14)) is ir.FALSE
