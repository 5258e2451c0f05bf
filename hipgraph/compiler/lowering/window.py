"""Convolutions for a provider's own window kernel, which reads the image as it lies and needs no copy of it."""

import math
from collections.abc import Sequence

from hipgraph import ops
from hipgraph.compiler import ir
from hipgraph.compiler.ir import Expr, Stage, Window
from hipgraph.compiler.lowering.context import Lowering, axes, inside
from hipgraph.plugin import DataType, TensorInfo, layout

_ELEMENTWISE = ops.Pointwise, ops.BatchnormInference, ops.BatchnormInferenceVarianceExt
_LONGEST_EPILOGUE = 8  # nodes


def emit_as_window(at: Lowering, op: ops.ConvolutionFwd | ops.ConvolutionBwd) -> bool:
    """Whether the target took it. A data gradient with no stride is a convolution with the weight turned round."""
    is_forward = isinstance(op, ops.ConvolutionFwd)
    source, result = ("x", "y") if is_forward else ("dy", "dx")
    (_, depth, *plane), (batch, features, *size), (_, width, *reach) = map(at.dims, (source, result, "w"))
    data_type, groups = at.tensor(source).data_type, (depth if is_forward else features) // width
    if not (
        tuple(op.dilation) == (1, 1)
        and (is_forward or tuple(op.stride) == (1, 1))
        and all(dim.is_const for dim in (depth, features, width, *reach))
        and (at.tensor("w").data_type, at.node.compute_data_type) == (data_type, DataType.FLOAT)
        and at.tensor(source) not in at.codes
    ):
        return False
    image, group, filter, *pixel = axes("a", [batch, groups, features // groups, *size])
    *taps, channel = reduced = axes("r", [*reach, depth // groups])
    window = Window(image, tuple(pixel), group, filter, tuple(taps), channel, tuple(op.stride), data_type)
    choices = window, window._replace(source=_source(at, at.tensor(source)))
    if not any(map(at.target.has_window_kernel, choices)):
        return False

    def weight(group: Expr, filter: Expr, channel: Expr, taps: Sequence[Expr], mask: Expr = ir.TRUE) -> Expr:
        if (op.conv_mode is ops.ConvMode.CROSS_CORRELATION) != is_forward:
            taps = [extent - 1 - tap for extent, tap in zip(reach, taps, strict=True)]
        row, column = (filter, channel) if is_forward else (channel, filter)
        return at.read("w", [group * (at.dims("w")[0] // groups) + row, column, *taps], mask)

    packing = at.target.window_weights(window)
    packed = at.tabulate(weight(*packing[1:]), packing.variables, data_type, is_pinned=True)
    padding = op.pre_padding if is_forward else [n.hi - 1 - p for n, p in zip(reach, op.pre_padding, strict=True)]
    cell = [o * stride + tap - p for o, stride, tap, p in zip(pixel, op.stride, taps, padding, strict=True)]
    value = at.read(source, [image, group * (depth // groups) + channel, *cell], inside(cell, plane))
    (total,) = ir.SUM.over(reduced, value * weight(group, filter, channel, taps))
    position = [image, group * (features // groups) + filter, *pixel]
    store = at.store(result, position, total, order=layout.channels_last_order(4))
    outer = ir.loops([image, *pixel, group, filter])
    at.stages.append(Stage(outer, (), (store,), (at.node,), True, window._replace(weights=packed)))
    return True


def _source(at: Lowering, image: TensorInfo) -> Expr | None:
    """The depth of the 1x1 convolution that `feed_windows` will probably fuse in, which may decide the choice."""
    if len(at.part.consumers(image)) > 1:
        return None
    for _ in range(_LONGEST_EPILOGUE):
        node = at.part.producer(image)
        if node and isinstance(node.op, ops.ConvolutionFwd):
            depth = node.inputs["x"].dim[1]
            return ir.var("source", depth) if node.inputs["w"].dim[1:] == (depth, 1, 1) and depth > 1 else None
        if not (node and isinstance(node.op, _ELEMENTWISE)):
            break
        image = max(node.inputs.values(), key=lambda tensor: math.prod(tensor.dim))
    return None
