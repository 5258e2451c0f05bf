"""Under override shapes, the size of a gradient whose `output_dim` was set for the declared shapes."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property

from hipgraph.errors import InvalidGraphError
from hipgraph.graph.layout import Dims, Shape
from hipgraph.graph.node import Node
from hipgraph.graph.tensor import Tensor
from hipgraph.ops.adjoint import Adjoint


def forward_first(nodes: Sequence[Node]) -> list[Node]:
    """Another topological order, in which an adjoint follows every node that depends on none."""
    depths: dict[Node, int] = {}
    for node in nodes:
        before = (depths[tensor.producer] for tensor in node.inputs.values() if tensor.producer)
        depths[node] = max(before, default=0) + isinstance(node.op, Adjoint)
    return sorted(nodes, key=depths.__getitem__)


class ChosenDims:
    """Is made at the declared shapes, and asked once the node's inputs and the `earlier` nodes have a call's."""

    def __init__(self, op: Adjoint, node: Node, earlier: Collection[Node], limits: Mapping[Tensor, Shape]) -> None:
        self._op, self._node, self._result = op, node, node.outputs[op.outputs[0]]
        self._limit = limit = self._result.dim
        self._default, self._fitted = op.default_dims(node), op.fits(node, limit)
        self._governing = [op.governing_dims(node, axis) for axis in range(len(limit))]
        self._limits = limits

        def forward_among(others: Iterable[Node]) -> list[Node]:
            return [other for other in others if (source := op.mirrored(node, other)) and source.dim == limit]

        neighbours = (other for t in node.inputs.values() for other in (t.producer, *t.consumers) if other)
        self._forward = [other for other in forward_among(neighbours) if other in earlier] or forward_among(earlier)

    @cached_property
    def _inputs(self) -> list[Tensor]:
        return [tensor for tensor, shape in self._limits.items() if not tensor.producer and shape.dim == self._limit]

    def at(self, given: Dims | None) -> Dims:
        op, node = self._op, self._node
        found = {source.dim for other in self._forward if (source := op.mirrored(node, other))}
        if given and (given in found if found else op.fits(node, given) or not self._fitted):
            return given
        found = found or {tensor.dim for tensor in self._inputs if op.fits(node, tensor.dim)}
        if len(found) > 1:
            raise self._unknown(f"it could have any of the dims {sorted(found)}")
        if given and not found:
            raise InvalidGraphError(f"tensor {self._result} is given as {given}, which does not fit {node}")
        return found.pop() if found else tuple(map(self._along, range(len(self._limit))))

    def _along(self, axis: int) -> int:
        limit = self._limit[axis]
        if self._default[axis] == limit:
            return self._op.default_dims(self._node)[axis]
        if limit > 1 and self._op.governing_dims(self._node, axis) != self._governing[axis]:
            raise self._unknown(f"its output_dim {self._limit} no longer holds on axis {axis}")
        return limit

    def _unknown(self, why: str) -> InvalidGraphError:
        return InvalidGraphError(
            f"the size of {self._result}, from {self._node}, is not known: {why}; "
            "make it an output and give its array to execute()"
        )
