"""Attention, norms and gradients through one plan at several batch sizes and lengths."""

import numpy as np
import pytest

from hipgraph.testing.agreement import assert_agree
from hipgraph.testing.cases.attention import BOTTOM, CAUSAL
from hipgraph.testing.cases.case import Case

CALLS = [(2, 70), (1, 1), (3, 33), (2, 64), (3, 150), (1, 149)]  # batch and length


def attention(g, batch, length):
    q, k, v = (g.draw((batch, heads, length, 32), "float16", "tokens") for heads in (4, 2, 2))
    return g.sdpa(q, k, v, generate_stats=True, left_bound=40, **CAUSAL)


def decoding(g, batch, length):
    q, k, v = (g.draw((batch, 2, rows, 16)) for rows in (2, length, length))
    return g.sdpa(q, k, v, bias=g.draw((length,)), **CAUSAL, **BOTTOM)


def paged_attention(g, batch, length):
    table = g.whole((batch, 1, 19, 1), 0, 8, "int32")
    q, k, v = g.draw((batch, 2, 1, 16)), g.draw((9, 2, 8, 16)), g.draw((9, 2, 8, 16))
    lengths = {name: g.whole((batch, 1, 1, 1), 1, 2 * length, "int32") for name in ("seq_len_q", "seq_len_kv")}
    return g.sdpa(q, k, v, page_table_k=table, page_table_v=table, **lengths)


def ragged_attention(g, batch, length):
    starts = g.feed(np.reshape(range(batch + 1), (-1, 1, 1, 1)) * (length - length // 3), "int32")
    q, k, v = (g.draw((batch, 2, length, 16), form="tokens").set_ragged_offset(starts, 32) for _ in "qkv")
    return [g.sdpa(q, k, v)[0].set_stride(q.stride).set_ragged_offset(starts, 32)]


def attention_gradients(g, batch, length):
    q, do, k, v = (g.draw((batch, 2, rows, 16)) for rows in (length, length, length + 3, length + 3))
    options = {"bias": g.draw((length, length + 3)), "dropout_probability": 0.2, "seed": 5} | CAUSAL | BOTTOM
    o, stats = g.sdpa(q, k, v, generate_stats=True, **options)
    return g.sdpa_backward(q, k, v, o, do, stats, compute_dbias=True, **options)


def batchnorm(g, batch, length):
    x, dy = (g.draw((batch, 8, length, 5), form="channels_last") for _ in range(2))
    scale, bias, mean, variance = (g.uniform((8,), 0.5, 2) for _ in range(4))
    results = g.batchnorm(x, scale, bias, running_mean=mean, running_variance=variance)
    return *results, *g.batchnorm_backward(dy, x, scale, *results[1:3])


def layernorm(g, batch, length):
    return g.layernorm_backward(g.draw((batch, length, 24)), g.draw((batch, length, 24)), g.draw((24,)))


def rmsnorm(g, batch, length):
    x, dy, scale = g.draw((batch, length, 24)), g.draw((batch, length, 24)), g.draw((24,))
    y, inv_rms = g.rmsnorm(x, scale, forward_phase="training")
    return y, *g.rmsnorm_backward(dy, x, scale, inv_rms, compute_dbias=True)


def convolution_gradients(g, batch, length):
    x, w, dy = g.draw((batch, 4, length)), g.draw((6, 2, 3)), g.draw((batch, 6, (length + 1) // 2))
    return g.conv_dgrad(dy, w, 1, 2, output_dim=x.dim), g.conv_wgrad(dy, x, 1, 2, output_dim=w.dim)


def pool_gradients(g, batch, length):
    y, index = g.resample(g.draw((batch, 3, length, 6)), "maxpool", 3, 2, 1, generate_index=True)
    return g.resample_bwd(y, "maxpool", 3, 2, 1, index=index), g.resample_bwd(y, "avgpool_exclude_padding", 3, 2, 1)


def experts(g, batch, length):
    token, offsets = g.draw((1, batch * length, 16)), g.feed(np.reshape([0, length // 2, length], (3, 1, 1)), "int32")
    y = g.moe_grouped_matmul(token, g.draw((3, 16, 24)), offsets)
    return y, g.moe_grouped_matmul_bwd(y, token, offsets)


def block_scales(g, batch, length):
    y, scale = g.block_scale_quantize(g.draw((batch, 4 * length)), 4)
    return scale, g.identity(g.block_scale_dequantize(y, scale, 4))


def graph_of(network, batch, length):
    g = Case(network.__name__)
    g.outs(network(g, batch, length))
    return g


@pytest.mark.parametrize(
    "network",
    [
        *(attention, decoding, paged_attention, ragged_attention, attention_gradients),
        *(batchnorm, layernorm, rmsnorm, convolution_gradients, pool_gradients, experts, block_scales),
    ],
)
def test_smaller_shapes_agree_with_a_plan_built_for_them(engine, network):
    plan = graph_of(network, 3, 150).set_override_shape_enabled(True).build(engine=engine)
    for call in CALLS:
        fixed = graph_of(network, *call)
        wanted = fixed.build(engine="numpy")(fixed.arrays)
        results = {tensor.name: np.full_like(wanted[tensor], 99) for tensor in fixed.outputs}
        plan.execute(fixed.arrays | results)
        assert_agree(fixed, results, wanted)
