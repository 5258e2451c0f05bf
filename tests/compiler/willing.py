"""What the engines that try the compiler's output on the CPU have in common."""

from hipgraph import compiler
from hipgraph.plugin import Engine, Support, hookimpl


class WillingEngine(Engine):
    """It accepts every node that the compiler lowers, and is its own provider."""

    attribute_types = compiler.ATTRIBUTE_TYPES
    takes_size_arguments = True

    @hookimpl
    def hipgraph_engines(self):
        return [self]

    def support(self, node, graph, device):
        return Support.yes(1)
