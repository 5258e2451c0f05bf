"""One module for each family of ops: its attributes, shape rule and builder methods."""

from hipgraph.graph.node import Op
from hipgraph.ops.contraction import ContractionBuilder, ConvMode, ConvolutionFwd, Matmul
from hipgraph.ops.custom import CustomOp
from hipgraph.ops.movement import Gather, Reshape, Transpose
from hipgraph.ops.normalization import (
    BatchnormInference,
    BatchnormInferenceVarianceExt,
    Layernorm,
    NormalizationBuilder,
    NormFwdPhase,
    Softmax,
)
from hipgraph.ops.pointwise import Pointwise, PointwiseMode
from hipgraph.ops.quantization import Dequantize, QuantizationBuilder, Quantize
from hipgraph.ops.reduction import Reduction, ReductionBuilder, ReductionMode
from hipgraph.ops.resample import (
    IndexMode,
    MaxUnpool,
    PaddingMode,
    ResampleBuilder,
    ResampleFwd,
    ResampleMode,
)

__all__ = [
    "BatchnormInference",
    "BatchnormInferenceVarianceExt",
    "ConvMode",
    "ConvolutionFwd",
    "CustomOp",
    "Dequantize",
    "Gather",
    "GraphBuilder",
    "IndexMode",
    "Layernorm",
    "Matmul",
    "MaxUnpool",
    "NormFwdPhase",
    "Op",
    "PaddingMode",
    "Pointwise",
    "PointwiseMode",
    "Quantize",
    "Reduction",
    "ReductionMode",
    "ResampleFwd",
    "ResampleMode",
    "Reshape",
    "Softmax",
    "Transpose",
]


class GraphBuilder(QuantizationBuilder, ContractionBuilder, NormalizationBuilder, ReductionBuilder, ResampleBuilder):
    """A graph with the builder methods of every op."""
