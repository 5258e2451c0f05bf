"""Loading and saving: the choice of format, and the file of constants beside the graph."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from hipgraph.errors import FormatError, HipgraphError
from hipgraph.formats import atomic, binary_reader, constants, json_dialect, limits, records, vendor
from hipgraph.formats.records import G
from hipgraph.formats.schema import located
from hipgraph.graph.structure import GraphStructure
from hipgraph.graph.tensor import Tensor

_CONSTANTS_SUFFIX = ".constants.safetensors"


def read_bytes(buffer: bytes, graph_class: type[G], vendor_op: vendor.Lookup = lambda _: None) -> G:
    """The graph in `buffer`, binary or JSON. It is not validated."""
    graph = _parse(buffer, graph_class, vendor_op)
    if constants.take_marker(graph):
        raise FormatError("this graph keeps its constants in a file beside it, so load it by its path")
    return graph


def read_file(path: str | os.PathLike[str], graph_class: type[G], vendor_op: vendor.Lookup = lambda _: None) -> G:
    """The graph in a file, binary or JSON, with its constants. It is not validated."""
    if isinstance(path, str) and path.lstrip().startswith("{") and not os.path.exists(path):
        raise FormatError("a string is taken as a path; to load JSON text, pass text.encode()")
    file = _path(path)
    try:
        graph = _parse(_contents(file), graph_class, vendor_op)
        if marker := constants.take_marker(graph):
            _read_constants(_constants_path(file), graph, marker)
    except HipgraphError as error:
        raise located(repr(str(file)), error) from None
    return graph


def to_binary(graph: GraphStructure) -> bytes:
    return _binary(graph, _without_constants(graph))


def to_json(graph: GraphStructure) -> str:
    return _json(graph, _without_constants(graph)).decode()


def save(graph: GraphStructure, path: str | os.PathLike[str]) -> None:
    """Writes JSON if `path` ends in .json, else binary. If it fails, what was there before still loads."""
    file = _path(path)
    listed = records.prepare(graph)
    weights = None
    if any(tensor.data is not None for tensor in listed):
        weights, marker = constants.write(graph, listed)
        listed.append(marker)
    contents = _json(graph, listed) if file.suffix.lower() == ".json" else _binary(graph, listed)
    try:
        atomic.replace_pair(file, contents, _constants_path(file), weights)
    except (OSError, ValueError) as error:
        raise FormatError(f"cannot write {str(file)!r}: {_reason(error)}") from None


def _parse(buffer: bytes, graph_class: type[G], vendor_op: vendor.Lookup) -> G:
    try:
        view = memoryview(buffer)
    except (TypeError, ValueError):
        raise FormatError(f"expected the path or the bytes of a graph, got {type(buffer).__name__}") from None
    limits.check_file_size(view.nbytes)
    if not view.nbytes:
        raise FormatError("the input is empty")
    buffer = view.tobytes()
    read = binary_reader.read if binary_reader.has_root(buffer) else json_dialect.read
    graph = records.read(read(buffer), graph_class)
    vendor.unwrap(graph, vendor_op)
    return graph


def _binary(graph: GraphStructure, listed: Sequence[Tensor]) -> bytes:
    from hipgraph.formats import binary_writer  # keeps `flatbuffers` out of `import hipgraph`

    return binary_writer.write(records.write(graph, listed))


def _json(graph: GraphStructure, listed: Sequence[Tensor]) -> bytes:
    contents = json_dialect.write(records.write(graph, listed)).encode()
    limits.check_file_size(len(contents))
    return contents


def _without_constants(graph: GraphStructure) -> list[Tensor]:
    listed = records.prepare(graph)
    for tensor in listed:
        if tensor.data is not None:
            raise FormatError(f"hipDNN's formats cannot hold the values of constant {tensor}; use save(path)")
    return listed


def _path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise FormatError(f"expected a path, got {type(path).__name__}")
    return Path(os.fsdecode(path))


def _constants_path(file: Path) -> Path:
    return Path(f"{file}{_CONSTANTS_SUFFIX}")


def _contents(file: Path) -> bytes:
    try:
        with file.open("rb") as stream:
            size = os.fstat(stream.fileno()).st_size
            limits.check_file_size(size)
            return stream.read(size or limits.FILE_BYTES + 1)  # a pipe has no size
    except (OSError, ValueError) as error:
        raise FormatError(f"cannot read it: {_reason(error)}") from None


def _read_constants(file: Path, graph: GraphStructure, marker: str) -> None:
    with suppress(OSError, FormatError):
        return constants.read(atomic.previous(file).read_bytes(), graph, marker)
    try:
        constants.read(file.read_bytes(), graph, marker)
    except (OSError, FormatError) as error:
        raise FormatError(f"the graph needs its constants from {file.name!r}: {_reason(error)}") from None


def _reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
