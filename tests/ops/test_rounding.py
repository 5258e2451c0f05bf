"""Places where a rounding is easy to lose, to add, or to let pile up."""

import numpy as np
import pytest

import hipgraph as hg


def run(engine, build, *arrays):
    g = hg.Graph()
    build(g, *map(g.tensor_like, arrays)).set_output()
    (result,) = g.build(engine)(*arrays).values()
    return result


def test_a_long_odd_row_with_a_large_mean_normalizes_accurately(engine):
    x = np.random.default_rng(0).random((1, 3, 511, 511), np.float32) + 10
    ones, zeros = np.ones(x.shape[1:], np.float32), np.zeros(x.shape[1:], np.float32)
    y = run(engine, lambda g, *operands: g.layernorm(*operands)[0], x, ones, zeros)
    wide = x.astype(np.float64)
    np.testing.assert_allclose(y, (wide - wide.mean()) / np.sqrt(wide.var() + 1e-5), atol=2e-5)


@pytest.mark.parametrize("dim", [(1, 300007), (100000, 16)])
def test_a_long_softmax_sums_to_one(engine, dim):
    axis = int(np.argmax(dim))
    y = run(engine, lambda g, x: g.softmax(x, axis), np.random.default_rng(0).random(dim, np.float32))
    np.testing.assert_allclose(y.sum(axis, np.float64), 1, rtol=1e-6)


def test_a_sum_over_several_axes_stays_accurate_and_keeps_an_infinity(engine):
    x = np.full((65, 65, 65, 2), 0.1, np.float32)
    x[5, 6, 7, 1] = np.inf
    total = run(engine, lambda g, x: g.reduction(x, "add", (0, 1, 2)), x)
    np.testing.assert_allclose(total.ravel(), [65**3 * float(x.flat[0]), np.inf], rtol=1e-5)


def test_a_double_rounds_to_half_once(engine):
    x = np.array([1 + 2**-11 + 2**-30, 1 + 3 * 2**-11 - 2**-30, -1 - 2**-11, 1e300, 1e-300, np.nan])
    y = run(engine, lambda g, x: g.cast(x, "half"), x)
    np.testing.assert_array_equal(y, [1 + 2**-10, 1 + 2**-10, -1, np.inf, 0, np.nan])


def test_a_cast_rounds_a_number_too(engine):
    assert run(engine, lambda g, x: x + g.cast(0.1, "float"), np.zeros(1)).item() == float(np.float32(0.1))


def test_a_cast_still_rounds_when_its_result_is_quantized(engine):
    x, q = np.array([1, 2, 3, 4], np.float32), hg.Quantization(0.5, 3)
    assert run(engine, lambda g, x: g.cast(x * 0.3, "int32").set_quantization(q, "uint8"), x).tolist() == [3, 3, 3, 5]
    assert run(engine, lambda g, x: g.cast(x, "bool").set_quantization(q), x).tolist() == [5, 5, 5, 5]


def test_python_numbers_meet_narrow_types_without_surprise(engine):
    assert run(engine, lambda g, x: g.cmp_eq(x, 0.1), np.array([0.1, 0.2], np.float16)).tolist() == [True, False]
    assert run(engine, lambda g, x: g.max(x, 300), np.array([200], np.uint8)).tolist() == [300]


def test_a_cropped_unpool_follows_its_pool_under_an_override(engine):
    g = hg.Graph(is_override_shape_enabled=True)
    pooled = g.resample(g.tensor((1, 1, 6, 6), data_type="float"), "maxpool", 2, generate_index=True)
    g.max_unpool(*pooled, 2, output_dim=4).set_output()
    (y,) = g.build(engine)(np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)).values()
    assert y.ravel().tolist() == [cell if cell in (5, 7, 13, 15) else 0 for cell in range(16)]
