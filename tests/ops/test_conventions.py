"""The meanings that PyTorch cannot vouch for, with values worked out from the op reference."""

import math
import tracemalloc

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

from hipgraph import Quantization

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
LOWEST32, HIGHEST32, LOWEST64, HIGHEST64 = -(2**31), 2**31 - 1, -(2**63), 2**63 - 1


def value(tensor):
    """The elements of `tensor` on the NumPy engine, in row-major order."""
    g = tensor.graph
    g.out(tensor)
    return g.build(engine="numpy")(g.arrays)[tensor].ravel()


def check(tensor, expected):
    actual = value(tensor)
    if tensor.data_type.is_float:
        assert_array_equal(actual.astype(float), expected)
    else:
        assert actual.tolist() == expected


def row(g, values, dtype="float32"):
    return g.feed([[values]], dtype)


@pytest.mark.parametrize("source", ["float16", "bfloat16", "float32", "float64"])
def test_floats_truncate_and_saturate(g, source):
    x = g.feed([nan, inf, -inf, 1.75, -1.75, 256, -0.5], source)
    check(g.cast(x, "uint8"), [0, 255, 0, 1, 0, 255, 0])
    check(g.cast(x, "int8"), [0, 127, -128, 1, -1, 127, 0])
    check(g.cast(x, "int32"), [0, HIGHEST32, LOWEST32, 1, -1, 256, 0])
    check(g.cast(x, "int64"), [0, HIGHEST64, LOWEST64, 1, -1, 256, 0])
    check(g.cast(x, "bool"), [True] * 7)


def test_conversions_at_the_limits(g):
    check(g.cast(g.feed([2.0**31, 2.0**31 - 128], "float32"), "int32"), [HIGHEST32, 2**31 - 128])
    check(g.cast(g.feed([2.0**63, 2.0**63 - 1024], "float64"), "int64"), [HIGHEST64, 2**63 - 1024])
    wide = g.feed([2**32, 257, -1, 128], "int64")
    check(g.cast(wide, "int8"), [0, 1, -1, -128])
    check(g.cast(wide, "uint8"), [0, 1, 255, 128])
    check(g.cast(wide, "bool"), [True] * 4)


def test_each_tensor_is_rounded_to_its_own_type(g):
    check(g.feed([2048], "float16") + 1 + 1, [2048])
    check(g.cast(g.feed([100], "int8") * 2, "int32"), [-56])


def test_integer_arithmetic(g):
    a, b = g.feed([7, -7, 7, -7, 5, LOWEST32], "int32"), g.feed([2, 2, -2, -2, 0, -1], "int32")
    check(a / b, [3, -3, -3, 3, 0, LOWEST32])
    check(a + b, [9, -5, 5, -9, 5, HIGHEST32])
    check(g.abs(a), [7, 7, 7, 7, 5, LOWEST32])
    check(g.feed([2**62 + 3], "int64") / 2, [2**61 + 1])
    check(g.floor(g.feed([2**62 + 1], "int64")), [2**62 + 1])


def test_integer_contractions_are_exact_and_wrap(g):
    def dot(a, b, dtype):
        return g.feed([a], dtype) @ g.feed(np.transpose([b]), dtype)

    check(dot([127] * 2000 + [1], [127] * 2000 + [1], "int8"), [127 * 127 * 2000 + 1])
    check(dot([2**16, 3], [2**16, 5], "int32"), [15])
    check(dot([HIGHEST32, 1], [HIGHEST32, 1], "int32"), [2])
    check(dot([2**30 + 1, 1], [2**30 + 1, 1], "int64"), [2**60 + 2**31 + 2])
    check(g.conv_fprop(row(g, [255, 255], "uint8"), row(g, [255, 254], "uint8"), 1), [64770, 129795, 65025])


def test_comparisons_use_the_compute_type_and_logic_does_not(g):
    tiny = g.feed([1e-60, 0, nan], "float64")
    check(g.cmp_eq(tiny, 0, compute_data_type="float32"), [True, True, False])
    check(g.logical_not(tiny, compute_data_type="float32"), [False, True, False])
    check(g.binary_select(g.feed([1], "float32"), 2, tiny, compute_data_type="float32"), [1, 2, 1])


def test_select_keeps_integers_under_a_float_mask(g):
    check(g.binary_select(g.feed([2**24 + 1] * 2, "int32"), 3, g.feed([1, 0], "float32")), [2**24 + 1, 3])


def test_relu(g):
    x = g.feed([-inf, -3, -1, 0.5, 2, 3, inf, nan], "float32")
    check(g.relu(x), [0, 0, 0, 0.5, 2, 3, inf, nan])
    check(g.relu(x, lower_clip=-1, upper_clip=2), [-1, -1, -1, 0.5, 2, 2, 2, nan])
    check(g.relu(x, lower_clip=-1, upper_clip=2, negative_slope=0.5), [-inf, -2, -1, 0.5, 2, 2, 2, nan])
    dy = g.feed([inf] + [4] * 7, "float32")
    check(g.pointwise("relu_bwd", dy, x), [0, 0, 0, 4, 4, 4, 4, 4])
    settings = {"relu_lower_clip": -1, "relu_upper_clip": 2, "relu_lower_clip_slope": 0.5}
    check(g.pointwise("relu_bwd", dy, x, **settings), [inf, 2, 2, 4, 4, 0, 0, 4])


def test_activations_stay_finite(g):
    x = g.feed([-(2.0**127), 2.0**127], "float32")
    check(g.sigmoid(x), [0, 1])
    check(g.elu(x), [-1, 2.0**127])
    check(g.pointwise("sigmoid_bwd", 1, x), [0, 0])
    check(g.pointwise("swish_bwd", 1, x, swish_beta=4), [0, 1])
    for mode in ("softplus", "swish", "gelu", "gelu_approx_tanh"):
        check(g.pointwise(mode, x), [0, 2.0**127])
    for mode in ("softplus", "elu", "gelu", "gelu_approx_tanh"):
        check(g.pointwise(f"{mode}_bwd", 1, x), [0, 1])


def test_erf_is_accurate_in_doubles(g):
    x = np.concatenate([np.linspace(-7, 7, 20001), np.geomspace(1e-300, 1, 999), [inf, -inf, nan]])
    assert_allclose(value(g.erf(g.feed(x))), [math.erf(point) for point in x], rtol=2 * np.finfo(float).eps)


def test_gen_index(g):
    x = g.draw((2, 3), form="transposed")
    check(g.gen_index(x, 0), [0, 0, 0, 1, 1, 1])
    check(g.gen_index(x, -1), [0, 1, 2, 0, 1, 2])


def test_nan_propagates(g):
    x = g.feed([[1, nan, 0], [-inf, -inf, -inf]], "float32")
    check(g.max(x, 0.5), [1, nan, 0.5, 0.5, 0.5, 0.5])
    check(g.min(0.5, x), [0.5, nan, 0, -inf, -inf, -inf])
    for mode in ("add", "mul", "min", "max", "avg", "mul_no_zeros"):
        check(g.reduction(x, mode, 1), [nan, -inf])
    for mode in ("amax", "norm1", "norm2"):
        check(g.reduction(x, mode, 1), [nan, inf])
    check(g.softmax(x), [nan] * 6)
    check(g.softmax(g.feed([-inf, 1e30, 1e30], "float32")), [0, 0.5, 0.5])


def test_a_long_column_sums_as_well_as_a_row(g):
    check(g.reduction(g.feed([[2**24] * 2] + [[1, 1]] * 100, "float32"), "add", 0), [2**24 + 100] * 2)


@pytest.mark.parametrize(
    ("padding_mode", "expected", "flat", "window"),
    [
        ("neg_inf_pad", [-3, -1, -1, 0, 0], [0, 1, 1, 3, 3], [1, 1, 0, 1, 0]),
        ("zero_pad", [0, -1, -1, 0, 0], [-1, 1, 1, 3, 3], [0, 1, 0, 1, 0]),
    ],
)
def test_max_pool_padding(g, padding_mode, expected, flat, window):
    for index_mode, indices in (("flat", flat), ("window", window)):
        options = {"padding_mode": padding_mode, "generate_index": True, "index_mode": index_mode}
        y, index = g.resample(row(g, [-3, -1, -1, 0]), "maxpool", 2, 1, 1, **options)
        check(y, expected)
        check(index, indices)


def test_zero_padding_wins_in_its_place_in_the_scan(g):
    options = {"padding_mode": "zero_pad", "generate_index": True}
    check(g.resample(row(g, [0, -1]), "maxpool", 2, 2, 1, **options)[1], [-1, -1])
    check(g.resample(row(g, [0, -1]), "maxpool", 2, 2, 1, **options, index_mode="window")[1], [0, 1])


@pytest.mark.parametrize(
    ("dtype", "lowest"),
    [("float32", -3.4028234663852886e38), ("float16", -inf), ("int8", -128), ("uint8", 0), ("int64", LOWEST64)],
)
def test_a_window_of_only_padding(g, dtype, lowest):
    x, geometry = row(g, [5], dtype), {"window": 2, "pre_padding": 3}
    y, index = g.resample(x, "maxpool", **geometry, generate_index=True)
    check(y, [lowest, 5])
    check(index, [-1, 0])
    check(g.resample(x, "maxpool", **geometry, generate_index=True, index_mode="window")[1], [0, 1])
    check(g.max_pool(x, **geometry, padding_mode="zero_pad"), [0, 5])
    check(g.avg_pool(x, **geometry), [0, 2.5])
    check(g.avg_pool(x, **geometry, count_include_pad=False), [0, 5])


def test_pool_dims_may_be_chosen(g):
    x = row(g, [1, 2, 3, 4, 5])
    check(g.max_pool(x, 2).set_dim((1, 1, 1)), [2])
    check(g.avg_pool(x, 2).set_dim((1, 1, 4)), [1.5, 3.5, 2.5, 0])
    check(g.max_pool(x, 6, 2), [5])


def test_unpool_with_a_flat_index(g):
    x = row(g, [1, 2, 3, 4, 5, 6])
    check(g.max_unpool(x, row(g, [3, -1, 0, 4, 3, 2**32], "int64"), 2, output_dim=4), [3, 0, 0, 5])


def test_unpool_decodes_a_flat_index_in_the_plane_of_its_pool(g):
    y, index = g.resample(g.feed([[[[0, 0, 0, 7], [0, 5, 0, 0]]]], "float32"), "maxpool", 2, generate_index=True)
    check(g.max_unpool(y, index, 2, output_dim=(2, 3)), [0, 0, 0, 0, 5, 0])
    check(g.max_unpool(y, index, 2, output_dim=(2, 5)), [0, 0, 0, 7, 0, 0, 5, 0, 0, 0])


def test_unpool_with_a_window_index(g):
    """The targets are -1, 3, 3, none and 9."""
    x, index = row(g, [1, 2, 3, 4, 5]), row(g, [0, 2, 0, 3, 2], "uint8")
    check(g.max_unpool(x, index, 3, 2, 1, index_mode="window"), [0, 0, 0, 3, 0, 0, 0, 0, 0])
    check(g.max_unpool(x, index, 3, 2, 1, index_mode="window", output_dim=10), [0, 0, 0, 3, 0, 0, 0, 0, 0, 5])


def test_quantize_rounds_to_even_before_the_zero_point(g):
    x, q = g.feed([0.25, 0.75, -0.25, -0.75, 1000, -inf, nan], "float32"), Quantization(0.5, 3)
    check(g.quantize(x, q), [3, 5, 3, 1, 255, 0, 3])
    check(g.quantize(x, q, "int8"), [3, 5, 3, 1, 127, -128, 3])
    check(g.dequantize(g.feed([0, 3, 255], "uint8"), q), [-1.5, 0, 126])


def test_moving_data_does_no_arithmetic(g):
    x = g.feed([2**62 + 1, 2, 3], "int64")
    g.set_compute_data_type("float32")
    check(g.gather(x, g.feed([-4, -3, -1, 1, 3, 2**32], "int64")), [0, 2**62 + 1, 3, 2, 0, 0])
    check(g.reshape(x, (3, 1)).set_data_type("int8"), [1, 2, 3])


def peak_bytes(g):
    plan = g.build(engine="numpy")
    tracemalloc.start()
    try:
        plan(g.arrays)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_dead_intermediates_are_freed(g):
    x = g.draw((1 << 18,))
    for _ in range(50):
        x = -x
    g.out(x)
    assert peak_bytes(g) < 4 << 20


def test_patches_are_not_all_laid_out_at_once(g):
    """Those of either op would take 225 MB."""
    x = g.draw((1, 4, 256, 256))
    g.out(g.conv_fprop(x, g.draw((1, 4, 15, 15)), 7))
    g.out(g.max_pool(x, 15, 1, 7))
    assert peak_bytes(g) < 32 << 20


def test_attention_never_holds_all_of_its_scores(g):
    """They would take 144 MB, and so would each mask."""
    q = g.draw((1, 1, 6000, 4))
    options = {"use_causal_mask": True, "bias": g.draw((6000,)), "dropout_probability": 0.1, "seed": 1}
    o, stats = g.sdpa(q, q, q, generate_stats=True, **options)
    g.outs(g.sdpa_backward(q, q, q, o, q, stats, compute_dbias=True, **options))
    assert peak_bytes(g) < 48 << 20
