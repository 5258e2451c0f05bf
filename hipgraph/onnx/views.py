"""Moves a value's elements. Known values are moved by NumPy, which copies no weight and takes empty arrays."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from hipgraph.errors import FormatError, InvalidGraphError
from hipgraph.formats.limits import LIST_ENTRIES
from hipgraph.graph.layout import Dims
from hipgraph.onnx import limits
from hipgraph.onnx.values import Value, call, known
from hipgraph.ops.rules import checked_axis

Integers = Value | Sequence[int]  # ONNX has moved many such lists from attributes to inputs


def ints(given: Integers) -> Dims:
    if isinstance(given, Value) and given.size > LIST_ENTRIES:
        raise FormatError(f"a list has {given.size} entries, and the limit is {LIST_ENTRIES}")
    return tuple(map(int, given.constant().ravel() if isinstance(given, Value) else given))


def axis_of(x: Value, axis: int) -> int:
    return checked_axis(axis, x.shape)


def axes_of(x: Value, axes: Integers | None) -> Dims:
    """Counted from the front; all of them by default."""
    found = tuple(range(x.rank)) if axes is None else tuple(axis_of(x, axis) for axis in ints(axes))
    if len(set(found)) < len(found):
        raise InvalidGraphError(f"axes {list(found)} name one axis twice")
    return found


def outline(x: Value) -> np.ndarray:
    """An array of x's shape that takes no memory, on which NumPy checks a view and works out its shape."""
    return np.broadcast_to(np.zeros((), x.dtype), x.shape) if x.array is None else x.array


def reshape(x: Value, shape: Iterable[int]) -> Value:
    view = outline(x).reshape(tuple(shape))
    if view.shape == x.shape:
        return x
    if x.is_known:
        return known(view, name=x.name)
    if x.origin[:1] == ("reshape",):
        return reshape(x.origin[1], view.shape)
    return call("reshape", x, view.shape or (1,), shape=view.shape)


def raised(x: Value, rank: int) -> Value:
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


def along(x: Value, axis: int, rank: int) -> Value:
    """A list laid along one of `rank` axes."""
    return reshape(x, (1,) * axis + (x.size,) + (1,) * (rank - axis - 1))


def matrix(x: Value, axis: int) -> Value:
    """The axes before `axis` as rows, and the rest as columns."""
    return reshape(x, (math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def transpose(x: Value, axes: Iterable[int]) -> Value:
    axes = axes_of(x, tuple(axes))
    view = outline(x).transpose(axes)
    if axes == tuple(range(x.rank)):
        return x
    if x.origin[:1] == ("transpose",):
        return transpose(x.origin[1], [x.origin[2][axis] for axis in axes])
    return known(view, name=x.name) if x.is_known else call("transpose", x, axes)


def swapped(x: Value) -> Value:
    """With its last two axes exchanged."""
    return transpose(x, (*range(x.rank - 2), -1, -2))


def broadcast(x: Value, shape: Dims) -> Value:
    view = np.broadcast_to(outline(x), shape)
    if x.is_known or not view.size:
        limits.computed(shape, x.size)
        return known(view)
    return reshape(x, shape) if view.size == x.size else call("broadcast_to", x, shape)


def cut(x: Value, cuts: Mapping[int, slice]) -> Value:
    """Slices the given axes."""
    slices = [cuts.get(axis, slice(None)) for axis in range(x.rank)]
    view = outline(x)[tuple(slices)]
    if x.is_known or not view.size:
        return known(view)
    if view.shape == x.shape and all((s.step or 1) > 0 for s in slices):
        return x
    return call("slice", x, [s.start for s in slices], [s.stop for s in slices], [s.step for s in slices])


def concat(parts: Sequence[Value], axis: int) -> Value:
    if all(part.is_known for part in parts):
        limits.computed([sum(part.size for part in parts)])
        return known(np.concatenate([part.constant() for part in parts], axis))
    filled = [part for part in parts if part.size]
    return call("concat", filled, axis) if len(filled) > 1 else filled[0]


def take(x: Value, index: Value, axis: int) -> Value:
    size, shape = x.shape[axis], (*x.shape[:axis], *index.shape, *x.shape[axis + 1 :])
    if 0 in shape:
        return known(np.empty(shape, x.dtype))
    if index.array is not None:
        if not -size <= index.array.min() <= index.array.max() < size:
            raise InvalidGraphError(f"an index is out of range for axis {axis} of {list(x.shape)}")
        if x.array is not None:
            limits.computed(shape, x.size)
            return known(x.array.take(index.array, axis))
        if index.size == 1:
            return reshape(cut(x, {axis: slice(index.item(), index.item() + 1 or None)}), shape)
    return call("gather", x, index, axis, shape=shape)
