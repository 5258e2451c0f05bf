"""Parses a model's file around its weights, since protobuf would hold two more copies of them."""

from collections.abc import Iterator
from mmap import ACCESS_READ, mmap
from typing import BinaryIO, NamedTuple

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto

_VARINT, _DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}


class Span(NamedTuple):
    start: int
    stop: int


def parse(file: BinaryIO) -> tuple[ModelProto, dict[str, Span]]:
    """The model without the raw data of its initializers, and where in the file that lies."""
    with mmap(file.fileno(), 0, access=ACCESS_READ) as data:
        return _parsed(data)


def _parsed(data: mmap) -> tuple[ModelProto, dict[str, Span]]:
    model, spans = ModelProto(), {}
    rest, graphs = _split(data, Span(0, len(data)), ModelProto.GRAPH_FIELD_NUMBER)
    model.MergeFromString(rest)
    for graph in graphs:
        rest, initializers = _split(data, graph, GraphProto.INITIALIZER_FIELD_NUMBER)
        model.graph.MergeFromString(rest)
        for initializer in initializers:
            rest, raw = _split(data, initializer, TensorProto.RAW_DATA_FIELD_NUMBER)
            tensor = model.graph.initializer.add()
            tensor.MergeFromString(rest)
            if raw:
                spans[tensor.name] = raw[-1]
    return model, spans


def _split(data: mmap, message: Span, number: int) -> tuple[bytes, list[Span]]:
    """The message without the field `number`, and the contents of each occurrence of that field."""
    rest, found = [], []
    for key, start, contents in _fields(data, message):
        if key == number << 3 | _DELIMITED:
            found.append(contents)
        else:
            rest.append(data[start : contents.stop])
    return b"".join(rest), found


def _fields(data: mmap, message: Span) -> Iterator[tuple[int, int, Span]]:
    start = message.start
    while start < message.stop:
        key, at = _varint(data, start)
        if key & 7 == _VARINT:
            size = _varint(data, at)[1] - at
        elif key & 7 == _DELIMITED:
            size, at = _varint(data, at)
        elif (size := _FIXED_SIZES.get(key & 7, 0)) == 0:
            raise DecodeError(f"the field at byte {start} has no known encoding")
        if at + size > message.stop:
            raise DecodeError(f"the field at byte {start} is cut short")
        yield key, start, Span(at, at + size)
        start = at + size


def _varint(data: mmap, start: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for place, byte in enumerate(data[start : start + 10]):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            return value, start + place + 1
    raise DecodeError(f"the number at byte {start} does not end")
