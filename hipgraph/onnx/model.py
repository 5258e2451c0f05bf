"""A model and the contents of its tensors, which may lie in the message, in its file, or in files beside it."""

import math
import os
import sys
from collections import Counter
from collections.abc import Iterator, MutableSequence
from contextlib import contextmanager
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, SparseTensorProto, TensorProto, numpy_helper

from hipgraph.errors import FormatError, reason
from hipgraph.formats.limits import DECODED_BYTES_PER_BYTE
from hipgraph.graph.layout import Dims
from hipgraph.onnx import limits, wire
from hipgraph.onnx.types import Array, dtype_of
from hipgraph.plugin.device import HOST

Source = str | os.PathLike[str] | bytes | ModelProto


class _Stored(NamedTuple):
    """A tensor whose contents are in a file."""

    path: Path
    span: wire.Span
    data_type: int
    dims: Dims


class Model:
    """It reads the main graph's weights once, and every graph imported from it shares them."""

    def __init__(self, source: Source) -> None:
        self.path: Path | None = None
        self._spans: dict[str, wire.Span] = {}
        self._stored: dict[_Stored, Array | None] = {}
        self._claimed = Counter[Path]()
        if isinstance(source, str | os.PathLike):
            self.path = Path(source)
            with (
                _reading(f"ONNX model {str(source)!r}"),
                self.path.open("rb") as file,
                mmap(file.fileno(), 0, access=ACCESS_READ) as data,
            ):
                self.proto, self._spans = wire.parse(data)
        elif isinstance(source, bytes):
            with _reading("the ONNX model"):
                self.proto, _ = wire.parse(source)
        elif isinstance(source, ModelProto):
            self.proto = source
        else:
            raise FormatError(f"an ONNX model is a path, bytes or a ModelProto, got {type(source).__name__}")
        _check_text(self.proto)
        if not self.proto.graph.output:
            raise FormatError("the ONNX model has no graph with outputs")
        for tensor in self.proto.graph.initializer:  # all are checked before any is read
            with _reading(f"tensor {tensor.name!r}"):
                self._place(tensor)
        self.weights = self.initializers(self.proto.graph)
        self._spans = {}  # a subgraph may use the same names

    def initializers(self, graph: GraphProto) -> dict[str, Array]:
        dense = {tensor.name: self.array(tensor) for tensor in graph.initializer}
        return dense | {tensor.values.name: self.array(tensor) for tensor in graph.sparse_initializer}

    def array(self, tensor: TensorProto | SparseTensorProto) -> Array:
        """Its contents, read-only."""
        with _reading(f"tensor {(tensor.values if isinstance(tensor, SparseTensorProto) else tensor).name!r}"):
            array = self._scattered(tensor) if isinstance(tensor, SparseTensorProto) else self._dense(tensor)
        array.flags.writeable = False
        return array

    def _scattered(self, tensor: Any) -> Array:
        values, places = self._dense(tensor.values), self._dense(tensor.indices)
        array = np.zeros(limits.computed(_dims(tensor)), values.dtype)
        array[tuple(places.T) if places.ndim == 2 else np.unravel_index(places, array.shape)] = values
        return array

    def _dense(self, tensor: TensorProto) -> Array:
        if (stored := self._place(tensor)) is None:
            return numpy_helper.to_array(tensor)
        if (array := self._stored[stored]) is None:
            array = self._stored[stored] = _read(stored)
        return array

    def _place(self, tensor: TensorProto) -> _Stored | None:
        """Where its contents are, unless the message has them. Tensors may share bytes, within a limit."""
        dims = _dims(tensor)
        if tensor.data_location == TensorProto.EXTERNAL:
            path, (start, stop) = self._external(tensor)
        elif self.path and tensor.name in self._spans:
            path, (start, stop) = self.path, self._spans[tensor.name]
        else:
            return None
        if stop - start > math.prod(dims) * dtype_of(tensor.data_type).itemsize:
            raise ValueError(f"its {stop - start} bytes are too many for the dims {list(dims)}")
        if (stored := _Stored(path, (start, stop), tensor.data_type, dims)) not in self._stored:
            self._claimed[path] += stop - start
            if self._claimed[path] > DECODED_BYTES_PER_BYTE * path.stat().st_size:
                raise ValueError(f"{path.name!r} is read more than the limit of {DECODED_BYTES_PER_BYTE} times over")
            self._stored[stored] = None
        return stored

    def _external(self, tensor: TensorProto) -> tuple[Path, wire.Span]:
        if self.path is None:
            raise ValueError("its data is in another file, so the model must be given by its path")
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = entries.get("location", "")
        path = Path(os.path.realpath(self.path.parent / location))
        # A model hub's cache links each file of a model into one flat store, where the model's own link also leads.
        is_inside = path.is_relative_to(self.path.parent.resolve()) or path.parent == self.path.resolve().parent
        if ".." in Path(location).parts or Path(location).is_absolute() or not is_inside:
            raise ValueError(f"its data at {location!r} is outside the model's folder")
        if not path.is_file():
            raise ValueError(f"its data at {location!r} is not a file")
        size, start = path.stat().st_size, int(entries.get("offset", 0))
        stop = start + int(entries["length"]) if "length" in entries else size
        if not 0 <= start <= stop <= size:
            raise ValueError(f"bytes {start} to {stop} are outside {location!r}, which has {size}")
        return path, (start, stop)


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


def _dims(tensor: TensorProto | SparseTensorProto) -> Dims:
    if min(dims := limits.ranked(tensor.dims), default=0) < 0:
        raise ValueError(f"its dims {list(dims)} are negative")
    return dims


def _read(stored: _Stored) -> Array:
    path, (start, stop), code, dims = stored
    raw, dtype = HOST.allocate(stop - start), dtype_of(code)
    with path.open("rb") as file:
        file.seek(start)
        if file.readinto(raw.data) != raw.size:
            raise ValueError(f"{path.name!r} is cut short")
    is_plain = dtype.kind in "fiub" or dtype.name == "bfloat16"
    if is_plain and sys.byteorder == "little" and raw.size == math.prod(dims) * dtype.itemsize:
        return raw.view(dtype).reshape(dims)
    return numpy_helper.to_array(TensorProto(dims=dims, data_type=code, raw_data=raw.tobytes()))


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except (FormatError, OSError, DecodeError, ValueError, TypeError, IndexError, MemoryError) as error:
        raise FormatError(f"cannot read {what}: {reason(error)}") from None
