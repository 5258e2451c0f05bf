"""Convolution and its two gradients."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, Unpack

from hipgraph.errors import InvalidGraphError
from hipgraph.graph import layout
from hipgraph.graph.choice import Choice
from hipgraph.graph.layout import Dims, Shape
from hipgraph.graph.node import Node, not_set
from hipgraph.graph.tensor import Tensor
from hipgraph.ops.adjoint import Adjoint
from hipgraph.ops.builder import NodeOptions, PerAxis, paddings, per_axis
from hipgraph.ops.matmul import Contraction
from hipgraph.ops.pointwise import PointwiseBuilder
from hipgraph.ops.rules import check_per_axis, required, spatial_rank


class ConvMode(Choice):
    CONVOLUTION = 1
    CROSS_CORRELATION = 2


@dataclass(frozen=True)
class Convolution(Contraction):
    pre_padding: Dims
    post_padding: Dims
    stride: Dims
    dilation: Dims
    conv_mode: ConvMode | None = ConvMode.CROSS_CORRELATION

    def check_settings(self, first: Tensor, second: Tensor) -> None:
        count = spatial_rank(first)
        required("conv_mode", self.conv_mode)
        if len(first.dim) != len(second.dim):
            raise InvalidGraphError(f"the inputs {first.dim} and {second.dim} differ in rank")
        check_per_axis(count, 0, pre_padding=self.pre_padding, post_padding=self.post_padding)
        check_per_axis(count, 1, stride=self.stride, dilation=self.dilation)

    def forward_dims(self, x: Dims, w: Dims) -> Dims:
        if len(w) != len(x) or min(*x, *w) < 1:
            raise InvalidGraphError(f"weight {w} and image {x} need the same rank and positive dims")
        groups, left_over = divmod(x[1], w[1])
        if left_over:
            raise InvalidGraphError(f"weight {w} expects {w[1]} input channels in each group, but image {x} has {x[1]}")
        if w[0] % groups:
            raise InvalidGraphError(f"the {w[0]} filters of weight {w} do not divide into {groups} groups")
        padded, reach = self.padded(x), self.reach(w)
        if any(r > p for r, p in zip(reach, padded, strict=True)):
            raise InvalidGraphError(f"the dilated filter spans {reach}, more than the padded image's {padded}")
        return (x[0], w[0], *((p - r) // s + 1 for p, r, s in zip(padded, reach, self.stride, strict=True)))

    def padded(self, x: Dims) -> Dims:
        return tuple(map(sum, zip(x[2:], self.pre_padding, self.post_padding, strict=True)))

    def reach(self, w: Dims) -> Dims:
        return tuple(d * (k - 1) + 1 for d, k in zip(self.dilation, w[2:], strict=True))


@dataclass(frozen=True)
class ConvolutionFwd(Convolution):
    method, label = "conv_fprop", "ConvFprop"
    inputs = ("x", "w")

    @property
    def kind(self) -> str:
        return "ConvolutionFprop"

    def shapes(self, node: Node) -> dict[str, Shape]:
        x, w = node.inputs["x"], node.inputs["w"]
        self.check_settings(x, w)
        return {"y": layout.like(x.shape, self.forward_dims(x.dim, w.dim))}


@dataclass(frozen=True)
class ConvolutionGradient(Convolution, Adjoint):
    operand: ClassVar[str]  # the forward port that it is the gradient of

    def check_result(self, node: Node, dim: Dims) -> None:
        dims = {port: tensor.dim for port, tensor in node.inputs.items()} | {self.operand: dim}
        if (y := self.forward_dims(dims["x"], dims["w"])) != dims["dy"]:
            raise InvalidGraphError(f"image {dims['x']} and weight {dims['w']} give {y}, but dy has dims {dims['dy']}")

    def fits(self, node: Node, dim: Dims) -> bool:
        try:
            self.check_result(node, dim)
        except InvalidGraphError:
            return False
        return True

    def mirrored(self, node: Node, other: Node) -> Tensor | None:
        is_forward = isinstance(other.op, ConvolutionFwd) and vars(other.op) == vars(self)
        source = other.inputs[self.operand] if is_forward else None
        return source if source and self.fits(node, source.dim) else None


@dataclass(frozen=True)
class ConvolutionBwd(ConvolutionGradient):
    method, label = "conv_dgrad", "ConvDgrad"
    inputs, outputs, operand = ("dy", "w"), ("dx",), "x"

    @property
    def kind(self) -> str:
        return "ConvolutionDgrad"

    def default_dims(self, node: Node) -> Dims:
        dy, w = node.inputs["dy"].dim, node.inputs["w"].dim
        return (dy[0], w[1], *self.smallest_plane(dy, w))

    def smallest_plane(self, dy: Dims, w: Dims) -> Dims:
        axes = zip(dy[2:], self.stride, self.reach(w), self.pre_padding, self.post_padding, strict=True)
        return tuple(s * (d - 1) + r - a - b for d, s, r, a, b in axes)

    def shapes(self, node: Node) -> dict[str, Shape]:
        dy = node.inputs["dy"]
        self.check_settings(dy, node.inputs["w"])
        smallest = self.default_dims(node)
        if min(dim := node.outputs["dx"].declared.dim or smallest) < 1 and dim is smallest:
            raise not_set("the padding leaves no image; give output_dim=")
        self.check_result(node, dim)
        return {"dx": layout.like(dy.shape, dim)}


@dataclass(frozen=True)
class ConvolutionWrw(ConvolutionGradient):
    method, label = "conv_wgrad", "ConvWgrad"
    inputs, outputs, operand = ("x", "dy"), ("dw",), "w"

    @property
    def kind(self) -> str:
        return "ConvolutionWgrad"

    def default_dims(self, node: Node) -> Dims:
        x, dy = node.inputs["x"].dim, node.inputs["dy"].dim
        axes = zip(self.padded(x), dy[2:], self.dilation, self.stride, strict=True)
        return (dy[1], x[1], *((p - o) // d + 1 if s == 1 else 0 for p, o, d, s in axes))

    def governing_dims(self, node: Node, axis: int) -> Dims:
        """A filter keeps its size when the images shrink."""
        return super().governing_dims(node, axis) if axis < 2 else ()

    def shapes(self, node: Node) -> dict[str, Shape]:
        x, dy, dim = node.inputs["x"], node.inputs["dy"], node.outputs["dw"].declared.dim
        self.check_settings(x, dy)
        if not dim and max(self.stride) > 1:
            raise not_set("with a stride above 1, several filter sizes fit; give output_dim=")
        dim = dim or self.default_dims(node)
        self.check_result(node, dim)
        return {"dw": layout.like(x.shape, dim)}


class ConvolutionOptions(NodeOptions, total=False):
    pre_padding: PerAxis | None
    post_padding: PerAxis | None
    conv_mode: ConvMode | str


class ConvolutionBuilder(PointwiseBuilder):
    def conv_fprop(
        self,
        image: Tensor,
        weight: Tensor,
        padding: PerAxis = 0,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        *,
        bias: Tensor | None = None,
        **options: Unpack[ConvolutionOptions],
    ) -> Tensor:
        """Convolves image [N, C, ...] with weight [K, C / groups, ...]. The weight's dims give the groups."""
        y = self._convolution(ConvolutionFwd, (image, weight), (padding, stride, dilation), None, **options)
        return y if bias is None else self.bias(y, bias)

    def conv_dgrad(
        self,
        dy: Tensor,
        weight: Tensor,
        padding: PerAxis = 0,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        *,
        output_dim: Iterable[int] | None = None,
        **options: Unpack[ConvolutionOptions],
    ) -> Tensor:
        """The image's gradient. `output_dim` is the image's dims; the default is the smallest that fits one group."""
        return self._convolution(ConvolutionBwd, (dy, weight), (padding, stride, dilation), output_dim, **options)

    def conv_wgrad(
        self,
        dy: Tensor,
        image: Tensor,
        padding: PerAxis = 0,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        *,
        output_dim: Iterable[int] | None = None,
        **options: Unpack[ConvolutionOptions],
    ) -> Tensor:
        """The weight's gradient. `output_dim` is the weight's dims, which one group at stride 1 may leave out."""
        return self._convolution(ConvolutionWrw, (image, dy), (padding, stride, dilation), output_dim, **options)

    def _convolution(
        self,
        op_class: type[Convolution],
        operands: tuple[Tensor, Tensor],
        settings: tuple[PerAxis, PerAxis, PerAxis],
        output_dim: Iterable[int] | None,
        /,
        *,
        pre_padding: PerAxis | None = None,
        post_padding: PerAxis | None = None,
        conv_mode: ConvMode | str = ConvMode.CROSS_CORRELATION,
        **options: Unpack[NodeOptions],
    ) -> Tensor:
        count, (padding, stride, dilation) = self.rank_of(operands[0]) - 2, settings
        op = op_class(
            *paddings(padding, pre_padding, post_padding, count),
            per_axis("stride", stride, count),
            per_axis("dilation", dilation, count),
            ConvMode.parse(conv_mode),
        )
        return self.apply(op, dict(zip(op.inputs, operands, strict=True)), output_dim, **options)
