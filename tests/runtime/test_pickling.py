"""Graphs and plans in other processes."""

import pickle

import numpy as np
import pytest
from needs import need_module
from numpy.testing import assert_array_equal

import hipgraph as hg
from hipgraph.testing.cases import ALL

RNG = np.random.default_rng(0)
WEIGHT = RNG.integers(-3, 4, (8, 3, 3, 4)).astype(np.float32).transpose(0, 3, 1, 2)


def network():
    g = hg.Graph("network")
    x = g.tensor((2, 4, 9, 9), data_type="float", name="x")
    g.max_pool(g.hard_sigmoid(g.conv_fprop(x, g.constant(WEIGHT), padding=1), 2**-6), 2).set_output().set_name("y")
    return g


def batch():
    return RNG.integers(-3, 4, (2, 4, 9, 9)).astype(np.float32)


@pytest.mark.parametrize("protocol", [4, 5])
@pytest.mark.parametrize("name", list(ALL)[::25])
def test_a_graph_comes_back_whole(name, protocol, tmp_path):
    graph, _ = ALL[name]()
    twin = pickle.loads(pickle.dumps(graph, protocol))
    for folder, each in (("a", graph), ("b", twin)):
        (tmp_path / folder).mkdir()
        each.validate().id = None
        each.save(tmp_path / folder / "g.bin")
    saved = [{path.name: path.read_bytes() for path in (tmp_path / folder).iterdir()} for folder in "ab"]
    assert saved[0] == saved[1]


def test_a_deep_graph_travels_with_its_tensors():
    g = hg.Graph()
    x = y = g.tensor((2,), data_type="int32")
    for _ in range(3000):
        y = -y
    y, twin, x = pickle.loads(pickle.dumps((y, g, x)))
    (y + 1).set_output()
    assert twin.build("numpy")({x: np.array([1, 2], np.int32)})[twin.outputs[0]].tolist() == [2, 3]
    assert len(g.nodes) == 3000


def test_a_plan_is_rebuilt_as_it_was_built(engine):
    g, x = network(), batch()
    plan = g.build(engine=engine)
    g.relu(g.outputs[0]).set_output()  # a later edit reaches neither
    twin = pickle.loads(pickle.dumps(plan))
    assert twin.explain() == plan.explain()
    results = pickle.loads(pickle.dumps(twin(x=x)))
    assert list(results) == ["y"]
    assert_array_equal(results["y"], plan(x=x)["y"])


@pytest.mark.parametrize("engine", ["opencl"], indirect=True)
def test_a_device_that_is_gone_is_chosen_anew(engine):
    import pyopencl as cl

    x, queue = batch(), cl.CommandQueue(cl.Context(cl.get_platforms()[0].get_devices()[:1]))
    plan = network().build(device=queue)
    twin = pickle.loads(pickle.dumps(plan))
    assert twin.device is not plan.device
    assert_array_equal(twin(x=x)["y"], plan(x=x)["y"])


def test_errors_keep_their_status():
    error = pickle.loads(pickle.dumps(hg.ExecutionError("no", "ALLOC_FAILED")))
    assert (str(error), error.status) == ("no", "ALLOC_FAILED")


@pytest.mark.parametrize("engine", ["opencl", pytest.param("cupy", marks=pytest.mark.gpu)], indirect=True)
def test_batches_run_on_dask_workers(engine):
    distributed = need_module("distributed", "gpu" if engine == "cupy" else "tools")
    plan, batches = network().build(engine=engine), [batch() for _ in range(6)]
    cluster = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.Client(**cluster) as client:
        shipped, workers = client.scatter(plan, broadcast=True), list(client.nthreads())
        futures = [
            client.submit(lambda plan, x: (plan.engines, plan(x=x)), shipped, x, workers=workers[number % 2])
            for number, x in enumerate(batches)
        ]
        for x, (engines, results) in zip(batches, client.gather(futures), strict=True):
            assert engines == [engine]
            assert_array_equal(results["y"], network().build("numpy")(x=x)["y"])
