"""Ops that pick or place elements by index."""

import math
from functools import reduce

import numpy as np

from hipgraph.errors import InvalidGraphError
from hipgraph.graph.layout import Dims
from hipgraph.onnx import views
from hipgraph.onnx.operators.registry import converts, one_of, require
from hipgraph.onnx.types import Array
from hipgraph.onnx.values import Value, call, cast, known, numbered, pointwise, select
from hipgraph.onnx.views import axis_of

_LONGEST_CHAIN = 32  # of updates to one element, each of which takes a pass


def positions(shape: Dims, axis: int) -> Value:
    """0, 1, ... along one axis of `shape`."""
    return views.along(known(numbered(shape[axis])), axis, len(shape))


@converts("Gather")
def gather(x: Value, index: Value, *, axis: int) -> Value:
    return views.take(x, index, axis_of(x, axis))


@converts("GatherElements")
def gather_elements(x: Value, index: Value, *, axis: int) -> Value:
    if not index.size:
        return known(np.empty(index.shape, x.dtype))
    return call("take_along_axis", x, index, axis)


@converts("GatherND")
def gather_nd(x: Value, index: Value, *, batch_dims: int = 0) -> Value:
    end = batch_dims + index.shape[-1]
    places = [positions(index.shape[:-1], axis) for axis in range(batch_dims)]
    for axis in range(batch_dims, end):
        place = views.take(index, known(axis - batch_dims), index.rank - 1)
        places.append(select(place < 0, place + x.shape[axis], place))
    row = reduce(Value.__add__, (place * math.prod(x.shape[axis + 1 : end]) for axis, place in enumerate(places)))
    return views.take(views.reshape(x, (math.prod(x.shape[:end]), *x.shape[end:])), row, 0)


@converts("ScatterND")
def scatter_nd(x: Value, index: Value, updates: Value, *, reduction: str = "none") -> Value:
    depth, places = index.shape[-1], np.moveaxis(index.constant(), -1, 0)
    if updates.shape != index.shape[:-1] + x.shape[depth:]:
        raise InvalidGraphError(f"updates {list(updates.shape)} do not fit indices {list(index.shape)}")
    rows = np.broadcast_to(numbered(*x.shape[:depth])[tuple(places)], index.shape[:-1])
    return views.reshape(
        _scatter(views.matrix(x, depth), rows, views.matrix(updates, index.rank - 1), reduction), x.shape
    )


@converts("ScatterElements", "Scatter")
def scatter_elements(x: Value, index: Value, updates: Value, *, axis: int, reduction: str = "none") -> Value:
    if updates.shape != index.shape:
        raise InvalidGraphError(f"updates {list(updates.shape)} do not fit indices {list(index.shape)}")
    given, places = index.constant(), list(np.indices(index.shape, sparse=True))
    places[axis_of(x, axis)] = given
    column, new = views.matrix(x, x.rank), views.matrix(updates, updates.rank)
    return views.reshape(_scatter(column, numbered(*x.shape)[tuple(places)], new, reduction), x.shape)


def _scatter(x: Value, rows: Array, updates: Value, reduction: str) -> Value:
    """Known rows can be inverted, which turns a scatter into gathers."""
    one_of("reduction", reduction, "none", "add", "mul", "max", "min")
    rows, pending = rows.ravel(), np.arange(rows.size)
    require(np.bincount(rows).max(initial=0) <= _LONGEST_CHAIN, f"more than {_LONGEST_CHAIN} updates to one element")
    while pending.size:
        targets, firsts = np.unique(rows[pending], return_index=True)
        source = np.full(x.shape[0], -1)
        source[targets] = pending[firsts]
        new = views.take(updates, known(source), 0)
        x = select(known(source[:, None] >= 0), new if reduction == "none" else pointwise(reduction, x, new), x)
        pending = np.delete(pending, firsts)
    return x


@converts("OneHot")
def one_hot(index: Value, depth: Value, values: Value, *, axis: int) -> Value:
    size, index = int(depth.item()), cast(index, np.int64)
    index = views.reshape(index, np.expand_dims(views.outline(index), axis).shape)
    is_on = select(index < 0, index + size, index).equals(positions((size,) * index.rank, axis_of(index, axis)))
    return select(is_on, views.take(values, known(1), 0), views.take(values, known(0), 0))


@converts("Trilu")
def trilu(x: Value, k: Value | None = None, *, upper: int) -> Value:
    offset = positions(x.shape[-2:], 1) - positions(x.shape[-2:], 0)
    return select(pointwise("cmp_ge" if upper else "cmp_le", offset, views.reshape(k, ()) if k else 0), x, 0)


@converts("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    kept = known(np.flatnonzero(condition.constant()))
    return views.take(views.reshape(x, [-1]), kept, 0) if axis is None else views.take(x, kept, axis_of(x, axis))


@converts("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int, time_axis: int) -> Value:
    time, lengths = positions(x.shape, axis_of(x, time_axis)), views.along(lengths, axis_of(x, batch_axis), x.rank)
    source = select(time < lengths, lengths - time - 1, time)
    return gather_elements(x, views.broadcast(source, x.shape), axis=time_axis)
