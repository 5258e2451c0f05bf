"""Ops whose inputs say where to read and write, and dropout's stream, with values worked out from the op reference."""

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

from hipgraph import ops

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def check(results, *expected):
    for result, values in zip(results, expected, strict=True):
        assert_allclose(result.ravel(), values, rtol=1e-6)


def per_batch(g, *values):
    return g.feed(np.reshape(values, (-1, 1, 1, 1)), "int32")


def sequences(g, rows):
    """One head of depth 1. With keys of 0, attention averages the values that it sees."""
    return g.feed(np.array(rows)[:, None, :, None], "float32")


def test_nothing_beyond_a_length_is_read(g, compute):
    q, k = sequences(g, [[1, nan], [1, 1], [1, 1]]), sequences(g, [[0, 0, nan], [0, 0, 0], [nan] * 3])
    v = sequences(g, [[2, 4, nan], [3, 6, 9], [nan] * 3])
    options = {"seq_len_q": per_batch(g, 1, 9, 2), "seq_len_kv": per_batch(g, 2, 9, -1)}
    options |= {"use_causal_mask": True, "diagonal_alignment": "bottom_right"}
    o, stats = g.sdpa(q, k, v, generate_stats=True, **options)
    dv = g.sdpa_backward(q, k, v, o, sequences(g, [[2, nan], [2, 3], [1, 1]]), stats, **options)[2]
    counts = [np.log(2), -inf, np.log(2), np.log(3), -inf, -inf]
    check(compute(o, stats, dv), [3, 0, 4.5, 6, 0, 0], counts, [1, 1, 0, 2, 2, 1, 0, 0, 0])


def test_row_statistics_count_the_sink(g, compute):
    inputs = {"q": sequences(g, [[1, 1]]), "k": sequences(g, [[5, 5]]), "v": sequences(g, [[3, 6]])}
    inputs |= {"seq_len_q": per_batch(g, 1), "seq_len_kv": per_batch(g, 2), "scale": 0.5}
    op, ports = ops.Sdpa(attn_scale_value=9.0), ("o", "stats", "max", "sum_exp")
    plain, sunk = (g.add_node(op, inputs | {"sink_token": sink}, ports) for sink in (None, sequences(g, [[2.5]])))
    results = compute(*plain.values(), *sunk.values())
    check(results[:4], [4.5, 0], [2.5 + np.log(2), -inf], [2.5, -inf], [2, 0])
    check(results[4:], [3, 0], [2.5 + np.log(3), 2.5], [2.5, 2.5], [3, 1])


def test_a_missing_page_reads_as_zeros(g, compute):
    table = g.feed(np.reshape([2, 0, 1, 3, -1, 1], (3, 1, 2, 1)), "int32")
    options = {"seq_len_q": per_batch(g, 1, 1, 1), "seq_len_kv": per_batch(g, 3, 4, 3), "page_table_v": table}
    pages = sequences(g, [[1, nan], [8, 16], [2, 6]])
    o = g.sdpa(sequences(g, [[1]] * 3), sequences(g, [[0] * 4] * 3), pages, **options)[0]
    check(compute(o), [3, 6, 8 / 3])


@pytest.mark.parametrize(
    ("offsets", "expected"),
    [
        ([0, 1, 4], [1, 2, 3, 4, 0, 0]),
        ([1, 1, 3], [0, 2, 3, 0, 0, 0]),
        ([0, 4, 9], [1, 1.5, 7 / 3, 0, 10, 15]),  # 4 and 5 rows are cut to 3, and the last lies outside the buffer
        ([-1, 3, 2], [0] * 6),
    ],
)
def test_ragged_rows_are_one_flat_run(g, compute, offsets, expected):
    starts = per_batch(g, *offsets)
    q, k = (sequences(g, np.zeros((2, 3))).set_ragged_offset(starts) for _ in range(2))
    v = sequences(g, [[1, 2, 4], [6, 10, 20]]).set_ragged_offset(starts)
    o = g.sdpa(q, k, v, use_causal_mask=True)[0].set_ragged_offset(starts)
    check(compute(o), expected)


def test_packed_tokens_equal_padded_ones(g, compute):
    lengths, starts = [3, 0, 5], per_batch(g, 0, 3, 3, 8)
    is_real = np.arange(5) < np.reshape(lengths, (3, 1))
    tokens = np.full((4, 15, 2, 4), nan)
    tokens[:, :8] = g.rng.normal(size=(4, 8, 2, 4))
    spread = np.full((4, 3, 5, 2, 4), nan)
    spread[:, is_real] = tokens[:, :8]

    def attention(arrays, link, **options):
        q, k, v, do = (link(g.feed(array.swapaxes(1, 2), "float64", "tokens")) for array in arrays)
        o, stats = g.sdpa(q, k, v, generate_stats=True, **options)
        return [link(t.set_stride(q.stride)) for t in (o, *g.sdpa_backward(q, k, v, o, do, stats, **options))]

    packed = attention(tokens.reshape(spread.shape), lambda tensor: tensor.set_ragged_offset(starts, 8))
    padded = attention(
        spread, lambda tensor: tensor, seq_len_q=per_batch(g, *lengths), seq_len_kv=per_batch(g, *lengths)
    )
    packed, padded = np.reshape([result.swapaxes(1, 2) for result in compute(*packed, *padded)], (2, 4, 15, 8))
    assert_allclose(packed[:, :8], padded[:, is_real.ravel()], rtol=1e-12, atol=1e-13, equal_nan=False)
    assert not packed[:, 8:].any() and not padded[:, ~is_real.ravel()].any()


def test_dropout_follows_its_documented_stream(g, compute):
    seed, offset, dim = -(2**35) - 3, 2**40 + 9, (2, 3, 9, 11)

    def keeps(position):
        key = 0
        for word in (seed % 2**32, seed % 2**64 // 2**32, offset % 2**32, offset // 2**32, *position):
            key = (key + word + 0x9E3779B9) % 2**32
            for shift, factor in (16, 0x7FEB352D), (15, 0x846CA68B), (16, 1):
                key = (key ^ key >> shift) * factor % 2**32
        return key >> 8 >= 2**22

    keep = np.reshape([keeps(position) for position in np.ndindex(dim)], dim)
    assert abs(keep.mean() - 0.75) < 0.06
    # Equal scores, and identity matrices as values and as their gradient, lay the probabilities bare.
    q, k = (g.feed(np.zeros((2, 3, rows, 4)), "float32") for rows in dim[2:])
    v, do = (g.feed(np.broadcast_to(np.eye(rows, 11), (2, 3, rows, 11)), "float32") for rows in (11, 9))
    inputs = {"q": q, "k": k, "v": v, "seed": seed, "offset": offset}
    o, stats, dump = g.add_node(ops.Sdpa(dropout_probability=0.25), inputs, ("o", "stats", "rng_dump")).values()
    dv = g.sdpa_backward(q, k, v, o, do, stats, dropout_probability=0.25, seed=seed, offset=offset)[2]
    o, dump, dv, everything = compute(o, dump, dv, g.add_node(ops.Sdpa(), inputs, ("o", "rng_dump"))["rng_dump"])
    assert_array_equal(dump, keep)
    assert_array_equal(everything, 1)
    assert_allclose([o, dv.mT[:, :, :9]], [keep / 11 / 0.75] * 2, rtol=1e-6)


def test_the_inverse_dropout_scale_weighs_the_row_sum(g, compute):
    """P is 1, so dS = 3 * 5 * 2 - 3 * 7 * (2 * 0.25)."""
    values = {"q": 0, "k": 1, "v": 5, "o": 7, "do": 3, "stats": 0, "dropout_scale": 2, "dropout_scale_inv": 0.25}
    inputs = {port: sequences(g, [[value]]) for port, value in values.items()}
    check(compute(*g.add_node(ops.SdpaBackward(), inputs, ("dq", "dk", "dv")).values()), [19.5], [0], [6])


def test_experts_ignore_stray_routing(g, compute):
    def rows(values, dtype="int32"):
        return g.feed(np.reshape(values, (1, -1, 1)), dtype)

    # The groups are rows 1 to 2, none, row 3, and rows 4 to 5.
    offsets, token = g.feed(np.reshape([1, 3, -7, 4], (4, 1, 1)), "int32"), rows([nan, 2, 3, 4, 5, 6], "float32")
    operands = token, g.feed([[[10]], [[100]]], "float32"), offsets
    results = compute(
        g.moe_grouped_matmul(*operands),
        g.moe_grouped_matmul(*operands, rows([1, 5, -1, 6, 1])),
        g.moe_grouped_matmul(*operands, rows([2, 0, 0, 3, 1, 1]), rows([1, 1, 1, 0, 0, 2]), top_k=2),
        g.moe_grouped_matmul_bwd(token, token, offsets),
    )
    check(results, [0, 20, 30, 40, 500, 600], [0, 60, 0, 0, 200], [0, 30, 500, 0, 0, 0], [13, 0, 16, 61])


def test_a_pool_gradient_drops_an_index_outside_its_own_window(g, compute):
    dy, geometry = g.feed([[[1, 2, 4, 8, 16]]], "float32"), {"window": 2, "stride": 1, "padding": 1, "output_dim": 4}
    flat, window = g.feed([[[-1, 1, 1, 0, 4]]], "int32"), g.feed([[[0, 1, 0, 2, 0]]], "uint8")
    results = compute(
        g.resample_bwd(dy, "maxpool", index=flat, **geometry),
        g.resample_bwd(dy, "maxpool", index=window, index_mode="window", **geometry),
    )
    check(results, [0, 6, 0, 0], [0, 6, 0, 16])
