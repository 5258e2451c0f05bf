"""A graph's tensors, nodes and settings. Ops, files and building are layered on top."""

import itertools
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Generic, Self, TypeVar
from uuid import UUID

import numpy as np

from hipgraph.errors import InvalidGraphError
from hipgraph.graph import layout, validation
from hipgraph.graph.data_type import DataType
from hipgraph.graph.engine_id import parse_engine_id
from hipgraph.graph.node import Node, Op, not_set
from hipgraph.graph.quantization import Quantization
from hipgraph.graph.tensor import Scalar, Tensor, integer, text

Operand = Tensor | Scalar
G = TypeVar("G", bound="GraphStructure")


class GraphStructure:
    def __init__(
        self,
        name: str = "",
        *,
        io_data_type: Any = None,
        intermediate_data_type: Any = None,
        compute_data_type: Any = None,
        preferred_engine: str | int | None = None,
        is_override_shape_enabled: bool = False,
    ) -> None:
        self.nodes: list[Node] = []
        self.tensors: list[Tensor] = []  # in order of creation, those on no node included
        self.id: UUID | None = None
        self.min_required_engine_api_version: tuple[int, int, int] | None = None  # as a file gave it
        self.is_as_loaded = False  # if so, saving writes the graph back without validating it
        self.set_name(name)
        self.set_io_data_type(io_data_type)
        self.set_intermediate_data_type(intermediate_data_type)
        self.set_compute_data_type(compute_data_type)
        self.set_preferred_engine(preferred_engine)
        self.set_override_shape_enabled(is_override_shape_enabled)

    def set_name(self, name: str) -> Self:
        self.name = text("a name", name)
        return self.changed()

    def set_io_data_type(self, data_type: Any) -> Self:
        self.io_data_type = _optional_type(data_type)
        return self.changed()

    def set_intermediate_data_type(self, data_type: Any) -> Self:
        self.intermediate_data_type = _optional_type(data_type)
        return self.changed()

    def set_compute_data_type(self, data_type: Any) -> Self:
        self.compute_data_type = _optional_type(data_type)
        return self.changed()

    def set_preferred_engine(self, engine: str | int | None) -> Self:
        """Names the engine, or its id, that gets every node it supports. None or "" clears it."""
        self.preferred_engine = None if engine == "" else engine
        if not isinstance(engine, str | None):
            integer("preferred_engine", engine)
        return self.changed()

    def set_override_shape_enabled(self, enabled: bool = True) -> Self:
        """Makes the declared dims upper limits, so that a plan also runs smaller shapes."""
        self.is_override_shape_enabled = bool(enabled)
        return self.changed()

    def changed(self) -> Self:
        """Notes an edit. As in hipDNN, an edited graph is no longer the one that its id named."""
        self.is_as_loaded, self.id = False, None
        return self

    @property
    def preferred_engine_id(self) -> int | None:
        engine = self.preferred_engine
        return parse_engine_id(engine) if isinstance(engine, str) else engine

    @property
    def defaults(self) -> validation.Defaults:
        return validation.Defaults(self.io_data_type, self.intermediate_data_type, self.compute_data_type)

    @property
    def attached_tensors(self) -> list[Tensor]:
        """The tensors on some node, and their ragged offsets."""
        offsets = {t.ragged_offset for t in self.tensors if t.ragged_offset and (t.producer or t.consumers)}
        return [t for t in self.tensors if t.producer or t.consumers or t in offsets]

    @property
    def inputs(self) -> list[Tensor]:
        """The tensors that a call must supply."""
        return [t for t in self.attached_tensors if not t.producer and t.data is None and t.value is None]

    @property
    def outputs(self) -> list[Tensor]:
        return [t for t in self.tensors if t.producer and not t.is_virtual]

    @property
    def has_ragged_tensors(self) -> bool:
        return any(t.ragged_offset for t in self.tensors)

    def tensor(
        self,
        dim: Iterable[int] = (),
        stride: Iterable[int] | None = None,
        data_type: Any = None,
        *,
        name: str = "",
        uid: int | None = None,
        quantization: Quantization | None = None,
        is_virtual: bool = False,
    ) -> Tensor:
        """Declares an input. Strides count elements and default to row-major."""
        tensor = Tensor(self, is_virtual=is_virtual).set_name(name).set_dim(dim)
        if stride is not None:
            tensor.set_stride(stride)
        if data_type is not None:
            tensor.set_data_type(data_type)
        if uid is not None:
            tensor.set_uid(uid)
        self.tensors.append(tensor)
        return tensor if quantization is None else tensor.set_quantization(quantization)

    def scalar(self, value: Scalar | np.generic, *, name: str = "") -> Tensor:
        """A number fixed at build time."""
        return self.tensor(name=name).set_value(value)

    def operand(self, operand: Any) -> Tensor:
        """`operand` as a tensor of this graph."""
        if isinstance(operand, Scalar | np.generic):
            return self.scalar(operand)
        if not isinstance(operand, Tensor):
            raise InvalidGraphError(
                f"an operand must be a tensor or a number, got {type(operand).__name__}; "
                "wrap an array in g.constant(...) or g.tensor_like(...)"
            )
        if operand.graph is not self:
            raise InvalidGraphError(f"tensor {operand} belongs to another graph")
        return operand

    def add_node(
        self,
        op: Op,
        inputs: Mapping[str, Operand | None],
        outputs: Iterable[str] | None = None,
        *,
        name: str = "",
        compute_data_type: Any = None,
    ) -> dict[str, Tensor]:
        """Adds a node and returns its new, virtual results. A node that breaks a shape rule is not added.

        `outputs` lists ports, or maps them to their dims.
        """
        name = text("a name", name) or f"{op.kind}_{len(self.nodes)}"
        operands = {port: self.operand(given) for port, given in inputs.items() if given is not None}
        results = {port: Tensor(self, is_virtual=True) for port in (op.outputs if outputs is None else outputs)}
        for port, dim in outputs.items() if isinstance(outputs, Mapping) else ():
            results[port].declared.dim = dim
        node = Node(op, operands, results, name, _optional_type(compute_data_type))
        if missing := [port for port in op.inputs if port not in operands and port not in op.optional]:
            raise not_set(f"{node}: tensor {missing[0]} is missing")
        if all(t.dim for t in operands.values()):
            for tensor in operands.values():
                validation.check_layout(tensor)
            try:
                validation.infer_shapes(node)
            except InvalidGraphError as error:
                if error.status != "ATTRIBUTE_NOT_SET":  # what is unset may yet be set
                    raise
        for port, tensor in (operands | results).items():
            tensor.name = tensor.name or f"{name}::{'Index' if port == 'index' else port.upper()}"
        self.tensors.extend(results.values())
        self.attach(node)
        self.changed()
        self._infer_early(node)
        return results

    def attach(self, node: Node) -> None:
        """Links a node whose tensors are already in this graph, with no checks."""
        self.nodes.append(node)
        for tensor in node.inputs.values():
            tensor.consumers.append(node)
        for tensor in node.outputs.values():
            tensor.producer = node

    def tensor_edited(self, tensor: Tensor) -> None:
        """Keeps what was inferred, here and downstream, in step with what was just set on `tensor`."""
        self.changed()
        if tensor.producer is None:
            validation.infer_input(tensor, self.defaults)
        stale = deque([tensor.producer, *tensor.consumers] if tensor.producer else tensor.consumers)
        for _ in range(4 * len(self.nodes)):  # a cycle, which only a file can hold, might never settle
            if not stale:
                break
            node = stale.popleft()
            before = [result.inferred.copy() for result in node.outputs.values()]
            with suppress(InvalidGraphError):
                for source in node.inputs.values():
                    validation.check_layout(source)
                validation.infer_shapes(node)
            self._infer_early(node)
            for result, form in zip(node.outputs.values(), before, strict=True):
                stale.extend(result.consumers if result.inferred != form else ())

    def _infer_early(self, node: Node) -> None:
        # Types may be set after nodes are added, so only validate() reports their faults.
        with suppress(InvalidGraphError):
            validation.infer_types(node, self.defaults)

    def validate(self) -> Self:
        """Checks the graph, infers unset dims, strides and types, and sorts the nodes."""
        self.nodes = validation.validate(self.nodes, self.attached_tensors, self.defaults)
        return self

    def assign_uids(self) -> None:
        """Gives each attached tensor that lacks one the smallest unused uid."""
        taken = {t.uid for t in self.tensors}
        unused = (uid for uid in itertools.count() if uid not in taken)
        for tensor in self.attached_tensors:
            if tensor.uid is None:
                tensor.uid = next(unused)

    def describe(self) -> str:
        """hipDNN's one-line description, such as `ConvFprop + Pointwise:RELU_FWD [io=fp16, compute=fp32]`."""
        io, intermediate, compute = (t.short_name if t else "unknown" for t in self.defaults)
        types = f"io={io}, compute={compute}"
        if self.intermediate_data_type:
            types += f", intermediate={intermediate}"
        return f"{' + '.join(node.op.describe() for node in self.nodes)} [{types}]"

    def copy(self) -> Self:
        """An independent graph with the same contents. Constants are read-only, and so are shared."""
        return Snapshot(self).copy()

    def __getstate__(self) -> dict[str, Any]:
        """Links become numbers, or else pickling would recurse as deep as the graph is."""
        numbers = {tensor: number for number, tensor in enumerate(self.tensors)}

        def fields(t: Tensor) -> dict[str, Any]:
            kept = vars(t) | {"declared": t.declared.copy(), "inferred": t.inferred.copy()}
            del kept["graph"], kept["producer"], kept["consumers"]
            kept["ragged_offset"] = numbers[t.ragged_offset] if t.ragged_offset else None
            return kept

        def numbered(ports: Mapping[str, Tensor]) -> dict[str, int]:
            return {port: numbers[tensor] for port, tensor in ports.items()}

        nodes = [(replace(n, inputs={}, outputs={}), numbered(n.inputs), numbered(n.outputs)) for n in self.nodes]
        return vars(self) | {"tensors": [fields(tensor) for tensor in self.tensors], "nodes": nodes}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, nodes=[], tensors=[Tensor(self, **fields) for fields in state["tensors"]])
        for tensor, fields in zip(self.tensors, state["tensors"], strict=True):
            tensor.declared, tensor.inferred = tensor.declared.copy(), tensor.inferred.copy()  # a state may serve twice
            tensor.ragged_offset = None if fields["ragged_offset"] is None else self.tensors[fields["ragged_offset"]]
            if tensor.data is not None:  # pickle may have changed its layout, and made it writable
                tensor.data = layout.frozen(tensor.data, tensor.stride)
        for node, inputs, outputs in state["nodes"]:
            inputs, outputs = ({port: self.tensors[n] for port, n in ports.items()} for ports in (inputs, outputs))
            self.attach(replace(node, inputs=inputs, outputs=outputs))


class Snapshot(Generic[G]):
    """A graph's contents, which are cheaper to keep than a copy. It is unpickled as the graph."""

    def __init__(self, graph: G) -> None:
        self._kind, self._state = type(graph), graph.__getstate__()

    def copy(self) -> G:
        graph = object.__new__(self._kind)
        graph.__setstate__(self._state)
        return graph

    def __reduce__(self) -> tuple[Any, ...]:
        return object.__new__, (self._kind,), self._state


def _optional_type(data_type: Any) -> DataType | None:
    return None if data_type is None else DataType.parse(data_type)
