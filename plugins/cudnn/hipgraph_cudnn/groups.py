"""Finds the nodes that one cuDNN graph can do: an anchor, the pointwise nodes after it, and views of their operands."""

from collections.abc import Sequence
from typing import NamedTuple

from hipgraph import ops
from hipgraph.plugin import GraphView, NodeInfo, TensorInfo, layout

CONTRACTIONS = (ops.ConvolutionFwd, ops.ConvolutionBwd, ops.ConvolutionWrw, ops.Matmul)
NORMS = (ops.Batchnorm, ops.Layernorm, ops.RMSNorm)
GRADIENTS = (ops.BatchnormBackward, ops.LayernormBackward, ops.RMSNormBackward)
ANCHORS = (*CONTRACTIONS, *NORMS, *GRADIENTS, ops.Sdpa, ops.SdpaBackward)
LONGEST_EPILOGUE = 4
POINTWISE = {  # the frontend's method for each mode
    ops.PointwiseMode[name]: name.lower() for name in ("ADD", "SUB", "MUL", "RELU", "GELU", "GELU_APPROX_TANH", "TANH")
}


class Group(NamedTuple):
    anchor: NodeInfo
    epilogue: Sequence[NodeInfo]
    views: Sequence[NodeInfo]  # reshapes, such as that of a bias, which move nothing

    @property
    def nodes(self) -> list[NodeInfo]:
        return [*self.views, self.anchor, *self.epilogue]


def around(anchor: NodeInfo, graph: GraphView) -> list[Group]:
    """The groups to try, largest first."""
    chain = [anchor]
    while len(chain) <= LONGEST_EPILOGUE and (reader := _follower(chain[-1], anchor, graph)):
        chain.append(reader)
    return [Group(anchor, chain[1:end], _views(chain[:end], graph)) for end in range(len(chain), 0, -1)]


def claimed(nodes: Sequence[NodeInfo]) -> Group:
    """The group that `around` gave, from its nodes in the graph's order."""
    anchor, *epilogue = (node for node in nodes if not isinstance(node.op, ops.Reshape))
    return Group(anchor, epilogue, [node for node in nodes if isinstance(node.op, ops.Reshape)])


def _follower(node: NodeInfo, anchor: NodeInfo, graph: GraphView) -> NodeInfo | None:
    result = node.outputs[node.op.outputs[0]]
    if not (isinstance(anchor.op, CONTRACTIONS + NORMS) and _is_private(result, graph)):
        return None
    (reader,) = graph.consumers(result)
    if not isinstance(reader.op, ops.Pointwise) or reader.op.mode not in POINTWISE:
        return None
    if isinstance(anchor.op, NORMS) and len(reader.inputs) > 1:  # an operand might depend on the statistics
        return None
    # Two anchors may lead to one sum. It goes with its first such operand, so that their groups do not overlap.
    chained = [t for t in reader.inputs.values() if t.dim == reader.outputs["out_0"].dim and _is_private(t, graph)]
    return reader if chained[:1] == [result] else None


def _is_private(tensor: TensorInfo, graph: GraphView) -> bool:
    """Whether one node makes it, and one alone needs it."""
    is_inner = tensor.is_virtual and graph.producer(tensor) and len(graph.consumers(tensor)) == 1
    return bool(is_inner) and tensor not in graph.outputs


def _views(nodes: Sequence[NodeInfo], graph: GraphView) -> list[NodeInfo]:
    operands = dict.fromkeys(t for node in nodes for t in node.inputs.values() if _is_private(t, graph))
    reshapes = [node for node in map(graph.producer, operands) if node and isinstance(node.op, ops.Reshape)]
    return [n for n in reshapes if all(is_packed(t) and t.data_type is n.inputs["x"].data_type for t in n.tensors)]


def is_packed(tensor: TensorInfo) -> bool:
    return layout.same_strides(tensor.dim, tensor.stride, layout.packed(tensor.dim).stride)
