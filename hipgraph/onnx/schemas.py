"""What ONNX's own definitions say about a node: its version, defaults, types and function body."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any

from onnx import (
    AttributeProto,
    FunctionProto,
    NodeProto,
    OperatorSetIdProto,
    TypeProto,
    checker,
    defs,
    helper,
    numpy_helper,
    shape_inference,
)

from hipgraph.errors import InvalidGraphError, NotSupportedError
from hipgraph.graph.layout import Dims
from hipgraph.onnx.types import DType, data_type_of, dtype_of
from hipgraph.onnx.values import Value

NEWEST_OPSET = 29  # a later version of an op may mean something else
Schema = Any  # defs.OpSchema, whose stubs lack the methods for functions
_OPTIONS = defs.OpSchema.FormalParameterOption
_SHAPE_SIZED = 64  # elements, up to which a constant is shown to shape inference


def opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry.domain): entry.version for entry in imports}


def find(node: NodeProto, versions: Mapping[str, int]) -> Schema:
    domain = _domain(node.domain)
    if domain not in versions:
        raise InvalidGraphError(f"the model imports no opset of domain {domain or 'ai.onnx'!r}")
    return _schema(node.op_type, versions[domain], domain)


@cache
def _schema(op_type: str, version: int, domain: str) -> Schema:
    if not domain and version > defs.onnx_opset_version():
        raise NotSupportedError(f"opset {version} is newer than the installed package onnx")
    if not (abs(version) < 2**31 and defs.has(op_type, version, domain)):
        raise NotSupportedError("the op is not supported")
    schema = defs.get_schema(op_type, version, domain)
    if not domain and schema.since_version > NEWEST_OPSET:
        raise NotSupportedError(f"version {schema.since_version} of the op is not supported")
    return schema


def bound(node: NodeProto, arguments: Mapping[str, AttributeProto], absent: frozenset[str]) -> NodeProto:
    """A node of a function's body, with the attributes and the absent inputs of the call."""
    if absent.isdisjoint(node.input) and not any(attribute.ref_attr_name for attribute in node.attribute):
        return node
    inputs = ["" if name in absent else name for name in node.input]
    copy = helper.make_node(node.op_type, inputs, node.output, node.name, domain=node.domain, overload=node.overload)
    for attribute in node.attribute:
        if source := arguments.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute:
            copy.attribute.append(source)
            copy.attribute[-1].name = attribute.name
    return copy


def attributes(schema: Schema, node: NodeProto) -> dict[str, AttributeProto]:
    """The node's, over the defaults of its version."""
    given, formals = {attribute.name: attribute for attribute in node.attribute}, schema.attributes
    if unknown := [name for name in given if name not in formals]:
        raise NotSupportedError(f"version {schema.since_version} has no attribute {', '.join(map(repr, unknown))}")
    for name, formal in formals.items():
        if name in given and given[name].type != int(formal.type):
            raise InvalidGraphError(f"attribute {name!r} must be of type {formal.type.name}")
        if name not in given and formal.required:
            raise InvalidGraphError(f"attribute {name!r} is missing")
        if name not in given and (default := formal.default_value).type:
            given[name] = default
    return given


def check_operands(schema: Schema, operands: Sequence[Value | None]) -> None:
    formals = schema.inputs
    if not schema.min_input <= len(operands) <= schema.max_input:
        raise InvalidGraphError(f"it cannot take {len(operands)} inputs")
    types: dict[str, DType] = {}
    for place, operand in enumerate(operands):
        formal = formals[min(place, len(formals) - 1)]
        if operand is None:
            if formal.option != _OPTIONS.Optional:
                raise InvalidGraphError(f"input {formal.name} is missing")
        elif formal.is_homogeneous and (other := types.setdefault(formal.type_str, operand.dtype)) != operand.dtype:
            raise InvalidGraphError(f"input {formal.name} is {operand.dtype}, but must be {other} like an earlier one")


def has_body(schema: Schema) -> bool:
    return bool(schema.has_function or schema.has_context_dependent_function)


def body(schema: Schema, node: NodeProto, operands: Sequence[Value | None], opset: int) -> FunctionProto:
    """The op's definition in terms of others, which may depend on its attributes and types."""
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((v for v in versions if v <= opset), default=min(versions))
    if schema.has_context_dependent_function:
        types = [_type_of(operand).SerializeToString() for operand in operands]
        try:
            data = schema.get_context_dependent_function_with_opset_version(version, node.SerializeToString(), types)
        except shape_inference.InferenceError as error:
            raise InvalidGraphError(str(error)) from None
    else:
        data = schema.get_function_with_opset_version(version)
    function: FunctionProto = FunctionProto.FromString(data)
    if not function.node:
        raise NotSupportedError("ONNX has no definition of it for these attributes and types")
    return function


def inferred(node: NodeProto, versions: Mapping[str, int], inputs: Mapping[str, Value | None]) -> dict[str, TypeProto]:
    """The types of the node's results, as far as ONNX can tell them."""
    with suppress(NotSupportedError, ValueError, checker.ValidationError, shape_inference.InferenceError):
        small = {name: v.array for name, v in inputs.items() if v and v.array is not None and v.size <= _SHAPE_SIZED}
        data = {name: numpy_helper.from_array(array) for name, array in small.items()}
        if all(inputs.values()):
            types = {name: _type_of(value) for name, value in inputs.items()}
            return shape_inference.infer_node_outputs(find(node, versions), node, types, data)
    return {}


def static_form(declared: TypeProto) -> tuple[Dims, DType] | None:
    """The shape and type of a tensor, if both are fixed and a graph can hold it."""
    tensor = declared.tensor_type
    if tensor.HasField("shape") and all(dim.dim_value > 0 for dim in tensor.shape.dim):
        with suppress(NotSupportedError):
            return tuple(dim.dim_value for dim in tensor.shape.dim), data_type_of(dtype_of(tensor.elem_type)).numpy
    return None


def _type_of(value: Value | None) -> TypeProto:
    if value is None:
        return TypeProto()
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name
