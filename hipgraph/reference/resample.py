"""Pooling, its gradient, and unpooling."""

import math
from functools import partial

import numpy as np

from hipgraph.ops import IndexMode, MaxUnpool, PaddingMode, ResampleBwd, ResampleFwd, ResampleMode
from hipgraph.plugin import DataType, NodeInfo
from hipgraph.reference.blocks import blockwise
from hipgraph.reference.numbers import Array, Ports, convert, limits, operands, total, unpacked
from hipgraph.reference.windows import overlaid, windows


def pool(op: ResampleFwd, node: NodeInfo, inputs: Ports) -> Ports:
    x, dim = unpacked(inputs["x"]), node.outputs["y"].dim
    positions = np.arange(math.prod(x.shape[2:])).reshape(1, 1, *x.shape[2:])
    geometry = (dim[2:], op.window, op.stride, op.pre_padding)
    reduce = _maximum if op.resample_mode is ResampleMode.MAXPOOL else _average

    def cells_first(view: Array) -> Array:
        return np.moveaxis(view, range(x.ndim), range(-x.ndim, 0)).reshape(-1, *view.shape[: x.ndim])

    def pooled(values: Array, places: Array) -> Ports:
        (values,) = operands(node, cells_first(values))
        return reduce(op, node, values, cells_first(places))

    views = windows(x, *geometry), windows(positions, *geometry, fill=-1)
    return blockwise(node, pooled, views, dim, cost=math.prod(op.window))


def _average(op: ResampleFwd, node: NodeInfo, values: Array, places: Array) -> Ports:
    """`values` has each window along axis 0, with 0 for padding. `places` has flat positions, with -1 for padding."""
    counted = (places >= 0) | (op.resample_mode is ResampleMode.AVGPOOL_INCLUDE_PADDING)
    return {"y": total(values, (0,))[0] / np.maximum(counted.sum(0), 1).astype(values.dtype)}


def _maximum(op: ResampleFwd, node: NodeInfo, values: Array, places: Array) -> Ports:
    """Takes the same arguments as `_average`."""
    competes = (places >= 0) | (op.padding_mode is PaddingMode.ZERO_PAD)
    is_float = node.compute_data_type.is_float
    best = values.max(0, where=competes, initial=-np.inf if is_float else np.iinfo(values.dtype).min)
    results = {"y": np.where(competes.any(0), best, _lowest(node))}
    if "index" in node.outputs:
        cell = (competes & ((values == best) | np.isnan(values))).argmax(0)
        is_flat = op.index_mode is IndexMode.FLAT
        results["index"] = np.take_along_axis(places, cell[None], 0)[0] if is_flat else cell
    return results


def _lowest(node: NodeInfo) -> Array:
    """What a window with no candidate gives."""
    compute, result = node.compute_data_type, node.outputs["y"].data_type
    if result.is_float:
        return np.array(limits(compute)[0], compute.numpy)
    return np.array(limits(result)[0] if result.is_integer else 0, compute.numpy)


def pool_gradient(op: ResampleBwd, node: NodeInfo, inputs: Ports) -> Ports:
    """Every cell of a window gets its share, and what padding gets is cut off."""
    (dy,), dim = operands(node, inputs["dy"]), node.outputs["dx"].dim
    geometry, size = (op.window, op.stride, op.pre_padding), math.prod(op.window)
    positions = np.arange(math.prod(dim[2:])).reshape(1, 1, *dim[2:])
    places = np.moveaxis(windows(positions, dy.shape[2:], *geometry, fill=-1).reshape(*dy.shape[2:], size), -1, 0)
    if op.resample_mode is ResampleMode.MAXPOOL:
        index = inputs["index"].astype(np.int64)
        names = places if op.index_mode is IndexMode.FLAT else np.arange(size)
        return {"dx": overlaid((np.where(index == name, dy, 0) for name in names), dim, *geometry)}
    counted = (places >= 0) | (op.resample_mode is ResampleMode.AVGPOOL_INCLUDE_PADDING)
    return {"dx": overlaid([dy / np.maximum(counted.sum(0), 1).astype(dy.dtype)] * size, dim, *geometry)}


def max_unpool(op: MaxUnpool, node: NodeInfo, inputs: Ports) -> Ports:
    x, dim = inputs["x"], node.outputs["y"].dim
    cost = max(math.prod(x.shape[2:]), math.prod(dim[2:]))
    return blockwise(node, partial(_scatter, op, dim[2:]), (x, inputs["index"]), dim[:2], cost)


def _scatter(op: MaxUnpool, plane: tuple[int, ...], x: Array, index: Array) -> Ports:
    is_flat = op.index_mode is IndexMode.FLAT
    counted_in = (op.index_plane or plane) if is_flat else op.window
    index = index.astype(np.int64)
    writes = (index >= 0) & (index < math.prod(counted_in))
    image, channel, *source = np.ix_(*map(np.arange, x.shape))
    target = list(np.unravel_index(np.where(writes, index, 0), counted_in))
    for axis, size in enumerate(plane):
        if not is_flat:
            target[axis] = target[axis] + source[axis] * op.stride[axis] - op.pre_padding[axis]
        writes &= (target[axis] >= 0) & (target[axis] < size)
    dim = (*x.shape[:2], *plane)
    cells = np.ravel_multi_index((image, channel, *target), dim, mode="clip")
    # Assignment leaves the order of repeated indices open, so each cell finds its last source. -1 picks a zero.
    last = np.full(math.prod(dim), -1)
    np.maximum.at(last, cells[writes], np.flatnonzero(writes))
    return {"y": np.append(x, convert(np.zeros(1), DataType.parse(x.dtype)))[last].reshape(dim)}
