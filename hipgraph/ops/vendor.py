"""Ops that providers define."""

import re
import reprlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from enum import Enum
from functools import cache
from typing import Any, ClassVar, NamedTuple, get_args, get_origin, get_type_hints

import numpy as np

from hipgraph.errors import HipgraphError, InvalidGraphError, NotSupportedError
from hipgraph.graph.node import Node, Op

_ACCEPTED: dict[type, tuple[type, ...]] = {
    bool: (bool, np.bool_),
    int: (int, np.integer),
    float: (int, float, np.integer, np.floating),
    str: (str,),
}


class AttributeType(NamedTuple):
    """What a file can hold: a bool, int, float, str or enum, or a tuple of one of them, or either or None."""

    base: Any
    is_tuple: bool
    is_optional: bool

    @classmethod
    def of(cls, hint: Any) -> "AttributeType | None":
        if is_optional := len(get_args(hint)) == 2 and type(None) in get_args(hint):
            hint = next(member for member in get_args(hint) if member is not type(None))
        if is_tuple := get_origin(hint) is tuple and get_args(hint)[1:] == (...,):
            hint = get_args(hint)[0]
        is_known = hint in _ACCEPTED or (isinstance(hint, type) and issubclass(hint, Enum))
        return cls(hint, is_tuple, is_optional) if is_known else None

    def convert(self, value: Any) -> Any:
        """`value` in exactly this type, so that an op equals its saved copy. It raises TypeError if it is not one."""
        if value is None and self.is_optional:
            return None
        if self.is_tuple != isinstance(value, tuple | list):
            raise TypeError
        return tuple(map(self._item, value)) if self.is_tuple else self._item(value)

    def _item(self, value: Any) -> Any:
        if issubclass(self.base, Enum):
            value = self.base.__members__.get(value) if isinstance(value, str) else value
        is_stray_bool = isinstance(value, bool) and self.base is not bool
        if is_stray_bool or not isinstance(value, _ACCEPTED.get(self.base, self.base)):
            raise TypeError
        return self.base(value)

    def __str__(self) -> str:
        name = self.base.__name__
        return (f"tuple[{name}, ...]" if self.is_tuple else name) + " | None" * self.is_optional


@dataclass(frozen=True)
class VendorOp(Op):
    """A subclass is a frozen dataclass of attributes, with an `id`, its ports, `shapes` and `reference`.

    `reference` takes a NumPy array for each input port, by name, with floats in the node's compute type.
    It returns the result, or a dict of results by port.
    """

    id: ClassVar[str]  # "vendor.name", which files store
    version: ClassVar[int] = 1  # of the attributes' meaning
    reference: ClassVar[Callable[..., Any]]

    def __init_subclass__(cls) -> None:
        cls.method = cls.label = getattr(cls, "id", cls.__name__)

    def __post_init__(self) -> None:
        for name, kind in self.attribute_types().items():
            value = getattr(self, name)
            try:
                object.__setattr__(self, name, kind.convert(value))
            except (TypeError, OverflowError):
                raise InvalidGraphError(f"{self.id}: {name} must be {kind}, got {reprlib.repr(value)}") from None

    @classmethod
    def attribute_types(cls) -> Mapping[str, AttributeType]:
        """It raises if the class is not a complete definition."""
        return _checked_definition(cls)  # type: ignore[arg-type]  # a class is hashable

    @classmethod
    def upgraded(cls, attributes: dict[str, Any], version: int) -> dict[str, Any]:
        """The attributes that a file of an older `version` holds, as they are now."""
        raise NotSupportedError(
            f"it has version {version}, and the installed provider reads only {cls.version}", "NOT_SUPPORTED"
        )

    def obstacle(self, node: Node) -> str | None:
        strays = (node.inputs.keys() - self.inputs) | (node.outputs.keys() - self.outputs)
        return f"{self.id} has no port {min(strays)!r}" if strays else None


@cache
def _checked_definition(op_class: type[VendorOp]) -> Mapping[str, AttributeType]:
    def require(is_met: object, rule: str) -> None:
        if not is_met:
            raise HipgraphError(f"vendor op {op_class.__name__} {rule}", "PLUGIN_ERROR")

    hints = {name: hint for name, hint in get_type_hints(op_class).items() if get_origin(hint) is not ClassVar}
    names, op_id = {field.name for field in fields(op_class)}, getattr(op_class, "id", None)
    require(names == hints.keys(), "needs @dataclass(frozen=True)")
    taken = names & {*dir(VendorOp), "id", "reference"}
    require(not taken, f"may not have an attribute named {min(taken, default='')!r}; drop its annotation or rename it")
    is_named = isinstance(op_id, str) and re.fullmatch(r"(?!hipgraph\.)[\w-]+(\.[\w-]+)+", op_id, re.ASCII)
    require(is_named, f"needs an id such as 'acme.mish', outside 'hipgraph.'; got {op_id!r}")
    require(type(op_class.version) is int and op_class.version > 0, "needs a version that is a positive int")
    ports = op_class.inputs, op_class.outputs, op_class.optional
    require(all(isinstance(side, tuple) for side in ports) and op_class.outputs, "needs tuples of ports, and an output")
    require(op_class.shapes is not Op.shapes and hasattr(op_class, "reference"), "needs `shapes` and `reference`")
    types = {name: kind for name, hint in hints.items() if (kind := AttributeType.of(hint))}
    odd = min(hints.keys() - types.keys(), default=None)
    require(odd is None, f"cannot store {odd!r}; use bool, int, float, str, an enum, tuple[T, ...] or T | None")
    return types
