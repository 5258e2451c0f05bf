"""hipgraph: an engine for deep-learning graphs, with pluggable providers."""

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
