"""Walks a model's nodes, inlining functions, and gathers every reason why it cannot be imported."""

from collections import ChainMap, defaultdict
from collections.abc import Hashable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TypeProto, helper

from hipgraph.api import Graph
from hipgraph.errors import FormatError, InvalidGraphError, NotSupportedError, printable, reason
from hipgraph.formats.limits import NODES
from hipgraph.graph.layout import Dims
from hipgraph.onnx import limits, patterns, schemas
from hipgraph.onnx.model import Model
from hipgraph.onnx.operators import CONVERTERS, Context
from hipgraph.onnx.types import DType, data_type_of
from hipgraph.onnx.values import UnknownValueError, Value, known, symbolic


@dataclass(frozen=True)
class Scope:
    """A graph or a function's body. A name stands for None if it is an absent input or its node was declined."""

    opsets: Mapping[str, int]
    values: MutableMapping[str, Value | None]
    absent: frozenset[str] = frozenset()
    arguments: Mapping[str, AttributeProto] = field(default_factory=dict)
    callers: tuple[str, ...] = ()
    depth: int = 0
    turns: int = 1  # of all the loops around it, as far as they are known


class Importer:
    def __init__(self, model: Model) -> None:
        self.model, self.graph = model, Graph(model.proto.graph.name)
        self.wanted: set[str] = set()  # the inputs whose values would let more of the model through
        self._declined: dict[str, list[str]] = defaultdict(list)
        self._functions = {(f.domain, f.name, f.overload): f for f in model.proto.functions}
        self._declared = {info.name: info.type for info in model.proto.graph.value_info}
        self._sizes: dict[Hashable, int] = {}  # of functions
        self._walked = 0

    def placeholder(self, name: str, shape: Dims, dtype: DType) -> Value:
        if 0 in limits.ranked(shape):
            return known(np.empty(shape, dtype))
        return symbolic(self.graph.tensor(shape or (1,), data_type=data_type_of(dtype), name=name), shape)

    def outputs(self, inputs: Mapping[str, Value | None]) -> list[Value | None]:
        proto = self.model.proto
        values = {name: known(array, name=name) for name, array in self.model.weights.items()}
        scope = Scope(schemas.opsets(proto.opset_import), {**values, **inputs})
        return self._walk(proto.graph.node, [info.name for info in proto.graph.output], scope)

    @contextmanager
    def declining(self, kind: str, name: str) -> Iterator[None]:
        """Notes a refusal and goes on."""
        try:
            yield
        except NotSupportedError as error:
            self._declined[f"{kind}: {error}"].append(name)
            self.wanted.update(error.inputs if isinstance(error, UnknownValueError) else ())

    def check(self) -> None:
        lines = [f"  {printable(cause)} ({_listed(names)})" for cause, names in self._declined.items()]
        if lines:
            raise NotSupportedError("\n".join(["the ONNX model has parts that hipgraph does not support:", *lines]))

    def _walk(self, nodes: Sequence[NodeProto], outputs: Sequence[str], scope: Scope) -> list[Value | None]:
        self._walked += len(nodes)
        if max(self._walked, scope.turns * self._size(nodes, scope.depth)) > NODES:
            raise FormatError(f"inlined and unrolled, the model has more than the limit of {NODES} nodes")
        for node in nodes:
            name = "/".join((*scope.callers, node.name or next(filter(None, node.output), node.op_type)))
            kind = printable(f"{node.domain}.{node.op_type}" if node.domain else node.op_type)
            made: Sequence[Value | None] | None = None
            try:
                with self.declining(kind, name):
                    made = self._convert(schemas.bound(node, scope.arguments, scope.absent), name, scope)
            except (FormatError, MemoryError) as error:
                if scope.depth:
                    raise
                raise FormatError(f"{kind} {name!r}: {reason(error)}") from None
            except (InvalidGraphError, ValueError, IndexError, ZeroDivisionError, OverflowError) as error:
                raise InvalidGraphError(f"{kind} {name!r}: {error}") from error
            if made is None:
                made = self._stand_ins(node, scope)
            if any(node.output[len(made) :]):
                raise InvalidGraphError(f"{kind} {name!r} has {len(made)} results, but names {len(node.output)}")
            scope.values.update(zip(node.output, made, strict=False))
        return [_lookup(scope, name) for name in outputs]

    def _size(self, nodes: Sequence[NodeProto], depth: int) -> int:
        """How many they are with functions inlined, and each subgraph once."""
        if depth > limits.NESTING:
            raise FormatError(f"functions and subgraphs are nested more than {limits.NESTING} deep")
        size = len(nodes)
        for node in nodes:
            if (key := (node.domain, node.op_type, node.overload)) in self._functions and key not in self._sizes:
                self._sizes[key] = self._size(self._functions[key].node, depth + 1)
            size += self._sizes.get(key, 0)
            size += sum(self._size(given.g.node, depth + 1) for given in node.attribute if given.HasField("g"))
        return size

    def _convert(self, node: NodeProto, name: str, scope: Scope) -> Sequence[Value | None] | None:
        """The node's results, or None if an operand is missing because of an earlier refusal."""
        operands = [_lookup(scope, given) if given else None for given in node.input]
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if local := self._functions.get((node.domain, node.op_type, node.overload)):
            return self._inline(local, node, operands, attributes, name, scope)
        schema = schemas.find(node, scope.opsets)
        converter = CONVERTERS.get(node.op_type) if not schema.domain else None
        if not (converter or schemas.has_body(schema)):
            raise NotSupportedError("the op is not supported")
        attributes = schemas.attributes(schema, node)
        if converter:
            converter.check(attributes)
        if any(given and operand is None for given, operand in zip(node.input, operands, strict=True)):
            return None
        schemas.check_operands(schema, operands)
        if converter:
            first = len(self.graph.nodes)
            context = Context(self.graph, schema.since_version, [*map(bool, node.output)], partial(self._run, scope))
            made = converter(context, operands, {key: self._setting(given) for key, given in attributes.items()})
            if made is not NotImplemented:
                made = [value and patterns.fused(value) for value in made]
                for place, added in enumerate(reversed(self.graph.nodes[first:])):
                    added.name = f"{name}::{place}" if place else name
                return made
        body = schemas.body(schema, node, operands, scope.opsets[schema.domain])
        return self._inline(body, node, operands, attributes, name, scope)

    def _inline(
        self,
        function: FunctionProto,
        node: NodeProto,
        operands: Sequence[Value | None],
        attributes: Mapping[str, AttributeProto],
        name: str,
        scope: Scope,
    ) -> list[Value | None]:
        given = {formal for formal, actual in zip(function.input, node.input, strict=False) if actual}
        inner = Scope(
            {**scope.opsets, **schemas.opsets(function.opset_import)},
            dict(zip(function.input, operands, strict=False)),
            frozenset(function.input) - given,
            {**{default.name: default for default in function.attribute_proto}, **attributes},
            (*scope.callers, name.removeprefix("/".join((*scope.callers, "")))),
            scope.depth + 1,
            scope.turns,
        )
        inner.values[""] = None
        wanted = [formal if actual else "" for formal, actual in zip(function.output, node.output, strict=False)]
        return self._walk(function.node, wanted, inner)

    def _run(self, scope: Scope, graph: GraphProto, inputs: Sequence[Value | None], turns: int) -> list[Value | None]:
        """Inlines a subgraph, which sees the names around it, for one of so many turns."""
        own: dict[str, Value | None] = {name: known(array) for name, array in self.model.initializers(graph).items()}
        own.update(zip((info.name for info in graph.input), inputs, strict=True))
        inner = replace(scope, values=ChainMap(own, scope.values), depth=scope.depth + 1, turns=scope.turns * turns)
        return self._walk(graph.node, [info.name for info in graph.output], inner)

    def _setting(self, attribute: AttributeProto) -> Any:
        value = helper.get_attribute_value(attribute)
        if attribute.type in (AttributeProto.TENSOR, AttributeProto.SPARSE_TENSOR):
            return self.model.array(value)
        if attribute.type == AttributeProto.STRINGS:
            return [text.decode() for text in value]
        return value.decode() if attribute.type == AttributeProto.STRING else value

    def _stand_ins(self, node: NodeProto, scope: Scope) -> list[Value | None]:
        """Values for a declined node's results where their shapes can be told, so that their readers are checked."""
        types = schemas.inferred(node, scope.opsets, {name: scope.values.get(name) for name in node.input if name})
        made: list[Value | None] = []
        for name in node.output:
            declared = TypeProto() if scope.callers else self._declared.get(name, TypeProto())
            form = schemas.static_form(types.get(name, declared)) or schemas.static_form(declared)
            made.append(self.placeholder(name, *form) if form else None)
        return made


def _lookup(scope: Scope, name: str) -> Value | None:
    if name not in scope.values:
        raise InvalidGraphError(f"{name!r} is read before any node makes it")
    return scope.values[name]


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, dict.fromkeys(names)))
