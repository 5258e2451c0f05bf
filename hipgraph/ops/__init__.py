"""One module for each family of ops: its attributes, shape rule and builder methods."""

from hipgraph.graph.node import Node, Op
from hipgraph.ops.attention import AttentionImplementation, DiagonalAlignment, Sdpa, SdpaBackward
from hipgraph.ops.attention_builder import AttentionBuilder
from hipgraph.ops.batchnorm import (
    Batchnorm,
    BatchnormBackward,
    BatchnormBuilder,
    BatchnormInference,
    BatchnormInferenceVarianceExt,
)
from hipgraph.ops.block_scale import BlockScaleBuilder, BlockScaleDequantize, BlockScaleQuantize
from hipgraph.ops.convolution import ConvMode, ConvolutionBuilder, ConvolutionBwd, ConvolutionFwd, ConvolutionWrw
from hipgraph.ops.custom import CustomBuilder, CustomOp
from hipgraph.ops.formulas import FormulaBuilder
from hipgraph.ops.functions import Function, FunctionBuilder, Math
from hipgraph.ops.matmul import Matmul, MatmulBuilder, MoeGroupedMatmul, MoeGroupedMatmulBwd, MoeGroupedMatmulMode
from hipgraph.ops.movement import Gather, Reshape, TakeAlongAxis, Transpose
from hipgraph.ops.normalization import (
    Layernorm,
    LayernormBackward,
    NormalizationBuilder,
    NormFwdPhase,
    RMSNorm,
    RMSNormBackward,
    Softmax,
)
from hipgraph.ops.pointwise import Pointwise, PointwiseMode
from hipgraph.ops.quantization import Dequantize, QuantizationBuilder, Quantize
from hipgraph.ops.reduction import Reduction, ReductionBuilder, ReductionMode
from hipgraph.ops.regions import Concat, Pad, PadMode, Slice
from hipgraph.ops.resample import (
    IndexMode,
    MaxUnpool,
    PaddingMode,
    ResampleBuilder,
    ResampleBwd,
    ResampleFwd,
    ResampleMode,
)
from hipgraph.ops.resize import ResizeBuilder
from hipgraph.ops.statistics import StatisticsBuilder
from hipgraph.ops.transposed import TransposedBuilder
from hipgraph.ops.vendor import VendorOp

__all__ = [
    "AttentionImplementation",
    "Batchnorm",
    "BatchnormBackward",
    "BatchnormInference",
    "BatchnormInferenceVarianceExt",
    "BlockScaleDequantize",
    "BlockScaleQuantize",
    "Concat",
    "ConvMode",
    "ConvolutionBwd",
    "ConvolutionFwd",
    "ConvolutionWrw",
    "CustomOp",
    "Dequantize",
    "DiagonalAlignment",
    "Function",
    "Gather",
    "GraphBuilder",
    "IndexMode",
    "Layernorm",
    "LayernormBackward",
    "Math",
    "Matmul",
    "MaxUnpool",
    "MoeGroupedMatmul",
    "MoeGroupedMatmulBwd",
    "MoeGroupedMatmulMode",
    "Node",
    "NormFwdPhase",
    "Op",
    "Pad",
    "PadMode",
    "PaddingMode",
    "Pointwise",
    "PointwiseMode",
    "Quantize",
    "RMSNorm",
    "RMSNormBackward",
    "Reduction",
    "ReductionMode",
    "ResampleBwd",
    "ResampleFwd",
    "ResampleMode",
    "Reshape",
    "Sdpa",
    "SdpaBackward",
    "Slice",
    "Softmax",
    "TakeAlongAxis",
    "Transpose",
    "VendorOp",
]


class GraphBuilder(
    QuantizationBuilder,
    AttentionBuilder,
    BatchnormBuilder,
    BlockScaleBuilder,
    CustomBuilder,
    FormulaBuilder,
    FunctionBuilder,
    MatmulBuilder,
    NormalizationBuilder,
    ResizeBuilder,
    StatisticsBuilder,
    TransposedBuilder,
    ConvolutionBuilder,
    ReductionBuilder,
    ResampleBuilder,
):
    """A graph with the builder methods of every op."""
