"""Records from and to hipDNN's JSON, which is not the JSON that flatc prints."""

import json
import math
import struct
import uuid
from typing import Any

from hipgraph.errors import FormatError, HipgraphError
from hipgraph.formats import tables
from hipgraph.formats.schema import (
    BYTES,
    NO_MEMBER,
    STRING,
    UBYTE,
    Enum,
    Number,
    Record,
    Rule,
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


def read(buffer: bytes) -> Record:
    try:
        document = parse(buffer)
    except FormatError as error:
        raise located("the input is neither a binary hipDNN graph nor valid JSON", error) from None
    try:
        return decode(tables.GRAPH, document)
    except FormatError as error:
        raise located("the JSON is not a hipDNN graph", error) from None


def write(record: Record) -> str:
    return serialize(encode(tables.GRAPH, record))


def parse(text: bytes | str) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if error.doc[error.pos :] == "\0":  # hipDNN's C API ends the text with it
            return parse(error.doc[: error.pos])
        raise FormatError(str(error)) from None
    except ValueError as error:
        raise FormatError(str(error)) from None
    except RecursionError:
        raise FormatError("it is nested too deeply") from None


def serialize(document: Any) -> str:
    return json.dumps(document, ensure_ascii=False, sort_keys=True, separators=(",", ":"))


def decode(table: Table, document: Any) -> Record:
    record = table.empty.copy()
    _expect(dict, "an object", document)
    # Files in hipDNN's own tree put some keys into the wrong object of their node.
    sections = {name: document[name] for name in _SECTIONS if isinstance(document.get(name), dict)}
    anywhere = document
    if sections:
        anywhere = {key: value for section in (*sections.values(), document) for key, value in section.items()}
    for field in table.fields:
        kind = field.type
        key = kind.json_key if isinstance(kind, Union) else field.name
        value = sections.get(field.section or "", anywhere).get(key, _MISSING)
        if value is _MISSING:
            value = anywhere.get(key, anywhere.get(_OLDER_KEYS.get(key), _MISSING))
        if value is _MISSING and field.rule is Rule.REQUIRED:
            raise FormatError(f"key {key!r} is missing" + (f" from {field.section!r}" if field.section else ""))
        if value is _MISSING or (value is None and field.optional):
            continue
        if isinstance(kind, Union):
            member = kind.member(_expect(str, f"a name for {key!r}", value))
            record[field.tag_key] = member.name
            record[field.name] = decode(member, document) if isinstance(member, Table) else _bare(member, document)
            continue
        try:
            record[field.name] = _decode_value(kind, value)
        except HipgraphError as error:
            raise located(key, error) from None
    return record


def _bare(member: Struct, document: Record) -> Record:
    if document.get("value") is None:
        raise FormatError(f"the value of a {member.name} is missing or null, as hipDNN writes NaN and infinity")
    try:
        return {"value": _number(member.item, document["value"])}
    except FormatError as error:
        raise located("value", error) from None


def _decode_value(kind: Type, value: Any) -> Any:
    if isinstance(kind, Number):
        return _number(kind, value)
    if isinstance(kind, Enum):
        spelling = value.lower() if isinstance(value, str) else value
        if type(value) not in (str, int, float) or spelling not in kind.by_spelling:
            raise FormatError(f"{shown(value)} is not a {kind.name}; choose from {', '.join(map(str, kind.spellings))}")
        return kind.by_spelling[spelling]
    if isinstance(kind, Vector):
        return _decode_vector(kind, _expect(list, "a list", value))
    if isinstance(kind, Table):
        return decode(kind, value)
    if kind is tables.UUID:
        try:
            return {"bytes": uuid.UUID(_text(value)).bytes}
        except ValueError:
            raise FormatError(f"{shown(value)} is not a UUID") from None
    if isinstance(kind, Struct):
        if missing := set(kind.members) - _expect(dict, "an object", value).keys():
            raise FormatError(f"key {min(missing)!r} is missing")
        return {member: _number(kind.item, value[member]) for member in kind.members}
    if kind is BYTES:
        return bytes(_number(UBYTE, byte) for byte in _expect(list, "a list", value))
    return _text(value)


def _decode_vector(kind: Vector, values: list[Any]) -> list[Any]:
    kind.check_length(len(values))
    items: list[Any] = []
    try:
        for value in values:
            items.append(_decode_value(kind.item, value))
    except HipgraphError as error:
        raise located(f"entry {len(items)}", error) from None
    return items


def encode(table: Table, record: Record) -> Record:
    document: Record = {}
    for field in table.fields:
        kind, value = field.type, record.get(field.name)
        home = document.setdefault(field.section, {}) if field.section else document
        if field.rule is Rule.OMITTED and value in (field.absent, []):
            continue
        try:
            if not isinstance(kind, Union):
                home[field.name] = None if value is None and field.optional else _encode_value(kind, value)
            elif record[field.tag_key] != NO_MEMBER:
                member = kind.member(record[field.tag_key])
                document |= _encode_value(member, value) | {kind.json_key: member.name}
        except FormatError as error:
            raise located(field.name, error) from None
    return document


def _encode_value(kind: Type, value: Any) -> Any:
    if isinstance(kind, Number):
        if not math.isfinite(number := _number(kind, value)):
            raise FormatError(f"hipDNN's JSON cannot hold {number}; use the binary format")
        return number
    if isinstance(kind, Enum):
        return kind.spellings[kind.values[value]]
    if isinstance(kind, Vector):
        kind.check_length(len(value or ()))
        items: list[Any] = []
        try:
            for item in value or ():
                items.append(_encode_value(kind.item, item))
        except FormatError as error:
            raise located(f"entry {len(items)}", error) from None
        return items
    if isinstance(kind, Table):
        return encode(kind, value)
    if kind is tables.UUID:
        return str(uuid.UUID(bytes=value["bytes"]))
    if isinstance(kind, Struct):
        return {member: _encode_value(kind.item, value[member]) for member in kind.members}
    return _text(value or "") if kind is STRING else list(value or ())


def _number(kind: Number, value: Any) -> Any:
    """`value` as the binary format would hold it. Only a float may be rounded."""
    wanted, given = type(kind.zero), type(value)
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
