"""Converting and summing elements."""

from collections.abc import Mapping
from typing import Any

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
    if data_type is DataType.BOOLEAN:
        return np.asarray(x != 0)
    if data_type.is_float or x.dtype.kind in "biu":
        return x.astype(dtype)
    limits = np.iinfo(dtype)
    x = x.astype(np.float32) if x.itemsize < 4 else x
    # The largest integer may not be a float, but the power of two above it is.
    ceiling = float(limits.max + 1)
    inside = np.where(x < ceiling, np.maximum(x, limits.min), 0).astype(dtype)
    return np.where(x >= ceiling, dtype.type(limits.max), inside)


def operands(node: NodeInfo, *arrays: Array) -> list[Array]:
    """`arrays` in the node's compute type."""
    return [convert(array, node.compute_data_type) for array in arrays]


def total(x: Array, axes: tuple[int, ...]) -> Array:
    """The sum over `axes`, which stay with size 1.

    NumPy sums pairwise only along a contiguous axis. A double accumulator keeps the layout from costing accuracy.
    """
    accumulator = np.float64 if x.dtype.kind == "f" else x.dtype
    return np.asarray(x.sum(axes, accumulator, keepdims=True), x.dtype)
