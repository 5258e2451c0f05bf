"""hipgraph: an engine for deep-learning graphs, with pluggable providers."""

from importlib import import_module
from typing import TYPE_CHECKING

from hipgraph.api import Graph, load
from hipgraph.errors import ExecutionError, FormatError, HipgraphError, InvalidGraphError, NotSupportedError
from hipgraph.graph.data_type import DataType
from hipgraph.graph.engine_id import engine_id
from hipgraph.graph.quantization import Quantization
from hipgraph.graph.tensor import Tensor
from hipgraph.runtime.discovery import engines
from hipgraph.runtime.plan import Plan
from hipgraph.tracing import jit

__all__ = [
    "DataType",
    "ExecutionError",
    "FormatError",
    "Graph",
    "HipgraphError",
    "InvalidGraphError",
    "NotSupportedError",
    "Plan",
    "Quantization",
    "Tensor",
    "engine_id",
    "engines",
    "jit",
    "load",
]

if TYPE_CHECKING:
    from hipgraph import onnx as onnx
else:

    def __getattr__(name: str) -> object:
        if name == "onnx":  # imported on first use, since it needs an extra
            return import_module("hipgraph.onnx")
        raise AttributeError(f"module 'hipgraph' has no attribute {name!r}")
