"""Ops that move elements without arithmetic."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self, Unpack

from hipgraph.errors import InvalidGraphError
from hipgraph.graph import layout
from hipgraph.graph.data_type import DataType
from hipgraph.graph.layout import Dims, Shape
from hipgraph.graph.node import Node, Op, type_of
from hipgraph.graph.tensor import Tensor, integer, integers
from hipgraph.ops.builder import Builder, NodeOptions
from hipgraph.ops.rules import check_integer, checked_axis


@dataclass(frozen=True)
class Movement(Op):
    moves_data = True

    def result_type(self, node: Node) -> DataType:
        return type_of(node.inputs["x"])

    def fixed_types(self, node: Node) -> dict[str, DataType]:
        if "index" in node.inputs:
            check_integer("index", node.inputs["index"])
        return {}


@dataclass(frozen=True)
class Reshape(Movement):
    method, label = "reshape", "Reshape"

    dim: Dims

    def shapes(self, node: Node) -> dict[str, Shape]:
        x = node.inputs["x"]
        if not self.dim or self.dim.count(-1) > 1 or any(d < 1 and d != -1 for d in self.dim):
            raise InvalidGraphError(f"dim {self.dim} must hold positive sizes and at most one -1")
        rest = math.prod(x.dim) // abs(math.prod(self.dim))
        dim = tuple(rest if d == -1 else d for d in self.dim)
        if math.prod(dim) != math.prod(x.dim):
            raise InvalidGraphError(f"the {math.prod(x.dim)} elements of {x.dim} do not fill dim {self.dim}")
        return {"y": layout.packed(dim)}


@dataclass(frozen=True)
class Transpose(Movement):
    method, label = "transpose", "Transpose"

    permutation: Dims

    def shapes(self, node: Node) -> dict[str, Shape]:
        dim = node.inputs["x"].dim
        axes = self.settled(node).permutation
        if sorted(axes) != list(range(len(dim))):
            raise InvalidGraphError(f"permutation {self.permutation} must name each axis of {dim} once")
        return {"y": layout.packed([dim[axis] for axis in axes])}

    def settled(self, node: Node) -> Self:
        return replace(self, permutation=tuple(checked_axis(a, node.inputs["x"].dim) for a in self.permutation))


@dataclass(frozen=True)
class Picking(Movement):
    """Takes the elements of x that an index names along one axis."""

    inputs = ("x", "index")

    axis: int = 0

    def settled(self, node: Node) -> Self:
        return replace(self, axis=checked_axis(self.axis, node.inputs["x"].dim))


@dataclass(frozen=True)
class Gather(Picking):
    method, label = "gather", "Gather"

    def shapes(self, node: Node) -> dict[str, Shape]:
        dim, axis = node.inputs["x"].dim, self.settled(node).axis
        return {"y": layout.packed((*dim[:axis], *node.inputs["index"].dim, *dim[axis + 1 :]))}


@dataclass(frozen=True)
class TakeAlongAxis(Picking):
    method, label = "take_along_axis", "TakeAlongAxis"

    def shapes(self, node: Node) -> dict[str, Shape]:
        dim, index, axis = node.inputs["x"].dim, node.inputs["index"], self.settled(node).axis
        if len(index.dim) != len(dim) or any(
            i > d for n, (i, d) in enumerate(zip(index.dim, dim, strict=True)) if n != axis
        ):
            raise InvalidGraphError(
                f"index {index.dim} must have the rank of {dim}, and be no larger but on axis {axis}"
            )
        return {"y": layout.copied(index.shape)}


class MovementBuilder(Builder):
    def reshape(self, x: Tensor, dim: Iterable[int], **options: Unpack[NodeOptions]) -> Tensor:
        """The same elements in row-major order, whatever the layout. One dim may be -1."""
        return self.apply(Reshape(integers("dim", dim)), {"x": x}, **options)

    def transpose(self, x: Tensor, permutation: Iterable[int] | None = None, **options: Unpack[NodeOptions]) -> Tensor:
        """Axis i of the result is axis `permutation[i]` of x. The default reverses the axes."""
        axes = reversed(range(self.rank_of(x))) if permutation is None else permutation
        return self.apply(Transpose(integers("permutation", axes)), {"x": x}, **options)

    def gather(self, x: Tensor, index: Tensor, axis: int = 0, **options: Unpack[NodeOptions]) -> Tensor:
        """NumPy's `take`. Negative indices count from the end, and those out of range give 0."""
        return self.apply(Gather(integer("axis", axis)), {"x": x, "index": index}, **options)

    def take_along_axis(self, x: Tensor, index: Tensor, axis: int = -1, **options: Unpack[NodeOptions]) -> Tensor:
        """PyTorch's `gather`: each element of the index stands in for its own position along `axis`."""
        return self.apply(TakeAlongAxis(integer("axis", axis)), {"x": x, "index": index}, **options)

    def raised(self, x: Tensor, rank: int) -> Tensor:
        """x with leading axes of size 1, up to `rank`."""
        missing = rank - self.rank_of(x)
        return self.reshape(x, (1,) * missing + (-1, *x.dim[1:])) if missing > 0 and isinstance(x, Tensor) else x

    def per_channel(self, values: Tensor, x: Tensor) -> Tensor:
        """A 1-D tensor reshaped to lie along the channel axis of x. Other ranks pass through."""
        rank = self.rank_of(x)
        if self.rank_of(values) != 1 or rank == 1 or not isinstance(values, Tensor):
            return values
        return self.reshape(values, (1, -1) + (1,) * (rank - 2))
