"""The function that gives each op its meaning."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hipgraph import ops
from hipgraph.plugin import NodeInfo
from hipgraph.reference import contraction, movement, normalization, pointwise, quantization, reduction, resample
from hipgraph.reference.numbers import Array, Ports, convert

# A kernel gets its inputs in their own types. Its results may be of any type, and may broadcast to their dims.
KERNELS: dict[type[ops.Op], Callable[[Any, NodeInfo, Ports], Ports]] = {
    ops.BatchnormInference: normalization.batchnorm,
    ops.BatchnormInferenceVarianceExt: normalization.batchnorm,
    ops.ConvolutionFwd: contraction.convolution,
    ops.Dequantize: quantization.dequantize,
    ops.Gather: movement.gather,
    ops.Layernorm: normalization.layernorm,
    ops.Matmul: contraction.matmul,
    ops.MaxUnpool: resample.max_unpool,
    ops.Pointwise: pointwise.pointwise,
    ops.Quantize: quantization.quantize,
    ops.Reduction: reduction.reduction,
    ops.ResampleFwd: resample.pool,
    ops.Reshape: movement.reshape,
    ops.Softmax: normalization.softmax,
    ops.Transpose: movement.transpose,
}


def evaluate(node: NodeInfo, inputs: Ports) -> dict[str, Array]:
    """A node's results by port, each with its tensor's dims and type.

    They have any strides and may be views of the inputs, so copy one before writing to it.
    """
    with np.errstate(all="ignore"):  # infinity, NaN and wrapped integers are results like any other
        results = KERNELS[type(node.op)](node.op, node, inputs)
        rounded = {port: convert(results[port], tensor.data_type) for port, tensor in node.outputs.items()}
    return {
        port: rounded[port] if rounded[port].shape == tensor.dim else np.broadcast_to(rounded[port], tensor.dim)
        for port, tensor in node.outputs.items()
    }
