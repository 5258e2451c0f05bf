"""The `numpy` engine. It runs a graph as written, and so defines what each op means."""

from collections.abc import Sequence

from hipgraph.plugin import Engine, hookimpl
from hipgraph.reference.engine import NumpyEngine
from hipgraph.reference.kernels import evaluate

__all__ = ["evaluate", "hipgraph_engines"]

HIPGRAPH_API_VERSION = 1


@hookimpl
def hipgraph_engines() -> Sequence[Engine]:
    return [NumpyEngine()]
