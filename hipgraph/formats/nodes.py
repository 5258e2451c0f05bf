"""Nodes from and to records.

Table `FooAttributes` stores the class `ops.Foo`. Its field `x_tensor_uid` is port `x`, a list of uids is the ports
`x_0`, `x_1`, ..., and its other fields are the class's. So a new op of hipDNN's needs nothing here.
"""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, cast

from hipgraph import ops
from hipgraph.errors import FormatError, HipgraphError
from hipgraph.formats import payloads, vendor
from hipgraph.formats.schema import NO_MEMBER, Record, Table, Vector, located, shown
from hipgraph.formats.settings import Settings, attribute_of, choice_of, name_of
from hipgraph.formats.tables import CUSTOM_OP, DATA_TYPE, NODE_TABLES
from hipgraph.graph.data_type import DataType
from hipgraph.graph.node import Node, Op
from hipgraph.graph.tensor import Tensor

Ports = dict[str, Tensor]

_TABLES = {table.name: table for table in NODE_TABLES}
_CLASS_NAMES = {table.name: table.name.replace("Attributes", "") for table in NODE_TABLES}
_TABLES_BY_CLASS_NAME = {_CLASS_NAMES[table.name]: table for table in NODE_TABLES}
_OWN_OPS = {table.name: op_class for op_class, table in payloads.PAYLOADS.items()}
_CUSTOM_PORTS = {"input_tensor_uids": "in", "output_tensor_uids": "out"}
_IMPLIED = {(ops.Reduction, "axes")}  # the dims of the result say it


class _Form:
    """How one table stores one class of op."""

    def __init__(self, op_class: type[Op], table: Table) -> None:
        self.table, self.settings = table, Settings(op_class, table.fields)
        self.needs_default = {k: v for k, v in self.settings.unstored.items() if (op_class, k) not in _IMPLIED}
        self.ports = []  # key, port, whether it is a list, whether it is an output
        for field in table.fields:
            port = _CUSTOM_PORTS.get(field.name) or attribute_of(field).removesuffix("_tensor_uid")
            if port != attribute_of(field):
                is_output = port in op_class.outputs or port == "out"
                self.ports.append((field.name, port, isinstance(field.type, Vector), is_output))

    def holds(self, op: Op) -> bool:
        return all(getattr(op, name) == default for name, default in self.needs_default.items())


_form = cast(Callable[[type[Op], Table], _Form], cache(_Form))


def tensor_with(uid: int, tensors: Mapping[int, Tensor], key: str) -> Tensor:
    if uid not in tensors:
        raise FormatError(f"{key} is {uid}, but no tensor has that uid")
    return tensors[uid]


def read(record: Record, tensors: Mapping[int, Tensor]) -> Node:
    kind = record["attributes_type"]
    if kind == NO_MEMBER:
        raise FormatError("it has no type")
    form, attributes = _form(getattr(ops, _CLASS_NAMES[kind]), _TABLES[kind]), record["attributes"]
    compute_type = choice_of(DataType, DATA_TYPE, record["compute_data_type"])
    node = Node(form.settings.read(attributes), {}, {}, record.get("name", ""), compute_type)
    for key, port, is_list, is_output in form.ports:
        side = node.outputs if is_output else node.inputs
        if is_list:
            side |= {f"{port}_{i}": tensor_with(uid, tensors, key) for i, uid in enumerate(attributes.get(key, ()))}
        elif attributes[key] is not None:
            side[port] = tensor_with(attributes[key], tensors, key)
    if isinstance(node.op, ops.CustomOp) and node.op.custom_op_id in _OWN_OPS:
        _unwrap(node, node.op)
    return node


def write(node: Node, compute_type: DataType | None) -> Record:
    op_class = type(node.op)
    table = _TABLES_BY_CLASS_NAME.get(op_class.__name__)
    if not (table and op_class is getattr(ops, op_class.__name__, None) and _form(op_class, table).holds(node.op)):
        node, op_class, table = _wrapped(node), ops.CustomOp, CUSTOM_OP
    form = _form(op_class, table)
    attributes = form.settings.write(node.op)
    left = dict(node.inputs), dict(node.outputs)
    for key, port, is_list, is_output in form.ports:
        side = left[is_output]
        if is_list:
            uids: list[Any] = []
            while tensor := side.pop(f"{port}_{len(uids)}", None):
                uids.append(tensor.uid)
            attributes[key] = uids
        else:
            attributes[key] = side.pop(port).uid if port in side else None
    if any(left):
        raise FormatError(f"files have no place for its port {', '.join(left[0] | left[1])}")
    return {
        "name": node.name,
        "compute_data_type": name_of(compute_type, DATA_TYPE),
        "attributes_type": table.name,
        "attributes": attributes,
    }


def _wrapped(node: Node) -> Node:
    """The custom op that stands for a node which hipDNN lacks."""
    op = node.op
    if isinstance(op, ops.VendorOp):
        return vendor.wrapped(node, op)
    table = payloads.PAYLOADS.get(type(op))
    if table is None or not _form(type(op), table).holds(op):
        raise FormatError(f"files have no form for {op}")
    record = _form(type(op), table).settings.write(op)
    if isinstance(op, ops.Quantize | ops.Dequantize):
        record[payloads.TENSOR_IS_QUANTIZED] = _integer_side(node).quantization == op.quantization
    inputs, outputs = _numbered("in", op.inputs, node.inputs), _numbered("out", op.outputs, node.outputs)
    return Node(ops.CustomOp(table.name, payloads.write(table, record)), inputs, outputs, node.name)


def _unwrap(node: Node, custom: ops.CustomOp) -> None:
    op_class = _OWN_OPS[custom.custom_op_id]
    table = payloads.PAYLOADS[op_class]
    try:
        record = payloads.read(table, custom.data)
        node.op = op = _form(op_class, table).settings.read(record)
    except HipgraphError as error:
        raise located(f"the payload of {shown(table.name)}", error) from None
    node.inputs, node.outputs = _named(op, op.inputs, node.inputs), _named(op, op.outputs, node.outputs)
    if record.get(payloads.TENSOR_IS_QUANTIZED):
        _integer_side(node).quantization = op.quantization


def _numbered(stem: str, ports: tuple[str, ...], tensors: Ports) -> Ports:
    return {f"{stem}_{ports.index(port)}" if port in ports else port: tensor for port, tensor in tensors.items()}


def _named(op: Op, ports: tuple[str, ...], tensors: Ports) -> Ports:
    if len(tensors) > len(ports) or not set(ports[len(tensors) :]).issubset(op.optional):
        raise FormatError(f"{op.method} has the ports {', '.join(ports)}, but the file lists {len(tensors)} tensors")
    return dict(zip(ports, tensors.values(), strict=False))


def _integer_side(node: Node) -> Tensor:
    return node.outputs["y"] if isinstance(node.op, ops.Quantize) else node.inputs["x"]
