"""Ops that undo a forward op's change of size, which several sizes may have led to."""

from dataclasses import dataclass

from hipgraph.graph.layout import Dims
from hipgraph.graph.node import Node, Op
from hipgraph.graph.tensor import Tensor


@dataclass(frozen=True)
class Adjoint(Op):
    """Its one result has the dims of a forward op's input. These methods find them again under override shapes."""

    def has_chosen_dims(self, node: Node) -> bool:
        return bool(node.outputs[self.outputs[0]].declared.dim)

    def default_dims(self, node: Node) -> Dims:
        """What the inputs alone suggest, with 0 on an axis where they suggest nothing."""
        raise NotImplementedError

    def fits(self, node: Node, dim: Dims) -> bool:
        """Whether the forward op leads from `dim` to this node's inputs."""
        raise NotImplementedError

    def mirrored(self, node: Node, other: Node) -> Tensor | None:
        """The input of `other` that the result stands for, if `other` could be the forward node."""
        raise NotImplementedError

    def governing_dims(self, node: Node, axis: int) -> Dims:
        """The dims of the inputs that the result's `axis` may change with."""
        return tuple(tensor.dim[axis] for tensor in node.inputs.values())
