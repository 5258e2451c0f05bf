"""Graphs that are too large for a device, and a device that runs out of memory."""

import tracemalloc

import numpy as np
import pytest
from runtime.mocks import Card, Mock, chain, whole

import hipgraph as hg
from hipgraph import compiler
from hipgraph.plugin import HOST, GraphView
from hipgraph.reference.engine import NumpyEngine

X = whole(4, 6)
SIDE = 2**20  # a square of floats takes 4 TiB


def outer_sum(side=SIDE, **settings):
    g = hg.Graph(io_data_type="float", **settings)
    return g, g.tensor((side, 1), name="a") + g.tensor((1, side), name="b")


def huge_input():
    g = hg.Graph(io_data_type="float")
    g.reduction(g.tensor((SIDE, SIDE), name="x"), "add", axes=(0, 1)).set_output()
    return g


def huge_output():
    g, y = outer_sum()
    y.set_output()
    return g


def huge_intermediate():
    """It is costly, and is read along both axes, so no engine fuses it away."""
    g = hg.Graph(io_data_type="float")
    x = g.tensor((SIDE, 64)) @ g.tensor((64, SIDE))
    for axis in range(2):
        g.reduction(x, "max", axes=(axis,)).set_output()
    return g


@pytest.mark.parametrize("make", [huge_input, huge_output, huge_intermediate])
def test_a_graph_beyond_the_devices_memory_is_refused_before_allocating(engine, make):
    graph = make()
    tracemalloc.start()
    try:
        with pytest.raises(hg.NotSupportedError, match=r"needs at least [\d,]{17} bytes.* has [\d,]+") as caught:
            graph.build(engine)
        assert tracemalloc.get_traced_memory()[1] < 2**27
    finally:
        tracemalloc.stop()
    assert caught.value.status == "ALLOC_FAILED"
    assert np.array_equal(chain().build(engine)(X)["y"], abs(2 - X))


@pytest.mark.parametrize("make", [huge_input, huge_output, huge_intermediate])
def test_autotuning_refuses_it_before_it_times_anything(install, make):
    card = install(Mock("mock", Card())).device
    install(Mock("rival", card))
    card.memory_bytes = 2**34
    with pytest.raises(hg.NotSupportedError, match="needs at least"):
        make().build(autotune=True)
    assert card.allocations == []


def test_intermediates_that_a_step_keeps_to_itself_count_whatever_its_engine(install):
    class Interpreter(NumpyEngine):
        name = "interpreter"

    install(Interpreter())
    with pytest.raises(hg.NotSupportedError, match="needs at least"):
        huge_intermediate().build("interpreter")


def test_constants_that_double_again_and_again_are_not_folded():
    g = hg.Graph()
    y = g.constant(np.ones((2, 1), np.float32))
    for _ in range(22):
        y = g.reshape(y + g.constant(np.float32([[0, 1]])), (-1, 1))
    (y + g.tensor((1, 1), data_type="float")).set_output()
    stages = compiler.fused_stages(GraphView.of(g), compiler.Target(False, 2))
    assert max(buffer.size for stage in stages for buffer in stage.reads if buffer.data is not None) < 1000


def test_outputs_count_together_and_inputs_may_share_memory(monkeypatch):
    monkeypatch.setattr(HOST, "memory_bytes", 3 * X.nbytes)
    g = hg.Graph()
    for _ in range(2):
        (-g.tensor_like(X)).set_output()
    g.build("numpy")
    (-g.tensor_like(X)).set_output()
    with pytest.raises(hg.NotSupportedError, match="needs at least 384 bytes of memory, but cpu has 288"):
        g.build("numpy")


def test_only_intermediates_that_are_live_together_count(install):
    card = install(Mock("mock", Card())).device
    g = hg.Graph()
    y = g.tensor_like(X) + g.constant(X)
    for _ in range(20):
        y = -y
    y.set_output()
    card.memory_bytes = 3 * X.nbytes - 1
    with pytest.raises(hg.NotSupportedError, match="needs at least 288 bytes"):
        g.build("mock")
    assert card.allocations == []
    card.memory_bytes += 1
    g.build("mock")


@pytest.mark.parametrize("engine", ["opencl", pytest.param("cupy", marks=pytest.mark.gpu)], indirect=True)
def test_a_tensor_that_is_fused_away_takes_no_room(engine):
    g, y = outer_sum()
    g.reduction(y, "max", axes=(1,)).set_output()
    assert g.build(engine).workspace_size < 2**30


def test_with_override_shapes_only_a_calls_own_results_must_fit(engine):
    g, y = outer_sum(is_override_shape_enabled=True)
    y.set_output().set_name("y")
    plan, ones = g.build(engine), np.ones(SIDE, np.float32)
    if plan.device is HOST:  # a device would keep room for copies at the declared shapes
        assert plan(ones[:2, None], ones[None, :3])["y"].tolist() == [[2] * 3] * 2
    with pytest.raises(hg.ExecutionError, match="cannot allocate 'y'") as caught:
        plan(ones[:, None], ones[None])
    assert caught.value.status == "ALLOC_FAILED"


def test_a_device_that_runs_out_of_memory_works_once_there_is_some(engine, monkeypatch):
    def full(nbytes):
        raise MemoryError

    g = hg.Graph()
    square = g.tensor((6, 6), data_type="float", name="x") @ g.constant(np.eye(6, dtype=np.float32))
    (square @ square).set_output().set_name("y")
    plan, x = g.build(engine), whole(6, 6)
    with monkeypatch.context() as patch, pytest.raises(hg.ExecutionError, match="cannot allocate") as caught:
        patch.setattr(plan.device, "allocate", full)
        plan(x)
    assert caught.value.status == "ALLOC_FAILED"
    assert np.array_equal(plan(x)["y"], x @ x)
