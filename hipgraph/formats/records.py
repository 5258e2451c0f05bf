"""Whole graphs from and to records."""

from collections.abc import Sequence
from typing import TypeVar
from uuid import UUID

from hipgraph.errors import FormatError, HipgraphError, InvalidGraphError, NotSupportedError
from hipgraph.formats import nodes, tensors
from hipgraph.formats.schema import Record, located, shown
from hipgraph.formats.settings import choice_of, name_of
from hipgraph.formats.tables import DATA_TYPE, VERSION
from hipgraph.graph import validation
from hipgraph.graph.data_type import DataType
from hipgraph.graph.structure import GraphStructure
from hipgraph.graph.tensor import Tensor

G = TypeVar("G", bound=GraphStructure)
Version = tuple[int, int, int]

_OLDEST_VERSION, _NEWEST_VERSION = (1, 0, 0), (1, 4, 0)
_TYPE_KEYS = ("io_data_type", "intermediate_data_type", "compute_data_type")


def read(record: Record, graph_class: type[G]) -> G:
    graph = graph_class(
        record.get("name", ""),
        preferred_engine=record["preferred_engine_id"],
        is_override_shape_enabled=record["is_override_shape_enabled"],
        **{key: choice_of(DataType, DATA_TYPE, record[key]) for key in _TYPE_KEYS},
    )
    version = _read_version(record)
    listed = record.get("tensors", [])
    graph.tensors = [tensors.read(entry, graph) for entry in listed]
    try:
        validation.check_uids(graph.tensors)
    except InvalidGraphError as error:
        raise FormatError(str(error)) from None
    by_uid = {entry["uid"]: tensor for entry, tensor in zip(listed, graph.tensors, strict=True)}
    for entry, tensor in zip(listed, graph.tensors, strict=True):
        if (uid := entry["ragged_offset_tensor_uid"]) is not None:
            tensor.ragged_offset = nodes.tensor_with(uid, by_uid, f"the ragged offset of tensor {tensor}")
    for number, entry in enumerate(record.get("nodes", [])):
        try:
            graph.attach(nodes.read(entry, by_uid))
        except HipgraphError as error:
            raise located(f"node {shown(entry.get('name') or number)}", error) from None
    graph.id = UUID(bytes=record["id"]["bytes"]) if "id" in record else None
    graph.min_required_engine_api_version = version
    graph.is_as_loaded = True
    return graph


def _read_version(record: Record) -> Version | None:
    if not (stated := record.get("min_required_engine_api_version")):
        return None
    version = stated["major"], stated["minor"], stated["patch"]
    if version > _NEWEST_VERSION:
        needed, known = (".".join(map(str, v)) for v in (version, _NEWEST_VERSION))
        raise NotSupportedError(f"the graph needs engine API {needed}, and hipgraph has {known}", "NOT_SUPPORTED")
    return version


def prepare(graph: GraphStructure) -> list[Tensor]:
    """Readies `graph` for writing, and returns the tensors that its file lists."""
    if not graph.is_as_loaded:
        graph.validate()
    graph.assign_uids()
    listed = [t for t in graph.tensors if t.uid is not None] if graph.is_as_loaded else graph.attached_tensors
    validation.check_uids(listed)
    uids = set(listed)
    for tensor in listed:
        if tensor.ragged_offset and tensor.ragged_offset not in uids:
            raise FormatError(f"tensor {tensor}: its ragged offset tensor {tensor.ragged_offset} is not in the graph")
    return listed


def write(graph: GraphStructure, listed: Sequence[Tensor]) -> Record:
    record: Record = {
        "name": graph.name,
        **{key: name_of(getattr(graph, key), DATA_TYPE) for key in _TYPE_KEYS},
        "tensors": [tensors.write(tensor) for tensor in listed],
        "nodes": [],
        "preferred_engine_id": graph.preferred_engine_id,
        "is_override_shape_enabled": graph.is_override_shape_enabled,
    }
    defaults = graph.defaults
    for node in graph.nodes:
        compute_type = node.compute_data_type
        if not graph.is_as_loaded:
            compute_type = compute_type or defaults.compute or validation.arithmetic_type(node, defaults)
        try:
            record["nodes"].append(nodes.write(node, compute_type))
        except FormatError as error:
            raise located(str(node), error) from None
    if version := _version_to_write(graph, listed):
        record["min_required_engine_api_version"] = dict(zip(VERSION.members, version, strict=True))
    if graph.id:
        record["id"] = {"bytes": graph.id.bytes}
    return record


def _version_to_write(graph: GraphStructure, listed: Sequence[Tensor]) -> Version | None:
    """The oldest engine API with all that the graph uses. What a file said stands while it is enough."""
    uses = {
        (1, 1, 0): graph.is_override_shape_enabled,
        (1, 2, 0): any(t.is_runtime_pass_by_value for t in listed),
        (1, 3, 0): any(t.ragged_offset or t.alignment != 16 for t in listed),
        (1, 4, 0): any(t.ragged_offset_multiplier != 1 for t in listed),
    }
    needed = max((version for version, is_used in uses.items() if is_used), default=_OLDEST_VERSION)
    stated = graph.min_required_engine_api_version
    return stated if graph.is_as_loaded and (stated or _OLDEST_VERSION) >= needed else needed
