"""Graphs of any number of nodes, in the shapes that tempt an algorithm to be quadratic."""

from functools import reduce

import numpy as np

import hipgraph as hg
from hipgraph import ops
from hipgraph.plugin import Support, hookimpl
from hipgraph.reference.engine import NumpyEngine

X = np.arange(-4, 4, dtype=np.float32).reshape(2, 4)  # what every input is like


def chain(g, nodes):
    y = g.tensor_like(X)
    for _ in range(nodes // 2):
        y = -g.abs(y)
    y.set_output()


def wide(g, nodes):
    """Each node has an input and an output of its own."""
    for _ in range(nodes):
        (-g.tensor_like(X)).set_output()


def fan_out(g, nodes):
    """One tensor is read by every node, and each result is an output."""
    x = g.tensor_like(X)
    for _ in range(nodes):
        (-x).set_output()


def fan_in(g, nodes):
    """The sum of as many inputs."""
    reduce(g.add, [g.tensor_like(X) for _ in range(nodes + 1)]).set_output()


def ladder(g, nodes):
    """Residual adds, so the number of paths doubles with each."""
    y = g.tensor_like(X)
    for _ in range(nodes // 2):
        y = y + g.neg(y)
    y.set_output()


def backward(g, nodes):
    """A chain that lists its last node first, as a file may."""
    chain(g, nodes)
    g.nodes.reverse()


def layers(g, nodes):
    """Matrix products, each with a constant weight and a ReLU."""
    y = g.tensor_like(X)
    for _ in range(nodes // 2):
        y = g.relu(y @ g.constant(np.eye(4, dtype=np.float32)))
    y.set_output()


def composed(g, nodes):
    """Methods that add several nodes each, all on one input."""
    x = g.tensor_like(X)
    g.concat([g.hard_sigmoid(x) for _ in range(nodes // 4)]).set_output()


def views(g, nodes):
    """Transposes, which leave a compiler nothing to do."""
    y = g.tensor_like(X)
    for _ in range(nodes):
        y = g.transpose(y)
    y.set_output()


def two_engines(g, nodes):
    """A chain that changes engine at every node, once `Negations` is registered."""
    chain(g, nodes)
    g.set_name("two_engines")


SHAPES = {
    shape.__name__: shape
    for shape in (chain, wide, fan_out, fan_in, ladder, backward, layers, composed, views, two_engines)
}


def made(shape, nodes):
    g = hg.Graph()
    shape(g, nodes)
    return g


def planned(g, engine):
    return g.build([Negations.name, engine] if g.name == "two_engines" else engine, "cpu")


class Negations(NumpyEngine):
    """An engine for one mode, and its own provider."""

    name = "negations"

    def support(self, node, graph, device):
        return Support.yes(0) if node.op.operation is ops.PointwiseMode.NEG else Support.no("it only negates")

    @hookimpl
    def hipgraph_engines(self):
        return [self]
