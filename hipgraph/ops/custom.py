"""Nodes whose meaning only some provider knows."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Unpack

from hipgraph.errors import InvalidGraphError
from hipgraph.graph import layout
from hipgraph.graph.layout import Shape
from hipgraph.graph.node import Node, Op, not_set
from hipgraph.graph.structure import Operand
from hipgraph.graph.tensor import Tensor, integer, text
from hipgraph.ops.builder import Builder, NodeOptions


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


class CustomBuilder(Builder):
    def custom_op(
        self,
        custom_op_id: str,
        inputs: Iterable[Operand],
        output_count: int = 1,
        *,
        data: bytes = b"",
        **options: Unpack[NodeOptions],
    ) -> list[Tensor]:
        """A node that runs on the engine that claims its id. Set the dims of each result."""
        if text("custom_op_id", custom_op_id).startswith("hipgraph."):
            raise InvalidGraphError(f"custom_op: the id {custom_op_id!r} is in hipgraph's own namespace")
        operands = {f"in_{number}": operand for number, operand in enumerate(inputs)}
        ports = [f"out_{number}" for number in range(integer("output_count", output_count))]
        return list(self.add_node(CustomOp(custom_op_id, bytes(data)), operands, ports, **options).values())
