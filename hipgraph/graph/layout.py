"""Strides: inferring, measuring and comparing them. Strides count elements."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Dims = tuple[int, ...]


class Shape(NamedTuple):
    dim: Dims
    stride: Dims


def packed(dim: Sequence[int], order: Sequence[int] | None = None) -> Shape:
    """A dense layout with the axes in `order`, slowest first. The default is row-major."""
    stride = [0] * len(dim)
    step = 1
    for axis in reversed(range(len(dim)) if order is None else order):
        stride[axis] = step
        step *= dim[axis]
    return Shape(tuple(dim), tuple(stride))


def channels_last_order(rank: int) -> Dims:
    return (0, *range(2, rank), 1) if rank > 2 else tuple(range(rank))


def axis_order(stride: Sequence[int]) -> Dims:
    """The axes from slowest to fastest, by hipDNN's rule: channels-last wins ties."""
    steps = [abs(s) for s in stride]
    channels_last = (
        len(steps) > 2 and steps.index(max(steps)) == 0 and steps.index(min(steps)) == 1 and max(steps[2:]) > steps[1]
    )
    axes = channels_last_order(len(steps)) if channels_last else range(len(steps))
    return tuple(sorted(axes, key=lambda axis: -steps[axis]))


def like(source: Shape, dim: Sequence[int]) -> Shape:
    """`dim`, packed in the axis order of `source`."""
    return packed(dim, axis_order(source.stride))


@lru_cache(maxsize=1024)
def copied(source: Shape) -> Shape:
    """The layout of `source`, gaps included, unless a result could not be written with it."""
    if overlaps_itself(source):
        return packed(source.dim)
    return source if min(source.stride) >= 0 else like(source, source.dim)


def origin(shape: Shape) -> int:
    """How many elements lie before element 0 in memory. Only negative strides put any there."""
    return sum((1 - d) * s for d, s in zip(*shape, strict=True) if s < 0)


def span(shape: Shape) -> int:
    """The number of elements from the lowest address to the highest."""
    return 1 + sum((d - 1) * abs(s) for d, s in zip(*shape, strict=True))


def overlaps_itself(shape: Shape) -> bool:
    """Whether an axis steps into the range of the faster ones, so that two indices may share an address."""
    reach = 0
    for step, extent in sorted((abs(s), d) for d, s in zip(*shape, strict=True) if d > 1):
        if step <= reach:
            return True
        reach += step * (extent - 1)
    return False


def same_strides(dim: Dims, first: Dims, second: Dims) -> bool:
    """Whether two sets of strides address alike. The stride of a size-1 axis means nothing."""
    return all(d == 1 or a == b for d, a, b in zip(dim, first, second, strict=True))


def is_dense(shape: Shape) -> bool:
    """Whether the elements fill their span, in rising order along every axis."""
    return same_strides(shape.dim, shape.stride, like(shape, shape.dim).stride)


def frozen(array: NDArray[Any], stride: Sequence[int]) -> NDArray[Any]:
    """`array`, read-only, aligned and dense in the axis order of `stride`."""
    order = axis_order(stride) if len(stride) == array.ndim else range(array.ndim)
    dense = np.ascontiguousarray(array.transpose(order))
    result = (dense.copy() if dense.ctypes.data % 16 else dense).transpose(np.argsort(order))
    result.flags.writeable = False
    return result
