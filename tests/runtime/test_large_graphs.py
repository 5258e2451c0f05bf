"""Graphs far deeper and wider than Python's stack."""

import copy
import gc
import pickle
import sys
import weakref

import numpy as np
import pytest
from runtime.mocks import Card, Mock, whole

import hipgraph as hg
from benchmarks import large_graphs
from hipgraph import compiler
from hipgraph.compiler.passes.inline import MAX_NODES, inline_maps
from hipgraph.plugin import GraphView
from hipgraph.runtime.collector import MANY_NODES
from hipgraph.runtime.discovery import provider_registered

NODES = 10_000
X = whole(4)
CPU = compiler.Target(is_gpu=False, cores=2)


def test_a_long_chain_crosses_devices_at_every_node(install):
    card, g = install(Mock("mock", Card(), only={"odd"})).device, hg.Graph()
    y = g.tensor_like(X)
    for _ in range(NODES // 2):
        y = g.neg(g.neg(y, name="even"), name="odd")
    y.set_output().set_name("y")
    plan = g.build(["mock", "numpy"])
    assert np.array_equal(plan(X)["y"], X)
    assert len(card.copies) == NODES
    assert plan.workspace_size == 512


def test_every_engine_builds_a_chain_deeper_than_the_stack(engine):
    g = hg.Graph()
    y = g.tensor_like(X)
    for _ in range(1501):
        y = -y
    y.set_output()
    assert np.array_equal(g.build(engine)(X)[y], -X)


def test_a_wide_graph_binds_every_array():
    g = hg.Graph()
    for _ in range(NODES):
        (-g.tensor_like(X)).set_output()
    rows = np.zeros((NODES, 4), np.float32)
    g.build("numpy").execute(dict.fromkeys(g.inputs, X) | dict(zip(g.outputs, rows, strict=True)))
    assert (rows == -X).all()


def lines_run(work, *arguments):
    count, previous = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    gc.disable()  # a collection would run the callbacks of other tests' garbage
    sys.settrace(trace)
    try:
        work(*arguments)
    finally:
        sys.settrace(previous)
        gc.enable()
    return count


def check_linear(work, step):
    """The third batch of nodes costs no more than the second. The first run fills the caches."""
    work(3 * step)
    one, two, three = (lines_run(work, step * batches) for batches in (1, 2, 3))
    assert three - two <= 1.005 * (two - one)


def taps(g, nodes):
    """A product at every link of a chain, each of which asks whether its operands are constants."""
    y, weight = g.tensor_like(large_graphs.X), g.tensor((4, 4), data_type="float")
    for _ in range(nodes // 2):
        y = (-y).set_output()
        (y @ weight).set_output()


def training(g, nodes):
    """Under override shapes, each gradient looks for its forward node."""
    x = y = g.set_override_shape_enabled().tensor((2, 2, 4, 4), data_type="float")
    weights = [g.tensor((2, 2, 1, 1), data_type="float") for _ in range(nodes // 2)]
    for weight in weights:
        y = g.conv_fprop(y, weight)
    for weight in reversed(weights):
        y = g.conv_dgrad(y, weight, output_dim=x.dim)
    y.set_output()


@pytest.mark.parametrize("shape", [*large_graphs.SHAPES.values(), training])
def test_the_work_from_the_first_node_to_the_first_call_is_linear(shape, tmp_path):
    def work(nodes):
        g = large_graphs.made(shape, nodes).validate()
        g.save(tmp_path / "graph.bin")
        hg.load(tmp_path / "graph.bin").describe()
        plan = large_graphs.planned(pickle.loads(pickle.dumps(g)), "numpy")
        plan.explain()
        plan(*(np.ones(tensor.dim, np.float32) for tensor in plan.inputs))

    with provider_registered(large_graphs.Negations()):
        check_linear(work, 32)


@pytest.mark.parametrize("shape", [large_graphs.wide, large_graphs.layers, taps])
def test_the_work_of_lowering_and_fusing_is_linear(shape):
    check_linear(lambda nodes: compiler.fused_stages(GraphView.of(large_graphs.made(shape, nodes)), CPU), 48)


def test_a_chain_of_views_is_cut_into_stages_of_bounded_size():
    stages = inline_maps(compiler.lower(GraphView.of(large_graphs.made(large_graphs.views, 2 * MAX_NODES + 1)), CPU))
    assert [len(stage.nodes) for stage in stages] == [MAX_NODES, MAX_NODES, 1]


def test_the_types_of_a_running_sum_are_found_without_walking_every_path():
    g = hg.Graph()
    assert g.cumsum(g.tensor((2**40,), data_type="half")).data_type is hg.DataType.HALF


def test_a_deep_graph_and_its_plan_survive_pickling():
    g = large_graphs.made(large_graphs.backward, 1500)
    plan, (y,) = pickle.loads(pickle.dumps(g.build("numpy"))), copy.deepcopy(g.outputs)
    assert np.array_equal(*plan(large_graphs.X).values(), -abs(large_graphs.X))
    assert y.graph.outputs == [y]


def test_tensors_are_pickled_at_their_places_after_the_list_has_changed():
    g = large_graphs.made(large_graphs.wide, 3)
    pickle.dumps(g.outputs)
    g.tensors.reverse()
    twin, outputs = pickle.loads(pickle.dumps((g, g.outputs)))
    assert outputs == twin.outputs


def test_a_large_build_leaves_the_collector_as_it_was_even_if_it_fails():
    g, thresholds = large_graphs.made(large_graphs.chain, MANY_NODES + 2), gc.get_threshold()
    with pytest.raises(hg.NotSupportedError):
        g.build("absent")
    assert gc.get_threshold() == thresholds


def test_remembered_index_arithmetic_keeps_no_constant_alive():
    g = hg.Graph()
    index = g.constant(np.array([1, 0, 3]))
    g.gather(g.tensor((4, 8), data_type="float"), index).set_output()
    data = weakref.ref(index.data)
    compiler.fused_stages(GraphView.of(g), CPU)
    del g, index
    gc.collect()
    assert data() is None
