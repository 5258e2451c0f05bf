"""Seeded graphs with host inputs, which every engine must compute alike.

`ALL` maps a name to a function that returns (graph, inputs by name). `run` executes a plan under guard, and
`assert_agree` compares two sets of results.
"""

from cases import (
    attention,
    block_scale,
    contraction,
    experts,
    fusion,
    gradients,
    movement,
    normalization,
    pointwise,
    quantization,
    reduction,
    resample,
    small_types,
    training,
)
from cases.case import ALL
from cases.guard import run
from cases.tolerance import assert_agree

__all__ = [
    "ALL",
    "assert_agree",
    "attention",
    "block_scale",
    "contraction",
    "experts",
    "fusion",
    "gradients",
    "movement",
    "normalization",
    "pointwise",
    "quantization",
    "reduction",
    "resample",
    "run",
    "small_types",
    "training",
]
