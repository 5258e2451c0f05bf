"""Drawing inputs and judging results."""

import cases
import numpy as np
import pytest
from ops.test_cases import in_doubles

import hipgraph as hg
from hipgraph.testing import Oracle, draw_inputs, resident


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
    device.download(getattr(target, "memory", target), result.view(np.uint8), device.stream(None))
    assert result.tolist() == [-1, -2, -3, -4]
