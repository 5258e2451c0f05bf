"""Ops that ask for a shape, or rearrange a tensor by its shape alone."""

import itertools
import math

import numpy as np

from hipgraph.errors import InvalidGraphError
from hipgraph.onnx import views
from hipgraph.onnx.operators.registry import Context, converts, one_of
from hipgraph.onnx.values import Value, call, filled, known, select
from hipgraph.onnx.views import Integers, axes_of, axis_of, ints


@converts("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return known(x.shape[start:end], np.int64)


@converts("Size")
def size_of(x: Value) -> Value:
    return known(x.size, np.int64)


@converts("Reshape")
def reshape(x: Value, shape: Integers, *, allowzero: int = 0) -> Value:
    if min(sizes := ints(shape), default=0) < -1:
        raise InvalidGraphError(f"shape {list(sizes)} has a size below -1")
    return views.reshape(x, [size if size or allowzero else x.shape[axis] for axis, size in enumerate(sizes)])


@converts("Flatten")
def flatten(x: Value, *, axis: int) -> Value:
    return views.matrix(x, axis if axis == x.rank else axis_of(x, axis))


@converts("Squeeze")
def squeeze(x: Value, axes: Integers | None = None) -> Value:
    return views.reshape(x, views.outline(x).squeeze(None if axes is None else ints(axes)).shape)


@converts("Unsqueeze")
def unsqueeze(x: Value, axes: Integers) -> Value:
    return views.reshape(x, np.expand_dims(views.outline(x), ints(axes)).shape)


@converts("Transpose")
def transpose(x: Value, *, perm: list[int] | None = None) -> Value:
    return views.transpose(x, reversed(range(x.rank)) if perm is None else perm)


@converts("Expand")
def expand(x: Value, shape: Value) -> Value:
    return views.broadcast(x, np.broadcast_shapes(x.shape, ints(shape)))


@converts("Tile")
def tile(x: Value, repeats: Value) -> Value:
    pairs = list(zip(ints(repeats), x.shape, strict=True))
    spread = views.reshape(x, [size for own in x.shape for size in (1, own)])
    return views.reshape(views.broadcast(spread, sum(pairs, ())), map(math.prod, pairs))


@converts("Concat")
def concat(*parts: Value, axis: int) -> Value:
    return views.concat(parts, axis_of(parts[0], axis))


@converts("Split")
def split_into(
    x: Value, split: Integers | None = None, *, axis: int, num_outputs: int | None = None, node: Context
) -> list[Value]:
    axis = axis_of(x, axis)
    size, count = x.shape[axis], num_outputs or len(node.outputs)
    if count > len(node.outputs):
        raise InvalidGraphError(f"num_outputs is {count}, but it names {len(node.outputs)} results")
    if split is None:
        edges = [min(place * -(-size // count), size) for place in range(count + 1)]
    else:
        edges = [0, *itertools.accumulate(ints(split))]
        if edges[-1] != size or edges != sorted(edges):
            raise InvalidGraphError(f"sizes {list(ints(split))} do not add up to {size}")
    return [views.cut(x, {axis: slice(*ends)}) for ends in itertools.pairwise(edges)]


@converts("Slice")
def slice_of(
    x: Value, starts: Integers, ends: Integers, axes: Integers | None = None, steps: Integers | None = None
) -> Value:
    count, cuts = len(ints(starts)), {}
    places, strides = axes_of(x, range(count) if axes is None else axes), (1,) * count if steps is None else ints(steps)
    for axis, start, end, step in zip(places, ints(starts), ints(ends), strides, strict=True):
        # Going backwards from before the first element, Python takes nothing, and ONNX takes that element.
        cuts[axis] = slice(max(start, -x.shape[axis]), end, step)
    return views.cut(x, cuts)


@converts("Pad")
def pad(x: Value, pads: Integers, value: Value | float | None = None, axes: Value | None = None, *, mode: str) -> Value:
    one_of("mode", mode, "constant", "reflect", "edge", "wrap")
    before, after = widths = np.zeros((2, x.rank), np.int64)
    widths[:, list(axes_of(x, axes))] = np.reshape(ints(pads), (2, -1))
    ends = zip(before.tolist(), after.tolist(), strict=True)
    x = views.cut(x, {axis: slice(max(-a, 0), b if b < 0 else None) for axis, (a, b) in enumerate(ends)})
    before, after = widths.clip(0)
    if not (before.any() or after.any()):
        return x
    if mode != "constant" or value is None or (isinstance(value, Value) and not value.size):
        return call("pad", x, before, after, mode)
    if isinstance(value, Value) and not value.is_known:
        inside = call("pad", filled(x.shape, True, bool), before, after)
        return select(inside, call("pad", x, before, after), views.reshape(value, ()))
    return call("pad", x, before, after, mode, value.item() if isinstance(value, Value) else value)


@converts("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (n, _, h, w), b = x.shape, blocksize
    if one_of("mode", mode, "DCR", "CRD") == "DCR":
        blocks = views.transpose(views.reshape(x, (n, b, b, -1, h, w)), (0, 3, 4, 1, 5, 2))
    else:
        blocks = views.transpose(views.reshape(x, (n, -1, b, b, h, w)), (0, 1, 4, 2, 5, 3))
    return views.reshape(blocks, (n, -1, h * b, w * b))


@converts("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    (n, c, h, w), b = x.shape, blocksize
    order = (0, 3, 5, 1, 2, 4) if one_of("mode", mode, "DCR", "CRD") == "DCR" else (0, 1, 3, 5, 2, 4)
    blocks = views.transpose(views.reshape(x, (n, c, h // b, b, w // b, b)), order)
    return views.reshape(blocks, (n, -1, h // b, w // b))
