"""A converter takes a node's inputs by position and its attributes by name, so its signature says what it supports."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from onnx import GraphProto

from hipgraph.api import Graph
from hipgraph.errors import NotSupportedError
from hipgraph.onnx.values import Value

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


@dataclass(frozen=True)
class Context:
    """What a converter gets if it has the keyword `node`."""

    graph: Graph
    version: int  # of the op
    outputs: Sequence[bool]  # whether each is wanted
    inline: Callable[[GraphProto, Sequence[Value | None], int], list[Value | None]]  # the int counts the turns

    def wants(self, place: int) -> bool:
        return any(self.outputs[place : place + 1])


@dataclass(frozen=True)
class Converter:
    function: Callable[..., Any]

    @cached_property
    def _parameters(self) -> Mapping[str, inspect.Parameter]:
        return inspect.signature(self.function).parameters

    def check(self, attributes: Iterable[str]) -> None:
        if unknown := [name for name in attributes if name not in self._parameters]:
            raise NotSupportedError(f"attribute {', '.join(map(repr, unknown))} is not supported")

    def __call__(self, context: Context, operands: Sequence[Value | None], attributes: Mapping[str, Any]) -> Any:
        """The list of results, or NotImplemented to have the op's function inlined."""
        made = self.function(*operands, **attributes, **({"node": context} if "node" in self._parameters else {}))
        return [made] if isinstance(made, Value) else made


CONVERTERS: dict[str, Converter] = {}


def converts(*op_types: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        CONVERTERS.update(dict.fromkeys(op_types, Converter(function)))
        return function

    return register


def require(is_met: object, what: str) -> None:
    if not is_met:
        raise NotSupportedError(f"{what} is not supported")


def one_of(attribute: str, value: T, *choices: T) -> T:
    require(value in choices, f"{attribute}={value!r}")
    return value
