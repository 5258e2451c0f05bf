"""What a picture shows. Tensors and nodes take turns in layers, so that no label can cover another."""

import unicodedata
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from hipgraph import ops
from hipgraph.errors import printable
from hipgraph.graph.node import Node
from hipgraph.graph.tensor import Tensor
from hipgraph.graph.validation import topological_order
from hipgraph.plugin import NodeInfo, TensorInfo

AnyNode = Node | NodeInfo
AnyTensor = Tensor | TensorInfo
Kind = Literal["node", "input", "constant", "output", "virtual", "repeat", "bend"]

LINE_HEIGHT, LETTER_WIDTH = 14, 6.7  # of 11-pixel monospace
_MOST_LETTERS = 36
_LONGEST_EDGE = 40  # layers; a tensor from further up is shown again, which keeps the work linear


class Placement(NamedTuple):
    engine: str
    steps: Sequence[int]  # those that do the node's work, if its engine says


@dataclass(eq=False)
class Box:
    kind: Kind
    layer: int
    lines: Sequence[str] = ()
    hint: str = ""  # shown on hover
    engine: str | None = None
    x: float = 0  # of the centre
    y: float = 0

    def __post_init__(self) -> None:
        self.lines = [shortened(line) for line in self.lines if line]
        across, down = {"bend": (0, 0), "virtual": (4, 2), "node": (24, 14)}.get(self.kind, (20, 8))
        self.width = max(map(text_width, self.lines), default=0) + across
        self.height = len(self.lines) * LINE_HEIGHT + down


class Edge(NamedTuple):
    source: Box
    target: Box  # in the next layer
    port: str


@dataclass
class Figure:
    boxes: list[Box] = field(default_factory=list)
    edges: list[Edge] = field(default_factory=list)
    fused: list[list[Box]] = field(default_factory=list)  # the paths between nodes that share a step

    def add(self, box: Box) -> Box:
        self.boxes.append(box)
        return box


def figure_of(nodes: Sequence[AnyNode], placements: Mapping[AnyNode, Placement]) -> Figure:
    producers = {tensor: node for node in nodes for tensor in _outputs(node).values()}
    layers, figure = _layers(nodes, producers), Figure()
    steps = {node: set(placement.steps) for node, placement in placements.items()}
    boxes: dict[AnyNode, Box] = {}
    trails: dict[AnyTensor, list[Box]] = {}  # a tensor's box, then a bend in each layer that it passes through
    for node in sorted(nodes, key=layers.__getitem__):
        box = boxes[node] = figure.add(_node_box(node, layers[node], placements.get(node)))
        for port, tensor in _inputs(node).items():
            trail = trails.get(tensor)
            if not trail or not 0 < box.layer - trail[-1].layer <= _LONGEST_EDGE:
                kind = "repeat" if trail or tensor in producers else _source_kind(tensor)
                trail = trails[tensor] = [figure.add(_tensor_box(tensor, kind, box.layer - 1))]
            while trail[-1].layer < box.layer - 1:
                trail.append(figure.add(Box("bend", trail[-1].layer + 1)))
                figure.edges.append(Edge(trail[-2], trail[-1], port))
            figure.edges.append(Edge(trail[-1], box, port))
            source = producers.get(tensor)
            if source and trail[0].kind != "repeat" and steps.get(source, set()) & steps.get(node, set()):
                figure.fused.append([boxes[source], *trail, box])
        for port, tensor in _outputs(node).items():
            kind = "virtual" if tensor.is_virtual else "output"
            trails[tensor] = [figure.add(_tensor_box(tensor, kind, box.layer + 1))]
            figure.edges.append(Edge(box, trails[tensor][0], port))
    return figure


def shortened(text: str, most: int = _MOST_LETTERS) -> str:
    text = printable(text)
    return text if len(text) <= most else f"{text[: most // 2 - 1]}…{text[-most // 2 :]}"


def text_width(text: str) -> float:
    return LETTER_WIDTH * sum(2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in text)


def _inputs(node: AnyNode) -> Mapping[str, AnyTensor]:
    return node.inputs if isinstance(node, NodeInfo) else node.inputs_with_offsets


def _outputs(node: AnyNode) -> Mapping[str, AnyTensor]:
    return node.outputs


def _layers(nodes: Sequence[AnyNode], producers: Mapping[AnyTensor, AnyNode]) -> dict[AnyNode, int]:
    """Odd numbers. A node sinks to just above its first reader, so that a weight's reshape is near its use."""
    needs = {node: [producers[t] for t in _inputs(node).values() if t in producers] for node in nodes}
    layers: dict[AnyNode, int] = {}
    readers = defaultdict(list)
    for node in dict.fromkeys([*topological_order(needs), *nodes]):  # those on a cycle come last
        sources = [source for source in needs[node] if source in layers]
        layers[node] = max((layers[source] + 2 for source in sources), default=1)
        for source in sources:
            readers[source].append(node)
    for node in reversed(layers):
        layers[node] = min((layers[reader] - 2 for reader in readers[node]), default=layers[node])
    return layers


def _node_box(node: AnyNode, layer: int, placement: Placement | None) -> Box:
    op = node.op
    lines = [op.custom_op_id or op.label if isinstance(op, ops.CustomOp) else op.describe(), node.name]
    if placement:
        steps = f", step{'s' * (len(placement.steps) > 1)} {' '.join(map(str, placement.steps))}"
        lines.append(placement.engine + steps * bool(placement.steps))
    return Box("node", layer, lines, f"{node.name}: {op}", placement.engine if placement else None)


def _source_kind(tensor: AnyTensor) -> Kind:
    return "input" if tensor.data is None and tensor.value is None else "constant"


def _tensor_box(tensor: AnyTensor, kind: Kind, layer: int) -> Box:
    size = "x".join(map(str, tensor.dim)) or "?" if tensor.value is None else f"= {tensor.value:.6g}"
    form = f"{tensor.data_type.short_name if tensor.data_type else ''} {size}".strip()
    name = tensor.name or ("" if tensor.uid is None else f"uid {tensor.uid}")
    is_named = kind != "virtual" and (kind != "constant" or (tensor.name and "::" not in tensor.name))
    return Box(kind, layer, [name, form] if is_named else [form], f"{name}: dims {tensor.dim}, strides {tensor.stride}")
