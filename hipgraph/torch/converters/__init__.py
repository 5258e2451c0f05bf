"""The ATen ops that map directly onto nodes, one module for each family."""

from hipgraph.torch.converters import (  # noqa: F401  # importing a family registers it
    attention,
    contraction,
    creation,
    indexing,
    normalization,
    pointwise,
    pooling,
    reduction,
    views,
)
from hipgraph.torch.converters.site import CONVERTERS, Site

__all__ = ["CONVERTERS", "Site"]
