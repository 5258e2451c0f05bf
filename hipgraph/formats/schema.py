"""The vocabulary in which tables are described.

A record is a table's contents as a dict, in the form that `flatc --json --defaults-json` prints: an enum is its
name, a struct is a dict, a union `x` is the keys `x_type` and `x`, and an unset optional number is None. A missing
string, vector, struct or union member has no key. Runs of bytes are `bytes`.
"""

from __future__ import annotations

import enum
import struct
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from hipgraph.errors import FormatError, HipgraphError, NotSupportedError
from hipgraph.formats import limits

Record = dict[str, Any]
NO_MEMBER = "NONE"


@dataclass(frozen=True, eq=False)
class Number:
    name: str
    code: str  # as the struct module spells it

    @cached_property
    def packing(self) -> struct.Struct:
        return struct.Struct("<" + self.code)

    @cached_property
    def zero(self) -> Any:
        return self.packing.unpack(bytes(self.packing.size))[0]

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """The least and the greatest of an integer type."""
        count = 1 << 8 * self.packing.size
        return (-count // 2, count // 2 - 1) if self.code.islower() else (0, count - 1)


@dataclass(frozen=True, eq=False)
class Blob:
    name: str


BOOL, UBYTE = Number("bool", "?"), Number("ubyte", "B")
INT, UINT, LONG = Number("int", "i"), Number("uint", "I"), Number("long", "q")
FLOAT, DOUBLE = Number("float", "f"), Number("double", "d")
STRING, BYTES = Blob("string"), Blob("[ubyte]")


@dataclass(frozen=True, eq=False)
class Enum:
    name: str
    names: tuple[str, ...]  # by value
    spellings: tuple[str | int, ...]  # in JSON

    @cached_property
    def values(self) -> dict[str, int]:
        return {name: value for value, name in enumerate(self.names)}

    @cached_property
    def by_spelling(self) -> dict[str | float, str]:
        """Each name, under its own lower case and that of its JSON spelling."""
        pairs = zip(self.names + self.spellings, self.names * 2, strict=True)
        return {spelling.lower() if isinstance(spelling, str) else spelling: name for spelling, name in pairs}


@dataclass(frozen=True, eq=False)
class Vector:
    item: Number | Table
    limit: int = limits.LIST_ENTRIES

    @property
    def name(self) -> str:
        return f"[{self.item.name}]"

    def check_length(self, length: int) -> None:
        if length > self.limit:
            raise FormatError(f"it has {length} entries, and the limit is {self.limit}")


@dataclass(frozen=True, eq=False)
class Struct:
    """Its members have one type, so it has no padding."""

    name: str
    item: Number
    members: tuple[str, ...] = ("value",)

    @cached_property
    def packing(self) -> struct.Struct:
        return struct.Struct("<" + self.item.code * len(self.members))


@dataclass(frozen=True, eq=False)
class Union:
    name: str
    members: tuple[Table | Struct, ...]  # from tag 1 up
    json_key: str  # the key that names the member

    @cached_property
    def tags(self) -> dict[str, int]:
        """By the member's name in lower case."""
        return {member.name.lower(): tag for tag, member in enumerate(self.members, 1)}

    def member(self, name: str) -> Table | Struct:
        if name.lower() not in self.tags:
            raise self.unknown(shown(name))
        return self.members[self.tags[name.lower()] - 1]

    def unknown(self, what: str) -> HipgraphError:
        return NotSupportedError(
            f"type {what} is not one of the {len(self.members)} kinds of {self.name} that hipgraph knows",
            "NOT_SUPPORTED",
        )


class Rule(enum.Enum):
    """What JSON does with a field that has no value."""

    REQUIRED = enum.auto()  # always written, and an error if missing
    DEFAULTED = enum.auto()  # always written, as null if optional; may be missing
    OMITTED = enum.auto()  # not written; may be missing


@dataclass(frozen=True, eq=False)
class Field:
    name: str
    type: Type
    rule: Rule = Rule.REQUIRED
    optional: bool = False  # a number for which absence differs from zero
    default: int | None = None  # if not zero
    section: str | None = None  # the JSON object within the node that holds it

    @cached_property
    def absent(self) -> Any:
        """The value of a number or enum that is not stored."""
        if isinstance(self.type, Number) and not self.optional:
            return self.default or self.type.zero
        return self.type.names[0] if isinstance(self.type, Enum) else None

    @cached_property
    def tag_key(self) -> str:
        return f"{self.name}_type"


class Table:
    def __init__(self, name: str, *fields: Field) -> None:
        self.name, self.fields = name, fields
        self.slots: dict[Field, int] = {}  # a union's tag is in the slot before
        self.slot_count = 0
        self.empty: Record = {}  # the record of a table that stores nothing
        for field in fields:
            self.slot_count += 2 if isinstance(field.type, Union) else 1
            self.slots[field] = self.slot_count - 1
            if isinstance(field.type, Union):
                self.empty[field.tag_key] = NO_MEMBER
            elif isinstance(field.type, Number | Enum):
                self.empty[field.name] = field.absent


Type = Number | Blob | Enum | Vector | Struct | Union | Table


def shown(value: object) -> str:
    """A value from a file, made safe and short enough for a message."""
    if value is None:
        return "null"
    text = repr(value) if isinstance(value, str | int | float) else f"a {type(value).__name__}"
    return text if len(text) <= 80 else text[:77] + "..."


def located(place: str, error: HipgraphError) -> HipgraphError:
    """`error`, with the place where it arose in front."""
    return type(error)(f"{place}: {error}", error.status)
