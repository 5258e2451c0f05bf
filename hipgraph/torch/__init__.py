"""The `torch.compile` backend. PyTorch finds it by its entry point, so users need not import it."""

from hipgraph.torch.compiler import backend
from hipgraph.torch.options import FallbackWarning

__all__ = ["FallbackWarning", "backend"]
