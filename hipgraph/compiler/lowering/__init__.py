"""Each op as stages of the loop IR."""

from hipgraph.compiler.ir import Stage
from hipgraph.compiler.lowering import (
    attention,
    batchnorm,
    block_scale,
    convolution,
    matmul,
    movement,
    pointwise,
    quantization,
    reduction,
    regions,
    resample,
)
from hipgraph.compiler.lowering.context import RULES, Lowering
from hipgraph.compiler.target import Target
from hipgraph.plugin import GraphView

__all__ = [
    "RULES",
    "attention",
    "batchnorm",
    "block_scale",
    "convolution",
    "lower",
    "matmul",
    "movement",
    "pointwise",
    "quantization",
    "reduction",
    "regions",
    "resample",
]


def lower(part: GraphView, target: Target) -> list[Stage]:
    lowering = Lowering(part, target)
    for lowering.node in part.nodes:
        RULES[type(lowering.node.op)](lowering, lowering.node.op)
    return lowering.stages
