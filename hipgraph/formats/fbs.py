"""The tables as FlatBuffers schemas. `python -m hipgraph.formats.fbs schemas` rewrites that folder."""

import sys
from collections.abc import Iterator
from pathlib import Path

from hipgraph.formats import tables
from hipgraph.formats.schema import Enum, Field, Struct, Table, Type, Union, Vector

_HEADER = """// Generated from hipgraph/formats/tables.py by `python -m hipgraph.formats.fbs schemas`.

namespace hipdnn_flatbuffers_sdk.data_objects;"""


def schemas() -> dict[str, str]:
    """The text of each file, by its name."""
    identifier = f'file_identifier "{tables.CONTAINER_IDENTIFIER.decode()}";'
    return {"graph.fbs": _schema(tables.GRAPH), "container.fbs": _schema(tables.CONTAINER, identifier)}


def _schema(root: Table, *statements: str) -> str:
    declarations = dict.fromkeys(_declarations(root))
    return "\n\n".join((_HEADER, *declarations, f"root_type {root.name};", *statements)) + "\n"


def _declarations(type: Type) -> Iterator[str]:
    """Those of the types that `type` uses, then its own."""
    match type:
        case Vector():
            yield from _declarations(type.item)
        case Enum():
            yield _block(f"enum {type.name} : byte", [f"{name} = {value}," for name, value in type.values.items()])
        case Struct():
            yield _block(f"struct {type.name}", [f"{member}: {type.item.name};" for member in type.members])
        case Union():
            for member in type.members:
                yield from _declarations(member)
            yield _block(f"union {type.name}", [f"{member.name}," for member in type.members])
        case Table():
            for field in type.fields:
                yield from _declarations(field.type)
            yield _block(f"table {type.name}", [_field(field) for field in type.fields])


def _field(field: Field) -> str:
    default = " = null" if field.optional else f" = {field.default}" if field.default else ""
    return f"{field.name}: {field.type.name}{default};"


def _block(head: str, lines: list[str]) -> str:
    return "\n  ".join((f"{head} {{", *lines)) + "\n}"


if __name__ == "__main__":
    for name, text in schemas().items():
        Path(sys.argv[1], name).write_text(text)
