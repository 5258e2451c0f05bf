"""The function that gives each op its meaning."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hipgraph import ops
from hipgraph.plugin import NodeInfo
from hipgraph.reference import (
    attention,
    block_scale,
    contraction,
    experts,
    movement,
    normalization,
    pointwise,
    quantization,
    reduction,
    resample,
    vendor,
)
from hipgraph.reference.numbers import Array, Ports, convert

# A kernel gets its inputs in their own types. Its results may be of any type, and may broadcast to their dims.
KERNELS: dict[type[ops.Op], Callable[[Any, NodeInfo, Ports], Ports]] = {
    ops.Batchnorm: normalization.batchnorm,
    ops.BatchnormBackward: normalization.batchnorm_backward,
    ops.BatchnormInference: normalization.batchnorm_inference,
    ops.BatchnormInferenceVarianceExt: normalization.batchnorm_inference,
    ops.BlockScaleDequantize: block_scale.dequantize,
    ops.BlockScaleQuantize: block_scale.quantize,
    ops.Concat: movement.concat,
    ops.ConvolutionBwd: contraction.data_gradient,
    ops.ConvolutionFwd: contraction.convolution,
    ops.ConvolutionWrw: contraction.weight_gradient,
    ops.Dequantize: quantization.dequantize,
    ops.Gather: movement.gather,
    ops.Layernorm: normalization.layernorm,
    ops.LayernormBackward: normalization.row_norm_backward,
    ops.Math: pointwise.function,
    ops.Matmul: contraction.matmul,
    ops.MaxUnpool: resample.max_unpool,
    ops.MoeGroupedMatmul: experts.grouped_matmul,
    ops.MoeGroupedMatmulBwd: experts.weight_gradient,
    ops.Pad: movement.pad,
    ops.Pointwise: pointwise.pointwise,
    ops.Quantize: quantization.quantize,
    ops.RMSNorm: normalization.rmsnorm,
    ops.RMSNormBackward: normalization.row_norm_backward,
    ops.Reduction: reduction.reduction,
    ops.ResampleBwd: resample.pool_gradient,
    ops.ResampleFwd: resample.pool,
    ops.Reshape: movement.reshape,
    ops.Sdpa: attention.sdpa,
    ops.SdpaBackward: attention.sdpa_backward,
    ops.Slice: movement.cut,
    ops.Softmax: normalization.softmax,
    ops.TakeAlongAxis: movement.take_along_axis,
    ops.Transpose: movement.transpose,
}


def has_reference(op: ops.Op) -> bool:
    return type(op) in KERNELS or isinstance(op, ops.VendorOp)


def evaluate(node: NodeInfo, inputs: Ports) -> dict[str, Array]:
    """A node's results by port, each with its tensor's dims and type.

    They have any strides and may be views of the inputs, so copy one before writing to it.
    """
    kernel: Any = vendor.vendor_op if isinstance(node.op, ops.VendorOp) else KERNELS[type(node.op)]
    with np.errstate(all="ignore"):  # infinity, NaN and wrapped integers are results like any other
        results = kernel(node.op, node, inputs)
        rounded = {port: convert(results[port], tensor.data_type) for port, tensor in node.outputs.items()}
    return {
        port: rounded[port] if rounded[port].shape == tensor.dim else np.broadcast_to(rounded[port], tensor.dim)
        for port, tensor in node.outputs.items()
    }
