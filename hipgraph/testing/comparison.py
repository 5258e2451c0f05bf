"""Judging an engine's results, and finding the node at which they go wrong."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from hipgraph.api import Graph
from hipgraph.errors import NotSupportedError
from hipgraph.plugin import GraphView, NodeInfo, TensorInfo
from hipgraph.reference.kernels import has_reference
from hipgraph.reference.numbers import Array
from hipgraph.runtime.plan import Plan
from hipgraph.testing.tolerance import Expected, expect

Builder = Callable[[Graph], Plan]


@dataclass(frozen=True)
class Comparison:
    """One tensor's verdict, with the element that is furthest out for its tolerance."""

    tensor: TensorInfo
    wrong: int  # elements
    position: tuple[int, ...]
    actual: Any  # NumPy scalars, which print as many digits as their type has
    expected: Any
    tolerance: float

    @property
    def passed(self) -> bool:
        return not self.wrong

    def __str__(self) -> str:
        verdict = "matches" if self.passed else f"differs in {self.wrong:,} of {np.prod(self.tensor.dim):,} elements"
        if self.passed and (self.actual == self.expected or np.isnan(self.actual)):
            return f"{self.tensor} {verdict}"
        values = f"{self.actual!s}, expected {self.expected!s} within {self.tolerance:.2g}"
        return f"{self.tensor} {verdict}; the worst is {list(self.position)}: {values}"


class Oracle:
    """Every tensor of a graph for some inputs, as the NumPy engine computes it, with a tolerance for each element."""

    def __init__(self, graph: Graph, inputs: Mapping[int, Array]) -> None:
        self._view = GraphView.of(graph).pruned()
        self._graph, self._inputs = graph.copy(), inputs
        given = {self._view.tensors[uid]: array for uid, array in inputs.items()}
        self._known = {t: Expected.exactly(given[t] if t.data is None else t.data) for t in self._view.inputs}
        for node in self._view.nodes:
            if not has_reference(node.op):
                raise NotSupportedError(f"{node} has no NumPy reference, so nothing says how close a result must be")
            results = expect(node, {port: self._known[tensor] for port, tensor in node.inputs.items()})
            self._known |= {tensor: results[port] for port, tensor in node.outputs.items()}

    def compare(self, uid: int, actual: Array, expected: Array | None = None) -> Comparison:
        """Holds `actual` to the reference, or to `expected` from elsewhere. NaN matches only NaN."""
        tensor = self._view.tensors[uid]
        reference, tolerance, rivals = self._known[tensor]
        expected = reference if expected is None else expected
        with np.errstate(all="ignore"):
            same = (actual == expected) | ((actual != actual) & (expected != expected))
            if rivals:
                same |= rivals.admit(actual) & rivals.admit(expected)
                tolerance = np.zeros(())
            # With no tolerance this is never finite, even for integers that are equal as doubles.
            excess = np.abs(actual.astype(np.float64) - expected.astype(np.float64)) / tolerance
        excess = np.where(same, 0, np.where(np.isnan(excess), np.inf, excess))
        worst = tuple(map(int, np.unravel_index(excess.argmax(), tensor.dim)))
        allowed = float(np.broadcast_to(tolerance, tensor.dim)[worst])
        return Comparison(tensor, int((excess > 1).sum()), worst, actual[worst], expected[worst], allowed)

    def first_difference(self, build: Builder, other: Builder | None = None) -> tuple[NodeInfo, Comparison] | None:
        """Runs the graph again with every tensor as an output, against the reference or against `other`.

        That undoes some fusion. If a wrong result then comes out right, there is no such node.
        """
        graph = self._graph.copy()
        written = {tensor.uid for node in self._view.nodes for tensor in node.outputs.values()}
        for tensor in graph.tensors:
            if tensor.producer and tensor.uid in written:
                tensor.set_data_type(tensor.data_type).set_output(True)
        actual, expected = build(graph)(self._inputs), other(graph)(self._inputs) if other else {}
        for node in self._view.nodes:
            for uid in (tensor.uid for tensor in node.outputs.values() if tensor.uid is not None):
                if not (comparison := self.compare(uid, actual[uid], expected.get(uid))).passed:
                    return node, comparison
        return None
