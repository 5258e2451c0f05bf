"""Holding an engine to the NumPy reference: valid random inputs, tolerances, and the search for a fault."""

from hipgraph.testing.comparison import Comparison, Oracle
from hipgraph.testing.inputs import draw_inputs
from hipgraph.testing.resident import resident

__all__ = ["Comparison", "Oracle", "draw_inputs", "resident"]
