"""Mistakes that engines of this kind keep making, each with its exact result."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hipgraph as hg
from hipgraph.plugin import HOST
from hipgraph.testing.agreement import assert_agree
from hipgraph.testing.cases.case import Case, laid_out
from hipgraph.testing.guard import run


@pytest.mark.large
def test_offsets_pass_32_bits(engine):
    x = np.zeros((2049, 1, 1024, 1024), np.float16)
    x[-1, -1, -1, -1] = 7
    g = hg.Graph()
    y = g.max_pool(g.tensor_like(x), 2).set_output()
    result = g.build(engine=engine)(x)[y]
    assert result[-1, -1, -1, -1] == 7
    assert np.count_nonzero(result.view(np.uint16)) == 1


def test_max_pool_keeps_nan(g, compute):
    planes = [np.insert([1.0, 5, 6], place, np.nan) for place in range(4)] + [[1, np.nan, np.nan, 6]]
    x = g.feed(np.reshape(planes, (1, 5, 2, 2)), "float32")
    y, index, alone = compute(*g.resample(x, "maxpool", 2, generate_index=True), g.max_pool(x, 2))
    assert np.isnan(y).all() and np.isnan(alone).all()
    assert index.ravel().tolist() == [0, 1, 2, 3, 1]


def test_neither_padding_nor_the_start_value_wins(g, compute):
    def pool(row, padding):
        return g.resample(g.feed([[row]], "float32"), "maxpool", 2, 2, padding, generate_index=True)

    results = compute(*pool([-3, -1, -2], 1), *pool([-np.inf, -np.inf], 0), *pool([-np.inf], 1))
    assert [r.ravel().tolist() for r in results] == [[-3, -1], [0, 1], [-np.inf], [0], [-np.inf], [0]]


def test_unpool_assigns_and_the_last_source_wins(g, compute):
    y, index = g.resample(g.feed([[[1, 9, 2]]], "float32"), "maxpool", 2, 1, generate_index=True)
    other = g.feed([[[5, 7]]], "float32")
    outside = g.max_unpool(other, g.feed([[[1, 1]]], "int32"), 2, 1, output_dim=3)
    results = compute(y, index, g.max_unpool(y, index, 2, 1), g.max_unpool(other, index, 2, 1), outside)
    assert [r.ravel().tolist() for r in results] == [[9, 9], [1, 1], [0, 9, 0], [0, 7, 0], [0, 7, 0]]


def test_only_the_gradient_of_a_pool_adds(g, compute):
    index = g.resample(g.feed([[[1, 9, 2]]], "float32"), "maxpool", 2, 1, generate_index=True)[1]
    (dx,) = compute(g.resample_bwd(g.feed([[[5, 7]]], "float32"), "maxpool", 2, 1, index=index))
    assert dx.ravel().tolist() == [0, 12, 0]


def test_the_stride_of_a_size_one_axis_means_nothing(engine):
    strides = [(2, 2, 1), (1, 1, 1), (99, 7, 1)]
    g = hg.Graph(io_data_type="float32")
    inputs = [g.tensor((1, 1, 2), stride) for stride in strides]
    outputs = [(g.max_pool(x, 2, 1, 1) * 2).set_output() for x in inputs]
    plan = g.build(engine=engine)
    for stride in strides:
        array = np.lib.stride_tricks.as_strided(np.float32([3, -4]), (1, 1, 2), [4 * s for s in stride])
        results = plan(array, array, array)
        assert [results[y].tolist() for y in outputs] == [[[[6, 6, -8]]]] * 3


def test_operands_need_not_share_a_layout(g, compute):
    def per_channel(*values):
        return g.feed(values, "float32")

    outputs, values = [], np.float32([1, 2, 3, 4]).reshape(1, 2, 1, 2)
    for source, target in itertools.product(("packed", "channels_last"), repeat=2):
        x, ones, bias = g.feed(values, form=source), per_channel(1, 1), per_channel(10, 20)
        for y in (g.bias(x, bias), g.batchnorm_inference(x, per_channel(0, 0), ones, ones, bias)):
            outputs.append(y.set_stride([s // 4 for s in laid_out(values, target).strides]))
    assert [y.ravel().tolist() for y in compute(*outputs)] == [[11, 12, 23, 24]] * 8


def test_unaligned_arrays_follow_aligned_ones(engine):
    g = hg.Graph(io_data_type="float32")
    x = g.tensor((8,))
    y = (x * 2).set_output()
    plan = g.build(engine=engine)
    for first_in, first_out in [(0, 0), (1, 1), (1, 0), (0, 1), (0, 0)]:
        source, target = (HOST.allocate(48).view(np.float32) for _ in range(2))
        source[:], target[:] = np.arange(12), -1
        plan.execute({x: source[first_in:][:8], y: target[first_out:][:8]})
        doubled = [2 * (first_in + n) for n in range(8)]
        assert target.tolist() == [-1] * first_out + doubled + [-1] * (4 - first_out)
        assert_array_equal(source, np.arange(12))


def test_variance_survives_a_large_mean(g, compute):
    def filled(value, count):
        return g.feed([value] * count, "float32")

    x = g.feed([[[10000, 10001, 10002, 10003]]], "float32")
    layer, mean, inv_variance = g.layernorm(x, filled(1, 4), filled(0, 4), 1e-5, forward_phase="training")
    statistics = filled(10001.5, 1), filled(1.25, 1), filled(1, 1), filled(0, 1)
    batch, training = g.batchnorm_inference_variance_ext(x, *statistics, 1e-5), g.batchnorm(x, *statistics[2:])[0]
    layer, batch, training, mean, inv_variance = compute(layer, batch, training, mean, inv_variance)
    expected = np.array([-1.5, -0.5, 0.5, 1.5]) / np.sqrt(1.25 + 1e-5)
    assert_allclose(layer.ravel(), expected, rtol=1e-6)
    assert_allclose(batch.ravel(), expected, rtol=1e-6)
    assert_allclose(training.ravel(), expected, rtol=1e-6)
    assert mean.item() == 10001.5
    assert_allclose(inv_variance.item(), 1 / np.sqrt(1.25 + 1e-5), rtol=1e-6)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sums_are_not_kept_in_half_precision(g, compute, dtype):
    g.set_compute_data_type(dtype)
    x = g.feed(np.ones((1, 1, 64, 64)), dtype)
    products = g.conv_fprop(x, x), g.reshape(x, (1, -1)) @ g.reshape(x, (-1, 1))
    results = compute(g.avg_pool(x, 64), g.reduction(x, "avg", (2, 3)), g.reduction(x, "add", (2, 3)), *products)
    assert [float(r.item()) for r in results] == [1, 1, 4096, 4096, 4096]


def column(g, values, dtype="float32"):
    return g.feed(np.reshape(values, (1, 1, -1, 1)), dtype)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_a_row_with_every_key_masked_is_zero(g, compute, dtype):
    q, k, v = (column(g, values, dtype) for values in ([0, 0], [1, 1], [1, 3]))
    bias = g.feed([[0, 0], [-np.inf, -np.inf]], dtype)
    o, stats = g.sdpa(q, k, v, bias=bias, generate_stats=True)
    shorter = g.sdpa(q, k, v, seq_len_q=column(g, 1, "int32"), seq_len_kv=column(g, 2, "int32"))[0]
    gradients = g.sdpa_backward(q, k, v, o, column(g, [1, 100], dtype), stats, bias=bias, compute_dbias=True)
    o, shorter, stats, dq, dk, dv, dbias = (r.ravel() for r in compute(o, shorter, stats, *gradients))
    assert o.tolist() == shorter.tolist() == [2, 0]
    assert_allclose(stats, [np.log(2), -np.inf], rtol=1e-6)
    assert dq.tolist() == dk.tolist() == [0, 0]
    assert_allclose([*dv, *dbias], [0.5, 0.5, -0.5, 0.5, 0, 0], rtol=1e-6)


def test_the_graph_says_where_the_causal_diagonal_lies(g, compute):
    operands = column(g, [0]), column(g, [1, 1, 1]), column(g, [3, 6, 9])
    results = (g.sdpa(*operands, use_causal_mask=True, diagonal_alignment=at)[0] for at in ("top_left", "bottom_right"))
    assert_allclose(np.ravel(compute(*results)), [3, 6], rtol=1e-6)


def test_the_running_variance_is_unbiased(g, compute):
    one, zero = g.feed([1], "float32"), g.feed([0], "float32")
    results = g.batchnorm(column(g, [1, 2, 3, 4]), one, zero, 0, running_mean=zero, running_variance=one, momentum=0.1)
    y, *statistics = compute(*results)
    assert_allclose(y.ravel(), np.array([-1.5, -0.5, 0.5, 1.5]) / np.sqrt(1.25), rtol=1e-6)
    assert_allclose(np.ravel(statistics), [2.5, 1.25**-0.5, 0.25, 16 / 15], rtol=1e-6)


def test_caches_tell_equal_shapes_apart(engine):
    """Each run changes one thing of the first, and is held to arithmetic that no cache has touched."""
    first = {"attn_scale": 0.25, "form": "packed", "dtype": "float32", "device": None, "use_causal_mask": False}
    changes = [{}, {"attn_scale": 0.5}, {"form": "tokens"}, {"dtype": "float16"}, {"dtype": "bfloat16"}]
    changes += [{"use_causal_mask": True}, {}]
    changes += [{"device": device.id} for status in hg.engines() if status.name == engine for device in status.devices]
    for change in changes:
        g, options = Case("caches"), first | change
        dtype, form, device = (options.pop(key) for key in ("dtype", "form", "device"))
        o = g.out(g.sdpa(*(g.draw((1, 2, 20, 16), dtype, form) for _ in "qkv"), **options)[0])
        q, k, v = (array.astype(float) for array in g.arrays.values())
        weights = np.exp(options["attn_scale"] * q @ k.mT) * (np.tri(20) if options["use_causal_mask"] else 1)
        expected = (weights @ v / weights.sum(-1, keepdims=True)).astype(o.data_type.numpy)
        assert_agree(g, run(g.build(engine=engine, device=device), g.arrays), {o.name: expected})
