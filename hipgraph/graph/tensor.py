"""The editable tensors of a graph."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from hipgraph.errors import InvalidGraphError
from hipgraph.graph.data_type import DataType
from hipgraph.graph.layout import Dims, Shape
from hipgraph.graph.quantization import Quantization

if TYPE_CHECKING:
    from hipgraph.graph.node import Node

Scalar = bool | int | float


def integer(what: str, value: Any) -> int:
    """`value` as an int that a file can hold."""
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidGraphError(f"{what} must be an integer, got {value!r}") from None
    if not -(2**63) <= number < 2**63:
        raise InvalidGraphError(f"{what} must fit in 64 bits, got {number}")
    return number


def integers(what: str, values: Any) -> Dims:
    if not np.iterable(values):
        raise InvalidGraphError(f"{what} must be a sequence of integers, got {values!r}")
    return tuple(integer(f"each entry of {what}", value) for value in values)


def text(what: str, value: Any) -> str:
    if not isinstance(value, str):
        raise InvalidGraphError(f"{what} must be a string, got {value!r}")
    return value


@dataclass
class Form:
    """Dims, strides and type, any of which may be unset."""

    dim: Dims = ()
    stride: Dims = ()
    data_type: DataType | None = None

    def copy(self) -> Form:
        return Form(self.dim, self.stride, self.data_type)


@dataclass(eq=False, repr=False)
class Tensor:
    """An edge of a graph. What the user set is kept apart from what was inferred, so edits carry through."""

    graph: Any  # the hipgraph.Graph whose builder methods the operators call
    name: str = ""
    uid: int | None = None
    is_virtual: bool = False
    declared: Form = field(default_factory=Form)
    inferred: Form = field(default_factory=Form)
    value: Scalar | None = None
    is_runtime_pass_by_value: bool = False
    data: NDArray[Any] | None = None  # the read-only contents of a constant
    quantization: Quantization | None = None
    alignment: int = 16
    ragged_offset: Tensor | None = None
    ragged_offset_multiplier: int = 1
    example_device: str | None = None  # where the array given to tensor_like lives
    producer: Node | None = None
    consumers: list[Node] = field(default_factory=list)
    place: int = 0  # where it was last seen in `graph.tensors`, so that pickling many needs no search for each

    __array_ufunc__ = None  # makes NumPy scalars defer to the reflected operators

    def __reduce__(self) -> tuple[Any, ...]:
        """It travels as a place in its graph."""
        tensors = self.graph.tensors
        if tensors[self.place : self.place + 1] != [self]:
            for place, tensor in enumerate(tensors):
                tensor.place = place
        return _tensor_at, (self.graph, tensors.index(self, self.place))

    @property
    def dim(self) -> Dims:
        return self.declared.dim or self.inferred.dim

    @property
    def stride(self) -> Dims:
        return self.declared.stride or self.inferred.stride

    @property
    def data_type(self) -> DataType | None:
        return self.declared.data_type or self.inferred.data_type

    @property
    def shape(self) -> Shape:
        return Shape(self.dim, self.stride)

    @property
    def is_pass_by_value(self) -> bool:
        return self.value is not None or self.is_runtime_pass_by_value

    def set_name(self, name: str) -> Self:
        self.name = text("a name", name)
        self.graph.changed()
        return self

    def set_uid(self, uid: int) -> Self:
        self.uid = integer("a uid", uid)
        self.graph.changed()
        return self

    def set_dim(self, dim: Iterable[int]) -> Self:
        self.declared.dim = integers("dim", dim)
        return self._edited()

    def set_stride(self, stride: Iterable[int]) -> Self:
        self.declared.stride = integers("stride", stride)
        return self._edited()

    def set_data_type(self, data_type: Any) -> Self:
        self.declared.data_type = DataType.parse(data_type)
        return self._edited()

    def set_output(self, is_output: bool = True) -> Self:
        self.is_virtual = not is_output
        return self._edited()

    def set_is_virtual(self, is_virtual: bool) -> Self:
        return self.set_output(not is_virtual)

    def set_alignment(self, alignment: int) -> Self:
        self.alignment = integer("alignment", alignment)
        return self._edited()

    def set_value(self, value: Scalar | np.generic) -> Self:
        """Makes this a scalar known at build time. Python numbers are stored as double, int64 or boolean."""
        if isinstance(value, int) and not isinstance(value, bool):
            integer("a scalar", value)
        elif not isinstance(value, Scalar | np.generic):
            raise InvalidGraphError(f"a scalar must be a number, got {type(value).__name__}")
        number = np.asarray(value)
        self.declared = Form((1,), (1,), DataType.parse(number.dtype))
        self.value = number.item()
        return self._edited()

    def set_as_runtime_parameter(self) -> Self:
        """Makes this a scalar that each call passes as a number."""
        self.declared = Form((1,), (1,), self.data_type)
        self.value, self.is_runtime_pass_by_value = None, True
        return self._edited()

    def set_ragged_offset(self, offsets: Tensor | None, multiplier: int = 1) -> Self:
        self.ragged_offset = offsets and self.graph.operand(offsets)
        self.ragged_offset_multiplier = integer("multiplier", multiplier)
        return self._edited()

    def set_quantization(self, quantization: Quantization, data_type: Any = None) -> Self:
        """Stores this tensor as integers. The ops that write and read it still work on real numbers."""
        self.graph.store_quantized(self, quantization, data_type)
        return self

    def _edited(self) -> Self:
        self.graph.tensor_edited(self)
        return self

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, uid={self.uid}, dim={self.dim}, stride={self.stride}, {self.data_type})"

    def __str__(self) -> str:
        """How messages name this tensor."""
        return repr(self.name) if self.name or self.uid is None else f"uid {self.uid}"

    def _apply(self, mode: str, *operands: Tensor | Scalar) -> Tensor:
        result: Tensor = self.graph.pointwise(mode, *operands)
        return result

    def __add__(self, other: Tensor | Scalar) -> Tensor:
        return self._apply("add", self, other)

    def __radd__(self, other: Scalar) -> Tensor:
        return self._apply("add", other, self)

    def __sub__(self, other: Tensor | Scalar) -> Tensor:
        return self._apply("sub", self, other)

    def __rsub__(self, other: Scalar) -> Tensor:
        return self._apply("sub", other, self)

    def __mul__(self, other: Tensor | Scalar) -> Tensor:
        return self._apply("mul", self, other)

    def __rmul__(self, other: Scalar) -> Tensor:
        return self._apply("mul", other, self)

    def __truediv__(self, other: Tensor | Scalar) -> Tensor:
        return self._apply("div", self, other)

    def __rtruediv__(self, other: Scalar) -> Tensor:
        return self._apply("div", other, self)

    def __neg__(self) -> Tensor:
        return self._apply("neg", self)

    def __matmul__(self, other: Tensor) -> Tensor:
        result: Tensor = self.graph.matmul(self, other)
        return result


def _tensor_at(graph: Any, place: int) -> Any:
    return graph.tensors[place]
