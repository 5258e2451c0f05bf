"""Drawing inputs and judging results."""

import numpy as np
import pytest

import hipgraph as hg
from hipgraph.testing import Oracle, cases, draw_inputs, resident
from hipgraph.testing.agreement import in_doubles


def test_drawn_inputs_suit_their_readers():
    g = hg.Graph(io_data_type="float32")
    x = g.tensor((2, 30, 4, 4), (1000, 1, 200, 40), name="x")
    mean, variance, scale, bias = (g.tensor((30,), name=name) for name in ("mean", "variance", "scale", "bias"))
    epsilon = g.tensor(name="epsilon").set_as_runtime_parameter()
    y = g.batchnorm_inference_variance_ext(x, mean, variance, scale, bias, epsilon)
    y = g.max_unpool(y, g.tensor(x.dim, None, "uint8", name="cell"), 2, index_mode="window")
    y = g.gather(y, g.tensor((50,), None, "int64", name="rows"), axis=2)
    (y / g.sqrt(g.tensor((8,), name="radicand"))).set_output(True).set_name("out")

    inputs = draw_inputs(g)
    named = {tensor.name: inputs[tensor.uid] for tensor in g.inputs}
    assert named["x"].strides == (4000, 4, 800, 160)
    assert named["mean"].min() < 0 < min(named[name].min() for name in ("variance", "epsilon", "radicand"))
    assert set(named["cell"].flat) == set(range(4))
    assert set(named["rows"].flat) == set(range(8))
    assert np.isfinite(g.build("numpy")(inputs)["out"]).all()


@pytest.mark.parametrize("name", cases.ALL)
def test_an_engine_that_computes_in_doubles_passes(name):
    graph = cases.ALL[name]()[0]
    inputs = draw_inputs(graph)
    results, oracle = in_doubles(graph, {t.name: inputs[t.uid] for t in graph.inputs}), Oracle(graph, inputs)
    comparisons = [oracle.compare(tensor.uid, results[tensor.name]) for tensor in graph.outputs]
    assert [str(comparison) for comparison in comparisons if not comparison.passed] == []


def judge(build, x, actual):
    """Whether `actual` passes as the result of `build(g, x)`."""
    g = hg.Graph()
    source = g.tensor_like(x, uid=1)
    result = build(g, source).set_output(True).set_uid(2)
    return Oracle(g, {1: x}).compare(2, np.reshape(actual, result.dim).astype(result.data_type.numpy)).passed


def test_tolerance_follows_the_type():
    verdicts = [judge(hg.Graph.exp, np.zeros(1, dtype), 1.001) for dtype in (np.float16, np.float32)]
    assert verdicts == [True, False]


def test_tolerance_follows_the_length_of_a_sum():
    verdicts = [judge(lambda g, x: g.reduction(x, "avg", 0), np.ones(n, np.float32), 1.00002) for n in (4, 10_000)]
    assert verdicts == [False, True]


def test_exact_ops_have_no_tolerance():
    assert not judge(hg.Graph.relu, np.ones(1, np.float32), np.nextafter(np.float32(1), np.float32(2)))
    assert not judge(hg.Graph.abs, np.int64([2**60]), np.int64([2**60 + 1]))


@pytest.mark.parametrize(
    ("x", "actual", "passes"),
    [(np.nan, np.nan, True), (1, np.nan, False), (np.nan, 1, False), (np.inf, np.inf, True), (np.inf, 1e38, False)],
)
def test_nan_and_infinity_match_only_themselves(x, actual, passes):
    assert judge(hg.Graph.sqrt, np.float32([x]), actual) == passes


@pytest.mark.parametrize(("before", "allowed"), [(hg.Graph.exp, [1, 2, 3]), (hg.Graph.identity, [1])])
@pytest.mark.parametrize("index_mode", ["flat", "window"])
def test_an_index_may_name_a_near_maximum_only_after_inexact_arithmetic(before, allowed, index_mode):
    def index(g, x):
        return g.resample(before(g, x), "maxpool", 4, generate_index=True, index_mode=index_mode)[1]

    x = np.float32([[[0.9, 1, 1 - 1e-7, 1]]])
    assert [cell for cell in range(5) if judge(index, x, cell)] == allowed


def test_a_plan_takes_resident_arrays(engine):
    g = hg.Graph()
    g.neg(g.tensor((4,), None, "float32")).set_output(True)
    plan, result = g.build(engine), np.zeros(4, np.float32)
    (x,), (y,), device = plan.inputs, plan.outputs, plan.device
    source, target = resident(device, x, np.float32([1, 2, 3, 4])), resident(device, y)
    plan.execute({x.uid: source, y.uid: target})
    memory = target if isinstance(target, np.ndarray) else device.place(target.block, 0, y)
    device.download(memory, result.view(np.uint8), device.stream(None))
    assert result.tolist() == [-1, -2, -3, -4]


def drawn_by_name(g):
    inputs = draw_inputs(g)
    return {tensor.name: inputs[tensor.uid] for tensor in g.inputs}


def test_drawn_lengths_offsets_and_pages_agree():
    g = hg.Graph(io_data_type="float32")
    names = {"starts": (5, 1, 1, 1), "seq_len_q": (4, 1, 1, 1), "seq_len_kv": (4, 1, 1, 1)}
    names |= dict.fromkeys(("page_table_k", "page_table_v"), (4, 1, 5, 1))
    integers = {name: g.tensor(dim, None, "int32", name=name) for name, dim in names.items()}
    q = g.tensor((4, 2, 9, 8), (144, 8, 16, 1), name="q").set_ragged_offset(integers.pop("starts"))
    g.sdpa(q, *[g.tensor((3, 2, 4, 8), name="pages")] * 2, **integers)[0].set_output()
    drawn = {name: array.ravel() for name, array in drawn_by_name(g).items()}
    assert drawn["starts"].tolist() == [0, *np.cumsum(16 * drawn["seq_len_q"])]
    assert (drawn["seq_len_q"].max(), drawn["seq_len_kv"].max()) == (9, 20)
    assert 0 < drawn["seq_len_kv"].min() < 20
    assert set(drawn["page_table_k"]) == {0, 1, 2}


def test_drawn_routing_writes_each_row_once():
    g = hg.Graph(io_data_type="float32")
    names = {"offsets": (4, 1, 1), "index": (1, 12, 1), "ks": (1, 12, 1)}
    routing = [g.tensor(dim, None, "int32", name=name) for name, dim in names.items()]
    g.moe_grouped_matmul(g.tensor((1, 12, 5)), g.tensor((4, 5, 3)), *routing, top_k=2).set_output()
    offsets, index, ks = (drawn_by_name(g)[name].ravel().tolist() for name in names)
    assert offsets == sorted(offsets) and offsets[0] == 0 < offsets[-1] <= 12
    assert sorted(2 * row + k for row, k in zip(index, ks, strict=True)) == list(range(12))


def test_a_drawn_pool_index_loses_no_gradient():
    g = hg.Graph(io_data_type="float32")
    dy, index = g.tensor((2, 3, 5, 4), name="dy"), g.tensor((2, 3, 5, 4), None, "int32", name="index")
    g.resample_bwd(dy, "maxpool", 3, 2, 1, index=index, output_dim=(9, 8)).set_output().set_name("dx")
    assert g.build("numpy")(drawn_by_name(g) | {"dy": np.ones(dy.dim, np.float32)})["dx"].sum() == 120


def attention_gradient(data_type):
    g = hg.Graph(io_data_type=data_type)
    q, k, v, o, do = (g.tensor((1, 2, 48, 16), name=name) for name in ("q", "k", "v", "o", "do"))
    stats = g.tensor((1, 2, 48), None, "float32", name="stats")
    for name, gradient in zip(
        ("dq", "dk", "dv"), g.sdpa_backward(q * 3, k, v, o, do, stats, right_bound=0), strict=True
    ):
        gradient.set_output().set_name(name)
    return g


def test_drawn_attention_statistics_are_those_of_the_forward_pass():
    g = attention_gradient("float32")
    drawn = drawn_by_name(g)
    np.testing.assert_allclose(drawn["o"][:, :, 0], drawn["v"][:, :, 0], rtol=1e-6)  # the first query sees one key
    dv = g.build("numpy")(drawn | {"do": np.ones_like(drawn["do"])})["dv"]
    np.testing.assert_allclose(dv.sum(2), 48, rtol=1e-5)  # each query's weights sum to 1


@pytest.mark.parametrize(("data_type", "error"), [("float32", 1e-3), ("float16", 0.03), ("bfloat16", 0.25)])
def test_attention_gradients_that_are_a_little_off_fail(data_type, error):
    g = attention_gradient(data_type)
    inputs = draw_inputs(g)
    results, oracle = g.build("numpy")(inputs), Oracle(g, inputs)
    assert not any(oracle.compare(t.uid, results[t] * results[t].dtype.type(1 + error)).passed for t in g.outputs)


@pytest.mark.parametrize(("x", "allowed"), [(1.5, [1.5]), (1.55, [1.5]), (1.5625, [1.375, 1.5, 1.625])])
def test_a_float8_may_be_a_step_out_only_on_a_tie(x, allowed):
    def root(g, square):
        return g.sqrt(square).set_data_type("fp8_e4m3")

    assert [y for y in (1.375, 1.5, 1.625, 1.75) if judge(root, np.float32([x * x]), y)] == allowed
