"""ONNX's tensors, which unlike a graph's may be scalars, be empty, or be known at import."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from hipgraph.api import Graph
from hipgraph.errors import NotSupportedError
from hipgraph.graph.data_type import DataType
from hipgraph.graph.layout import Dims
from hipgraph.graph.pruning import ancestors
from hipgraph.graph.tensor import Tensor
from hipgraph.onnx import limits
from hipgraph.onnx.types import Array, DType, data_type_of
from hipgraph.plugin import GraphView
from hipgraph.reference.kernels import evaluate


class UnknownValueError(NotSupportedError):
    """An operand that decides a shape or a setting is known only when the graph runs."""

    def __init__(self, tensor: Tensor) -> None:
        sources = (t for t in ancestors([tensor]) if not t.producer and t.data is None and t.value is None)
        self.inputs = sorted(t.name for t in sources)
        cause = ", ".join(map(repr, self.inputs)) or "a quantized weight"
        super().__init__(f"an operand must be constant, but depends on {cause}")


@dataclass(eq=False)
class Value:
    """It has an `array` if it is known, as every empty value is. Else it has a `tensor`, of dims [1] for a scalar."""

    shape: Dims
    dtype: DType
    array: Array | None = None
    tensor: Tensor | None = None
    origin: tuple[Any, ...] = ()  # the Graph method whose first result it is, and then its arguments
    name: str = ""
    derived: dict[str, Value] = field(default_factory=dict)  # values made from it, which its readers share

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def data_type(self) -> DataType:
        return data_type_of(self.dtype)

    @property
    def is_known(self) -> bool:
        return self.array is not None

    def constant(self) -> Array:
        if self.array is None:
            assert self.tensor
            raise UnknownValueError(self.tensor)
        return self.array

    def item(self) -> Any:
        return self.constant().item()

    def on(self, graph: Graph) -> Tensor:
        """Its tensor in `graph`."""
        if self.tensor and self.tensor.graph is graph:
            return self.tensor
        if not self.size:
            raise NotSupportedError(f"an empty tensor, of shape {list(self.shape)}, is not supported here")
        array, data_type = np.atleast_1d(self.constant()), self.data_type
        if array.flags.writeable or not (array.flags.forc and array.flags.aligned):
            self.tensor = graph.constant(array, name=self.name)
        else:  # a weight, which needs no snapshot
            strides = [stride // array.itemsize for stride in array.strides]
            self.tensor = graph.tensor(array.shape, strides, data_type, name=self.name)
            self.tensor.data = array
        return self.tensor

    def __add__(self, other: Operand) -> Value:
        return pointwise("add", self, other)

    def __sub__(self, other: Operand) -> Value:
        return pointwise("sub", self, other)

    def __mul__(self, other: Operand) -> Value:
        return pointwise("mul", self, other)

    def __truediv__(self, other: Operand) -> Value:
        return pointwise("div", self, other)

    def __neg__(self) -> Value:
        return pointwise("neg", self)

    def __lt__(self, other: Operand) -> Value:
        return pointwise("cmp_lt", self, other)

    def __gt__(self, other: Operand) -> Value:
        return pointwise("cmp_gt", self, other)

    def __and__(self, other: Value) -> Value:
        return pointwise("logical_and", self, other)

    def __or__(self, other: Value) -> Value:
        return pointwise("logical_or", self, other)

    def equals(self, other: Operand) -> Value:
        return pointwise("cmp_eq", self, other)

    def differs(self, other: Operand) -> Value:
        return pointwise("cmp_neq", self, other)


Operand = Value | int | float


def known(array: Any, dtype: Any = None, name: str = "") -> Value:
    array = np.asarray(array, dtype)
    return Value(array.shape, array.dtype, array, name=name)


def filled(shape: Dims, fill: Any, dtype: Any) -> Value:
    return known(np.full(limits.computed(shape), fill, dtype))


def numbered(*shape: int) -> Array:
    """0, 1, ... in row-major order."""
    return np.arange(math.prod(limits.computed(shape)), dtype=np.int64).reshape(shape)


def symbolic(tensor: Tensor, shape: Dims | None = None, origin: tuple[Any, ...] = ()) -> Value:
    assert tensor.data_type
    return Value(tensor.dim if shape is None else shape, tensor.data_type.numpy, None, tensor, origin)


def results(
    method: str, *args: Any, shape: Dims | None = None, dtype: Any = None, by_value: bool = False, **settings: Any
) -> list[Value]:
    """Calls a Graph method on values. If all are known, the NumPy engine folds it, so that no op is written again.

    `shape` and `dtype` are those of the first result. `by_value` passes known scalars as numbers.
    """
    operands = [v for v in _flat([*args, *settings.values()]) if isinstance(v, Value)]
    home = next((v.tensor.graph for v in operands if v.tensor and not v.is_known), None)
    graph = home or Graph()

    def lowered(argument: Any) -> Any:
        if isinstance(argument, list):
            return list(map(lowered, argument))
        if not isinstance(argument, Value):
            return argument
        if by_value and home and argument.array is not None and argument.size == 1:
            return argument.data_type.numpy.type(argument.array.flat[0])
        return (argument if home else known(argument.array)).on(graph)

    function: Callable[..., Any] = getattr(graph, method)
    made = function(*map(lowered, args), **{key: lowered(setting) for key, setting in settings.items()})
    tensors: list[Tensor] = [t for t in (made if isinstance(made, tuple) else [made]) if t is not None]
    if dtype is not None and tensors[0].data_type is not (wanted := data_type_of(np.dtype(dtype))):
        tensors[0].set_data_type(wanted)
    for tensor in tensors:
        tensor.quantization = None  # or the builder would dequantize it for each reader, which ONNX spells out
    if shape is not None and home and tensors[0].dim != (shape or (1,)):
        tensors[0] = graph.reshape(tensors[0], shape or (1,))
    shapes = [tensors[0].dim if shape is None else shape, *(t.dim for t in tensors[1:])]
    if home:
        return [symbolic(tensors[0], shapes[0], (method, *args)), *map(symbolic, tensors[1:])]
    for tensor in graph.tensors:
        limits.computed(tensor.dim, *(v.size for v in operands))
    return [known(array.reshape(s)) for array, s in zip(_evaluated(graph, tensors), shapes, strict=True)]


def call(method: str, *args: Any, **settings: Any) -> Value:
    return results(method, *args, **settings)[0]


def pointwise(method: str, *operands: Operand, dtype: Any = None, **settings: Any) -> Value:
    """An elementwise method. The result has the type of the first value, unless the method is a test."""
    values = [v for v in operands if isinstance(v, Value)]
    shape = np.broadcast_shapes(*(v.shape for v in values))
    dtype = bool if method.startswith(("cmp_", "logical_")) else values[0].dtype if dtype is None else dtype
    if 0 in shape:
        return known(np.empty(shape, dtype))
    return call(method, *operands, shape=shape, dtype=dtype, by_value=True, **settings)


def select(mask: Value, a: Operand, b: Operand) -> Value:
    return pointwise("binary_select", a, b, mask)


def cast(x: Value, dtype: Any) -> Value:
    return x if x.dtype == dtype else pointwise("identity", x, dtype=dtype)


def widened(x: Value) -> Value:
    """For a formula of several steps, whose values on the way must not be rounded to 16 bits or fewer."""
    return cast(x, x.data_type.widened.numpy)


def _flat(arguments: list[Any]) -> list[Any]:
    return [item for argument in arguments for item in (argument if isinstance(argument, list) else [argument])]


def _evaluated(graph: Graph, tensors: list[Tensor]) -> list[Array]:
    arrays: dict[int | None, Array] = {}
    for node in GraphView.of(graph).nodes:
        made = evaluate(node, {port: arrays[t.uid] if t.data is None else t.data for port, t in node.inputs.items()})
        arrays |= {tensor.uid: made[port] for port, tensor in node.outputs.items()}
    return [arrays[tensor.uid] for tensor in tensors]
