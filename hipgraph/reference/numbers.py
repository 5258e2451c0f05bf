"""Converting and summing elements."""

from collections.abc import Mapping
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from hipgraph.plugin import DataType, NodeInfo

Array = NDArray[Any]
Ports = Mapping[str, Array]


def convert(x: Array, data_type: DataType) -> Array:
    """`x` in another type. Integers wrap; floats truncate and saturate, with NaN giving 0."""
    dtype = data_type.numpy
    if x.dtype == dtype:
        return x
    x = unpacked(x)
    if data_type is DataType.BOOLEAN:
        return np.asarray(x != 0)
    if data_type.is_float and data_type.itemsize == 1:
        return _small_float(x.astype(np.float32), data_type)
    if data_type is DataType.INT4 and x.dtype.kind not in "biu":
        return np.clip(convert(x, DataType.INT8), -8, 7).astype(dtype)
    if data_type.is_float or x.dtype.kind in "biu":
        return x.astype(dtype)
    lowest, largest = limits(data_type)
    x = x.astype(np.float32) if x.itemsize < 4 else x
    # The largest integer may not be a float, but the power of two above it is.
    ceiling = float(largest + 1)
    inside = np.where(x < ceiling, np.maximum(x, lowest), 0).astype(dtype)
    return np.where(x >= ceiling, dtype.type(largest), inside)


def _small_float(x: Array, data_type: DataType) -> Array:
    """Rounds float32 to 8 bits or fewer. ml_dtypes alone would overflow to NaN."""
    lowest, largest = limits(data_type)
    if data_type is DataType.FP8_E8M0:
        bits = np.asarray(np.clip(x, 2.0**-126, largest)).view(np.uint32)
        return np.where(np.isnan(x), 255, (bits + (1 << 22)) >> 23).astype(np.uint8).view(data_type.numpy)
    inside = np.clip(x, lowest, largest)
    if data_type is DataType.FP8_E5M2:
        inside = np.where(np.isinf(x), x, inside)
    elif data_type in (DataType.FP4_E2M1, DataType.FP6_E2M3, DataType.FP6_E3M2):
        inside = np.where(np.isnan(x), 0, inside)
    return np.asarray(inside, data_type.numpy)


def unpacked(x: Array) -> Array:
    """The one-byte types of ml_dtypes as types that NumPy computes with, and any other as it is."""
    if x.itemsize > 1 or x.dtype.kind in "biu":
        return x
    return x.astype(np.int8 if x.dtype == DataType.INT4.numpy else np.float32)


def limits(data_type: DataType) -> tuple[float, float]:
    """The lowest and the largest finite value."""
    about: Any = ml_dtypes.finfo if data_type.is_float else ml_dtypes.iinfo
    info, number = about(data_type.numpy), float if data_type.is_float else int
    return number(info.min), number(info.max)


def operands(node: NodeInfo, *arrays: Array) -> list[Array]:
    """`arrays` in the node's compute type."""
    return [convert(array, node.compute_data_type) for array in arrays]


def total(x: Array, axes: tuple[int, ...]) -> Array:
    """The sum over `axes`, which stay with size 1.

    NumPy sums pairwise only along a contiguous axis. A double accumulator keeps the layout from costing accuracy.
    """
    accumulator = np.float64 if x.dtype.kind == "f" else x.dtype
    return np.asarray(x.sum(axes, accumulator, keepdims=True), x.dtype)
