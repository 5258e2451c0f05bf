"""Quantization with one scale for each block of elements."""

from dataclasses import dataclass, replace
from typing import Any, Self, Unpack

from hipgraph.errors import InvalidGraphError
from hipgraph.graph import layout
from hipgraph.graph.data_type import DataType
from hipgraph.graph.layout import Dims, Shape
from hipgraph.graph.node import Node, Op, not_set, type_of
from hipgraph.graph.tensor import Tensor, integer
from hipgraph.ops.builder import Builder, NodeOptions, PerAxis, per_axis
from hipgraph.ops.rules import check_dims


@dataclass(frozen=True)
class BlockScaleDequantize(Op):
    method, label = "block_scale_dequantize", "BlockScaleDequantize"
    inputs = ("x", "scale")

    block_size: Dims  # of the trailing axes; when settled, of every axis
    is_negative_scale: bool = False

    @property
    def real_valued(self) -> bool:
        return True

    def settled(self, node: Node) -> Self:
        return replace(self, block_size=(1,) * (len(node.inputs["x"].dim) - len(self.block_size)) + self.block_size)

    def shapes(self, node: Node) -> dict[str, Shape]:
        x = node.inputs["x"]
        if not self.block_size:
            raise not_set("block_size is not set")
        if min(self.block_size) < 1 or len(self.block_size) > len(x.dim):
            raise InvalidGraphError(f"block_size {self.block_size} must be positive, with no more axes than x {x.dim}")
        blocks = (-(-d // size) for d, size in zip(x.dim, self.settled(node).block_size, strict=True))
        check_dims("scale", node.inputs["scale"], *blocks)
        return {"y": layout.copied(x.shape)}

    def fixed_types(self, node: Node) -> dict[str, DataType]:
        if not node.outputs["y"].is_virtual:
            raise InvalidGraphError("its result must be virtual; to get it out, pass it through g.identity")
        return {}

    def result_type(self, node: Node) -> DataType:
        return super().result_type(node).widened


@dataclass(frozen=True)
class BlockScaleQuantize(Op):
    method, label = "block_scale_quantize", "BlockScaleQuantize"
    outputs = ("y", "scale")

    block_size: int
    axis: int | None = None  # the last by default
    transpose: bool = False

    @property
    def real_valued(self) -> bool:
        return True

    def settled(self, node: Node) -> Self:
        return replace(self, axis=len(node.inputs["x"].dim) - 1 if self.axis is None else self.axis)

    def shapes(self, node: Node) -> dict[str, Shape]:
        x, axis = node.inputs["x"], self.settled(node).axis or 0
        if not 0 <= axis < len(x.dim):
            raise InvalidGraphError(f"axis {axis} is out of range for dims {x.dim}")
        if self.block_size < 1 or x.dim[axis] % self.block_size:
            raise InvalidGraphError(f"block_size {self.block_size} must be positive and divide axis {axis} of {x.dim}")
        blocks = [d // self.block_size if a == axis else d for a, d in enumerate(x.dim)]
        if not self.transpose:
            return {"y": layout.copied(x.shape), "scale": layout.like(x.shape, blocks)}
        fastest = sorted(range(len(x.dim)), key=lambda a: (abs(x.stride[a]), x.dim[a] != 1))
        order = (fastest[fastest.index(axis) :] + fastest[: fastest.index(axis)])[::-1]
        return {"y": layout.packed(x.dim, order), "scale": layout.packed(blocks, order)}

    def obstacle(self, node: Node) -> str | None:
        y, scale = (type_of(node.outputs[port]) for port in self.outputs)
        if not scale.is_float or y in (DataType.BOOLEAN, DataType.FP8_E8M0):
            return f"the meaning of quantizing to {y} with scales of {scale} is not known"
        return None


class BlockScaleBuilder(Builder):
    def block_scale_quantize(
        self,
        x: Tensor,
        block_size: int,
        axis: int | None = None,
        *,
        data_type: Any = "fp8_e4m3",
        scale_data_type: Any = "fp8_e8m0",
        transpose: bool = False,
        **options: Unpack[NodeOptions],
    ) -> tuple[Tensor, Tensor]:
        """Returns y and the scale of each block along `axis`, such that y * scale is close to x."""
        types = DataType.parse(data_type), DataType.parse(scale_data_type)
        if axis is not None and -self.rank_of(x) <= (axis := integer("axis", axis)) < 0:
            axis += self.rank_of(x)
        op = BlockScaleQuantize(integer("block_size", block_size), axis, bool(transpose))
        made = self.add_node(op, {"x": x}, **options)
        return made["y"].set_data_type(types[0]), made["scale"].set_data_type(types[1])

    def block_scale_dequantize(
        self,
        x: Tensor,
        scale: Tensor,
        block_size: PerAxis,
        *,
        is_negative_scale: bool = False,
        **options: Unpack[NodeOptions],
    ) -> Tensor:
        """x times its block's scale, or times 2 ** -scale. `block_size` covers the trailing axes."""
        op = BlockScaleDequantize(per_axis("block_size", block_size, 1), bool(is_negative_scale))
        return self.apply(op, {"x": x, "scale": scale}, **options)
