"""Transposed convolution, composed around the gradient of a convolution's image."""

from operator import add, ge, sub
from typing import Unpack

from hipgraph.errors import InvalidGraphError
from hipgraph.graph.layout import Dims
from hipgraph.graph.tensor import Tensor, integer
from hipgraph.ops.builder import PerAxis, check_options, paddings, per_axis
from hipgraph.ops.convolution import ConvolutionBuilder, ConvolutionBwd, ConvolutionOptions
from hipgraph.ops.regions import RegionBuilder
from hipgraph.ops.rules import check_per_axis, check_per_channel


class TransposedBuilder(RegionBuilder, ConvolutionBuilder):
    def conv_transpose(
        self,
        x: Tensor,
        weight: Tensor,
        padding: PerAxis = 0,
        stride: PerAxis = 1,
        dilation: PerAxis = 1,
        *,
        bias: Tensor | None = None,
        output_padding: PerAxis = 0,
        groups: int = 1,
        **options: Unpack[ConvolutionOptions],
    ) -> Tensor:
        """PyTorch's transposed convolution of x [N, C, ...] with weight [C, K / groups, ...]."""
        check_options("conv_transpose", options, ConvolutionOptions)
        with self._acting_as("conv_transpose", options) as name:
            count = self.rank_of(x) - 2
            pre, post = paddings(padding, options.get("pre_padding"), options.get("post_padding"), count)
            op = ConvolutionBwd(pre, post, per_axis("stride", stride, count), per_axis("dilation", dilation, count))
            extra = per_axis("output_padding", output_padding, count)
            dim = _result_dims(op, self.operand(x), self.operand(weight), extra, integer("groups", groups))
            if bias is not None:
                check_per_channel("bias", self.operand(bias), dim)

            # output_dim can add less than a stride, and does not follow override shapes. Where that falls short,
            # less is cropped from the end, and the cells beyond the last window are appended as zeros.
            zeros = (0,) * count
            if self.is_override_shape_enabled or any(map(ge, extra, op.stride)):
                kept = tuple(map(min, extra, post))
                post, zeros, extra = tuple(map(sub, post, kept)), tuple(map(sub, extra, kept)), zeros
            chosen = (*dim[:2], *map(sub, dim[2:], zeros)) if groups > 1 or any(extra) else None
            options |= {"name": name, "post_padding": post}
            y = self.conv_dgrad(x, weight, pre, op.stride, op.dilation, output_dim=chosen, **options)
            if any(zeros):
                y = self.pad(y, 0, (0, 0, *zeros))
            return y if bias is None else self.bias(y, bias)


def _result_dims(op: ConvolutionBwd, x: Tensor, weight: Tensor, extra: Dims, groups: int) -> Dims:
    op.check_settings(x, weight)
    check_per_axis(len(op.stride), 0, output_padding=extra)
    if weight.dim[0] != x.dim[1]:
        raise InvalidGraphError(
            f"weight {weight.dim} expects {weight.dim[0]} input channels, but x {x.dim} has {x.dim[1]}"
        )
    if groups < 1 or x.dim[1] % groups:
        raise InvalidGraphError(f"groups must be positive and divide the {x.dim[1]} channels of x, got {groups}")
    plane = tuple(map(add, op.smallest_plane(x.dim, weight.dim), extra))
    if min(plane) < 1:
        raise InvalidGraphError(f"padding {op.pre_padding} and {op.post_padding} leaves a result of size {plane}")
    return (x.dim[0], groups * weight.dim[1], *plane)
