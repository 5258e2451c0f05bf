"""FlatBuffers from records. The `flatbuffers` runtime places one number at a time, which is three times as slow."""

import struct
from typing import Any, NamedTuple

from hipgraph.errors import FormatError
from hipgraph.formats import binary_limits, limits, tables
from hipgraph.formats.schema import (
    NO_MEMBER,
    STRING,
    UINT,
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
    root = writer.table(tables.GRAPH, record)
    writer.place(UINT.packing.pack(writer.start_of(4, 8) - root), 8)
    limits.check_file_size(writer.size)
    buffer = b"".join(reversed(writer.pieces))
    binary_limits.check(buffer, tables.GRAPH)
    return buffer


class _Layout(NamedTuple):
    """That of the tables which store the same fields."""

    vtable: int
    size: int
    offsets: dict[int, int]  # by slot, from the lowest up


class _Writer:
    """Offsets point forwards, so it writes from the end back. A position is a distance from the end."""

    def __init__(self) -> None:
        self.pieces: list[bytes] = []
        self.size = 0
        self.layouts: dict[tuple[object, ...], _Layout] = {}
        self.shared: dict[tuple[str, bytes], int] = {}  # most dims and strides recur, and are written once

    def start_of(self, size: int, alignment: int) -> int:
        """Where the next piece would be placed."""
        return self.size + size + -(self.size + size) % alignment

    def place(self, contents: bytes, alignment: int) -> int:
        start = self.start_of(len(contents), alignment)
        self.pieces.append(contents.ljust(start - self.size, b"\0"))
        self.size = start
        return start

    def table(self, table: Table, record: Record) -> int:
        stored: dict[int, bytes | int] = {}  # by slot: the contents, or the position of the target
        for field, slot in table.slots.items():
            kind, value = field.type, record.get(field.name)
            if value is None or value == field.absent:
                continue
            try:
                if isinstance(kind, Number):
                    stored[slot] = kind.packing.pack(value)
                elif isinstance(kind, Enum):
                    stored[slot] = bytes([kind.values[value]])
                elif isinstance(kind, Struct):
                    stored[slot] = _packed(kind, value)
                elif isinstance(kind, Union) and record[field.tag_key] != NO_MEMBER:
                    name = record[field.tag_key]
                    stored[slot - 1] = bytes([kind.tags[name.lower()]])
                    stored[slot] = self.member(kind.member(name), value)
                elif isinstance(kind, Blob) and value:
                    data = value.encode() if kind is STRING else value
                    stored[slot] = self.place(UINT.packing.pack(len(data)) + data + b"\0", 4)
                elif isinstance(kind, Vector) and value:
                    stored[slot] = self.vector(kind, value)
            except (FormatError, struct.error, OverflowError, UnicodeEncodeError) as error:
                raise located(field.name, FormatError(str(error))) from None
        key = table, *stored
        vtable, size, offsets = self.layouts.get(key) or self.layouts.setdefault(key, self.layout(stored))
        start = self.start_of(size - 4, 8) + 4
        fields = [
            UINT.packing.pack(start - offset - item) if isinstance(item := stored[slot], int) else item
            for slot, offset in offsets.items()
        ]
        self.place(b"".join(fields), 8)
        return self.place(struct.pack("<i", vtable - start), 4)

    def layout(self, stored: dict[int, bytes | int]) -> _Layout:
        """Places a vtable. The fields that need the most alignment come first, so that none needs padding."""
        widths = {slot: 4 if isinstance(item, int) else len(item) for slot, item in stored.items()}
        offsets, size = {}, 4
        for slot in sorted(widths, key=lambda slot: (widths[slot] % 4, widths[slot] % 8)):
            offsets[slot], size = size, size + widths[slot]
        entries = [offsets.get(slot, 0) for slot in range(max(offsets, default=-1) + 1)]
        vtable = struct.pack(f"<{2 + len(entries)}H", 4 + 2 * len(entries), size, *entries)
        return _Layout(self.place(vtable, 2), size, offsets)

    def member(self, member: Table | Struct, record: Record) -> int:
        if isinstance(member, Table):
            return self.table(member, record)
        return self.place(_packed(member, record), member.packing.size)

    def vector(self, kind: Vector, values: list[Any]) -> int:
        item, count = kind.item, len(values)
        if isinstance(item, Table):
            targets = [self.table(item, record) for record in values]
            first = self.start_of(4 * count, 4)
            offsets = (first - 4 * number - target for number, target in enumerate(targets))
            return self.place(struct.pack(f"<{count + 1}I", count, *offsets), 4)
        contents = struct.pack(f"<{count}{item.code}", *values)
        key = item.code, contents
        if key not in self.shared or count > limits.RANK:  # sharing long ones could pass the decoded limit
            self.place(contents, item.packing.size)
            self.shared[key] = self.place(UINT.packing.pack(count), 4)
        return self.shared[key]


def _packed(kind: Struct, record: Record) -> bytes:
    return kind.packing.pack(*(record[member] for member in kind.members))
