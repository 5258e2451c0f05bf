"""Reduction over any set of axes."""

from dataclasses import dataclass, replace
from typing import Self, Unpack

from hipgraph.errors import InvalidGraphError
from hipgraph.graph import layout
from hipgraph.graph.choice import Choice
from hipgraph.graph.data_type import DataType
from hipgraph.graph.layout import Dims, Shape
from hipgraph.graph.node import Node, not_set
from hipgraph.graph.tensor import Tensor
from hipgraph.ops.builder import Builder, NodeOptions, PerAxis, per_axis
from hipgraph.ops.composition import Composable
from hipgraph.ops.rules import checked_axis, required


class ReductionMode(Choice):
    ADD = 1
    MUL = 2
    MIN = 3
    MAX = 4
    AMAX = 5
    AVG = 6
    NORM1 = 7
    NORM2 = 8
    MUL_NO_ZEROS = 9
    # Other spellings
    MIN_OP = MIN
    MAX_OP = MAX


@dataclass(frozen=True)
class Reduction(Composable):
    method, label = "reduction", "Reduction"
    inputs, outputs = ("in",), ("out",)

    mode: ReductionMode | None
    is_deterministic: bool = False  # every reduction of ours is
    axes: Dims | None = None  # files have no such field: there the result's dims say it

    @property
    def real_valued(self) -> bool:
        return self.mode in (ReductionMode.AVG, ReductionMode.NORM2)

    def describe(self) -> str:
        return f"{self.label}:{self.mode.name}" if self.mode else self.label

    def settled(self, node: Node) -> Self:
        x, y = node.inputs["in"].dim, node.outputs["out"].declared.dim
        if self.axes is not None:
            axes = [checked_axis(axis, x) for axis in self.axes]
            if not axes or len(set(axes)) < len(axes):
                raise InvalidGraphError(f"axes {self.axes} must name at least one axis, and none twice")
            return replace(self, axes=tuple(sorted(axes)))
        if not y:
            raise not_set("give axes=, or set the result's dims")
        if len(y) != len(x) or any(kept not in (1, d) for kept, d in zip(y, x, strict=True)):
            raise InvalidGraphError(f"each dim of the result {y} must be 1 or equal that of the input {x}")
        if y == x and 1 not in x:
            raise InvalidGraphError(f"the result {y} reduces no axis of the input")
        return replace(self, axes=tuple(axis for axis, kept in enumerate(y) if kept == 1))

    pinned = settled

    def shapes(self, node: Node) -> dict[str, Shape]:
        required("mode", self.mode)
        x, axes = node.inputs["in"], self.settled(node).axes or ()
        return {"out": layout.like(x.shape, [1 if axis in axes else d for axis, d in enumerate(x.dim)])}

    def result_type(self, node: Node) -> DataType:
        result = super().result_type(node)
        if result.is_float or self.mode in (ReductionMode.MIN, ReductionMode.MAX):
            return result
        return DataType.INT64


class ReductionBuilder(Builder):
    def reduction(
        self,
        x: Tensor,
        mode: ReductionMode | str,
        axes: PerAxis | None = None,
        *,
        is_deterministic: bool = False,
        **options: Unpack[NodeOptions],
    ) -> Tensor:
        """Reduces `axes` to size 1. Without them, set the result's dims, as in hipDNN."""
        named = None if axes is None else per_axis("axes", axes, 1)
        return self.apply(Reduction(ReductionMode.parse(mode), bool(is_deterministic), named), {"in": x}, **options)
