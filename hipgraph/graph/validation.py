"""hipDNN's checks and inference."""

from collections import deque
from collections.abc import Hashable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple, TypeVar

from hipgraph.errors import InvalidGraphError
from hipgraph.graph import layout
from hipgraph.graph.data_type import DataType
from hipgraph.graph.layout import Dims, Shape
from hipgraph.graph.node import Node, common_type, not_set, type_of
from hipgraph.graph.tensor import Form, Tensor

T = TypeVar("T", bound=Hashable)


class Defaults(NamedTuple):
    io: DataType | None
    intermediate: DataType | None
    compute: DataType | None


def topological_order(needs: Mapping[T, Iterable[T]]) -> list[T]:
    """Kahn's algorithm, first in first out. Items on or after a cycle are left out."""
    users: dict[T, list[T]] = {item: [] for item in needs}
    waiting = dict.fromkeys(needs, 0)
    for item, sources in needs.items():
        for source in sources:
            users[source].append(item)
            waiting[item] += 1
    ready = deque(item for item, count in waiting.items() if not count)
    order = []
    while ready:
        order.append(ready.popleft())
        for user in users[order[-1]]:
            waiting[user] -= 1
            if not waiting[user]:
                ready.append(user)
    return order


def validate(nodes: Sequence[Node], tensors: Sequence[Tensor], defaults: Defaults) -> list[Node]:
    """Checks a graph, infers what was left unset, and returns its nodes in topological order."""
    check_uids(tensors)
    ordered = _sorted(nodes)
    for tensor in tensors:
        if tensor.producer is None:
            if tensor.is_virtual and not tensor.is_pass_by_value:
                raise InvalidGraphError(f"tensor {tensor} is virtual, but no node produces it")
            infer_input(tensor, defaults)
            _check_tensor(tensor)
    for node in ordered:
        infer_shapes(node)
        infer_types(node, defaults)
        for tensor in node.outputs.values():
            _check_tensor(tensor)
    return ordered


def check_uids(tensors: Iterable[Tensor]) -> None:
    owners: dict[int, Tensor] = {}
    for tensor in tensors:
        if tensor.uid is not None and (owner := owners.setdefault(tensor.uid, tensor)) is not tensor:
            raise InvalidGraphError(f"duplicate uid {tensor.uid}: tensors {owner.name!r} and {tensor.name!r} have it")


def _sorted(nodes: Sequence[Node]) -> list[Node]:
    written: set[Tensor] = set()
    for node in nodes:
        for tensor in node.outputs.values():
            if tensor in written:
                raise InvalidGraphError(f"tensor {tensor} has two producers; the second is {node}")
            written.add(tensor)
    needs = {node: [t.producer for t in node.inputs.values() if t.producer] for node in nodes}
    ordered = topological_order(needs)
    if len(ordered) == len(nodes):
        return ordered
    done = set(ordered)
    node = next(n for n in nodes if n not in done)
    walked: set[Node] = set()
    while node not in walked:
        walked.add(node)
        node = next(n for n in needs[node] if n not in done)
    raise InvalidGraphError(f"the graph has a cycle: {node} depends on its own result")


def infer_input(tensor: Tensor, defaults: Defaults) -> None:
    tensor.inferred = Form((), _row_major(tensor.declared.dim), defaults.io)


@lru_cache(maxsize=1024)
def _row_major(dim: Dims) -> Dims:
    return layout.packed(dim).stride


@lru_cache(maxsize=1024)
def _measured(dim: Dims, stride: Dims) -> tuple[int, bool]:
    """The span, and whether it overlaps itself. However large a graph is, it has few shapes."""
    return layout.span(Shape(dim, stride)), layout.overlaps_itself(Shape(dim, stride))


def infer_shapes(node: Node) -> None:
    op = node.op
    try:
        for ports, given in ((op.inputs, node.inputs), (op.outputs, node.outputs)):
            for port in ports:
                if port not in given and port not in op.optional:
                    raise not_set(f"tensor {port} is missing")
        for port, shape in op.shapes(node).items():
            tensor = node.outputs[port]
            if tensor.dim != shape.dim and tensor.declared.dim:
                raise InvalidGraphError(f"{port} is declared as {tensor.dim}, but the inputs give {shape.dim}")
            tensor.inferred.dim, tensor.inferred.stride = shape
    except InvalidGraphError as error:
        raise InvalidGraphError(f"{node}: {error}", error.status) from None


def infer_types(node: Node, defaults: Defaults) -> None:
    try:
        fixed = node.op.fixed_types(node)
        natural = node.op.result_type(node)
    except InvalidGraphError as error:
        raise InvalidGraphError(f"{node}: {error}", error.status) from None
    for port, tensor in node.outputs.items():
        default = defaults.intermediate if tensor.is_virtual else defaults.io
        # Moving data must not round it on the way, nor turn indices into floats.
        if node.op.moves_data and (tensor.is_virtual or not natural.is_float):
            default = None
        # A graph of quantized tensors has an integer default, which real values on their way must not take.
        if tensor.is_virtual and natural.is_float and default and not default.is_float:
            default = None
        tensor.inferred.data_type = fixed.get(port) or default or natural


def arithmetic_type(node: Node, defaults: Defaults) -> DataType:
    """The type that a validated node computes in: float, double, int32 or int64."""
    if node.op.moves_data:
        return type_of(node.inputs["x"]).widened
    asked = node.compute_data_type or defaults.compute
    source = common_type(node.op.operands(node))
    results = [type_of(t) for t in node.outputs.values()]
    allows_floats = not asked or asked.is_float
    if source.is_float or node.op.real_valued or (allows_floats and any(t.is_float for t in results)):
        if asked and asked.is_float:
            return asked.widened
        return DataType.DOUBLE if DataType.DOUBLE in (source, *results) else DataType.FLOAT
    scalars = [t for t in node.inputs.values() if t.is_pass_by_value and t.data_type is DataType.INT64]
    wide_scalar = any(t.value is None or not -(2**31) <= t.value < 2**31 for t in scalars)
    return DataType.INT64 if wide_scalar or DataType.INT64 in (asked, source, *results) else DataType.INT32


def check_layout(tensor: Tensor) -> None:
    dim = tensor.dim
    if not dim:
        raise not_set(f"tensor {tensor} has no dims")
    if min(dim) < 1:
        raise InvalidGraphError(f"tensor {tensor}: every dim must be positive, got {dim}")
    if len(tensor.stride) != len(dim):
        raise InvalidGraphError(f"tensor {tensor}: dims {dim} and strides {tensor.stride} differ in length")


def _check_tensor(tensor: Tensor) -> None:
    data_type = type_of(tensor)
    check_layout(tensor)
    problem = None
    offsets, is_by_value = tensor.ragged_offset, tensor.is_pass_by_value
    span, overlaps = _measured(tensor.dim, tensor.stride)
    if span * data_type.itemsize >= 2**63:
        problem = f"dims {tensor.dim} with strides {tensor.stride} span more than 2^63 bytes"
    elif tensor.alignment < 1:
        problem = f"alignment must be at least 1, got {tensor.alignment}"
    elif is_by_value and (tensor.is_virtual or tensor.producer):
        problem = "a scalar passed by value cannot be virtual or a node's result"
    elif is_by_value and tensor.data is not None:
        problem = "a constant cannot be passed by value"
    elif is_by_value and max(tensor.dim) > 1:
        problem = f"a scalar passed by value has one element, but its dims are {tensor.dim}"
    elif tensor.data is not None and (tensor.data.shape, tensor.data.dtype) != (tensor.dim, data_type.numpy):
        problem = f"it is declared as {data_type} {tensor.dim}, but holds {tensor.data.dtype} {tensor.data.shape}"
    elif tensor.producer and not offsets and overlaps:
        problem = f"a result needs an address for each element, but strides {tensor.stride} overlap in {tensor.dim}"
    elif offsets and (offsets.is_virtual or offsets.ragged_offset):
        problem = f"its ragged offset tensor {offsets} must be neither virtual nor ragged"
    elif tensor.ragged_offset_multiplier < 1 or (tensor.ragged_offset_multiplier > 1 and not offsets):
        problem = f"ragged multiplier {tensor.ragged_offset_multiplier} must be positive and needs an offset tensor"
    if problem:
        raise InvalidGraphError(f"tensor {tensor}: {problem}")
