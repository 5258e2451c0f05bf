"""Checks one array of a call against one tensor."""

import operator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hipgraph.graph import layout
from hipgraph.graph.layout import Shape
from hipgraph.plugin import HOST, SMALL_TYPES, ArrayForm, ArrayKind, DataType, Memory, Stream, TensorInfo
from hipgraph.plugin.device import shape_of, strided
from hipgraph.runtime.arrays import NUMPY, bad_argument, decode, native
from hipgraph.runtime.discovery import describe_failure


class Bound(NamedTuple):
    """One array of a call."""

    kind: ArrayKind
    array: Any
    form: ArrayForm
    address: int
    memory: Memory


def bind_array(tensor: TensorInfo, value: Any, stream: Stream, is_read_once: bool = False) -> Bound:
    try:
        kind, array = native(_scalar_array(tensor, value) if tensor.is_runtime_scalar else value, stream)
        if is_read_once and kind is NUMPY and not array.flags.aligned:  # as when it lies inside a network message
            array = _aligned(array)
        return Bound(kind, array, *kind.inspect(array))
    except Exception as error:
        raise bad_argument(f"tensor {tensor}: {describe_failure(error)}") from error


def _aligned(array: NDArray[Any]) -> NDArray[Any]:
    """A copy with the same strides, or a dense one if they are not whole elements."""
    if any(stride % array.itemsize for stride, d in zip(array.strides, array.shape, strict=True) if d > 1):
        return array.copy("K")
    shape = shape_of(array)
    copy = strided(HOST.allocate(layout.span(shape) * array.itemsize), shape, array.dtype)
    copy[...] = array
    return copy


def _scalar_array(tensor: TensorInfo, value: Any) -> NDArray[Any]:
    if isinstance(value, np.ndarray | np.generic) and value.size == 1:
        value = value.item()
    if not isinstance(value, int | float):
        raise bad_argument(f"it is passed by value, so it takes a number, got {type(value).__name__}")
    number = operator.index(value) if tensor.data_type.is_integer else value  # type: ignore[arg-type]
    return np.array(number, tensor.data_type.numpy, ndmin=len(tensor.dim))


def checked_shape(tensor: TensorInfo, bound: Bound, is_output: bool) -> Shape:
    """The array's dims and strides, once its type and access are known to suit `tensor`."""
    try:
        data_type, shape = decode(bound.kind, bound.form)
    except Exception as error:
        raise bad_argument(f"tensor {tensor}: {describe_failure(error)}") from error
    is_carrier = data_type is DataType.UINT8 and tensor.data_type in SMALL_TYPES
    if data_type is not tensor.data_type and not is_carrier:
        raise bad_argument(
            f"tensor {tensor} has data type {tensor.data_type.numpy}, but the array has {data_type.numpy}"
        )
    if is_output and not bound.form[4]:
        raise bad_argument(f"tensor {tensor} is an output, but the array is read-only")
    return shape


def fits(shape: Shape, wanted: Shape) -> bool:
    return shape.dim == wanted.dim and layout.same_strides(shape.dim, shape.stride, wanted.stride)


def check_fit(tensor: TensorInfo, shape: Shape) -> None:
    if shape.dim != tensor.dim:
        raise bad_argument(f"tensor {tensor} has shape {tensor.dim}, but the array has {shape.dim}")
    if not fits(shape, tensor.shape):
        raise bad_argument(
            f"tensor {tensor} has the layout of strides {tensor.stride}, but the array has strides {shape.stride}"
        )


def is_dense(shape: Shape) -> bool:
    return 0 in shape.dim or layout.is_dense(shape)
