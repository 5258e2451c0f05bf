"""The rules of the gradients, the training norms, attention, block scales and experts."""

import re

import pytest

import hipgraph as hg


def ints(g, *dim):
    return g.tensor(dim, None, "int32")


def new(g, *dims):
    return [g.tensor(dim) for dim in dims]


Q, KV, IMAGE, CHANNELS, ROW = (2, 4, 5, 8), (2, 2, 7, 8), (2, 3, 4, 4), (1, 3, 1, 1), (1, 1, 1, 4)


def attend(g, q=Q, k=KV, v=KV, **options):
    return g.sdpa(*new(g, q, k, v), **options)


def lengths(g, batch=2):
    return {"seq_len_q": ints(g, batch, 1, 1, 1), "seq_len_kv": ints(g, batch, 1, 1, 1)}


def attend_backward(g, stats=(2, 4, 5, 1), do=Q, **options):
    return g.sdpa_backward(*new(g, Q, KV, KV, Q, do, stats), **options)


def experts(g, *routing, groups=2, **options):
    tokens, weight = new(g, (1, 6, 8), (2, 8, 3))
    return g.moe_grouped_matmul(tokens, weight, ints(g, groups, 1, 1), *(ints(g, *d) for d in routing), **options)


BROKEN = {
    "give (2, 3, 7, 7), but dy has dims (2, 3, 4, 4)": (
        lambda g: g.conv_dgrad(*new(g, IMAGE, (3, 2, 3, 3)), output_dim=(2, 2, 9, 9))
    ),
    "several filter sizes fit": lambda g: g.conv_wgrad(*new(g, IMAGE, (2, 2, 9, 9)), stride=2),
    "each channel needs more than one value": lambda g: g.batchnorm(*new(g, CHANNELS, CHANNELS, CHANNELS)),
    "need both running_mean= and running_variance=": (
        lambda g: g.batchnorm(*new(g, IMAGE, CHANNELS, CHANNELS), momentum=0.5)
    ),
    "scale must have dims (1, 3, 1, 1)": lambda g: g.batchnorm_backward(*new(g, IMAGE, IMAGE, ROW)),
    "inv_variance": lambda g: g.batchnorm_backward(*new(g, IMAGE, IMAGE, CHANNELS, CHANNELS)),
    "dy (2, 4, 5, 8) and": lambda g: g.layernorm_backward(*new(g, Q, IMAGE, ROW)),
    "scale (1, 3, 1, 1) must equal the last": lambda g: g.rmsnorm(*new(g, IMAGE, CHANNELS)),
    "inv_rms": lambda g: g.rmsnorm_backward(*new(g, IMAGE, IMAGE, ROW, CHANNELS)),
    "maxpool needs its index": lambda g: g.resample_bwd(g.tensor(IMAGE), "maxpool", 2),
    "only maxpool has an index": (
        lambda g: g.resample_bwd(g.tensor(IMAGE), "avgpool_include_padding", 2, index=ints(g, *IMAGE))
    ),
    "needs output_dim=": lambda g: g.resample_bwd(g.tensor(IMAGE), "maxpool", 2, index=ints(g, *IMAGE)),
    "the 3 heads of k (2, 3, 7, 8) do not divide q's 4": lambda g: attend(g, k=(2, 3, 7, 8)),
    "(2, 2, 7, 9)": lambda g: attend(g, k=(2, 2, 7, 9)),
    "there are 7 keys, but v (2, 2, 6, 8) holds 6": lambda g: attend(g, v=(2, 2, 6, 8)),
    "the bias (5, 6) does not broadcast": lambda g: attend(g, bias=g.tensor((5, 6))),
    "cannot be boolean": lambda g: attend(g, bias=g.tensor((5, 7), None, "bool")),
    "bounds must be at least -1": lambda g: attend(g, left_bound=-2),
    "use_causal_mask means right_bound=0": lambda g: attend(g, use_causal_mask=True, right_bound=2),
    "alibi_mask needs a causal mask": lambda g: attend(g, use_alibi_mask=True),
    "seq_len_kv": lambda g: attend(g, seq_len_q=ints(g, 2, 1, 1, 1)),
    "(3, 1, 1, 1)": lambda g: attend(g, **lengths(g, batch=3)),
    "a page table needs seq_len_q": lambda g: attend(g, page_table_k=ints(g, 2, 1, 1, 1)),
    "at least 0 and below 1": lambda g: attend(g, dropout_probability=1, seed=1),
    "needs seed and offset": lambda g: attend(g, dropout_probability=0.5),
    "sink_token": lambda g: attend(g, sink_token=g.tensor(CHANNELS)),
    "(2, 4, 7, 1)": lambda g: attend_backward(g, stats=(2, 4, 7, 1)),
    "dbias needs a bias": lambda g: attend_backward(g, compute_dbias=True),
    "block_size 3 must be positive and divide axis 3": lambda g: g.block_scale_quantize(g.tensor(Q), 3),
    "axis 4 is out of range": lambda g: g.block_scale_quantize(g.tensor(Q), 2, 4),
    "(2, 4, 5, 4)": lambda g: g.block_scale_dequantize(*new(g, Q, (2, 4, 5, 4)), 4),
    "must be virtual": lambda g: g.block_scale_dequantize(*new(g, Q, (2, 4, 5, 2)), 4).set_output(),
    "no multiple of 2 experts": lambda g: experts(g, groups=3),
    "mode gather needs token_index": lambda g: experts(g, mode="gather"),
    "top_k must be from 1 to the 2 experts": lambda g: experts(g, (1, 6, 1), (1, 6, 1), top_k=3),
    "first_token_offset": lambda g: g.moe_grouped_matmul_bwd(*new(g, (1, 6, 3), (1, 6, 8), (2, 1, 1))),
    "hipgraph's own namespace": lambda g: g.custom_op("hipgraph.softmax", new(g, Q)),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_rule_is_named(g, message):
    with pytest.raises(hg.InvalidGraphError, match=re.escape(message)):
        BROKEN[message](g)
        g.validate()


def paged(g):
    tables = {"page_table_k": ints(g, 2, 1, 3, 1), "page_table_v": ints(g, 2, 1, 2, 1)}
    return attend(g, k=(9, 2, 4, 8), v=(5, 1, 8, 6), generate_stats=True, **tables, **lengths(g))


DIMS = {
    "dgrad": (lambda g: [g.conv_dgrad(*new(g, IMAGE, (3, 2, 3, 3)), 1, 2)], [(2, 2, 7, 7)]),
    "wgrad": (lambda g: [g.conv_wgrad(*new(g, IMAGE, (2, 5, 8, 6)), dilation=2)], [(3, 5, 3, 2)]),
    "batchnorm": (lambda g: g.batchnorm(*new(g, IMAGE, (3,), (3,)))[:3], [IMAGE, CHANNELS, CHANNELS]),
    "rmsnorm": (lambda g: g.rmsnorm(*new(g, IMAGE, (4, 4)), forward_phase="training"), [IMAGE, (2, 3, 1, 1)]),
    "pool gradient": (lambda g: [g.resample_bwd(g.tensor(IMAGE), "avgpool_exclude_padding", 3, 2, 1)], [(2, 3, 7, 7)]),
    "paged attention": (paged, [(2, 4, 5, 6), (2, 4, 5, 1)]),
    "attention gradient": (
        lambda g: attend_backward(g, Q[:3], bias=g.tensor((5, 7)), compute_dbias=True),
        [Q, KV, KV, (5, 7)],
    ),
    "block scales": (lambda g: g.block_scale_quantize(g.tensor(Q), 2, 1), [Q, (2, 2, 5, 8)]),
    "gathered tokens": (lambda g: [experts(g, (1, 11, 1), groups=4)], [(1, 11, 3)]),
}


@pytest.mark.parametrize("name", DIMS)
def test_dims_are_inferred(g, name):
    build, expected = DIMS[name]
    results = build(g)
    g.validate()
    assert [result.dim for result in results] == expected


def test_hipdnns_unusual_strides_are_inferred(g):
    y, scale = g.block_scale_quantize(g.tensor((2, 64, 32, 32)), 32, 1, transpose=True)
    dweight = g.moe_grouped_matmul_bwd(*new(g, (1, 6, 3), (1, 6, 8)), ints(g, 2, 1, 1))
    o, _ = g.sdpa(g.tensor(Q, (160, 8, 32, 1)), *new(g, KV, KV))
    g.validate()
    assert [t.stride for t in (y, scale, dweight, o)] == [
        (64, 1, 4096, 128),
        (2, 1, 128, 4),
        (24, 1, 8),
        (160, 40, 8, 1),
    ]


def test_statistics_stay_wide_beside_half_precision():
    g = hg.Graph(io_data_type="half", intermediate_data_type="half")
    results = [*attend(g, generate_stats=True), *g.rmsnorm(*new(g, IMAGE, ROW), forward_phase="training")]
    g.validate()
    assert [str(result.data_type) for result in results] == ["half", "float"] * 2
