"""Quantize and dequantize."""

import numpy as np

from hipgraph.ops import Dequantize, Quantize
from hipgraph.plugin import NodeInfo
from hipgraph.reference.blocks import elementwise
from hipgraph.reference.numbers import Array, Ports, operands


def quantize(op: Quantize, node: NodeInfo, inputs: Ports) -> Ports:
    def stored(*arrays: Array) -> Array:
        x, scale, zero_point = operands(node, *arrays)
        steps = np.rint(x / scale)
        return np.asarray(np.where(np.isnan(steps), 0, steps) + zero_point)  # the conversion to y's type saturates

    return elementwise(node, stored, inputs["x"], *_parameters(op, inputs["x"].ndim))


def dequantize(op: Dequantize, node: NodeInfo, inputs: Ports) -> Ports:
    def real(*arrays: Array) -> Array:
        x, scale, zero_point = operands(node, *arrays)
        return np.asarray((x - zero_point) * scale)

    return elementwise(node, real, inputs["x"], *_parameters(op, inputs["x"].ndim))


def _parameters(op: Quantize | Dequantize, rank: int) -> tuple[Array, Array]:
    """The scale and zero point, shaped to broadcast."""
    q = op.quantization
    dim = [-1 if axis == q.axis else 1 for axis in range(rank)]
    return np.reshape(q.scale, dim), np.reshape(q.zero_point, dim)
