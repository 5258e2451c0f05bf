"""The fields of an op's dataclass, from and to the fields of a table with the same names."""

import dataclasses
import typing
from collections.abc import Iterable
from typing import Any

from hipgraph.errors import FormatError, InvalidGraphError
from hipgraph.formats.schema import BYTES, STRING, Enum, Field, Record, Table, Vector
from hipgraph.graph.choice import Choice

_RENAMED = {"axis_tensor_uid": "axis"}  # it holds an axis, whatever its name says


def attribute_of(field: Field) -> str:
    return _RENAMED.get(field.name, field.name)


class Settings:
    """Pairs each field of `dataclass` with the one among `fields` that stores it."""

    def __init__(self, dataclass: type, fields: Iterable[Field]) -> None:
        self.dataclass = dataclass
        hints = typing.get_type_hints(dataclass)
        stored = {attribute_of(field): field for field in fields}
        own = dataclasses.fields(dataclass)
        self.pairs = [(f.name, stored[f.name], _alternatives(hints[f.name])) for f in own if f.name in stored]
        self.unstored = {f.name: f.default for f in own if f.name not in stored}
        self.nested = {
            name: Settings(types[0], field.type.fields)
            for name, field, types in self.pairs
            if isinstance(field.type, Table)
        }

    def read(self, record: Record) -> Any:
        values = {}
        for name, field, types in self.pairs:
            kind, value = field.type, record.get(field.name)
            if isinstance(kind, Enum):
                value = choice_of(types[0], kind, record[field.name])
                if value is None and type(None) not in types:
                    raise FormatError(f"{field.name} is not set")
            elif isinstance(kind, Vector):
                value = tuple(value) if value else None if type(None) in types else ()
            elif isinstance(kind, Table):
                value = self.nested[name].read(record[field.name])
            elif value is None and kind in (STRING, BYTES):
                value = "" if kind is STRING else b""
            values[name] = value
        try:
            return self.dataclass(**values)
        except InvalidGraphError as error:
            raise FormatError(str(error)) from None

    def write(self, instance: Any) -> Record:
        record = {}
        for name, field, _ in self.pairs:
            kind, value = field.type, getattr(instance, name)
            if isinstance(kind, Enum):
                value = name_of(value, kind)
            elif isinstance(kind, Vector):
                value = list(value or ())
            elif isinstance(kind, Table):
                value = self.nested[name].write(value)
            record[field.name] = value
        return record


def choice_of(choice: type[Choice], enum: Enum, name: str) -> Any:
    """None stands for the name of value 0, unless `choice` has it."""
    return choice[name] if enum.values[name] else choice.__members__.get(name)


def name_of(choice: Choice | None, enum: Enum) -> str:
    return enum.names[choice.value if choice else 0]


def _alternatives(hint: Any) -> tuple[Any, ...]:
    """(X, NoneType) for `X | None`, and (X,) for X."""
    arguments = typing.get_args(hint)
    return arguments if type(None) in arguments else (hint,)
