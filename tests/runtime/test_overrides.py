"""One plan for many shapes. Each result is compared with that of a plan built at the call's shape."""

import gc
import weakref

import numpy as np
import pytest
from runtime.mocks import Card, Mock, Provider, chain, whole

import hipgraph as hg
from hipgraph.runtime.discovery import provider_registered
from hipgraph.runtime.variants import MAX_BUILDS
from hipgraph.testing.agreement import assert_agree
from hipgraph.testing.cases.case import laid_out

X = whole(4, 6)


def pool_matmul(g, x):
    return [g.max_pool(g.relu(x) + 1, 2) @ g.constant(whole(1, 1, x.dim[3] // 2, 7), name="w")]


def classifier(g, x):
    y = g.relu(g.conv_fprop(x, g.constant(whole(8, 3, 3, 3)), padding=1, bias=g.constant(whole(8))))
    return [g.reshape(g.reduction(y, "max", (2, 3)), (-1, 8)) @ g.constant(whole(8, 5))]


def strided_conv(g, x):
    return [g.conv_fprop(x, g.constant(whole(4, 2, 3, 3)), padding=1, stride=2)]


def unpool(g, x):
    y, index = g.resample(x, "maxpool", 2, generate_index=True)
    return [g.max_unpool(y, index, 2), index]


def averages(g, x):
    return [g.avg_pool(x, 3, 2, 1, count_include_pad=False)]


def layernorm(g, x):
    return g.layernorm(x, g.constant(whole(16)), g.constant(whole(16, seed=1)), forward_phase="training")


def attention(g, x):
    return [g.softmax(x @ g.transpose(x, (0, 2, 1)) / 64) @ x]


def reductions(g, x):
    return [g.reduction(x, "avg", 0), x - g.reduction(x, "max", 1)]


def flatten(g, x):
    return [g.reshape(-x, (-1, 4))]


def positions(g, x):
    return [g.gather(x + g.gen_index(x, 0), g.constant(np.int32([-1, 0, 2, 5])))]


def pointwise(g, x):
    return [g.relu(x) - 1]


def mirrored(g, x):
    return [(-x).set_stride((x.dim[1], -1))]


def rounded_up_pool(g, x):
    return [-g.max_pool(x, 2).set_dim((x.dim[0], 2, 3, 3))]


# The function, the layout, the declared dims, and the dims of the calls.
NETWORKS = {
    "batches": (pool_matmul, "packed", (9, 3, 8, 8), [(n, 3, 8, 8) for n in (4, 1, 9, 2, 8, 7, 3)]),
    "classifier": (classifier, "packed", (4, 3, 9, 9), [(2, 3, 9, 9), (3, 3, 5, 7), (1, 3, 1, 1), (4, 3, 9, 9)]),
    "conv": (strided_conv, "channels_last", (3, 4, 11, 11), [(2, 4, 6, 9), (1, 4, 3, 2), (3, 4, 11, 11)]),
    "unpool": (unpool, "channels_last", (3, 4, 9, 9), [(2, 4, 9, 9), (3, 4, 5, 6), (1, 4, 2, 3)]),
    "averages": (averages, "packed", (2, 3, 9, 9), [(1, 3, 4, 7), (2, 3, 1, 2)]),
    "layernorm": (layernorm, "packed", (3, 13, 16), [(2, 13, 16), (3, 5, 16), (1, 1, 16)]),
    "attention": (attention, "packed", (2, 37, 8), [(2, 20, 8), (1, 1, 8), (1, 37, 8)]),
    "reductions": (reductions, "packed", (701, 33), [(300, 33), (1, 33), (2, 7), (700, 1)]),
    "flatten": (flatten, "packed", (5, 4, 3), [(2, 4, 3), (3, 2, 2), (1, 4, 1)]),
    "positions": (positions, "packed", (7, 5), [(3, 5), (1, 5), (6, 5)]),
    "vectors": (pointwise, "packed", (2, 64), [(2, 32), (1, 48), (2, 7), (2, 1), (2, 64)]),
    "gaps": (pointwise, "gaps", (4, 6), [(2, 6), (3, 3)]),
    "reversed": (pointwise, "reversed", (4, 6), [(2, 6), (1, 6), (4, 6)]),
    "reversed result": (mirrored, "packed", (4, 6), [(4, 6), (2, 6), (3, 5)]),
    "broadcast": (pointwise, "broadcast", (4, 6), [(2, 6), (3, 5)]),
    "chosen dims": (rounded_up_pool, "packed", (3, 2, 5, 5), [(2, 2, 5, 5), (1, 2, 5, 5)]),
}


def graph_of(network, example, **settings):
    g = hg.Graph(network.__name__, **settings)
    for number, tensor in enumerate(network(g, g.tensor_like(example, name="x"))):
        tensor.set_output().set_name(f"y{number}")
    g.exact = ()
    return g


def flexible(name):
    network, form, limit, _ = NETWORKS[name]
    return graph_of(network, laid_out(whole(*limit), form), is_override_shape_enabled=True)


def check_calls(plan, name):
    network, form, _, calls = NETWORKS[name]
    for seed, dim in enumerate(calls):
        x = laid_out(whole(*dim, seed=seed), form)
        fixed = graph_of(network, x)
        wanted, results = fixed.build("numpy")(x), plan(x)
        assert_agree(fixed, results, wanted)
        for result in results.values():
            result[...] = 99
        plan.execute({"x": x, **results})
        assert_agree(fixed, results, wanted)


@pytest.mark.parametrize("name", NETWORKS)
def test_smaller_shapes_agree_with_a_plan_built_for_them(engine, name):
    check_calls(flexible(name).build(engine), name)


@pytest.mark.parametrize("suffix", ["bin", "json"])
@pytest.mark.parametrize("name", NETWORKS)
def test_a_loaded_graph_still_follows_its_inputs(tmp_path, name, suffix):
    flexible(name).save(tmp_path / f"graph.{suffix}")
    check_calls(hg.load(tmp_path / f"graph.{suffix}").build("numpy"), name)


@pytest.mark.parametrize("name", NETWORKS)
def test_smaller_shapes_cross_devices(install, name):
    g = flexible(name)
    install(Mock("mock", Card(), only={node.name for node in g.nodes[::2]}))
    check_calls(g.build(["mock", "numpy"]), name)


def test_a_real_engine_shares_smaller_shapes_with_one_that_is_built_for_each(engine):
    g = flexible("batches")
    with provider_registered(Provider(Mock("mock", only={g.nodes[2].name}))):
        plan = g.build(["mock", engine])
    assert plan.engines == [engine, "mock"]
    check_calls(plan, "batches")


def test_every_batch_size_runs_on_one_set_of_kernels(engine, tmp_path, monkeypatch):
    monkeypatch.setenv("HIPGRAPH_CACHE_DIR", str(tmp_path))
    dim = (3, 10, 14)  # no other test has these, so no kernel is already loaded
    plan = graph_of(pool_matmul, whole(6, *dim), is_override_shape_enabled=True).build(engine)
    entries = set(tmp_path.rglob("*"))
    assert bool(entries) == (engine != "numpy")
    for batch in (6, 2, 5, 1):
        x = whole(batch, *dim, seed=batch)
        y = plan(x)["y0"]
        assert np.array_equal(y, graph_of(pool_matmul, x).build("numpy")(x)["y0"])
        plan.execute({"x": x, "y0": y})
    assert set(tmp_path.rglob("*")) == entries


def test_inputs_that_varied_together_may_later_broadcast(engine):
    g = hg.Graph(io_data_type="float", is_override_shape_enabled=True)
    scale = g.tensor(name="scale").set_as_runtime_parameter()
    (g.tensor((4, 6)) * scale - g.tensor((4, 6))).set_output().set_name("y")
    plan = g.build(engine)
    for first, second in [(3, 3), (3, 1), (1, 2), (4, 4)]:
        a, b = whole(first, 6), whole(second, 6, seed=1)
        assert np.array_equal(plan(first, a, b)["y"], a * first - b)
    with pytest.raises(hg.ExecutionError, match="the overridden shapes do not fit together: pointwise"):
        plan(1, X[:3], X[:2])


def test_an_override_reads_the_start_of_a_full_buffer_and_lasts_one_call(engine):
    plan, y = chain(is_override_shape_enabled=True).build(engine), np.full_like(X, 99)
    plan.execute({"x": X, "y": y}, overrides={"x": ((2, 6), (6, 1)), "y": ([2, 6], [6, 1])})
    assert np.array_equal(y, np.vstack([abs(2 - X[:2]), np.full((2, 6), 99)]))
    assert np.array_equal(plan(X, overrides={"x": ((3, 5), (5, 1))})["y"], abs(2 - X.flat[:15]).reshape(3, 5))
    assert np.array_equal(plan(X[:3, :5])["y"], abs(2 - X[:3, :5]))
    assert np.array_equal(plan(X)["y"], abs(2 - X))
    assert plan.inputs[0].dim == (4, 6)


def test_without_the_flag_only_the_declared_shape_runs():
    plan = chain().build("numpy")
    assert np.array_equal(plan(X, overrides={})["y"], abs(2 - X))
    with pytest.raises(hg.ExecutionError, match="needs set_override_shape_enabled"):
        plan(X, overrides={"x": ((2, 6), (6, 1))})
    with pytest.raises(hg.ExecutionError, match=r"has shape \(4, 6\)"):
        plan(X[:2])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"x": ((2, 6), (6, 1)), 0: ((2, 6), (6, 1))}, "'x' is overridden twice"),
        ({99: ((2, 6), (6, 1))}, "99 is not among"),
        ({"a::OUT_0": ((2, 6), (6, 1))}, "'a::OUT_0' is not among"),
        ({"x": ((12,), (1,))}, "its rank must stay 2"),
        ({"x": ((2, 6), (1,))}, "its rank must stay 2"),
        ({"x": ((0, 6), (6, 1))}, "each dim must be positive"),
        ({"x": ((-1, 6), (6, 1))}, "each dim must be positive"),
        ({"x": ((2, 7), (7, 1))}, r"at most the declared \(4, 6\)"),
        ({"x": ((2, 6), (0, 1))}, "must be positive"),
        ({"x": ((2, 6), (-6, 1))}, "must be positive"),
        ({"x": ((2, 6), (1, 2))}, "must keep the order"),
        ({"x": ((2, 6), (60, 1))}, "must not span more memory"),
        ({"x": ((2, 6), (6, 1))}, r"'y' is given as \(4, 6\), but the inputs give \(2, 6\)"),
        ({"y": ((2, 6), (6, 1))}, r"'y' is given as \(2, 6\), but the inputs give \(4, 6\)"),
        ({"y": ((4, 6), (2, 1))}, "overlap"),
        ({"x": (2, 6)}, "maps each tensor to"),
        ({"x": ((2.5, 6), (6, 1))}, "maps each tensor to"),
        (["x"], "maps each tensor to"),
    ],
)
def test_a_bad_override_is_refused_and_leaves_the_plan_intact(overrides, message):
    plan, y = chain(is_override_shape_enabled=True).build("numpy"), np.zeros_like(X)
    with pytest.raises(hg.ExecutionError, match=message):
        plan.execute({"x": X, "y": y}, overrides=overrides)
    assert not y.any()
    assert np.array_equal(plan(X[:3])["y"], abs(2 - X[:3]))


def test_an_override_must_match_an_array_that_is_not_a_full_buffer():
    with pytest.raises(hg.ExecutionError, match=r"has shape \(3, 6\), but the array has \(2, 6\)"):
        chain(is_override_shape_enabled=True).build("numpy")(X[:2], overrides={"x": ((3, 6), (6, 1))})


def test_a_reshape_to_fixed_dims_fixes_the_size():
    g = hg.Graph(io_data_type="float", is_override_shape_enabled=True)
    g.reshape(g.tensor((4, 6)), (4, 6)).set_output()
    with pytest.raises(hg.ExecutionError, match="do not fit together: reshape"):
        g.build("numpy")(X[:2])


def test_many_shapes_do_not_pile_up_builds(install):
    alive = weakref.WeakSet()

    class Watched(Mock):
        def build(self, part, device):
            steps = super().build(part, device)
            alive.add(steps[0])
            return steps

    install(Watched("mock", Card()))
    plan = chain(whole(3 * MAX_BUILDS, 2), is_override_shape_enabled=True).build("mock")
    for rows in [*range(1, 3 * MAX_BUILDS), 1]:
        x = whole(rows, 2)
        assert np.array_equal(plan(x)["y"], abs(2 - x))
    gc.collect()
    assert len(alive) <= MAX_BUILDS + 1
