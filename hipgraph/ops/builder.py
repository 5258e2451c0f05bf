"""What the builder methods of every family share."""

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict, Unpack

from hipgraph.errors import InvalidGraphError
from hipgraph.graph.layout import Dims
from hipgraph.graph.node import Op
from hipgraph.graph.structure import GraphStructure, Operand
from hipgraph.graph.tensor import Tensor, integer, integers

PerAxis = int | Iterable[int]


class NodeOptions(TypedDict, total=False):
    name: str
    compute_data_type: Any


class Builder(GraphStructure):
    def apply(self, op: Op, inputs: Mapping[str, Operand | None], **options: Unpack[NodeOptions]) -> Tensor:
        """Adds a node with one result."""
        port = op.outputs[0]
        return self.add_node(op, inputs, (port,), **options)[port]

    def rank_of(self, operand: Operand) -> int:
        tensor = self.operand(operand)
        if not tensor.dim:
            raise InvalidGraphError(f"tensor {tensor} needs its dims before this op is added", "ATTRIBUTE_NOT_SET")
        return len(tensor.dim)


def per_axis(what: str, value: PerAxis, count: int) -> Dims:
    """One integer stands for every spatial axis."""
    return integers(what, value) if isinstance(value, Iterable) else (integer(what, value),) * count


def paddings(padding: PerAxis, pre: PerAxis | None, post: PerAxis | None, count: int) -> tuple[Dims, Dims]:
    return (
        per_axis("padding", padding if pre is None else pre, count),
        per_axis("padding", padding if post is None else post, count),
    )
