"""Holding an engine to the NumPy reference: the conformance kit, valid random inputs, and tolerances."""

from hipgraph.testing.comparison import Comparison, Oracle
from hipgraph.testing.inputs import draw_inputs
from hipgraph.testing.pytest_tests import conformance_tests
from hipgraph.testing.resident import resident

__all__ = ["Comparison", "Oracle", "conformance_tests", "draw_inputs", "resident"]
