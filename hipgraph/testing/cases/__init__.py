"""Seeded graphs, which every engine must compute alike. `ALL` maps a name to a function that makes (graph, inputs)."""

from hipgraph.testing.cases import (
    attention,
    block_scale,
    composed,
    contraction,
    experts,
    fusion,
    gradients,
    movement,
    normalization,
    pointwise,
    quantization,
    reduction,
    regular,
    resample,
    small_types,
    training,
    windows,
)
from hipgraph.testing.cases.case import ALL

__all__ = [
    "ALL",
    "attention",
    "block_scale",
    "composed",
    "contraction",
    "experts",
    "fusion",
    "gradients",
    "movement",
    "normalization",
    "pointwise",
    "quantization",
    "reduction",
    "regular",
    "resample",
    "small_types",
    "training",
    "windows",
]
