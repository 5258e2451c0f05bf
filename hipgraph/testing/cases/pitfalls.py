"""Mistakes that engines of this kind keep making, each with its exact result."""

import itertools

import numpy as np
from numpy.typing import ArrayLike

from hipgraph.graph.tensor import Tensor
from hipgraph.testing.cases.case import Case, Library, cases, present, strides

PITFALLS: Library = {}
pitfall = cases([()], PITFALLS)

_CLOSE = 1e-6  # for results that a float cannot hold
_CENTRED = np.array([-1.5, -0.5, 0.5, 1.5])


def _floats(g: Case, values: ArrayLike) -> Tensor:
    return g.feed(values, "float32")


def _column(g: Case, values: ArrayLike, dtype: str = "float32") -> Tensor:
    return g.feed(np.reshape(values, (1, 1, -1, 1)), dtype)


@pitfall
def max_pool_keeps_nan(g: Case) -> None:
    planes = [np.insert([1.0, 5, 6], place, np.nan) for place in range(4)] + [np.array([1, np.nan, np.nan, 6])]
    x = _floats(g, np.reshape(planes, (1, 5, 2, 2)))
    y, index = g.indexed_pool(x, 2)
    g.states(y, np.nan)
    g.states(index, [0, 1, 2, 3, 1])
    g.states(g.max_pool(x, 2), np.nan)


@pitfall
def neither_padding_nor_the_start_value_wins(g: Case) -> None:
    rows: list[tuple[list[float], int, ArrayLike, ArrayLike]] = [
        ([-3, -1, -2], 1, [-3, -1], [0, 1]),
        ([-np.inf, -np.inf], 0, -np.inf, 0),
        ([-np.inf], 1, -np.inf, 0),
    ]
    for row, padding, maxima, places in rows:
        y, index = g.indexed_pool(_floats(g, [[row]]), 2, 2, padding)
        g.states(y, maxima)
        g.states(index, places)


@pitfall
def unpool_assigns_and_the_last_source_wins(g: Case) -> None:
    y, index = g.indexed_pool(_floats(g, [[[1, 9, 2]]]), 2, 1)
    other = _floats(g, [[[5, 7]]])
    g.states(y, [9, 9])
    g.states(index, [1, 1])
    g.states(g.max_unpool(y, index, 2, 1), [0, 9, 0])
    g.states(g.max_unpool(other, index, 2, 1), [0, 7, 0])
    g.states(g.max_unpool(other, g.feed([[[1, 1]]], "int32"), 2, 1, output_dim=3), [0, 7, 0])


@pitfall
def only_the_gradient_of_a_pool_adds(g: Case) -> None:
    index = g.resample(_floats(g, [[[1, 9, 2]]]), "maxpool", 2, 1, generate_index=True)[1]
    g.states(g.resample_bwd(_floats(g, [[[5, 7]]]), "maxpool", 2, 1, index=index), [0, 12, 0])


@pitfall
def the_stride_of_a_size_one_axis_means_nothing(g: Case) -> None:
    for stride in (2, 2, 1), (1, 1, 1), (99, 7, 1):
        x = _floats(g, [[[3, -4]]]).set_stride(stride)
        g.states(g.max_pool(x, 2, 1, 1) * 2, [6, 6, -8])
        g.states(g.relu(x), [3, 0])


@pitfall
def operands_need_not_share_a_layout(g: Case) -> None:
    for source, target in itertools.product(("packed", "channels_last"), repeat=2):
        x = g.feed(np.reshape([1, 2, 3, 4], (1, 2, 1, 2)), "float32", source)
        zeros, ones, bias = (_floats(g, pair) for pair in ([0, 0], [1, 1], [10, 20]))
        for y in g.bias(x, bias), g.batchnorm_inference(x, zeros, ones, ones, bias):
            g.states(y.set_stride(strides(x.dim, target)), [11, 12, 23, 24])


@cases(["float32", "float16"], PITFALLS)
def a_row_with_every_key_masked_is_zero(g: Case, dtype: str) -> None:
    q, k, v = (_column(g, values, dtype) for values in ([0, 0], [1, 1], [1, 3]))
    bias = g.feed(np.array([[0, 0], [-np.inf, -np.inf]]), dtype)
    o, stats = g.sdpa(q, k, v, bias=bias, generate_stats=True)
    g.states(o, [2, 0])
    g.states(stats, [np.log(2), -np.inf], _CLOSE)
    g.states(g.sdpa(q, k, v, seq_len_q=_column(g, 1, "int32"), seq_len_kv=_column(g, 2, "int32"))[0], [2, 0])
    gradients = g.sdpa_backward(q, k, v, o, _column(g, [1, 100], dtype), present(stats), bias=bias, compute_dbias=True)
    for gradient, values in zip(gradients, ([0, 0], [0, 0], [0.5, 0.5], [-0.5, 0.5, 0, 0]), strict=True):
        g.states(gradient, np.array(values), _CLOSE)


@pitfall
def the_graph_says_where_the_causal_diagonal_lies(g: Case) -> None:
    q, k, v = _column(g, [0]), _column(g, [1, 1, 1]), _column(g, [3, 6, 9])
    for corner, value in ("top_left", 3), ("bottom_right", 6):
        g.states(g.sdpa(q, k, v, use_causal_mask=True, diagonal_alignment=corner)[0], value, _CLOSE)


@pitfall
def variance_survives_a_large_mean(g: Case) -> None:
    x, inverse = _floats(g, [[[10000, 10001, 10002, 10003]]]), 1 / np.sqrt(1.25 + 1e-5)
    y, mean, inv_variance = g.layernorm(x, _floats(g, [1] * 4), _floats(g, [0] * 4), 1e-5, forward_phase="training")
    g.states(mean, 10001.5)
    g.states(inv_variance, inverse, _CLOSE)
    centre, variance, one, zero = (_floats(g, [value]) for value in (10001.5, 1.25, 1, 0))
    inference = g.batchnorm_inference_variance_ext(x, centre, variance, one, zero, 1e-5)
    for normalized in y, inference, g.batchnorm(x, one, zero)[0]:
        g.states(normalized, _CENTRED * inverse, _CLOSE)


@pitfall
def the_running_variance_is_unbiased(g: Case) -> None:
    x, one, zero = _column(g, [1, 2, 3, 4]), _floats(g, [1]), _floats(g, [0])
    results = g.batchnorm(x, one, zero, 0, running_mean=zero, running_variance=one, momentum=0.1)
    for result, values in zip(results, (_CENTRED / np.sqrt(1.25), 2.5, 1.25**-0.5, 0.25, 16 / 15), strict=True):
        g.states(result, values, _CLOSE)


@cases(["float16", "bfloat16"], PITFALLS)
def sums_are_not_kept_in_half_precision(g: Case, dtype: str) -> None:
    g.set_compute_data_type(dtype)
    x = g.feed(np.ones((1, 1, 64, 64)), dtype)
    for mean in g.avg_pool(x, 64), g.reduction(x, "avg", (2, 3)):
        g.states(mean, 1)
    for total in g.reduction(x, "add", (2, 3)), g.conv_fprop(x, x), g.reshape(x, (1, -1)) @ g.reshape(x, (-1, 1)):
        g.states(total, 4096)
