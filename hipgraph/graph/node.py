"""Nodes, and the rules that every op supplies."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Self

from hipgraph.errors import InvalidGraphError
from hipgraph.graph.data_type import DataType, promote
from hipgraph.graph.layout import Shape
from hipgraph.graph.tensor import Tensor


@dataclass(frozen=True)
class Op:
    """A node's attributes, with the rules of its operation. Fields and ports have hipDNN's names.

    A rule raises InvalidGraphError. Validation puts the node's name in front of the message.
    """

    method: ClassVar[str]  # the builder method, which errors name
    label: ClassVar[str]  # the word in Graph.describe()
    inputs: ClassVar[tuple[str, ...]] = ("x",)
    outputs: ClassVar[tuple[str, ...]] = ("y",)
    optional: ClassVar[tuple[str, ...]] = ()  # ports that may be absent
    ragged_ports: ClassVar[tuple[str, ...]] = ()  # those whose tensors may be ragged
    moves_data: ClassVar[bool] = False  # copies elements of port x, with no arithmetic

    @property
    def kind(self) -> str:
        """The stem of an unnamed node's name."""
        return type(self).__name__

    @property
    def real_valued(self) -> bool:
        """Whether integer inputs are converted to floats first."""
        return False

    def describe(self) -> str:
        return self.label

    def operands(self, node: Node) -> list[Tensor]:
        """The inputs whose types decide those of the arithmetic and the result."""
        return list(node.inputs.values())

    def shapes(self, node: Node) -> dict[str, Shape]:
        """Checks the node and gives each output's dims and default strides."""
        raise NotImplementedError

    def fixed_types(self, node: Node) -> dict[str, DataType]:
        """Checks the node's types and gives those of the outputs that ignore the graph's defaults."""
        return {}

    def result_type(self, node: Node) -> DataType:
        """The type of the other outputs, when neither they nor the graph name one."""
        result = common_type(self.operands(node))
        return DataType.FLOAT if self.real_valued and not result.is_float else result

    def settled(self, node: Node) -> Self:
        """This op as engines see it, with every attribute that may be left unset filled in."""
        return self

    def pinned(self, node: Node) -> Self:
        """This op with the attributes filled in that it reads from declared dims, which an override would change."""
        return self

    def obstacle(self, node: Node) -> str | None:
        """Why no engine may build this valid node, if there is a reason."""
        return None


@dataclass(eq=False)
class Node:
    op: Op
    inputs: dict[str, Tensor]
    outputs: dict[str, Tensor]
    name: str = ""
    compute_data_type: DataType | None = None

    def __str__(self) -> str:
        return f"{self.op.method} {self.name!r}"

    @property
    def inputs_with_offsets(self) -> dict[str, Tensor]:
        """All that it reads: a ragged tensor at port p adds its offsets at p_ragged_offset."""
        tensors = self.inputs | self.outputs
        return self.inputs | {f"{p}_ragged_offset": t.ragged_offset for p, t in tensors.items() if t.ragged_offset}


def type_of(tensor: Tensor) -> DataType:
    if (data_type := tensor.data_type) is None:
        raise not_set(f"tensor {tensor} has no data type; give it one, or set the graph's io_data_type")
    return data_type


def common_type(tensors: Iterable[Tensor]) -> DataType:
    """The promoted type. Scalars passed by value are weak: they raise the category, never the width."""
    tensors = list(tensors)
    if not tensors:
        return DataType.INT32
    types = set(map(type_of, tensors))
    if len(types) == 1:
        return types.pop()
    overall = promote(types)
    strong = [type_of(t) for t in tensors if not t.is_pass_by_value]
    if not strong:
        return overall
    result = promote(strong)
    if overall.is_float and not result.is_float:
        return DataType.FLOAT
    return overall if result is DataType.BOOLEAN else result


def not_set(message: str) -> InvalidGraphError:
    return InvalidGraphError(message, "ATTRIBUTE_NOT_SET")
