"""Graphs far deeper and wider than Python's stack."""

import numpy as np
from runtime.mocks import Card, Mock, whole

import hipgraph as hg

NODES = 10_000
X = whole(4)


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
