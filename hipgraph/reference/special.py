"""Real functions that NumPy lacks."""

import math
from functools import cache

import numpy as np

from hipgraph.reference.numbers import Array

_ERF_IS_ONE = 6  # from here on, to the last bit of a double
_KNOTS_PER_UNIT = 128
_DEGREE = 7  # the next term is below 1e-20 within half a step of a knot


def erf(x: Array) -> Array:
    """A Taylor polynomial about the nearest knot of a table."""
    distance = np.minimum(np.abs(x, dtype=np.float64), _ERF_IS_ONE)
    knot = np.rint(np.fmin(distance, _ERF_IS_ONE) * _KNOTS_PER_UNIT).astype(np.intp)  # fmin keeps NaN in the table
    offset = distance - knot / _KNOTS_PER_UNIT
    y = np.zeros_like(offset)
    for coefficients in reversed(_erf_table()):
        y *= offset
        y += coefficients[knot]
    return np.asarray(np.copysign(y, x), x.dtype)


@cache
def _erf_table() -> list[Array]:
    """The Taylor coefficients at each knot t. Those past the first two follow from erf'' = -2 t erf'."""
    t = np.arange(_ERF_IS_ONE * _KNOTS_PER_UNIT + 1) / _KNOTS_PER_UNIT
    table = [np.array([math.erf(knot) for knot in t]), 2 / math.sqrt(math.pi) * np.exp(-t * t)]
    for n in range(_DEGREE - 1):
        table.append(-2 * (t * (n + 1) * table[n + 1] + n * table[n]) / ((n + 1) * (n + 2)))
    return table


def sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def sigmoid_slope(x: Array) -> Array:
    """s(x) (1 - s(x)), without the cancellation."""
    return np.asarray(sigmoid(x) * sigmoid(-x))


def normal_cdf(x: Array) -> Array:
    return np.asarray(0.5 * (1 + erf(x * math.sqrt(0.5))))


def normal_density(x: Array) -> Array:
    return np.asarray(np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi))
