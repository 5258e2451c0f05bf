"""The NumPy engine's training ops, attention and experts against PyTorch in float64. Gradients come from autograd."""

import math

import numpy as np
import pytest
from ops.trial import padded, random_convolution

from hipgraph.testing.cases.case import LAYOUTS

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


@pytest.fixture
def g(trial):
    return trial


def test_convolution_gradients(g, F):
    x_dim, w_dim, stride, dilation, pre, post = random_convolution(g)
    rank, groups = len(stride), x_dim[1] // w_dim[1]
    (x, tx), (w, tw) = g.leaf(x_dim), g.leaf(w_dim)
    for mode, weight in (("cross_correlation", tw), ("convolution", tw.flip(list(range(2, rank + 2))))):
        ty = getattr(F, f"conv{rank}d")(padded(F, tx, pre, post), weight, None, stride, 0, dilation, groups)
        dy, tdy = g.pair(ty.shape)
        settings = {"stride": stride, "dilation": dilation, "pre_padding": pre, "post_padding": post, "conv_mode": mode}
        dx, dw = g.conv_dgrad(dy, w, output_dim=x.dim, **settings), g.conv_wgrad(dy, x, output_dim=w.dim, **settings)
        g.expect_gradients((dx, dw), ty, (tx, tw), tdy)
    g.check()


def test_pool_gradients(g, F):
    rank = g.pick([1, 2, 3])
    window, stride = g.ints(1, 4, rank), g.ints(1, 3, rank)
    pre, post = ([g.pick(range(size)) for size in window] for _ in range(2))
    x, tx = g.leaf(g.ints(1, 3, 2) + g.ints(4, 9, rank))
    geometry = {"window": window, "stride": stride, "pre_padding": pre, "post_padding": post}

    def pooled(kind, values, fill=0.0):
        return getattr(F, f"{kind}_pool{rank}d")(padded(F, values, pre, post, fill), window, stride)

    average = pooled("avg", tx)
    dy, tdy = g.pair(average.shape)
    for padding_mode, fill in ("neg_inf_pad", -math.inf), ("zero_pad", 0.0):
        modes = {"padding_mode": padding_mode, "index_mode": g.pick(["flat", "window"])}
        index = g.resample(x, "maxpool", generate_index=True, **modes, **geometry)[1]
        g.expect_gradients([g.resample_bwd(dy, "maxpool", index=index, **geometry)], pooled("max", tx, fill), tx, tdy)
    for mode, ty in ("include", average), ("exclude", average / pooled("avg", tx.detach() * 0 + 1)):
        g.expect_gradients([g.resample_bwd(dy, f"avgpool_{mode}_padding", output_dim=x.dim, **geometry)], ty, tx, tdy)
    g.check()


def _varied(g, dim):
    """An input with no axis of stride 0. Rows of equal values would magnify rounding by 1 / sqrt(epsilon)."""
    x, tx = g.twin(g.draw(dim, "float64", g.pick(LAYOUTS[:5]), mean=1))
    return x, tx.requires_grad_()


def test_batchnorm(g, torch):
    dim = g.ints(3, 6, g.pick([2, 3, 4, 5]))
    (x, tx), (dy, tdy) = _varied(g, dim), g.pair(dim)
    (scale, tscale), (bias, tbias) = g.leaf(dim[1:2]), g.leaf(dim[1:2])
    (mean, tmean), (variance, tvariance) = g.pair(dim[1:2]), g.pair(dim[1:2], mean=5)
    results = g.batchnorm(x, scale, bias, 0.01, running_mean=mean, running_variance=variance, momentum=0.3)
    expected = torch.native_batch_norm(tx, tscale, tbias, tmean, tvariance, True, 0.3, 0.01)
    for result, value in zip(results, (*expected, tmean, tvariance), strict=True):
        g.expect(result, value.reshape(result.dim))
    g.expect_gradients(g.batchnorm_backward(dy, x, scale, *results[1:3]), expected[0], (tx, tscale, tbias), tdy)
    ty = torch.nn.functional.batch_norm(tx, None, None, tscale, tbias, training=True, eps=1e-5)
    g.expect_gradients(g.batchnorm_backward(dy, x, scale), ty, (tx, tscale, tbias), tdy)
    g.check()


def test_row_norms(g, F):
    dim = g.ints(3, 6, g.pick([2, 3, 4, 5]))
    trailing = dim[g.pick(range(1, len(dim))) :]
    (x, tx), (dy, tdy) = _varied(g, dim), g.pair(dim)
    (scale, tscale), (bias, tbias) = g.leaf(trailing), g.leaf(trailing)
    saved = g.layernorm(x, scale, bias, 0.01, forward_phase="training")[1:]
    for statistics, given, epsilon in (saved, None, 0.01), ((), 0.5, 0.5), ((), None, 1e-5):
        ty = F.layer_norm(tx, trailing, tscale, tbias, epsilon)
        g.expect_gradients(g.layernorm_backward(dy, x, scale, *statistics, epsilon=given), ty, (tx, tscale, tbias), tdy)

    y, inv_rms = g.rmsnorm(x, scale, bias, 0.01, forward_phase="training")
    ty = F.rms_norm(tx, trailing, tscale, 0.01)
    g.expect(y, ty + tbias)
    g.expect(g.rmsnorm(x, scale, epsilon=0.01)[0], ty)
    g.expect(inv_rms, (tx.square().mean(list(range(-len(trailing), 0)), True) + 0.01).rsqrt())
    gradients = g.rmsnorm_backward(dy, x, scale, inv_rms, compute_dbias=True)
    g.expect_gradients(gradients, ty + tbias, (tx, tscale, tbias), tdy)
    g.check()


def _band(g, torch, batch, queries, keys):
    """Random bounds and lengths as options, and as the mask that PyTorch takes."""
    left, right = g.pick([None, 0, 2, 5]), g.pick([None, 0, 0, 3])
    options = {"left_bound": left, "right_bound": right, "diagonal_alignment": g.pick(["top_left", "bottom_right"])}
    lengths = np.full((2, batch), [[queries], [keys]])
    if g.pick([False, True]):
        lengths = g.rng.integers(0, lengths, endpoint=True)
        options["seq_len_q"], options["seq_len_kv"] = (g.feed(row.reshape(-1, 1, 1, 1), "int32") for row in lengths)
    mask = torch.zeros(batch, 1, queries, keys, dtype=torch.bool)
    for b, (rows, columns) in enumerate(lengths.T.tolist()):
        diagonal, seen = (columns - rows) * (options["diagonal_alignment"] == "bottom_right"), torch.ones(rows, columns)
        seen = seen if right is None else seen.tril(diagonal + right)
        mask[b, 0, :rows, :columns] = seen if left is None else seen.triu(diagonal - left)
    return options, mask


def test_attention(g, torch, F):
    (batch, depth, v_depth), (queries, keys), heads = g.ints(1, 4, 3), g.ints(1, 14, 2), g.pick([1, 4, 6])
    k_heads, v_heads = (g.pick([n for n in range(1, 7) if heads % n == 0]) for _ in range(2))
    dims = (heads, queries, depth), (k_heads, keys, depth), (v_heads, keys, v_depth)
    (q, tq), (k, tk), (v, tv) = (g.leaf((batch, *dim)) for dim in dims)
    bias, tbias = g.leaf([g.pick([1, d]) for d in (batch, heads, queries, keys)][g.pick([0, 0, 1, 3]) :])
    options, mask = _band(g, torch, batch, queries, keys)
    scale = g.pick([0.25, -0.5, 1.5])
    options |= {"bias": bias, "attn_scale": g.pick([float, lambda value: g.parameter(value, "float64")])(scale)}
    o, stats = g.sdpa(q, k, v, generate_stats=True, **options)
    added = torch.where(mask, tbias, -math.inf)
    to = F.scaled_dot_product_attention(tq, tk, tv, added, scale=scale, enable_gqa=True)
    g.expect(o, to)
    g.expect(stats, (scale * tq @ tk.repeat_interleave(heads // k_heads, 1).mT + added).logsumexp(3, True))
    do, tdo = g.pair(o.dim)
    gradients = g.sdpa_backward(q, k, v, o, do, stats, compute_dbias=True, **options)
    g.expect_gradients(gradients, to, (tq, tk, tv, tbias), tdo)
    g.check()


def test_attention_with_alibi_sinks_and_dropout(g, torch):
    """PyTorch's own attention has none of them. A sink is one more column, which the softmax then drops."""
    exponents = g.pick([[8], [4, 8, 2], [2, 4, 6, 8], [2, 4, 6, 8, 1, 3]])
    batch, heads, (queries, keys) = g.pick([1, 2]), len(exponents), g.ints(1, 12, 2)
    (q, tq), (k, tk), (v, tv) = (g.leaf((batch, heads, rows, 4)) for rows in (queries, keys, keys))
    sink, tsink = g.pair((1, heads, 1, 1))
    kept, tkept = g.twin(g.whole((g.pick([1, batch]), g.pick([1, heads]), queries, keys), 0, 1, "float64"))
    options = {"use_causal_mask": True, "use_alibi_mask": True, "dropout_mask": kept, "dropout_scale": 1.7}
    o, stats = g.sdpa(q, k, v, generate_stats=True, sink_token=sink, **options)
    distance = torch.arange(keys) - torch.arange(queries)[:, None]
    logits = tq @ tk.mT / 2 + distance * 0.5 ** tq.new_tensor(exponents).view(-1, 1, 1)
    logits = torch.cat([logits.masked_fill(distance > 0, -math.inf), tsink.expand(batch, -1, queries, 1)], 3)
    to = (logits.softmax(3)[..., :-1] * tkept * 1.7) @ tv
    g.expect(o, to)
    g.expect(stats, logits.logsumexp(3, True))
    do, tdo = g.pair(o.dim)
    g.expect_gradients(g.sdpa_backward(q, k, v, o, do, stats, **options), to, (tq, tk, tv), tdo)
    g.check()


def test_experts(g, torch):
    """Each token visits `top_k` experts, and sorting the visits by expert gives the routing."""
    (tokens, depth, width), experts = g.ints(1, 9, 3), g.pick([2, 3, 5])
    top_k = g.pick([1, 2])
    (token, ttoken), (weight, tweight) = g.pair((1, tokens, depth)), g.leaf((experts, depth, width))
    chosen = g.rng.integers(experts, size=tokens * top_k)
    order = np.argsort(chosen)
    offsets = g.feed(np.searchsorted(chosen[order], range(experts)).reshape(-1, 1, 1), "int32")
    index, ks = (g.feed(part.reshape(1, -1, 1), "int32") for part in np.divmod(order, top_k))
    visits = torch.einsum("ork,rkn->orn", ttoken.repeat_interleave(top_k, 1), tweight[chosen])
    rows = g.gather(token, g.reshape(index, (-1,)), 1)
    g.expect(g.moe_grouped_matmul(token, weight, offsets, index), visits[:, order])
    g.expect(g.moe_grouped_matmul(rows, weight, offsets), visits[:, order])
    g.expect(g.moe_grouped_matmul(rows, weight, offsets, index, ks, top_k=top_k), visits)
    doutput, tdoutput = g.pair(visits.shape)
    g.expect_gradients([g.moe_grouped_matmul_bwd(doutput, rows, offsets)], visits[:, order], tweight, tdoutput)
    g.check()
