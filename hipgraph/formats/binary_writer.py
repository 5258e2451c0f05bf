"""FlatBuffers from records."""

import struct
from typing import Any

from hipgraph.errors import FormatError
from hipgraph.formats import binary_limits, limits, tables
from hipgraph.formats.schema import (
    NO_MEMBER,
    STRING,
    Blob,
    Enum,
    Number,
    Record,
    Struct,
    Table,
    Union,
    Vector,
    located,
)


def write(record: Record) -> bytes:
    writer = _Writer()
    writer.builder.Finish(writer.table(tables.GRAPH, record))
    buffer = bytes(writer.builder.Output())
    limits.check_file_size(len(buffer))
    binary_limits.check(buffer, tables.GRAPH)
    return buffer


class _Writer:
    def __init__(self) -> None:
        import flatbuffers  # here, to keep `import hipgraph` quick

        self.builder = flatbuffers.Builder()
        self.shared: dict[tuple[str, bytes], int] = {}  # most dims and strides recur, and are written once

    def table(self, table: Table, record: Record) -> int:
        inline: list[tuple[int, bytes, int]] = []  # slot, contents, alignment
        links: list[tuple[int, int]] = []  # slot, target
        for field, slot in table.slots.items():
            kind, value = field.type, record.get(field.name)
            if value is None or value == field.absent:
                continue
            try:
                if isinstance(kind, Number):
                    inline.append((slot, kind.packing.pack(value), kind.packing.size))
                elif isinstance(kind, Enum):
                    inline.append((slot, bytes([kind.values[value]]), 1))
                elif isinstance(kind, Struct):
                    inline.append((slot, _packed(kind, value), 4))
                elif isinstance(kind, Union) and record[field.tag_key] != NO_MEMBER:
                    name = record[field.tag_key]
                    inline.append((slot - 1, bytes([kind.tags[name.lower()]]), 1))
                    links.append((slot, self.member(kind.member(name), value)))
                elif isinstance(kind, Blob | Vector) and value:
                    links.append((slot, self.blob(kind, value) if isinstance(kind, Blob) else self.vector(kind, value)))
            except (FormatError, struct.error, OverflowError, UnicodeEncodeError) as error:
                raise located(field.name, FormatError(str(error))) from None
        builder = self.builder
        builder.StartObject(table.slot_count)
        for slot, target in links:
            builder.PrependUOffsetTRelative(target)
            builder.Slot(slot)
        for slot, contents, alignment in inline:
            self.prepend(contents, alignment)
            builder.Slot(slot)
        return int(builder.EndObject())

    def prepend(self, contents: bytes, alignment: int) -> None:
        """The runtime places only single numbers, and slowly."""
        builder = self.builder
        builder.Prep(alignment, len(contents))
        end = builder.head
        builder.head = start = end - len(contents)
        builder.Bytes[start:end] = contents

    def member(self, member: Table | Struct, record: Record) -> int:
        if isinstance(member, Table):
            return self.table(member, record)
        self.prepend(_packed(member, record), member.packing.size)
        return int(self.builder.Offset())

    def blob(self, kind: Blob, value: Any) -> int:
        return int(self.builder.CreateString(value) if kind is STRING else self.builder.CreateByteVector(value))

    def vector(self, kind: Vector, values: list[Any]) -> int:
        item, builder = kind.item, self.builder
        if isinstance(item, Table):
            targets = [self.table(item, record) for record in values]
            builder.StartVector(4, len(targets), 4)
            for target in reversed(targets):
                builder.PrependUOffsetTRelative(target)
            return int(builder.EndVector())
        contents = struct.pack(f"<{len(values)}{item.code}", *values)
        key = item.code, contents
        if key not in self.shared or len(values) > limits.RANK:  # sharing long ones could pass the decoded limit
            builder.StartVector(item.packing.size, len(values), item.packing.size)
            self.prepend(contents, item.packing.size)
            self.shared[key] = builder.EndVector()
        return self.shared[key]


def _packed(kind: Struct, record: Record) -> bytes:
    return kind.packing.pack(*(record[member] for member in kind.members))
