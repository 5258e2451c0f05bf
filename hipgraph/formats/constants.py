"""Constants, which hipDNN's formats cannot hold, as a safetensors file.

The graph lists them as inputs, and gains one tensor on no node, whose name holds a digest of them. hipDNN passes
over such a tensor. To us it says that a second file is needed, and which.
"""

import hashlib
import itertools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hipgraph.errors import FormatError, reason
from hipgraph.formats import limits
from hipgraph.formats.schema import shown
from hipgraph.graph import layout
from hipgraph.graph.data_type import STANDARD_TYPES, DataType
from hipgraph.graph.node import type_of
from hipgraph.graph.structure import GraphStructure
from hipgraph.graph.tensor import Form, Tensor

_MARKER_PREFIX = "hipgraph.constants:"

Arrays = Mapping[Tensor, NDArray[Any]]  # row-major


def write(graph: GraphStructure, listed: Sequence[Tensor]) -> tuple[bytes, Tensor]:
    """The file of the constants among `listed`, and the marker to list with them."""
    import safetensors.numpy

    arrays = {t: np.ascontiguousarray(t.data) for t in listed if t.data is not None}
    for tensor, array in arrays.items():
        if (array.shape, array.dtype) != (tensor.dim, type_of(tensor).numpy):
            raise FormatError(
                f"constant {tensor} is declared as {tensor.data_type} {tensor.dim}, "
                f"but holds {array.dtype} {array.shape}"
            )
    # safetensors lacks most of the types that are narrower than 16 bits.
    entries = {str(t.uid): a if t.data_type in STANDARD_TYPES else a.view(np.uint8) for t, a in arrays.items()}
    taken = {t.uid for t in listed}
    uid = next(uid for uid in itertools.count() if uid not in taken)
    marker = Tensor(graph, _marker_name(arrays), uid, is_virtual=True, declared=Form((1,), (1,), DataType.UINT8))
    return safetensors.numpy.save(entries), marker


def take_marker(graph: GraphStructure) -> str | None:
    """Removes the marker from a graph just read, and returns its name."""
    markers = {t for t in graph.tensors if t.name.startswith(_MARKER_PREFIX)}
    if markers:
        markers -= {t.ragged_offset for t in graph.tensors} | set(graph.attached_tensors)
    if not markers:
        return None
    if len(markers) > 1:
        raise FormatError(f"the graph names {len(markers)} files of constants, and may have one")
    marker = markers.pop()
    graph.tensors.remove(marker)
    return marker.name


def read(path: Path, graph: GraphStructure, marker: str) -> None:
    """Gives the graph its constants, if the file holds the very ones that it was saved with."""
    import safetensors

    by_key = {str(t.uid): t for t in graph.tensors if t.dim and min(t.dim) > 0 and t.data_type and not t.producer}
    deserialize: Callable[[bytes], list[tuple[str, dict[str, Any]]]] = safetensors.deserialize
    try:
        entries = deserialize(_contents(path, list(by_key.values())))
    except (OSError, MemoryError) as error:
        raise FormatError(reason(error)) from None
    except safetensors.SafetensorError as error:
        raise FormatError(f"it is not a safetensors file: {shown(str(error))}") from None
    arrays = {}
    for key, entry in entries:
        tensor = by_key.get(key)
        if tensor is None or len(entry["data"]) != _size(tensor):
            raise FormatError(f"it belongs to another graph: its entry {shown(key)} fits no tensor")
        arrays[tensor] = np.frombuffer(entry["data"], type_of(tensor).numpy).reshape(tensor.dim)
    if _marker_name(arrays) != marker:
        raise FormatError("its values are not those that the graph was saved with")
    for tensor, array in arrays.items():
        tensor.data = layout.frozen(array, tensor.stride)


def _contents(path: Path, inputs: Sequence[Tensor]) -> bytes:
    if path.exists() and not path.is_file():
        raise FormatError("it is not a regular file")
    with path.open("rb") as file:
        header = int.from_bytes(file.peek(8)[:8], "little")
        size, most = os.fstat(file.fileno()).st_size, limits.CONSTANTS_HEADER_BYTES * (len(inputs) + 1)
        if header > most:
            raise FormatError(f"it is not a safetensors file with a header within the limit of {most} bytes")
        if size > (most := 8 + header + sum(map(_size, inputs))):
            raise FormatError(f"it belongs to another graph: it has {size} bytes, and the limit for this one is {most}")
        return file.read(size)


def _size(tensor: Tensor) -> int:
    return math.prod(tensor.dim) * type_of(tensor).itemsize


def _marker_name(arrays: Arrays) -> str:
    digest = hashlib.sha256()
    for tensor in sorted(arrays, key=lambda t: t.uid or 0):
        digest.update(f"{tensor.uid} {type_of(tensor).value} {','.join(map(str, tensor.dim))}\n".encode())
        digest.update(arrays[tensor].reshape(-1).view(np.uint8).data)
    return f"{_MARKER_PREFIX}sha256:{digest.hexdigest()}"
