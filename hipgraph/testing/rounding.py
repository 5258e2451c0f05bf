"""Which nodes round, and by how much. Both kinds of tolerance, `agreement` and `tolerance`, start from this."""

import math

import ml_dtypes

from hipgraph import ops
from hipgraph.plugin import DataType, NodeInfo

_EXACT_MODES = {"ABS", "NEG", "CEIL", "FLOOR", "IDENTITY", "GEN_INDEX", "BINARY_SELECT", "MAX", "MIN"}


def epsilon(data_type: DataType) -> float:
    return float(ml_dtypes.finfo(data_type.numpy).eps) if data_type.is_float else 0.0


def is_exact(node: NodeInfo) -> bool:
    """Whether its arithmetic adds no error."""
    match node.op:
        case ops.Pointwise(mode=ops.PointwiseMode.RELU_FWD, relu_lower_clip_slope=0):
            return True
        case ops.Pointwise(mode=mode) if mode.is_predicate or mode.name in _EXACT_MODES:
            return True
        case ops.ResampleFwd(resample_mode=ops.ResampleMode.MAXPOOL):
            return True
        case ops.Reduction(mode=ops.ReductionMode.MIN | ops.ReductionMode.MAX | ops.ReductionMode.AMAX):
            return True
    return node.op.moves_data or not node.compute_data_type.is_float


def term_count(node: NodeInfo, port: str) -> int:
    """How many terms an element sums or multiplies."""
    match node.op:
        case ops.ConvolutionFwd():
            return math.prod(node.inputs["w"].dim[1:])
        case ops.ConvolutionBwd():
            return math.prod(node.inputs["w"].dim) // node.outputs["dx"].dim[1]
        case ops.ConvolutionWrw():
            return math.prod(node.inputs["dy"].dim) // node.inputs["dy"].dim[1]
        case ops.MoeGroupedMatmul():
            return node.inputs["token"].dim[2]
        case ops.MoeGroupedMatmulBwd():
            return node.inputs["token"].dim[1]
        case ops.Sdpa(max_seq_len_kv=keys):
            return node.inputs["q"].dim[3] + (keys or node.inputs["k"].dim[2])
        case ops.SdpaBackward():
            rows = math.prod(node.inputs["q"].dim[:3]) * node.inputs["k"].dim[2]
            return node.inputs["q"].dim[3] + rows // math.prod(node.outputs[port].dim[: None if port == "dbias" else 3])
        case ops.Batchnorm() | ops.BatchnormBackward():
            return math.prod(node.inputs["x"].dim) // node.inputs["x"].dim[1]
        case ops.LayernormBackward() | ops.RMSNormBackward() if port != "dx":
            return math.prod(node.inputs["x"].dim) // math.prod(node.inputs["scale"].dim)
        case ops.Matmul():
            return node.inputs["a"].dim[-1]
        case ops.ResampleFwd(window=window) | ops.ResampleBwd(window=window):
            return math.prod(window)
        case ops.Reduction():
            return math.prod(node.inputs["in"].dim) // math.prod(node.outputs["out"].dim)
        case ops.Layernorm() | ops.LayernormBackward() | ops.RMSNorm() | ops.RMSNormBackward():
            return math.prod(node.inputs["scale"].dim)
        case ops.Softmax(axis=axis):
            return node.inputs["x"].dim[axis]
    return 0
