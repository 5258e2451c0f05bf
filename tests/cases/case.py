from hipgraph.testing.cases.case import LAYOUTS, laid_out

__all__ = ["LAYOUTS", "laid_out"]
