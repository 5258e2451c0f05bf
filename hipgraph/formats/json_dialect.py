"""Records from and to hipDNN's JSON, which is not the JSON that flatc prints."""

import json
import math
import operator
import struct
import uuid
from collections.abc import Callable
from functools import cache, partial, reduce
from typing import Any

from hipgraph.errors import FormatError, HipgraphError
from hipgraph.formats import json_limits, limits, tables
from hipgraph.formats.schema import (
    NO_MEMBER,
    STRING,
    UBYTE,
    Enum,
    Field,
    Number,
    Record,
    Struct,
    Table,
    Type,
    Union,
    Vector,
    located,
    shown,
)

_SECTIONS = ("inputs", "outputs", "parameters", "attributes")
_OLDER_KEYS = {
    "compute_data_type": "compute_type",
    "intermediate_data_type": "intermediate_type",
    "io_data_type": "io_type",
    "epsilon_tensor_uid": "epsilon_uid",
}
_MISSING = object()
_BYTE_LIST = Vector(UBYTE, limits.FILE_BYTES)

Converter = Callable[[Any], Any]


def read(buffer: bytes) -> Record:
    try:
        document = parse(buffer, tables.GRAPH)
    except FormatError as error:
        raise located("the input is neither a binary hipDNN graph nor valid JSON within the limits", error) from None
    try:
        return decode(tables.GRAPH, document)
    except FormatError as error:
        raise located("the JSON is not a hipDNN graph", error) from None


def write(record: Record) -> bytes:
    text = serialize(encode(tables.GRAPH, record))
    limits.check_file_size(len(text))
    return text


def parse(text: bytes, table: Table | None = None) -> Any:
    """`table` is what the text should hold, and gives the limits of its lists."""
    try:
        if not (encoding := json.detect_encoding(text)).startswith("utf-8"):
            text = text.decode(encoding).encode()
        json_limits.check(text, table)
        return json.loads(text.removesuffix(b"\0").decode("utf-8-sig"))  # hipDNN's C API ends the text with a NUL
    except ValueError as error:
        raise FormatError(str(error)) from None


def serialize(document: Any) -> bytes:
    try:
        return json.dumps(document, ensure_ascii=False, sort_keys=True, separators=(",", ":")).encode()
    except UnicodeEncodeError as error:
        raise FormatError(f"{shown(error.object[error.start : error.end])} is not valid Unicode") from None


def decode(table: Table, document: Any) -> Record:
    record = table.empty.copy()
    _expect(dict, "an object", document)
    # Files in hipDNN's own tree put some keys into the wrong object of their node.
    anywhere, sections = document, {}
    if not document.keys().isdisjoint(_SECTIONS):
        sections = {name: document[name] for name in _SECTIONS if isinstance(document.get(name), dict)}
        anywhere = reduce(operator.or_, sections.values(), {}) | document
    for field, key, convert in _plan(table, _decoder):
        value = sections.get(field.section or "", anywhere).get(key, _MISSING)
        if value is _MISSING:
            value = anywhere.get(key, anywhere.get(_OLDER_KEYS.get(key), _MISSING))
            if value is _MISSING and field.rule is tables.REQUIRED:
                raise FormatError(f"key {key!r} is missing" + (f" from {field.section!r}" if field.section else ""))
        if value is _MISSING or (value is None and field.optional):
            continue
        if isinstance(field.type, Union):
            member = field.type.member(_expect(str, f"a name for {key!r}", value))
            record[field.tag_key] = member.name
            record[field.name] = decode(member, document) if isinstance(member, Table) else _bare(member, document)
            continue
        try:
            record[key] = convert(value)
        except HipgraphError as error:
            raise located(key, error) from None
    return record


def encode(table: Table, record: Record) -> Record:
    document: Record = {}
    for field, key, convert in _plan(table, _encoder):
        value = record.get(field.name)
        home = document.setdefault(field.section, {}) if field.section else document
        if field.rule is tables.OMITTED and value in (field.absent, []):
            continue
        try:
            if not isinstance(field.type, Union):
                home[key] = None if value is None and field.optional else convert(value)
            elif record[field.tag_key] != NO_MEMBER:
                member = field.type.member(record[field.tag_key])
                document |= _encoder(member)(value) | {key: member.name}
        except FormatError as error:
            raise located(field.name, error) from None
    return document


@cache
def _plan(table: Table, converter: Callable[[Type], Converter]) -> list[tuple[Field, str, Converter]]:
    """Each field, with its key and what converts the value of that key."""
    return [
        (field, field.type.json_key, str)
        if isinstance(field.type, Union)
        else (field, field.name, converter(field.type))
        for field in table.fields
    ]


@cache
def _decoder(kind: Type) -> Converter:
    match kind:
        case Number():
            return partial(_number, kind)
        case Enum():
            return partial(_enum_name, kind)
        case Vector():
            return partial(_list, kind, _decoder(kind.item))
        case Table():
            return partial(decode, kind)
        case Struct():
            return _uuid if kind is tables.UUID else partial(_members, kind, _decoder(kind.item))
    if kind is STRING:
        return _text
    return lambda value: bytes(_list(_BYTE_LIST, _decoder(UBYTE), value))


@cache
def _encoder(kind: Type) -> Converter:
    match kind:
        case Number():
            return partial(_finite if isinstance(kind.zero, float) else _number, kind)
        case Enum():
            return dict(zip(kind.names, kind.spellings, strict=True)).__getitem__
        case Vector():
            return lambda values: _list(kind, _encoder(kind.item), values or [])
        case Table():
            return partial(encode, kind)
        case Struct() if kind is tables.UUID:
            return lambda value: str(uuid.UUID(bytes=value["bytes"]))
        case Struct():
            return partial(_members, kind, _encoder(kind.item))
    return (lambda text: _text(text or "")) if kind is STRING else lambda data: list(data or ())


def _bare(member: Struct, document: Record) -> Record:
    if document.get("value") is None:
        raise FormatError(f"the value of a {member.name} is missing or null, as hipDNN writes NaN and infinity")
    try:
        return {"value": _number(member.item, document["value"])}
    except FormatError as error:
        raise located("value", error) from None


def _enum_name(kind: Enum, value: Any) -> str:
    spelling = value.lower() if isinstance(value, str) else value
    if type(value) not in (str, int, float) or spelling not in kind.by_spelling:
        raise FormatError(f"{shown(value)} is not a {kind.name}; choose from {', '.join(map(str, kind.spellings))}")
    return kind.by_spelling[spelling]


def _uuid(value: Any) -> Record:
    try:
        return {"bytes": uuid.UUID(_text(value)).bytes}
    except ValueError:
        raise FormatError(f"{shown(value)} is not a UUID") from None


def _members(kind: Struct, convert: Converter, value: Any) -> Record:
    if missing := set(kind.members) - _expect(dict, "an object", value).keys():
        raise FormatError(f"key {min(missing)!r} is missing")
    return {member: convert(value[member]) for member in kind.members}


def _list(kind: Vector, convert: Converter, values: Any) -> list[Any]:
    if type(values) is not list or len(values) > kind.limit:
        kind.check_length(len(_expect(list, "a list", values)))
    if isinstance(kind.item, Number) and type(kind.item.zero) is int:
        least, most = kind.item.bounds
        for value in values:
            if type(value) is not int or not least <= value <= most:
                break
        else:
            return list(values)  # as nearly every list is
    items: list[Any] = []
    try:
        for value in values:
            items.append(convert(value))
    except HipgraphError as error:
        raise located(f"entry {len(items)}", error) from None
    return items


def _finite(kind: Number, value: Any) -> Any:
    if not math.isfinite(number := _number(kind, value)):
        raise FormatError(f"hipDNN's JSON cannot hold {number}; use the binary format")
    return number


def _number(kind: Number, value: Any) -> Any:
    """`value` as the binary format would hold it. Only a float may be rounded."""
    wanted, given = type(kind.zero), type(value)
    if given is wanted and (wanted is bool or (wanted is int and kind.bounds[0] <= value <= kind.bounds[1])):
        return value
    if given is not wanted:
        if wanted is int and given is float and value.is_integer() and abs(value) <= 2**53:
            value = int(value)
        elif not (wanted is float and given is int):
            expected = {bool: "true or false", int: "an integer", float: "a number"}[wanted]
            raise FormatError(f"expected {expected}, got {shown(value)}")
    try:
        return kind.packing.unpack(kind.packing.pack(value))[0]
    except (struct.error, OverflowError):
        raise FormatError(f"{shown(value)} is outside the range of a {8 * kind.packing.size}-bit {kind.name}") from None


def _text(value: Any) -> str:
    text: str = _expect(str, "a string", value)
    try:
        text.encode()
    except UnicodeEncodeError:
        raise FormatError(f"{shown(text)} is not valid Unicode") from None
    return text


def _expect(wanted: type, what: str, value: Any) -> Any:
    if not isinstance(value, wanted):
        raise FormatError(f"expected {what}, got {shown(value)}")
    return value
