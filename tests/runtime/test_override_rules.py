"""Under override shapes: the sizes that no shape rule decides, and the tensors that are not plain arrays."""

import numpy as np
import pytest
from runtime.mocks import whole

import hipgraph as hg
from hipgraph.runtime import variants
from hipgraph.runtime.partition import build_parts
from hipgraph.testing.cases.case import laid_out

AVERAGE = ("avgpool_include_padding", 2)


def flexible():
    return hg.Graph(io_data_type="float", is_override_shape_enabled=True)


def built(engine, **results):
    for name, tensor in results.items():
        tensor.set_output().set_name(name)
    return tensor.graph.build(engine)


def ones(*dim):
    return np.ones(dim, np.float32)


def column(*values):
    return np.int32(values).reshape(-1, 1, 1, 1)


def ragged(engine, heads, rows):
    g = flexible()
    offsets = g.tensor((3, 1, 1, 1), data_type="int32", name="offsets")
    q = g.tensor_like(laid_out(ones(2, heads, rows, 2), "tokens"), name="q").set_ragged_offset(offsets)
    return built(engine, o=g.sdpa(q, q, q)[0].set_stride(q.stride).set_ragged_offset(offsets))


def test_a_ragged_tensor_with_gaps_is_refused(engine):
    with pytest.raises(hg.ExecutionError, match="it is ragged, so its strides must leave no gaps"):
        ragged(engine, 2, 8)(q=laid_out(ones(2, 2, 8, 2), "tokens")[:, :, :4], offsets=column(0, 16, 32))


@pytest.mark.parametrize("form", ["tokens", "packed"])
def test_one_ragged_row_of_fewer_heads(engine, form):
    """A query with one key gives that key's value."""
    q = laid_out(np.arange(1, 9, dtype=np.float32).reshape(2, 2, 1, 2), form)
    assert np.allclose(ragged(engine, 4, 8)(q=q, offsets=column(0, 4, 8))["o"], q, rtol=1e-6, atol=0)


def test_statistics_may_omit_their_last_axes(engine):
    g = flexible()
    x, scale = g.tensor((4, 1, 6, 8), name="x"), g.constant(ones(8))
    mean = g.layernorm(x, scale, scale, forward_phase="training")[1].set_dim((4, 1, 6))
    stats = g.sdpa(x, x, x, 0, generate_stats=True)[1].set_dim((4, 1, 6))
    x = whole(2, 1, 3, 8)
    results = built(engine, mean=mean, stats=stats)(x)
    np.testing.assert_allclose(results["mean"], x.mean(-1), rtol=1e-6, strict=True)
    np.testing.assert_allclose(results["stats"], np.log(3 * ones(2, 1, 3)), rtol=1e-6, strict=True)


@pytest.mark.parametrize(("size", "wanted"), [(14, [1, 2] * 6 + [1, 1]), (13, [1, 2] * 6 + [1])])
def test_a_bound_image_gradient_may_have_any_size_that_fits(engine, size, wanted):
    g = flexible()
    dx = g.conv_dgrad(g.tensor((1, 1, 8), name="dy"), g.constant(ones(1, 1, 3)), 1, 2, output_dim=(1, 1, 15))
    plan, result = built(engine, dx=dx), ones(1, 1, size)
    plan.execute({"dy": ones(1, 1, 7), "dx": result})
    assert result.ravel().tolist() == wanted


def test_a_bound_pool_gradient_may_have_any_size_that_fits(engine):
    g = flexible()
    plan = built(engine, dx=g.resample_bwd(g.tensor((1, 1, 4), name="dy"), *AVERAGE, output_dim=8))
    plan.execute({"dy": ones(1, 1, 2), "dx": (dx := ones(1, 1, 5))})
    assert dx.ravel().tolist() == [0.5, 0.5, 0.5, 0.5, 0]
    with pytest.raises(hg.ExecutionError, match=r"given as \(1, 1, 8\), which does not fit resample_bwd"):
        plan.execute({"dy": ones(1, 1, 2), "dx": ones(1, 1, 8)})


@pytest.mark.parametrize("declared", [8, 9])
@pytest.mark.parametrize(("size", "wanted"), [(4, 0.5), (5, 0.4), (8, 0.5)])
def test_a_pool_gradient_follows_the_pools_input(engine, declared, size, wanted):
    g = flexible()
    x = g.tensor((1, 1, declared))
    dx = g.resample_bwd(g.avg_pool(x, 2), *AVERAGE, output_dim=x.dim)
    assert built(engine, y=g.reduction(dx, "avg", 2))(ones(1, 1, size))["y"].item() == pytest.approx(wanted)


def convolution_gradients(engine, size, taps):
    g = flexible()
    x, w = g.tensor((1, 2, size)), g.tensor((2, 2, taps))
    y = g.conv_fprop(x, w, 1, 2)
    dx = g.pointwise("relu_bwd", g.conv_dgrad(y, w, 1, 2, output_dim=x.dim), x)
    return built(engine, dx=dx, dw=g.conv_wgrad(y, x, 1, 2, output_dim=w.dim))


def test_convolution_gradients_follow_the_forward_operands(engine):
    plan = convolution_gradients(engine, 16, 4)
    for size, taps in (12, 4), (11, 4), (12, 3):
        x, w = whole(1, 2, size), whole(2, 2, taps, seed=1)
        results, wanted = plan(x, w), convolution_gradients("numpy", size, taps)(x, w)
        assert np.array_equal(results["dx"], wanted["dx"])
        assert np.array_equal(results["dw"], wanted["dw"])


def test_the_forward_node_may_be_added_last_and_read_a_result():
    g = flexible()
    dx = g.resample_bwd(g.tensor((1, 1, 4), name="dy"), *AVERAGE, output_dim=9)
    y = g.avg_pool(-g.reshape(g.tensor((9,), name="x"), (1, 1, -1)), 2)
    assert built("numpy", dx=dx, y=y)(dy=ones(1, 1, 2), x=ones(5))["dx"].ravel().tolist() == [0.5] * 4 + [0]


def test_an_unpool_follows_the_pools_input(engine):
    g = flexible()
    x = g.tensor((1, 1, 9))
    y = g.max_unpool(*g.resample(x, "maxpool", 2, generate_index=True), 2, output_dim=x.dim)
    assert built(engine, y=y)(np.float32([[[1, 2, 4, 3, 5]]]))["y"].ravel().tolist() == [0, 2, 4, 0, 0]


@pytest.mark.parametrize("method", ["resample_bwd", "max_unpool"])
class TestAFlatIndexFromOutside:
    FEED = (ones(1, 1, 2, 2), np.int32([[[[6, 8], [16, 18]]]]))
    WANTED = np.isin(np.arange(25), FEED[1]).reshape(1, 1, 5, 5)

    def scattered(self, g, method):
        dy, index = g.tensor((2, 1, 4, 4)), g.tensor((2, 1, 4, 4), data_type="int32")
        if method == "max_unpool":
            return g.max_unpool(dy, index, 2, output_dim=8)
        return g.resample_bwd(dy, "maxpool", 2, index=index, output_dim=8)

    def test_needs_the_results_size_unless_only_the_batch_shrinks(self, engine, method):
        plan = built(engine, dx=self.scattered(flexible(), method))
        with pytest.raises(hg.ExecutionError, match=r"output_dim \(2, 1, 8, 8\) no longer holds on axis 2"):
            plan(*self.FEED)
        dx = ones(1, 1, 5, 5)
        plan.execute(dict(zip((0, 1, "dx"), (*self.FEED, dx), strict=True)))
        assert np.array_equal(dx, self.WANTED)
        corners = np.arange(64, dtype=np.int32).reshape(1, 1, 8, 8)[..., ::2, ::2].copy()
        assert np.flatnonzero(plan(ones(1, 1, 4, 4), corners)["dx"]).tolist() == corners.ravel().tolist()

    def test_takes_it_from_an_input_of_the_same_declared_dims(self, engine, method):
        g = flexible()
        plan = built(engine, y=self.scattered(g, method) * g.tensor((2, 1, 8, 8)))
        assert np.array_equal(plan(*self.FEED, ones(1, 1, 5, 5))["y"], self.WANTED)

    def test_is_refused_if_two_such_inputs_differ(self, method):
        g = flexible()
        plan = built("numpy", dx=self.scattered(g, method), a=-g.tensor((2, 1, 8, 8)), b=-g.tensor((2, 1, 8, 8)))
        with pytest.raises(hg.ExecutionError, match="could have any of the dims"):
            plan(*self.FEED, ones(1, 1, 5, 5), ones(1, 1, 4, 4))


def test_rmsnorm_shrinks_with_a_1d_scale(engine):
    g = flexible()
    plan = built(engine, y=g.rmsnorm(g.tensor((2, 3, 8)), g.tensor((8,)), epsilon=0.0)[0])
    assert np.allclose(plan(2 * ones(1, 2, 3), np.float32([1, 2, 3]))["y"], [[[1, 2, 3]] * 2], rtol=1e-6, atol=0)


def paged(engine, pages, width=None, **options):
    """Every score is 0 and the value of key j is j, so n keys give (n - 1) / 2."""
    g = flexible()
    table, length = g.tensor((1, 1, pages, 1), data_type="int32"), g.constant(column(999))
    q, v = g.constant(0 * ones(1, 1, 1, 1)), g.constant(np.arange(80, dtype=np.float32).reshape(20, 1, 4, 1))
    options |= {"seq_len_q": length, "seq_len_kv": length, "bias": width and g.tensor((width,))}
    return built(engine, o=g.sdpa(q, v, v, page_table_k=table, page_table_v=table, **options)[0])


def first_pages(count):
    return np.arange(count, dtype=np.int32).reshape(1, 1, -1, 1)


@pytest.mark.parametrize("most", [None, 70])
def test_page_tables_of_every_width_share_their_builds(engine, most, monkeypatch):
    plan, builds = paged(engine, 20, max_seq_len_kv=most), []
    assert plan(first_pages(3))["o"].item() == pytest.approx(5.5)
    monkeypatch.setattr(variants, "build_parts", lambda *given: builds.append(given) or build_parts(*given))
    for pages in range(1, 21):
        assert plan(first_pages(pages))["o"].item() == pytest.approx((min(4 * pages, most or 80) - 1) / 2)
    assert engine == "numpy" or not builds


def test_a_narrower_bias_gives_the_number_of_paged_keys(engine):
    plan = paged(engine, 20, 78)
    for pages, width, keys in (20, 78, 78), (5, 17, 17), (9, 2, 2), (5, 1, 20):
        assert plan(first_pages(pages), 0 * ones(width))["o"].item() == pytest.approx((keys - 1) / 2)
    with pytest.raises(hg.ExecutionError, match=r"the bias \(9,\) does not broadcast"):
        plan(first_pages(2), ones(9))


def test_max_seq_len_kv_is_an_upper_limit_without_pages(engine):
    g = flexible()
    x = g.tensor((1, 1, 8, 1))
    plan = built(engine, o=g.sdpa(x, x, x, 0, max_seq_len_kv=8)[0])
    assert plan(np.float32([1, 2, 6]).reshape(1, 1, 3, 1))["o"].ravel() == pytest.approx([3] * 3)
