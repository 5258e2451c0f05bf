"""Loading and saving: the choice of format, and the file of constants beside the graph."""

import os
from contextlib import suppress
from functools import partial
from pathlib import Path

from hipgraph.errors import FormatError, HipgraphError, reason
from hipgraph.formats import atomic, binary_reader, binary_writer, constants, json_dialect, limits, records, vendor
from hipgraph.formats.records import G
from hipgraph.formats.schema import Record, located
from hipgraph.graph.structure import GraphStructure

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
        return _read_pair(file, graph_class, vendor_op)
    except HipgraphError as error:
        raise located(repr(str(file)), error) from None


def to_binary(graph: GraphStructure) -> bytes:
    return binary_writer.write(_without_constants(graph))


def to_json(graph: GraphStructure) -> str:
    return json_dialect.write(_without_constants(graph)).decode()


def save(graph: GraphStructure, path: str | os.PathLike[str]) -> None:
    """Writes JSON if `path` ends in .json, else binary. If it fails, what was there before still loads."""
    file = _path(path)
    listed = records.prepare(graph)
    weights = None
    if any(tensor.data is not None for tensor in listed):
        weights, marker = constants.write(graph, listed)
        listed.append(marker)
    write = json_dialect.write if file.suffix.lower() == ".json" else binary_writer.write
    contents = write(records.write(graph, listed))
    try:
        atomic.replace_pair(file, contents, _constants_path(file), weights, partial(_holds_constants_of, file))
    except (OSError, ValueError) as error:
        raise FormatError(f"cannot write {str(file)!r}: {reason(error)}") from None


def _read_pair(file: Path, graph_class: type[G], vendor_op: vendor.Lookup) -> G:
    side = _constants_path(file)
    while True:
        stamp = _stamp(file)
        graph = _parse(_contents(file), graph_class, vendor_op)
        if not (marker := constants.take_marker(graph)):
            return graph
        try:
            constants.read(side, graph, marker)
            return graph
        except FormatError as error:
            with suppress(FormatError):  # a save may be under way, or have crashed
                constants.read(atomic.previous(side), graph, marker)
                return graph
            if _stamp(file) == stamp:  # or else a whole save came between the two files
                raise located(f"the graph needs its constants from {side.name!r}", error) from None


def _holds_constants_of(file: Path, side: Path) -> bool:
    with suppress(HipgraphError):
        graph = _parse(_contents(file), GraphStructure, lambda _: None)
        if marker := constants.take_marker(graph):
            constants.read(side, graph, marker)
            return True
    return False


def _parse(buffer: bytes, graph_class: type[G], vendor_op: vendor.Lookup) -> G:
    try:
        view = memoryview(buffer)
    except (TypeError, ValueError):
        raise FormatError(f"expected the path or the bytes of a graph, got {type(buffer).__name__}") from None
    limits.check_file_size(view.nbytes)
    if not view.nbytes:
        raise FormatError("the input is empty")
    buffer = buffer if type(buffer) is bytes else view.tobytes()
    read = binary_reader.read if binary_reader.has_root(buffer) else json_dialect.read
    graph = records.read(read(buffer), graph_class)
    vendor.unwrap(graph, vendor_op)
    return graph


def _without_constants(graph: GraphStructure) -> Record:
    listed = records.prepare(graph)
    for tensor in listed:
        if tensor.data is not None:
            raise FormatError(f"hipDNN's formats cannot hold the values of constant {tensor}; use save(path)")
    return records.write(graph, listed)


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
        raise FormatError(f"cannot read it: {reason(error)}") from None


def _stamp(file: Path) -> tuple[int, int] | None:
    """What each save changes."""
    with suppress(OSError, ValueError):
        if file.is_file():
            return (status := file.stat()).st_ino, status.st_mtime_ns
    return None
