"""A vendor's op, as the id and data of hipDNN's custom op."""

import math
from collections.abc import Callable, Iterable
from dataclasses import MISSING, fields
from enum import Enum
from typing import Any

from hipgraph.errors import FormatError, HipgraphError
from hipgraph.formats import json_dialect, payloads
from hipgraph.formats.schema import located, shown
from hipgraph.graph.node import Node
from hipgraph.graph.structure import GraphStructure
from hipgraph.graph.tensor import Tensor
from hipgraph.ops import CustomOp, VendorOp

Lookup = Callable[[str], type[VendorOp] | None]  # the class that has an id

_KEYS = {"version", "attributes", "inputs", "outputs"}
_NOT_FINITE = {str(number): number for number in (math.inf, -math.inf, math.nan)}  # JSON has no such numbers


def wrapped(node: Node, op: VendorOp) -> Node:
    """The payload names the ports, so that any optional one may be absent."""
    if problem := VendorOp.obstacle(op, node):
        raise FormatError(problem)
    inputs, outputs = [p for p in op.inputs if p in node.inputs], [p for p in op.outputs if p in node.outputs]
    attributes = {field.name: _stored(getattr(op, field.name)) for field in fields(op)}
    document = {"version": op.version, "attributes": attributes, "inputs": inputs, "outputs": outputs}
    return Node(
        CustomOp(op.id, json_dialect.serialize(document)),
        {f"in_{number}": node.inputs[port] for number, port in enumerate(inputs)},
        {f"out_{number}": node.outputs[port] for number, port in enumerate(outputs)},
        node.name,
    )


def unwrap(graph: GraphStructure, lookup: Lookup) -> None:
    """Gives each custom op that `lookup` knows its own class and ports."""
    for node in graph.nodes:
        if isinstance(node.op, CustomOp) and (op_class := lookup(node.op.custom_op_id)):
            try:
                _read(node, op_class, node.op.data)
            except HipgraphError as error:
                raise located(f"node {shown(node.name)}: the payload of {op_class.id!r}", error) from None


def _read(node: Node, op_class: type[VendorOp], payload: bytes) -> None:
    document = payloads.parse(payload, op_class.version, "the installed provider")
    version = document["version"]
    if document.keys() != _KEYS or not isinstance(attributes := document["attributes"], dict):
        raise FormatError("its keys must be version, inputs, outputs and an object of attributes")
    node.op = _op(op_class, attributes if version == op_class.version else op_class.upgraded(attributes, version))
    node.inputs = _named(document["inputs"], op_class.inputs, op_class.optional, node.inputs.values())
    node.outputs = _named(document["outputs"], op_class.outputs, op_class.optional, node.outputs.values())


def _op(op_class: type[VendorOp], attributes: dict[str, Any]) -> VendorOp:
    types = op_class.attribute_types()
    if unknown := attributes.keys() - types.keys():
        raise FormatError(f"attribute {shown(min(unknown))} is unknown")
    for field in fields(op_class):
        if field.name not in attributes and field.default is MISSING and field.default_factory is MISSING:
            raise FormatError(f"attribute {field.name!r} is missing")
    try:
        return op_class(**{name: _restored(v) if types[name].base is float else v for name, v in attributes.items()})
    except (HipgraphError, ValueError) as error:
        raise FormatError(str(error)) from None


def _named(names: Any, ports: tuple[str, ...], optional: tuple[str, ...], given: Iterable[Tensor]) -> dict[str, Tensor]:
    tensors = list(given)
    is_listed = isinstance(names, list) and names == [port for port in ports if port in names or port not in optional]
    if not is_listed or len(names) != len(tensors):
        raise FormatError(f"it has {len(tensors)} tensors named {shown(names)}, but the ports are {', '.join(ports)}")
    return dict(zip(names, tensors, strict=True))


def _stored(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_stored(item) for item in value]
    if isinstance(value, Enum):
        return value.name
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _restored(value: Any) -> Any:
    if isinstance(value, list):
        return [_NOT_FINITE.get(item, item) if isinstance(item, str) else item for item in value]
    return _NOT_FINITE.get(value, value) if isinstance(value, str) else value
