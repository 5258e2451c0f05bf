"""The cudnn provider: what it claims and declines anywhere, and on a GPU how it shares a plan with cupy."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from needs import need, need_module

import hipgraph as hg
from hipgraph import ops
from hipgraph.plugin import GraphView
from hipgraph.testing import conformance_tests
from hipgraph.testing.cases import ALL
from hipgraph.testing.subject import Subject

need_module("hipgraph_cudnn")
from hipgraph_cudnn import CudnnEngine, groups, translate  # noqa: E402

BOTH = ["cudnn", "cupy"]


@pytest.fixture
def cupy():
    status = next(s for s in hg.engines() if s.name == "cudnn")
    need(status.available, f"engine cudnn: {status.reason}", "gpu")
    return need_module("cupy", "gpu")


test_conformance = pytest.mark.gpu(pytest.mark.usefixtures("cupy")(conformance_tests("cudnn", rest="cupy")))


def image(seed, dim=(2, 16, 12, 12)):
    """Channels-last halves that are small whole numbers, so that every engine's sums are exact."""
    values = np.random.default_rng(seed).integers(-1, 2, (dim[0], *dim[2:], dim[1]))
    return values.astype(np.float16).transpose(0, 3, 1, 2)


def network(**settings):
    """The first convolution reads the caller's array, and the second lies between kernels of cupy."""
    g = hg.Graph(**settings)
    y = g.tensor_like(image(0), name="x")
    for seed in (1, 2):
        y = g.conv_fprop(y, g.constant(image(seed, (16, 16, 3, 3))), bias=g.constant(np.ones(16, "half")), padding=1)
        y = g.max_pool(g.relu(y, upper_clip=6), 2)
    y.set_output().set_name("y")
    return g


def expected(x):
    return network().build("numpy")(x=x)["y"]


def largest_groups(graph):
    view = GraphView.of(graph)
    return [groups.around(node, view)[0] for node in view.nodes if type(node.op) in groups.ANCHORS]


def attention(length, **settings):
    g = hg.Graph(io_data_type="half", **settings)
    g.sdpa(*(g.tensor((1, 2, length, 64), name=name) for name in "qkv"))[0].set_output()
    return g


def test_a_bias_and_an_activation_join_their_convolution():
    for group in largest_groups(network()):
        assert [call.method for call in translate.translate(group).calls] == ["conv_fprop", "add", "relu"]


def test_a_sum_of_two_convolutions_goes_with_one_of_them():
    found = largest_groups(ALL["regular_two_branches-float16"]()[0])
    assert sorted(len(group.epilogue) for group in found) == [0, 2]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"use_alibi_mask": True, "use_causal_mask": True}, "ALiBi"),
        ({"right_bound": 0, "diagonal_alignment": "bottom_right"}, "no key"),
        ({"attn_scale": -1.0}, "scale"),
    ],
)
def test_attention_that_cudnn_would_compute_otherwise_is_declined(options, reason):
    g = hg.Graph(io_data_type="half")
    g.sdpa(g.tensor((1, 2, 128, 64)), g.tensor((1, 2, 64, 64)), g.tensor((1, 2, 64, 64)), **options)[0].set_output()
    with pytest.raises(hg.NotSupportedError, match=reason):
        translate.translate(largest_groups(g)[0])


@pytest.mark.parametrize("outer", [(65_536, 1), (1, 65_536)])
def test_more_batches_or_heads_than_its_grid_holds_are_declined(outer):
    g = hg.Graph(io_data_type="half")
    g.sdpa(*(g.tensor((*outer, 2, 8)) for _ in "qkv"))[0].set_output()
    (g.tensor((65_536, 2, 8)) @ g.tensor((65_536, 8, 8))).set_output()
    for group in largest_groups(g):
        with pytest.raises(hg.NotSupportedError, match="more than 65,535 batches"):
            translate.translate(group)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("training_graph-3", "a layout that cuDNN does not take"),
        ("matmul-ragged-float32", "TF32"),
        ("window_keeps_infinity_local-stem", "mishandles infinity"),
        ("window_keeps_infinity_local-groups", "mishandles infinity"),
    ],
)
def test_contractions_that_cudnn_would_get_wrong_are_declined(name, reason):
    methods = ("conv_fprop",) if name.startswith("window") else ("conv_wgrad", "matmul")
    group = next(g for g in largest_groups(ALL[name]()[0]) if g.anchor.op.method in methods)
    with pytest.raises(hg.NotSupportedError, match=reason):
        translate.translate(group)


@pytest.mark.parametrize(
    ("graph", "beats_cupy"),
    [(attention(2048), True), (attention(197), False), (attention(2048, is_override_shape_enabled=True), False)],
)
def test_only_long_attention_of_fixed_shape_outranks_cupy(graph, beats_cupy):
    view = GraphView.of(graph)
    assert (CudnnEngine().highest_rank(view.nodes[0], view) > 100) == beats_cupy


@pytest.mark.gpu
@pytest.mark.parametrize("name", [name for name in ALL if name.startswith("regular") and "float16" in name.split("-")])
def test_it_takes_every_anchor_of_the_regular_cases(cupy, name):
    """Conformance would pass an engine that declined them."""
    view, taken = Subject("cudnn").share(ALL[name]()[0])
    assert [str(node) for node in view.nodes if type(node.op) in groups.ANCHORS and node not in taken] == []


@pytest.mark.gpu
def test_defaults(cupy):
    assert network().build(device="cuda:0").engines == ["cupy"]
    assert attention(2048).build().engines == ["cudnn"]


@pytest.mark.gpu
def test_one_plan_spans_both_engines_with_new_arrays_on_each_call(cupy):
    plan = network().build(BOTH)
    assert plan.engines == BOTH
    arrays = [cupy.asarray(image(seed).transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2) for seed in range(4)]
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cupy.cuda.Device().synchronize()
        results = [plan(x=x)["y"] for x in arrays]
        stream.synchronize()
    for seed, y in enumerate(results):
        np.testing.assert_array_equal(y.get(), expected(image(seed)))


@pytest.mark.gpu
def test_eight_threads_share_a_plan_on_their_own_streams(cupy):
    plan = network().build(BOTH)

    def work(seed):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            x = cupy.asarray(image(seed).transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
            return [y.get(stream=stream) for y in [plan(x=x)["y"] for _ in range(20)]]

    with ThreadPoolExecutor(8) as pool:
        for seed, results in enumerate(pool.map(work, range(8))):
            np.testing.assert_array_equal(results, [expected(image(seed))] * 20)


@pytest.mark.gpu
def test_a_caller_can_capture_both_engines(cupy):
    """A capture refuses any copy through the host, and misses work on any other stream."""
    plan, held = network().build(BOTH), cupy.asarray(image(0).transpose(0, 2, 3, 1))
    y = plan(x=held.transpose(0, 3, 1, 2))["y"]
    call = plan.bind({"x": held.transpose(0, 3, 1, 2), "y": y})
    with cupy.cuda.Stream() as stream:
        stream.begin_capture()
        call()
        graph = stream.end_capture()
        held.set(image(5).transpose(0, 2, 3, 1))
        graph.launch()
        stream.synchronize()
    np.testing.assert_array_equal(y.get(), expected(image(5)))


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:autotuning")
def test_autotuning_across_both_engines_keeps_the_result(cupy, monkeypatch, tmp_path):
    monkeypatch.setenv("HIPGRAPH_CACHE_DIR", str(tmp_path))
    plan = network().build(device="cuda:0", autotune=True)
    np.testing.assert_array_equal(plan(x=image(3))["y"], expected(image(3)))
    assert network().build(device="cuda:0", autotune=True).explain() == plan.explain()


def test_operands_go_by_port_and_not_by_the_order_in_which_they_were_given():
    g = hg.Graph(io_data_type="half")
    product = g.tensor((16, 32)) @ g.tensor((32, 8))
    g.apply(ops.Pointwise(ops.PointwiseMode.SUB), {"in_1": product, "in_0": g.tensor((16, 8), name="z")}).set_output()
    recipe = translate.translate(*largest_groups(g))
    assert recipe.reads[dict(recipe.calls[-1].arguments)["a"].uid].name == "z"
