"""Parses a model around its weights, since protobuf would hold two more copies of them."""

from functools import cache
from mmap import mmap
from typing import Any

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto

from hipgraph.errors import FormatError
from hipgraph.onnx import limits

_VARINT, _DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}
_SMALL = 1024  # bytes of an initializer that protobuf may as well copy
_LARGE = 2**16  # bytes of any other message, from which its own entries count

Span = tuple[int, int]  # its start and its stop


def parse(data: mmap | bytes) -> tuple[ModelProto, dict[str, Span]]:
    """The model, and for a mapped file, where the raw data lies that its large initializers are left without."""
    limits.check_file_size(len(data))
    # Everything is counted before anything is parsed.
    splitter = _Splitter(data)
    rest, graphs = splitter.split((0, len(data)), ModelProto.DESCRIPTOR, ModelProto.GRAPH_FIELD_NUMBER)
    parts = [splitter.split(graph, GraphProto.DESCRIPTOR, GraphProto.INITIALIZER_FIELD_NUMBER) for graph in graphs]
    tensors = [
        splitter.split((start, stop), TensorProto.DESCRIPTOR, TensorProto.RAW_DATA_FIELD_NUMBER)
        if stop - start > _SMALL
        else ([(start, stop)], [])
        for _, initializers in parts
        for start, stop in initializers
    ]
    while splitter.large:
        splitter.split(*splitter.large.pop())
    if isinstance(data, bytes):
        return ModelProto.FromString(data), {}

    def joined(spans: list[Span]) -> bytes:
        return b"".join(data[start:stop] for start, stop in spans)

    model, weights = ModelProto.FromString(joined(rest)), {}
    for rest, _ in parts:
        model.graph.MergeFromString(joined(rest))
    for rest, raw in tensors:
        tensor = model.graph.initializer.add()
        tensor.MergeFromString(joined(rest))
        if raw:
            weights[tensor.name] = raw[-1]
    return model, weights


class _Splitter:
    def __init__(self, data: mmap | bytes) -> None:
        self.data, self.entries = data, 0
        self.large: list[tuple[Span, Any]] = []  # messages that were passed over, with their descriptors

    def split(self, message: Span, descriptor: Any, number: int = -1) -> tuple[list[Span], list[Span]]:
        """What lies around each occurrence of the field `number`, and its contents."""
        data, wanted, (at, stop) = self.data, number << 3 | _DELIMITED, message
        rest, found, kept = [], [], at
        while (start := at) < stop:
            self.entries += 1
            if self.entries > limits.ENTRIES:
                raise FormatError(f"it has more than the limit of {limits.ENTRIES} nodes, weights and other entries")
            key, at = _varint(data, at)
            if key & 7 == _DELIMITED:
                size, at = _varint(data, at)
            elif key & 7 == _VARINT:
                size = _varint(data, at)[1] - at
            elif (size := _FIXED_SIZES.get(key & 7, 0)) == 0:
                raise DecodeError(f"the field at byte {start} has no known encoding")
            at += size
            if at > stop:
                raise DecodeError(f"the field at byte {start} is cut short")
            if key == wanted:
                rest.append((kept, start))
                found.append((at - size, kept := at))
            elif size > _LARGE and (inner := _messages(descriptor).get(key >> 3)):
                self.large.append(((at - size, at), inner))
        return [*rest, (kept, stop)], found


@cache
def _messages(descriptor: Any) -> dict[int, Any]:
    return {field.number: field.message_type for field in descriptor.fields}


def _varint(data: mmap | bytes, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    if (value := data[start]) < 128:
        return value, start + 1
    value = 0
    for place, byte in enumerate(data[start : start + 10]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, start + place + 1
    raise DecodeError(f"the number at byte {start} does not end")
