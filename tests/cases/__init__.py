"""Short names for parts of the conformance kit."""

from hipgraph.testing.agreement import assert_agree
from hipgraph.testing.cases import ALL
from hipgraph.testing.guard import run

__all__ = ["ALL", "assert_agree", "run"]
