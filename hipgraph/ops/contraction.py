"""Convolution and matrix multiplication."""

from dataclasses import dataclass
from typing import Unpack

from hipgraph.errors import InvalidGraphError
from hipgraph.graph import layout
from hipgraph.graph.choice import Choice
from hipgraph.graph.data_type import DataType
from hipgraph.graph.layout import Dims, Shape
from hipgraph.graph.node import Node, Op
from hipgraph.graph.tensor import Tensor
from hipgraph.ops.builder import NodeOptions, PerAxis, paddings, per_axis
from hipgraph.ops.pointwise import PointwiseBuilder
from hipgraph.ops.rules import check_per_axis, required, spatial_rank


class ConvMode(Choice):
    CONVOLUTION = 1
    CROSS_CORRELATION = 2


@dataclass(frozen=True)
class Contraction(Op):
    def result_type(self, node: Node) -> DataType:
        result = super().result_type(node)
        return result if result.is_float else result.widened


@dataclass(frozen=True)
class ConvolutionFwd(Contraction):
    method, label = "conv_fprop", "ConvFprop"
    inputs = ("x", "w")

    pre_padding: Dims
    post_padding: Dims
    stride: Dims
    dilation: Dims
    conv_mode: ConvMode | None = ConvMode.CROSS_CORRELATION

    @property
    def kind(self) -> str:
        return "ConvolutionFprop"

    def shapes(self, node: Node) -> dict[str, Shape]:
        x, w = node.inputs["x"], node.inputs["w"]
        count = spatial_rank(x)
        required("conv_mode", self.conv_mode)
        if len(w.dim) != len(x.dim):
            raise InvalidGraphError(f"weight {w.dim} and image {x.dim} differ in rank")
        check_per_axis(count, 0, pre_padding=self.pre_padding, post_padding=self.post_padding)
        check_per_axis(count, 1, stride=self.stride, dilation=self.dilation)
        groups, left_over = divmod(x.dim[1], w.dim[1])
        if left_over:
            raise InvalidGraphError(
                f"weight {w.dim} expects {w.dim[1]} input channels in each group, but image {x.dim} has {x.dim[1]}"
            )
        if w.dim[0] % groups:
            raise InvalidGraphError(f"the {w.dim[0]} filters of weight {w.dim} do not divide into {groups} groups")
        padded = tuple(map(sum, zip(x.dim[2:], self.pre_padding, self.post_padding, strict=True)))
        reach = tuple(d * (k - 1) + 1 for d, k in zip(self.dilation, w.dim[2:], strict=True))
        if any(r > p for r, p in zip(reach, padded, strict=True)):
            raise InvalidGraphError(f"the dilated filter spans {reach}, more than the padded image's {padded}")
        spatial = [(p - r) // s + 1 for p, r, s in zip(padded, reach, self.stride, strict=True)]
        return {"y": layout.like(x.shape, (x.dim[0], w.dim[0], *spatial))}


@dataclass(frozen=True)
class Matmul(Contraction):
    method, label = "matmul", "Matmul"
    inputs, outputs = ("a", "b"), ("c",)

    def shapes(self, node: Node) -> dict[str, Shape]:
        a, b = node.inputs["a"].dim, node.inputs["b"].dim
        if len(a) != len(b) or len(a) < 2:
            raise InvalidGraphError(f"A {a} and B {b} need the same rank, at least 2")
        if a[-1] != b[-2]:
            raise InvalidGraphError(f"A {a} has {a[-1]} columns, but B {b} has {b[-2]} rows")
        batches = list(zip(a[:-2], b[:-2], strict=True))
        if any(max(pair) % min(pair) for pair in batches):
            raise InvalidGraphError(f"of each pair of batch dims in A {a} and B {b}, one must divide the other")
        return {"c": layout.packed((*map(max, batches), a[-2], b[-1]))}


class ContractionBuilder(PointwiseBuilder):
    def conv_fprop(
        self,
        image: Tensor,
        weight: Tensor,
        padding: PerAxis = 0,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        *,
        bias: Tensor | None = None,
        pre_padding: PerAxis | None = None,
        post_padding: PerAxis | None = None,
        conv_mode: ConvMode | str = ConvMode.CROSS_CORRELATION,
        **options: Unpack[NodeOptions],
    ) -> Tensor:
        """Convolves image [N, C, ...] with weight [K, C / groups, ...]. The weight's dims give the groups."""
        count = self.rank_of(image) - 2
        op = ConvolutionFwd(
            *paddings(padding, pre_padding, post_padding, count),
            per_axis("stride", stride, count),
            per_axis("dilation", dilation, count),
            ConvMode.parse(conv_mode),
        )
        y = self.apply(op, {"x": image, "w": weight}, **options)
        return y if bias is None else self.bias(y, bias)

    def matmul(self, A: Tensor, B: Tensor, **options: Unpack[NodeOptions]) -> Tensor:
        """[..., M, K] times [..., K, N]. The matrix of lower rank gets leading axes of size 1."""
        ranks = self.rank_of(A), self.rank_of(B)
        a, b = (
            self.reshape(t, (1,) * (max(ranks) - rank) + (-1, *t.dim[1:])) if 2 <= rank < max(ranks) else t
            for t, rank in zip((A, B), ranks, strict=True)
        )
        return self.apply(Matmul(), {"a": a, "b": b}, **options)
