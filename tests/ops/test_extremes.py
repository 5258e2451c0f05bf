"""Finite values near the ends of their types, which must not overflow on the way to a finite result."""

import numpy as np
import pytest
from needs import need_module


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


ULPS = {"erf": 2, "tanh": 2, "sin": 4, "cos": 4, "tan": 5, "fmod": 0}  # OpenCL's limits, or our own functions'
ULPS |= dict.fromkeys(("asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "log1p", "expm1", "pow"), 4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("engine", ["opencl"], indirect=True)
def test_functions_are_accurate_whatever_their_neighbours_are(g, compute, dtype):
    torch, decades = need_module("torch"), np.finfo(dtype).maxexp * 0.29
    sizes = np.concatenate(
        [10.0 ** g.rng.uniform(-decades, decades, 9000), g.rng.uniform(0, 5, 20000), g.rng.uniform(0, 80, 4000)]
    )
    x = (g.rng.permutation(sizes) * g.rng.choice([-1, 1], sizes.size)).astype(dtype)
    operands = {name: [x, g.rng.uniform(-3, 3, x.size).astype(dtype)][: 1 + (name in ("pow", "fmod"))] for name in ULPS}
    results = compute(*(getattr(g, name)(*map(g.feed, arrays)) for name, arrays in operands.items()))
    for (name, arrays), y in zip(operands.items(), results, strict=True):
        with np.errstate(all="ignore"):
            wanted = getattr(torch, name)(*(torch.from_numpy(a).double() for a in arrays)).numpy().astype(dtype)
            is_close = np.abs(y - wanted) <= ULPS[name] * np.spacing(np.abs(wanted))
        assert (is_close | (y == wanted) | (np.isnan(y) & np.isnan(wanted))).all(), name
