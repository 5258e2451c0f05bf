"""Nodes whose meaning only some provider knows."""

from dataclasses import dataclass

from hipgraph.graph import layout
from hipgraph.graph.layout import Shape
from hipgraph.graph.node import Node, Op, not_set


@dataclass(frozen=True)
class CustomOp(Op):
    """Its ports are numbered: in_0, in_1, ... and out_0, out_1, ..."""

    method, label = "custom_op", "CustomOp"
    inputs, outputs = (), ()

    custom_op_id: str
    data: bytes = b""

    def shapes(self, node: Node) -> dict[str, Shape]:
        if not self.custom_op_id:
            raise not_set("custom_op_id is not set")
        return {port: layout.packed(tensor.declared.dim) for port, tensor in node.outputs.items()}
