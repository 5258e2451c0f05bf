"""Tensors from and to records."""

import numpy as np

from hipgraph.errors import FormatError
from hipgraph.formats.schema import NO_MEMBER, Record
from hipgraph.formats.settings import choice_of, name_of
from hipgraph.formats.tables import DATA_TYPE
from hipgraph.graph.data_type import DataType
from hipgraph.graph.structure import GraphStructure
from hipgraph.graph.tensor import Form, Scalar, Tensor

_RAW_BYTE = "Float8Value"
_BYTE_TYPES = ("UINT8", "INT8", "FP8_E4M3", "FP8_E5M2", "FP8_E4M3_FNUZ", "FP8_E5M2_FNUZ")
_VALUE_TYPES = {
    DataType.FLOAT: "Float32Value",
    DataType.HALF: "Float16Value",
    DataType.BFLOAT16: "BFloat16Value",
    DataType.DOUBLE: "Float64Value",
    DataType.INT32: "Int32Value",
    DataType.INT64: "Int64Value",
    DataType.BOOLEAN: "BoolValue",
} | {DataType[name]: _RAW_BYTE for name in _BYTE_TYPES}


def read(record: Record, graph: GraphStructure) -> Tensor:
    """The tensor, not yet linked to its ragged offsets."""
    data_type = choice_of(DataType, DATA_TYPE, record["data_type"])
    value = record["value"]["value"] if "value" in record else None
    if record["value_type"] == _RAW_BYTE and _VALUE_TYPES.get(data_type) == _RAW_BYTE:
        value = np.array(value, np.uint8).view(data_type.numpy).item()
    return Tensor(
        graph,
        record.get("name", ""),
        record["uid"],
        record["virtual"],
        Form(tuple(record.get("dims", ())), tuple(record.get("strides", ())), data_type),
        value=value,
        is_runtime_pass_by_value=record["is_runtime_pass_by_value"],
        alignment=record["alignment"],
        ragged_offset_multiplier=record["ragged_offset_multiplier"],
    )


def write(tensor: Tensor) -> Record:
    record: Record = {
        "uid": tensor.uid,
        "name": tensor.name,
        "data_type": name_of(tensor.data_type, DATA_TYPE),
        "strides": list(tensor.stride),
        "dims": list(tensor.dim),
        "virtual": tensor.is_virtual,
        "value_type": NO_MEMBER,
        "is_runtime_pass_by_value": tensor.is_runtime_pass_by_value,
        "ragged_offset_tensor_uid": tensor.ragged_offset.uid if tensor.ragged_offset else None,
        "alignment": tensor.alignment,
        "ragged_offset_multiplier": tensor.ragged_offset_multiplier,
    }
    if tensor.value is not None:
        data_type = tensor.data_type or DataType.parse(np.asarray(tensor.value).dtype)
        if data_type not in _VALUE_TYPES:
            raise FormatError(f"tensor {tensor}: hipDNN's files cannot hold a scalar of type {data_type}")
        record |= {"value_type": _VALUE_TYPES[data_type], "value": {"value": _stored(tensor.value, data_type)}}
    return record


def _stored(value: Scalar, data_type: DataType) -> Scalar:
    with np.errstate(all="ignore"):
        # These two are stored as float32, and a file may have given more digits than they hold.
        if data_type in (DataType.HALF, DataType.BFLOAT16) and float(np.float32(value)) == value:
            return float(value)
        typed = np.asarray(value).astype(data_type.numpy)
    stored: Scalar = (typed.view(np.uint8) if _VALUE_TYPES[data_type] == _RAW_BYTE else typed).item()
    return stored
