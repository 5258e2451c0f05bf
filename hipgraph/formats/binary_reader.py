"""Records from FlatBuffers. The `flatbuffers` runtime has no verifier, so this reads, and checks, on its own."""

import struct
from typing import Any

from hipgraph.errors import FormatError, HipgraphError
from hipgraph.formats import binary_limits, tables
from hipgraph.formats.schema import (
    INT,
    STRING,
    UINT,
    Blob,
    Enum,
    Field,
    Number,
    Record,
    Struct,
    Table,
    Union,
    Vector,
    located,
)

_VTABLE_HEAD = struct.Struct("<HH")  # its own size, and the table's

# A field that a vtable lists, with the offsets in the table of its value and, for a union, of its tag.
_Stored = tuple[Field, int, int]


def has_root(buffer: bytes) -> bool:
    """Whether `buffer` starts as a FlatBuffer does, with an aligned offset into itself. Text does not."""
    root = int.from_bytes(buffer[:4], "little")
    return root % 4 == 0 and 0 < root < len(buffer)


def read(buffer: bytes) -> Record:
    """The record of a graph, bare or in its container."""
    try:
        if buffer[4:8] == tables.CONTAINER_IDENTIFIER:
            buffer = _Reader(buffer).root(tables.CONTAINER).get("graph_blob", b"")
        return _Reader(buffer).root(tables.GRAPH)
    except FormatError as error:
        raise located("the buffer is not a readable hipDNN graph", error) from None


class _Reader:
    def __init__(self, buffer: bytes) -> None:
        self.buffer, self.size = buffer, len(buffer)
        self.vtables: dict[tuple[Table, int], tuple[int, list[_Stored]]] = {}

    def root(self, table: Table) -> Record:
        self.check_range(0, 4)
        binary_limits.check(self.buffer, table)
        return self.table(table, self.follow(0))

    def check_range(self, start: int, size: int) -> None:
        if start < 0 or start + size > self.size:
            raise FormatError(
                f"bytes {start} to {start + size} lie outside its {self.size} bytes, so it is truncated or corrupt"
            )

    def follow(self, position: int, alignment: int = 4) -> int:
        """The target of an offset. It has room for `alignment` bytes."""
        target: int = position + UINT.packing.unpack_from(self.buffer, position)[0]
        self.check_range(target, alignment)
        if target == position or target % alignment or position % 4:
            raise FormatError(f"the offset at byte {position} is zero or misaligned")
        return target

    def table(self, table: Table, start: int) -> Record:
        buffer = self.buffer
        key = table, start - INT.packing.unpack_from(buffer, start)[0]
        size, stored = self.vtables.get(key) or self.vtables.setdefault(key, self.vtable(*key))
        self.check_range(start, size)
        record = table.empty.copy()
        for field, offset, tag_offset in stored:
            kind, position = field.type, start + offset
            try:
                if isinstance(kind, Number):
                    record[field.name] = kind.packing.unpack_from(buffer, position)[0]
                elif isinstance(kind, Enum):
                    if buffer[position] >= len(kind.names):
                        raise FormatError(f"{buffer[position]} is not a {kind.name}")
                    record[field.name] = kind.names[buffer[position]]
                elif isinstance(kind, Blob):
                    record[field.name] = self.blob(kind, self.follow(position))
                elif isinstance(kind, Vector):
                    record[field.name] = self.vector(kind, self.follow(position))
                elif isinstance(kind, Struct):
                    record[field.name] = self.struct(kind, position)
                elif isinstance(kind, Union) and (tag := buffer[start + tag_offset]):
                    record[field.tag_key], record[field.name] = self.member(kind, tag, offset and position)
            except HipgraphError as error:
                raise located(field.name, error) from None
        return record

    def vtable(self, table: Table, start: int) -> tuple[int, list[_Stored]]:
        """The size of the tables that use this vtable, and their fields. Slots that we do not know are passed over."""
        self.check_range(start, 4)
        own_size, table_size = _VTABLE_HEAD.unpack_from(self.buffer, start)
        self.check_range(start, own_size)
        if start % 2 or own_size % 2 or own_size < 4 or table_size < 4:
            raise FormatError(f"byte {start} does not start a vtable")
        count = min(own_size // 2 - 2, table.slot_count)
        offsets = struct.unpack_from(f"<{count}H", self.buffer, start + 4) + (0,) * (table.slot_count - count)
        stored = []
        for field, slot in table.slots.items():
            kind = field.type
            tag_offset = offsets[slot - 1] if isinstance(kind, Union) else 0
            width = kind.packing.size if isinstance(kind, Number | Struct) else 1 if isinstance(kind, Enum) else 4
            for offset, size in ((offsets[slot], width), (tag_offset, 1)):
                if offset and not 4 <= offset <= table_size - size:
                    raise FormatError(f"{field.name} lies outside its table")
            if tag_offset if isinstance(kind, Union) else offsets[slot]:
                stored.append((field, offsets[slot], tag_offset))
        return table_size, stored

    def member(self, union: Union, tag: int, position: int) -> tuple[str, Record]:
        if tag > len(union.members):
            raise union.unknown(f"number {tag}")
        member = union.members[tag - 1]
        if not position:
            raise FormatError(f"its {member.name} is missing")
        if isinstance(member, Table):
            return member.name, self.table(member, self.follow(position))
        return member.name, self.struct(member, self.follow(position, member.packing.size))

    def struct(self, kind: Struct, start: int) -> Record:
        return dict(zip(kind.members, kind.packing.unpack_from(self.buffer, start), strict=True))

    def length(self, start: int, item_size: int) -> int:
        length: int = UINT.packing.unpack_from(self.buffer, start)[0]
        self.check_range(start + 4, length * item_size)
        return length

    def blob(self, kind: Blob, start: int) -> str | bytes:
        end = start + 4 + self.length(start, 1)
        data = self.buffer[start + 4 : end]
        if kind is not STRING:
            return data
        if self.buffer[end : end + 1] != b"\0":
            raise FormatError("the string has no terminator, so the buffer is truncated or corrupt")
        try:
            return data.decode()
        except UnicodeDecodeError:
            raise FormatError("the string is not UTF-8") from None

    def vector(self, kind: Vector, start: int) -> list[Any]:
        item = kind.item
        length = self.length(start, item.packing.size if isinstance(item, Number) else 4)
        if isinstance(item, Number):
            return list(struct.unpack_from(f"<{length}{item.code}", self.buffer, start + 4))
        records: list[Record] = []
        try:
            for position in range(start + 4, start + 4 + 4 * length, 4):
                records.append(self.table(item, self.follow(position)))
        except HipgraphError as error:
            raise located(f"entry {len(records)}", error) from None
        return records
