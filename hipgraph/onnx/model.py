"""A model and the contents of its tensors, which may lie in the message, in its file, or in files beside it."""

import math
import os
import sys
from collections.abc import Iterator, MutableSequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, SparseTensorProto, TensorProto, numpy_helper

from hipgraph.errors import FormatError
from hipgraph.onnx import wire
from hipgraph.onnx.types import Array, dtype_of
from hipgraph.plugin.device import HOST

Source = str | os.PathLike[str] | bytes | ModelProto


class Model:
    """It reads the main graph's weights once, and every graph imported from it shares them."""

    def __init__(self, source: Source) -> None:
        self.path: Path | None = None
        self._spans: dict[str, wire.Span] = {}
        if isinstance(source, str | os.PathLike):
            self.path = Path(source)
            with _reading(f"ONNX model {str(source)!r}"), self.path.open("rb") as file:
                self.proto, self._spans = wire.parse(file)
        elif isinstance(source, bytes):
            with _reading("the ONNX model"):
                self.proto = ModelProto.FromString(source)
        elif isinstance(source, ModelProto):
            self.proto = source
        else:
            raise FormatError(f"an ONNX model is a path, bytes or a ModelProto, got {type(source).__name__}")
        _check_text(self.proto)
        if not self.proto.graph.output:
            raise FormatError("the ONNX model has no graph with outputs")
        self.weights = self.initializers(self.proto.graph)
        self._spans = {}  # a subgraph may use the same names

    def initializers(self, graph: GraphProto) -> dict[str, Array]:
        dense = {tensor.name: self.array(tensor) for tensor in graph.initializer}
        return dense | {tensor.values.name: self.array(tensor) for tensor in graph.sparse_initializer}

    def array(self, tensor: TensorProto | SparseTensorProto) -> Array:
        """Its contents, read-only."""
        with _reading(f"tensor {(tensor.values if isinstance(tensor, SparseTensorProto) else tensor).name!r}"):
            if min(tensor.dims, default=0) < 0:
                raise ValueError(f"its dims {list(tensor.dims)} are negative")
            array = self._scattered(tensor) if isinstance(tensor, SparseTensorProto) else self._dense(tensor)
        array.flags.writeable = False
        return array

    def _scattered(self, tensor: Any) -> Array:
        values, places = self._dense(tensor.values), self._dense(tensor.indices)
        array = np.zeros(tuple(tensor.dims), values.dtype)
        array[tuple(places.T) if places.ndim == 2 else np.unravel_index(places, array.shape)] = values
        return array

    def _dense(self, tensor: Any) -> Array:
        dtype, dims = dtype_of(tensor.data_type), tuple(tensor.dims)
        if tensor.data_location == TensorProto.EXTERNAL:
            raw = _read(*self._external(tensor))
        elif self.path and tensor.name in self._spans:
            raw = _read(self.path, self._spans[tensor.name])
        else:
            return numpy_helper.to_array(tensor)
        is_plain = dtype.kind in "fiub" or dtype.name == "bfloat16"
        if is_plain and sys.byteorder == "little" and raw.size == math.prod(dims) * dtype.itemsize:
            return raw.view(dtype).reshape(dims)
        return numpy_helper.to_array(TensorProto(dims=dims, data_type=tensor.data_type, raw_data=raw.tobytes()))

    def _external(self, tensor: TensorProto) -> tuple[Path, wire.Span]:
        if self.path is None:
            raise ValueError("its data is in another file, so the model must be given by its path")
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        path = (self.path.parent / location).resolve()
        # A model hub's cache links each file of a model into one store, where the model's own link also leads.
        homes = self.path.parent.resolve(), self.path.resolve().parent
        if ".." in Path(location).parts or Path(location).is_absolute() or not any(map(path.is_relative_to, homes)):
            raise ValueError(f"its data at {location!r} is outside the model's folder")
        if not path.is_file():
            raise ValueError(f"its data at {location!r} is not a file")
        size, start = path.stat().st_size, int(entries.get("offset", 0))
        stop = start + int(entries["length"]) if "length" in entries else size
        if not 0 <= start <= stop <= size:
            raise ValueError(f"bytes {start} to {stop} are outside {location!r}, which has {size}")
        return path, wire.Span(start, stop)


def _check_text(message: Any) -> None:
    """Protobuf hands over a name that is not UTF-8 as bytes."""
    for field, value in message.ListFields():
        if field.type not in (field.TYPE_STRING, field.TYPE_MESSAGE):
            continue
        for item in value if isinstance(value, MutableSequence) else [value]:
            item = item.name if isinstance(item, TensorProto) else item  # listing its fields would copy its data
            if isinstance(item, bytes):
                raise FormatError(f"the ONNX model has the {field.name} {item!r}, which is not UTF-8")
            if not isinstance(item, str):
                _check_text(item)


def _read(path: Path, span: wire.Span) -> Array:
    block = HOST.allocate(span.stop - span.start)
    with path.open("rb") as file:
        file.seek(span.start)
        if file.readinto(block.data) != block.size:
            raise ValueError(f"{path.name!r} is cut short")
    return block


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except (OSError, DecodeError, ValueError, TypeError, IndexError) as error:
        raise FormatError(f"cannot read {what}: {getattr(error, 'strerror', None) or error}") from None
