"""Conversions to the small types, and block scales, with values worked out from the op reference."""

import ml_dtypes
import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_array_equal

from hipgraph.testing.cases.case import SMALL_FLOATS, dtype_of
from hipgraph.testing.cases.small_types import hard_values

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def check(results, *expected):
    for result, values in zip(results, expected, strict=True):
        assert_array_equal(result.astype(float).ravel(), values)


def converted(g, values, dtype):
    y = g.out(g.cast(g.feed(values), dtype))
    return g.build(engine="numpy")(g.arrays)[y]


@pytest.mark.parametrize("dtype", SMALL_FLOATS)
def test_values_in_range_round_as_in_ml_dtypes(g, dtype):
    values, limits = hard_values(dtype), ml_dtypes.finfo(dtype_of(dtype))
    values = values[
        (values >= (2.0**-126 if dtype == "fp8_e8m0" else float(limits.min))) & (values <= float(limits.max))
    ]
    assert_array_equal(converted(g, values, dtype).view(np.uint8), values.astype(dtype_of(dtype)).view(np.uint8))


@pytest.mark.parametrize("dtype", SMALL_FLOATS[:4])
def test_values_in_range_round_as_in_pytorch(g, torch, dtype):
    values = hard_values(dtype)
    values = values[np.abs(values) <= float(ml_dtypes.finfo(dtype_of(dtype)).max)]
    expected = torch.from_numpy(values).to(getattr(torch, dtype_of(dtype).name)).view(torch.uint8)
    assert_array_equal(converted(g, values, dtype).view(np.uint8), expected.numpy())


def test_conversions_saturate(g, compute):
    x = g.feed([1e30, -1e30, inf, -inf, nan], "float32")
    expected = {
        "fp8_e4m3": [448, -448, 448, -448, nan],
        "fp8_e5m2": [57344, -57344, inf, -inf, nan],
        "fp8_e4m3_fnuz": [240, -240, 240, -240, nan],
        "fp8_e5m2_fnuz": [57344, -57344, 57344, -57344, nan],
        "fp8_e8m0": [2.0**100, 2.0**-126, 2.0**127, 2.0**-126, nan],
        "fp6_e2m3": [7.5, -7.5, 7.5, -7.5, 0],
        "fp6_e3m2": [28, -28, 28, -28, 0],
        "fp4_e2m1": [6, -6, 6, -6, 0],
        "int4": [7, -8, 7, -8, 0],
    }
    results = compute(*(g.cast(x, dtype) for dtype in expected))
    check(results, *expected.values())
    assert [result.view(np.uint8)[-1] for result in results[5:]] == [0] * 4


def test_conversions_round(g, compute):
    ties = g.cast(g.feed([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5], "float32"), "fp4_e2m1")
    powers = g.cast(g.feed([1.49, 1.5, 3, 6, 0], "float32"), "fp8_e8m0")
    lowest = g.cast(g.feed(np.uint8([0, 127]).view(dtype_of("fp8_e8m0"))), "float64")
    through_float32 = g.cast(g.feed([2.5 + 2**-40]), "fp4_e2m1")
    truncated, wrapped = g.cast(g.feed([2.9, -2.9]), "int4"), g.cast(g.feed([8, -9, 23], "int32"), "int4")
    results = compute(ties, powers, lowest, through_float32, truncated, wrapped)
    check(results, [0, 1, 1, 2, 2, 4, 4], [1, 2, 4, 8, 2.0**-126], [2.0**-127, 1], [2], [2, -2], [-8, 7, 7])


def test_scales_round_up(g, compute):
    x = g.feed([[6, -2.5], [6.25, 1], [0, 0], [-6e4, 672], [inf, 1], [1, nan]], "float32")
    powers = g.block_scale_quantize(x, 2, data_type="fp4_e2m1")
    floats = g.block_scale_quantize(x, 2, data_type="fp4_e2m1", scale_data_type="fp8_e4m3")
    check(
        compute(*powers, *floats),
        [6, -2, 3, 0.5, 0, 0, -4, 0, 0, 0, 0, 0],
        [1, 2, 2.0**-126, 16384, nan, nan],
        [6, -2, 6, 1, 0, 0, -6, 1.5, 0, 0, 0, 0],
        [1, 1.125, 0, 448, nan, nan],
    )


def test_blocks_of_integers_round_to_even(g, compute):
    x = g.feed([[254, 1, 3, -5], [63.5, 0.3, -63.5, 0.75]], "float32")
    results = g.block_scale_quantize(g.transpose(x), 4, 0, data_type="int8", scale_data_type="float32")
    check(compute(*results), [127, 127, 0, 1, 2, -127, -2, 2], [2, 0.5])


def test_the_last_block_may_be_partial(g, compute):
    x, scale = g.feed([[1, 2, 3]] * 3, "int4"), g.feed([[1, 2], [-1, 0]], "float32")
    results = (g.identity(g.block_scale_dequantize(x, scale, (2, 2), is_negative_scale=flag)) for flag in (False, True))
    check(compute(*results), [1, 2, 6] * 2 + [-1, -2, 0], [0.5, 1, 0.75] * 2 + [2, 4, 3])
