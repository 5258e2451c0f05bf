"""Finite values near the ends of their types, which must not overflow on the way to a finite result."""

import math

import numpy as np
import pytest


def test_a_huge_sink_takes_all_the_weight(g, compute):
    q, k, v = (g.draw((1, 1, 20, 16)) for _ in "qkv")
    o, stats = compute(*g.sdpa(q, k, v, generate_stats=True, sink_token=g.feed([[[[3e38]]]], "float32")))
    assert not o.any()
    assert (stats == np.float32(3e38)).all()


def test_a_huge_scale_picks_the_best_key(g, compute):
    q, v = g.feed([[[[0.5], [-0.5]]]], "float32"), g.feed([[[[3], [7]]]], "float32")
    assert compute(g.sdpa(q, q, v, 3e38)[0])[0].ravel().tolist() == [3, 7]


def test_batchnorm_of_a_huge_constant_is_its_bias(g, compute):
    x, scale, bias = (g.feed(values, "float32") for values in (np.full((5, 1), 3e38), [1], [2]))
    y, mean = compute(*g.batchnorm(x, scale, bias)[:2])
    assert (y == 2).all()
    assert mean.item() == np.float32(3e38)


@pytest.mark.parametrize(
    ("offsets", "multiplier", "wanted"),
    [
        ([2**61, 2**61 + 1, 2**61 + 2], 8, [0, 0]),
        ([-(2**61), 1, 2], 8, [0, 11.5]),
        ([0, 1, 2**61 + 1], 8, [3.5, 11.5]),
        ([0, 0, 2], 2**63 - 1, [0, 3.5]),
    ],
)
def test_a_huge_ragged_offset_does_not_wrap(g, compute, offsets, multiplier, wanted):
    """Every score is 0, so each result is the mean of the values that its entry reaches."""
    starts = g.feed(np.reshape(offsets, (3, 1, 1, 1)), "int64")
    v = g.feed(np.arange(16).reshape(2, 1, 8, 1), "float32").set_ragged_offset(starts, multiplier)
    assert compute(g.sdpa(g.draw((2, 1, 1, 1)), v, v, 0)[0])[0].ravel().tolist() == wanted


@pytest.mark.parametrize(("function", "ulps"), [("erf", 2), ("tanh", 2), ("sin", 4), ("tan", 5)])
@pytest.mark.parametrize("engine", ["opencl"], indirect=True)
def test_functions_are_accurate_whatever_their_neighbours_are(g, compute, function, ulps):
    sizes = np.concatenate(
        [10.0 ** g.rng.uniform(-37, 38, 20000), g.rng.uniform(0, 5, 40000), g.rng.uniform(0, 300, 4000)]
    )
    x = (g.rng.permutation(sizes) * g.rng.choice([-1, 1], sizes.size)).astype(np.float32)
    wanted = np.vectorize(getattr(math, function))(x.astype(float))
    (y,) = compute(getattr(g, function)(g.feed(x)))
    assert (np.abs(y - wanted) <= ulps * np.spacing(np.abs(wanted).astype(np.float32))).all()
