"""ONNX's ops in terms of Graph methods, in one module for each family. An op that is absent here may be a function."""

from hipgraph.onnx.operators import (
    control,
    conversion,
    elementwise,
    indexing,
    normalization,
    products,
    quantization,
    recurrent,
    reductions,
    resize,
    shapes,
    windows,
)
from hipgraph.onnx.operators.registry import CONVERTERS, Context

__all__ = [
    "CONVERTERS",
    "Context",
    "control",
    "conversion",
    "elementwise",
    "indexing",
    "normalization",
    "products",
    "quantization",
    "recurrent",
    "reductions",
    "resize",
    "shapes",
    "windows",
]
