"""Elementwise ops, which broadcast as NumPy does."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self, Unpack

import numpy as np

from hipgraph.errors import InvalidGraphError
from hipgraph.graph import layout
from hipgraph.graph.choice import Choice
from hipgraph.graph.data_type import DataType
from hipgraph.graph.layout import Dims, Shape
from hipgraph.graph.node import Node
from hipgraph.graph.structure import Operand
from hipgraph.graph.tensor import Tensor, integer
from hipgraph.ops.builder import NodeOptions, float32
from hipgraph.ops.composition import Composable
from hipgraph.ops.movement import MovementBuilder
from hipgraph.ops.rules import checked_axis, required


class PointwiseMode(Choice):
    ABS = 1
    ADD = 2
    ADD_SQUARE = 3
    BINARY_SELECT = 4
    CEIL = 5
    CMP_EQ = 6
    CMP_GE = 7
    CMP_GT = 8
    CMP_LE = 9
    CMP_LT = 10
    CMP_NEQ = 11
    DIV = 12
    ELU_BWD = 13
    ELU_FWD = 14
    ERF = 15
    EXP = 16
    FLOOR = 17
    GELU_APPROX_TANH_BWD = 18
    GELU_APPROX_TANH_FWD = 19
    GELU_BWD = 20
    GELU_FWD = 21
    GEN_INDEX = 22
    IDENTITY = 23
    LOG = 24
    LOGICAL_AND = 25
    LOGICAL_NOT = 26
    LOGICAL_OR = 27
    MAX = 28
    MIN = 29
    MUL = 30
    NEG = 31
    RECIPROCAL = 32
    RELU_BWD = 33
    RELU_FWD = 34
    RSQRT = 35
    SIGMOID_BWD = 36
    SIGMOID_FWD = 37
    SIN = 38
    SOFTPLUS_BWD = 39
    SOFTPLUS_FWD = 40
    SQRT = 41
    SUB = 42
    SWISH_BWD = 43
    SWISH_FWD = 44
    TAN = 45
    TANH_BWD = 46
    TANH_FWD = 47
    # Other spellings
    MAX_OP = MAX
    MIN_OP = MIN
    ELU = ELU_FWD
    GELU_APPROX_TANH = GELU_APPROX_TANH_FWD
    GELU = GELU_FWD
    RELU = RELU_FWD
    SIGMOID = SIGMOID_FWD
    SOFTPLUS = SOFTPLUS_FWD
    SWISH = SWISH_FWD
    TANH = TANH_FWD

    @cached_property
    def arity(self) -> int:
        if self is PointwiseMode.BINARY_SELECT:
            return 3
        return 2 if self.name in _BINARY or self.name.startswith("CMP_") or self.name.endswith("_BWD") else 1

    @cached_property
    def is_predicate(self) -> bool:
        return self.name.startswith(("CMP_", "LOGICAL_"))


_ARITHMETIC = {"ADD", "ADD_SQUARE", "SUB", "MUL", "DIV", "MAX", "MIN"}
_BINARY = _ARITHMETIC | {"LOGICAL_AND", "LOGICAL_OR"}
_CLOSED_ON_INTEGERS = _ARITHMETIC | {"ABS", "NEG", "CEIL", "FLOOR", "IDENTITY", "GEN_INDEX", "BINARY_SELECT"}
# The modes that each setting belongs to, by prefix.
_SETTINGS = {
    "relu_lower_clip": "RELU",
    "relu_upper_clip": "RELU",
    "relu_lower_clip_slope": "RELU",
    "swish_beta": "SWISH",
    "elu_alpha": "ELU",
    "softplus_beta": "SOFTPLUS",
    "axis": "GEN_INDEX",
}


@dataclass(frozen=True)
class Pointwise(Composable):
    method, label = "pointwise", "Pointwise"
    inputs, outputs, optional = ("in_0", "in_1", "in_2"), ("out_0",), ("in_1", "in_2")

    operation: PointwiseMode | None
    relu_lower_clip: float | None = None
    relu_upper_clip: float | None = None  # stays None when settled: no upper bound
    relu_lower_clip_slope: float | None = None
    swish_beta: float | None = None
    elu_alpha: float | None = None
    softplus_beta: float | None = None
    axis: int | None = None

    @property
    def mode(self) -> PointwiseMode:
        return required("operation", self.operation)

    @property
    def real_valued(self) -> bool:
        if self.mode.name.startswith("RELU"):
            settings = (self.relu_lower_clip, self.relu_upper_clip, self.relu_lower_clip_slope)
            return any(s is not None and not (float(s).is_integer() and abs(s) < 2**31) for s in settings)
        return not (self.mode.is_predicate or self.mode.name in _CLOSED_ON_INTEGERS)

    @property
    def widens(self) -> bool:
        return not (self.mode.is_predicate or self.mode is PointwiseMode.IDENTITY)

    def describe(self) -> str:
        return f"{self.label}:{self.operation.name}" if self.operation else self.label

    def shapes(self, node: Node) -> dict[str, Shape]:
        mode = self.mode
        ports = self.inputs[: mode.arity]
        if node.inputs.keys() != set(ports):
            raise InvalidGraphError(f"{mode} takes {mode.arity} inputs, got {', '.join(node.inputs)}")
        operands = [node.inputs[port] for port in ports]
        dim = broadcast([t.dim for t in operands])
        declared = node.outputs["out_0"].declared.dim
        if len(declared) >= len(dim) and all(
            d in (1, more) for d, more in zip(dim[::-1], declared[::-1], strict=False)
        ):
            dim = declared
        if mode is PointwiseMode.GEN_INDEX:
            checked_axis(required("axis", self.axis), dim)
        return {"out_0": broadcast_shape(operands, dim)}

    def operands(self, node: Node) -> list[Tensor]:
        if self.mode is PointwiseMode.GEN_INDEX:  # its input gives only a shape
            return []
        return [tensor for port, tensor in node.inputs.items() if port != "in_2"]  # which is a mask

    def result_type(self, node: Node) -> DataType:
        if self.mode.is_predicate:
            return DataType.BOOLEAN
        result = super().result_type(node)
        if not result.is_integer:
            return result
        numbers = [tensor.value for tensor in self.typed_by(node) if tensor.value is not None]
        # A number that the integer type cannot hold widens it, since wrapping would be a silent surprise.
        holders = (
            t for t in (result, DataType.INT32, DataType.INT64) if _holds(t, numbers) and t.itemsize >= result.itemsize
        )
        return next(holders)

    def settled(self, node: Node) -> Self:
        is_index = self.mode is PointwiseMode.GEN_INDEX
        return type(self)(
            self.operation,
            relu_lower_clip=self.relu_lower_clip or 0.0,
            relu_upper_clip=self.relu_upper_clip,
            relu_lower_clip_slope=self.relu_lower_clip_slope or 0.0,
            swish_beta=1.0 if self.swish_beta is None else self.swish_beta,
            elu_alpha=1.0 if self.elu_alpha is None else self.elu_alpha,
            softplus_beta=1.0 if self.softplus_beta is None else self.softplus_beta,
            axis=checked_axis(self.axis or 0, node.outputs["out_0"].dim) if is_index else None,
        )


def _holds(data_type: DataType, numbers: list[float]) -> bool:
    import ml_dtypes  # slow to import

    limits = ml_dtypes.iinfo(data_type.numpy)
    return all(limits.min <= number <= limits.max for number in numbers)


def broadcast(dims: list[Dims]) -> Dims:
    if len(set(dims)) == 1:
        return dims[0]
    rank = max(map(len, dims))
    columns = [set(column) - {1} for column in zip(*((1,) * (rank - len(d)) + d for d in dims), strict=True)]
    if any(len(sizes) > 1 for sizes in columns):
        raise InvalidGraphError(f"dims {' and '.join(map(str, dims))} do not broadcast")
    return tuple(max(sizes, default=1) for sizes in columns)


def broadcast_shape(operands: list[Tensor], dim: Dims = ()) -> Shape:
    """In the layout of the first operand that is not broadcast."""
    dim = dim or broadcast([t.dim for t in operands])
    for operand in operands:
        if operand.dim == dim:
            return layout.copied(operand.shape)
    return layout.packed(dim)


def _comparable(operand: Operand, other: Operand | None) -> Operand:
    """A Python float is rounded to the 16-bit type that it is compared with, as in NumPy."""
    data_type = other.data_type if isinstance(other, Tensor) else None
    if type(operand) is not float or not data_type or data_type.itemsize != 2:
        return operand
    with np.errstate(over="ignore"):
        return float(np.array(operand).astype(data_type.numpy))


def _unary(mode: str) -> Callable[..., Tensor]:
    def method(self: "PointwiseBuilder", x: Operand, **options: Unpack[NodeOptions]) -> Tensor:
        return self.pointwise(mode, x, **options)

    return method


def _binary(mode: str) -> Callable[..., Tensor]:
    def method(self: "PointwiseBuilder", a: Operand, b: Operand, **options: Unpack[NodeOptions]) -> Tensor:
        return self.pointwise(mode, a, b, **options)

    return method


class PointwiseBuilder(MovementBuilder):
    def pointwise(
        self,
        mode: PointwiseMode | str,
        a: Operand,
        b: Operand | None = None,
        c: Operand | None = None,
        *,
        relu_lower_clip: float | None = None,
        relu_upper_clip: float | None = None,
        relu_lower_clip_slope: float | None = None,
        swish_beta: float | None = None,
        elu_alpha: float | None = None,
        softplus_beta: float | None = None,
        axis: int | None = None,
        **options: Unpack[NodeOptions],
    ) -> Tensor:
        """Any of hipDNN's modes. A `_bwd` mode takes dy and then x; `binary_select` takes its mask last."""
        op = Pointwise(
            PointwiseMode.parse(mode),
            float32("relu_lower_clip", relu_lower_clip),
            float32("relu_upper_clip", relu_upper_clip),
            float32("relu_lower_clip_slope", relu_lower_clip_slope),
            float32("swish_beta", swish_beta),
            float32("elu_alpha", elu_alpha),
            float32("softplus_beta", softplus_beta),
            None if axis is None else integer("axis", axis),
        )
        for setting, family in _SETTINGS.items():
            if getattr(op, setting) is not None and not op.mode.name.startswith(family):
                raise InvalidGraphError(f"pointwise: {setting} does not apply to {op.mode}")
        if op.mode.is_predicate:
            a, b = _comparable(a, b), b and _comparable(b, a)
        return self.apply(op, {"in_0": a, "in_1": b, "in_2": c}, **options)

    def relu(
        self,
        x: Operand,
        *,
        negative_slope: float | None = None,
        lower_clip: float | None = None,
        upper_clip: float | None = None,
        **options: Unpack[NodeOptions],
    ) -> Tensor:
        return self.pointwise(
            "relu",
            x,
            relu_lower_clip=lower_clip,
            relu_upper_clip=upper_clip,
            relu_lower_clip_slope=negative_slope,
            **options,
        )

    def swish(self, x: Operand, beta: float | None = None, **options: Unpack[NodeOptions]) -> Tensor:
        return self.pointwise("swish", x, swish_beta=beta, **options)

    def elu(self, x: Operand, alpha: float | None = None, **options: Unpack[NodeOptions]) -> Tensor:
        return self.pointwise("elu", x, elu_alpha=alpha, **options)

    def softplus(self, x: Operand, beta: float | None = None, **options: Unpack[NodeOptions]) -> Tensor:
        return self.pointwise("softplus", x, softplus_beta=beta, **options)

    def gen_index(self, x: Tensor, axis: int, **options: Unpack[NodeOptions]) -> Tensor:
        return self.pointwise("gen_index", x, axis=axis, **options)

    def binary_select(self, a: Operand, b: Operand, mask: Operand, **options: Unpack[NodeOptions]) -> Tensor:
        return self.pointwise("binary_select", a, b, mask, **options)

    def cast(self, x: Operand, data_type: object, **options: Unpack[NodeOptions]) -> Tensor:
        target = DataType.parse(data_type)
        return self.pointwise("identity", x, **options).set_data_type(target)

    def bias(self, x: Tensor, bias: Tensor, **options: Unpack[NodeOptions]) -> Tensor:
        """Adds a bias. A 1-D one runs along the channel axis, axis 1."""
        return self.pointwise("add", x, self.per_channel(bias, x), **options)

    # The modes with no settings, under their own names.
    abs = _unary("abs")
    ceil = _unary("ceil")
    erf = _unary("erf")
    exp = _unary("exp")
    floor = _unary("floor")
    gelu = _unary("gelu")
    gelu_approx_tanh = _unary("gelu_approx_tanh")
    identity = _unary("identity")
    log = _unary("log")
    logical_not = _unary("logical_not")
    neg = _unary("neg")
    reciprocal = _unary("reciprocal")
    rsqrt = _unary("rsqrt")
    sigmoid = _unary("sigmoid")
    sin = _unary("sin")
    sqrt = _unary("sqrt")
    tan = _unary("tan")
    tanh = _unary("tanh")
    add = _binary("add")
    add_square = _binary("add_square")
    cmp_eq = _binary("cmp_eq")
    cmp_ge = _binary("cmp_ge")
    cmp_gt = _binary("cmp_gt")
    cmp_le = _binary("cmp_le")
    cmp_lt = _binary("cmp_lt")
    cmp_neq = _binary("cmp_neq")
    div = _binary("div")
    logical_and = _binary("logical_and")
    logical_or = _binary("logical_or")
    max = _binary("max")
    min = _binary("min")
    mul = _binary("mul")
    sub = _binary("sub")
