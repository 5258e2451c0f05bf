"""Quantization with one scale for each block."""

import numpy as np

from hipgraph.ops import BlockScaleDequantize, BlockScaleQuantize
from hipgraph.plugin import DataType, NodeInfo
from hipgraph.reference.numbers import Array, Ports, convert, limits, operands


def quantize(op: BlockScaleQuantize, node: NodeInfo, inputs: Ports) -> Ports:
    (x,) = operands(node, inputs["x"])
    axis, (y_type, scale_type) = op.axis or 0, (node.outputs[port].data_type for port in op.outputs)
    lowest, largest = np.array(limits(y_type), x.dtype)
    grouped = x.reshape(*x.shape[:axis], -1, op.block_size, *x.shape[axis + 1 :])
    peak = np.abs(grouped).max(axis + 1, keepdims=True)
    is_finite = np.isfinite(peak)
    (scale,) = operands(node, _rounded_up(peak / largest, scale_type))
    y = np.where(scale == 0, 0, np.clip(grouped / scale, lowest, largest))
    results = {"y": y if y_type.is_float else np.rint(y), "scale": scale}
    return {port: np.where(is_finite, results[port], np.nan).reshape(t.dim) for port, t in node.outputs.items()}


def _rounded_up(ratio: Array, data_type: DataType) -> Array:
    if data_type.itemsize >= 4:
        return convert(ratio, data_type)
    ratio = np.minimum(ratio, limits(data_type)[1])
    nearest = convert(ratio, data_type)
    codes = nearest.view(f"u{data_type.itemsize}")  # those of positive floats are in order
    return np.asarray(codes + (nearest.astype(ratio.dtype) < ratio)).view(data_type.numpy)


def dequantize(op: BlockScaleDequantize, node: NodeInfo, inputs: Ports) -> Ports:
    x, scale = operands(node, inputs["x"], inputs["scale"])
    factor = np.exp2(-scale) if op.is_negative_scale else scale
    for axis, size in enumerate(op.block_size):
        factor = factor.take(np.arange(x.shape[axis]) // size, axis)
    return {"y": x * factor}
