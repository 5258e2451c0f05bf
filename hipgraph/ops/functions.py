"""Elementwise functions that hipDNN lacks, and that its modes cannot spell accurately."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Unpack

from hipgraph.errors import InvalidGraphError
from hipgraph.graph.choice import Choice
from hipgraph.graph.data_type import DataType
from hipgraph.graph.layout import Shape
from hipgraph.graph.node import Node, type_of
from hipgraph.graph.structure import Operand
from hipgraph.graph.tensor import Tensor
from hipgraph.ops.builder import Builder, NodeOptions
from hipgraph.ops.composition import Composable
from hipgraph.ops.pointwise import broadcast_shape
from hipgraph.ops.rules import required


class Function(Choice):
    COS = 1
    ASIN = 2
    ACOS = 3
    ATAN = 4
    SINH = 5
    COSH = 6
    ASINH = 7
    ACOSH = 8
    ATANH = 9
    LOG1P = 10
    EXPM1 = 11
    POW = 12
    FMOD = 13
    BITWISE_AND = 14
    BITWISE_OR = 15
    BITWISE_XOR = 16

    @property
    def is_bitwise(self) -> bool:
        return self.name.startswith("BITWISE")

    @property
    def arity(self) -> int:
        return 2 if self.is_bitwise or self.name in ("POW", "FMOD") else 1


@dataclass(frozen=True)
class Math(Composable):
    method, label = "math", "Math"
    inputs, optional = ("x", "other"), ("other",)

    function: Function | None

    @property
    def chosen(self) -> Function:
        return required("function", self.function)

    @property
    def real_valued(self) -> bool:
        return not (self.chosen.is_bitwise or self.chosen is Function.FMOD)

    def describe(self) -> str:
        return f"{self.label}:{self.function.name}" if self.function else self.label

    def shapes(self, node: Node) -> dict[str, Shape]:
        if len(node.inputs) != self.chosen.arity:
            raise InvalidGraphError(f"{self.chosen} takes {self.chosen.arity} inputs, got {', '.join(node.inputs)}")
        return {"y": broadcast_shape([node.inputs[port] for port in self.inputs[: self.chosen.arity]])}

    def fixed_types(self, node: Node) -> dict[str, DataType]:
        for tensor in node.inputs.values() if self.chosen.is_bitwise else ():
            if type_of(tensor).is_float:
                raise InvalidGraphError(f"{self.chosen} takes integers, but tensor {tensor} is {type_of(tensor)}")
        return super().fixed_types(node)


def _unary(function: Function) -> Callable[..., Tensor]:
    def method(self: Builder, x: Operand, **options: Unpack[NodeOptions]) -> Tensor:
        return self.apply(Math(function), {"x": x}, **options)

    return method


def _binary(function: Function) -> Callable[..., Tensor]:
    def method(self: Builder, a: Operand, b: Operand, **options: Unpack[NodeOptions]) -> Tensor:
        return self.apply(Math(function), {"x": a, "other": b}, **options)

    return method


class FunctionBuilder(Builder):
    acos = _unary(Function.ACOS)
    acosh = _unary(Function.ACOSH)
    asin = _unary(Function.ASIN)
    asinh = _unary(Function.ASINH)
    atan = _unary(Function.ATAN)
    atanh = _unary(Function.ATANH)
    cos = _unary(Function.COS)
    cosh = _unary(Function.COSH)
    expm1 = _unary(Function.EXPM1)
    log1p = _unary(Function.LOG1P)
    sinh = _unary(Function.SINH)
    bitwise_and = _binary(Function.BITWISE_AND)
    bitwise_or = _binary(Function.BITWISE_OR)
    bitwise_xor = _binary(Function.BITWISE_XOR)
    fmod = _binary(Function.FMOD)
    pow = _binary(Function.POW)
