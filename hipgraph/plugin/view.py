"""The read-only graph that engines see."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hipgraph import formats
from hipgraph.graph import layout
from hipgraph.graph.data_type import DataType
from hipgraph.graph.layout import Dims, Shape
from hipgraph.graph.lazy import lazy
from hipgraph.graph.node import Node, Op, type_of
from hipgraph.graph.structure import GraphStructure
from hipgraph.graph.tensor import Scalar, Tensor
from hipgraph.graph.validation import arithmetic_type
from hipgraph.ops import VendorOp

VECTOR_ALIGNMENT = 16  # bytes


@dataclass(frozen=True, eq=False, repr=False)
class TensorInfo:
    """A tensor of the graph, or one that an engine adds as scratch or as a packed constant."""

    dim: Dims
    stride: Dims
    data_type: DataType
    name: str = ""
    uid: int | None = None
    is_virtual: bool = True
    data: NDArray[Any] | None = None  # the contents of a constant or of a build-time scalar
    value: Scalar | None = None
    is_runtime_scalar: bool = False  # each call passes it as a number
    alignment: int = VECTOR_ALIGNMENT  # of its lowest address, in bytes; the core guarantees it
    ragged_offset_uid: int | None = None  # a node that has this tensor at port p reads that one at p_ragged_offset
    ragged_offset_multiplier: int = 1

    @classmethod
    def scratch(cls, nbytes: int) -> TensorInfo:
        return cls((nbytes,), (1,), DataType.UINT8, "scratch")

    @lazy
    def shape(self) -> Shape:
        return Shape(self.dim, self.stride)

    @lazy
    def nbytes(self) -> int:
        """From the lowest address to the end of the highest, gaps included."""
        return layout.span(self.shape) * self.data_type.itemsize

    def __str__(self) -> str:
        return repr(self.name) if self.name else f"uid {self.uid}"

    def __repr__(self) -> str:
        return f"TensorInfo({self}, dim={self.dim}, stride={self.stride}, {self.data_type})"


@dataclass(frozen=True, eq=False)
class NodeInfo:
    op: Op  # settled: defaults are filled in, and axes count from the front
    name: str
    inputs: Mapping[str, TensorInfo]
    outputs: Mapping[str, TensorInfo]
    compute_data_type: DataType  # float, double, int32 or int64
    obstacle: str | None = None  # why no engine is asked about this node

    @property
    def tensors(self) -> list[TensorInfo]:
        return [*self.inputs.values(), *self.outputs.values()]

    def __str__(self) -> str:
        return f"{self.op.method} {self.name!r}"


class Size(NamedTuple):
    """A dim or stride that each call passes, as `arguments[slot]`."""

    slot: int
    limit: int
    multiple_of: int


class Sizes(NamedTuple):
    dim: tuple[int | Size, ...]
    stride: tuple[int | Size, ...]


@dataclass(frozen=True, eq=False)
class GraphView:
    """A validated graph, or the part of one that an engine is to build."""

    name: str
    nodes: tuple[NodeInfo, ...]  # in topological order
    tensors: Mapping[int, TensorInfo]  # by uid; those of the whole graph, attached or not
    outputs: tuple[TensorInfo, ...]  # the results that must be written, in their declared form
    varying: Mapping[TensorInfo, Sizes] = field(default_factory=dict)
    scalar_slots: Mapping[TensorInfo, int] = field(default_factory=dict)  # run-time scalars in `arguments`
    knobs: Mapping[str, Any] = field(default_factory=dict)  # each knob of the engine that sees this view, by id
    groups: tuple[tuple[NodeInfo, ...], ...] = ()  # of a part to build: the claims that it won, in an order to run
    allows_overrides: bool = False  # calls may pass other shapes

    @classmethod
    def from_bytes(cls, buffer: bytes, vendor_ops: Iterable[type[VendorOp]] = ()) -> GraphView:
        """The view of a serialized graph, binary or JSON. A vendor op that is not listed stays a CustomOp."""
        return cls.of(formats.read_bytes(buffer, GraphStructure, {op.id: op for op in vendor_ops}.get))

    @classmethod
    def of(cls, graph: GraphStructure) -> GraphView:
        """Validates `graph`, gives its tensors uids, and takes a snapshot."""
        graph.validate().assign_uids()
        infos = {t: _freeze(t) for t in graph.tensors if t.uid is not None and t.data_type}

        def by_port(given: Mapping[str, Tensor], order: Sequence[str]) -> Mapping[str, TensorInfo]:
            """In the op's order, whatever order the user or the file had."""
            return MappingProxyType({port: infos[given[port]] for port in (*order, *given) if port in given})

        defaults, is_ragged = graph.defaults, graph.has_ragged_tensors
        nodes = tuple(
            NodeInfo(
                node.op.settled(node),
                node.name,
                by_port(node.inputs_with_offsets if is_ragged else node.inputs, node.op.inputs),
                by_port(node.outputs, node.op.outputs),
                arithmetic_type(node, defaults),
                (is_ragged and _ragged_obstacle(node)) or node.op.obstacle(node),
            )
            for node in graph.nodes
        )
        attached = set(graph.attached_tensors)
        ranked = sorted(infos, key=attached.__contains__)  # an attached tensor owns its uid
        by_uid = {t.uid: infos[t] for t in ranked if t.uid is not None}
        scalars = [infos[t] for t in graph.inputs if t.is_pass_by_value]
        return cls(
            graph.name,
            nodes,
            MappingProxyType(by_uid),
            tuple(infos[t] for t in graph.outputs),
            scalar_slots={tensor: slot for slot, tensor in enumerate(scalars)},
            allows_overrides=graph.is_override_shape_enabled,
        )

    @property
    def node_count(self) -> int:
        return len(self.nodes)

    @property
    def has_ragged_tensors(self) -> bool:
        return any(t.ragged_offset_uid is not None for t in self.tensors.values())

    def has_only_supported_attributes(self, supported: Iterable[type[Op]]) -> bool:
        known = set(supported)
        return all(type(node.op) in known for node in self.nodes)

    @lazy
    def inputs(self) -> tuple[TensorInfo, ...]:
        """What the nodes read and do not produce, constants included."""
        made = self._producers
        return tuple({t: None for node in self.nodes for t in node.inputs.values() if t not in made})

    def producer(self, tensor: TensorInfo) -> NodeInfo | None:
        return self._producers.get(tensor)

    def consumers(self, tensor: TensorInfo) -> Sequence[NodeInfo]:
        return self._consumers.get(tensor, ())

    def sizes(self, tensor: TensorInfo) -> Sizes:
        """Dims and strides for an engine that takes sizes as launch arguments."""
        return self.varying.get(tensor) or Sizes(tensor.dim, tensor.stride)

    def part(self, nodes: Sequence[NodeInfo]) -> GraphView:
        """The view of some nodes. Its outputs are what the caller or the other nodes need."""
        members = set(nodes)
        outputs = tuple(
            t
            for node in nodes
            for t in node.outputs.values()
            if t in self._needed or not members.issuperset(self.consumers(t))
        )
        return replace(self, nodes=tuple(nodes), outputs=outputs, groups=())

    def pruned(self) -> GraphView:
        """This view without the nodes that no output depends on."""
        needed, live = set(self.outputs), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.outputs.values()):
                needed.update(node.inputs.values())
                live.append(node)
        return replace(self, nodes=tuple(reversed(live)))

    @lazy
    def _needed(self) -> frozenset[TensorInfo]:
        return frozenset(self.outputs)

    @lazy
    def _producers(self) -> dict[TensorInfo, NodeInfo]:
        return {t: node for node in self.nodes for t in node.outputs.values()}

    @lazy
    def _consumers(self) -> dict[TensorInfo, list[NodeInfo]]:
        found: dict[TensorInfo, list[NodeInfo]] = {}
        for node in self.nodes:
            for tensor in dict.fromkeys(node.inputs.values()):
                found.setdefault(tensor, []).append(node)
        return found


def _ragged_obstacle(node: Node) -> str | None:
    for port, tensor in (node.inputs | node.outputs).items():
        if tensor.ragged_offset and port not in node.op.ragged_ports:
            return f"tensor {tensor} is ragged, which {node.op.method} does not allow"
        if tensor.ragged_offset and tensor.ragged_offset.producer:
            return f"the ragged offset of {tensor} must be an input or a constant"
    return None


def _freeze(tensor: Tensor) -> TensorInfo:
    data_type, data = type_of(tensor), tensor.data
    if tensor.value is not None:
        with np.errstate(all="ignore"):
            data = np.full(tensor.dim, tensor.value).astype(data_type.numpy)
    promised = tensor.alignment % VECTOR_ALIGNMENT == 0
    return TensorInfo(
        tensor.dim,
        tensor.stride if data is None else tuple(s // data.itemsize for s in data.strides),
        data_type,
        tensor.name,
        tensor.uid,
        tensor.is_virtual,
        data,
        None if data is None or tensor.value is None else data.item(),
        tensor.is_runtime_pass_by_value and tensor.value is None,
        VECTOR_ALIGNMENT if promised else data_type.itemsize,
        tensor.ragged_offset.uid if tensor.ragged_offset else None,
        tensor.ragged_offset_multiplier,
    )
