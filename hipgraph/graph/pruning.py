"""What some results of a graph need, for the importers."""

from collections.abc import Iterable

from hipgraph.graph.structure import GraphStructure
from hipgraph.graph.tensor import Tensor


def ancestors(tensors: Iterable[Tensor]) -> set[Tensor]:
    """The tensors, and all that they are made from."""
    found, pending = set(), list(tensors)
    while pending:
        if (tensor := pending.pop()) not in found:
            found.add(tensor)
            pending.extend(tensor.producer.inputs.values() if tensor.producer else ())
    return found


def prune(graph: GraphStructure, results: Iterable[Tensor]) -> None:
    """Drops the nodes and tensors that `results` do not need, inputs too."""
    needed = ancestors(results)
    graph.nodes = [node for node in graph.nodes if not needed.isdisjoint(node.outputs.values())]
    kept = set(graph.nodes)
    graph.tensors = [tensor for tensor in graph.tensors if tensor in needed or tensor.producer in kept]
    for tensor in graph.tensors:
        tensor.consumers = [node for node in tensor.consumers if node in kept]
