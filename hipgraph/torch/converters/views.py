"""Views and copies, whose elements come from positions that are known when the plan is built."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from hipgraph.graph import layout
from hipgraph.graph.layout import Shape
from hipgraph.graph.structure import Operand
from hipgraph.graph.tensor import Scalar, Tensor
from hipgraph.torch.converters.site import Site, converts, require


@converts("alias", "detach", "clone", "lift_fresh", "lift_fresh_copy", "_to_copy", "view", "_unsafe_view")
@converts("squeeze", "squeeze.dim", "squeeze.dims", "unsqueeze", "prims.convert_element_type", "prims.clone")
@converts("prims.squeeze", "prims.collapse_view", "prims.split_dim", "prims.reshape", "prims.view_of")
def same_elements(at: Site, x: Tensor, *form: Any) -> Tensor:
    return x


@converts("permute", "prims.transpose")
def permute(at: Site, x: Tensor, axes: Sequence[int]) -> Tensor:
    order = [axis % len(x.dim) for axis in axes]
    return x if order == sorted(order) else at.g.transpose(x, order)


@converts("transpose.int", "t")
def transpose(at: Site, x: Tensor, first: int = 0, second: int = -1) -> Tensor:
    axes = list(range(len(x.dim)))
    axes[first], axes[second] = axes[second], axes[first]
    return permute(at, x, axes)


@converts("expand")
def expand(at: Site, x: Tensor, size: Sequence[int], implicit: bool) -> Tensor:
    return at.broadcast(x, at.dim)


@converts("prims.broadcast_in_dim")
def broadcast_in_dim(at: Site, x: Tensor, size: Sequence[int], axes: Sequence[int]) -> Tensor:
    kept = dict(zip(axes, x.dim, strict=False))
    return at.broadcast(at.reshape(x, [kept.get(axis, 1) for axis in range(len(at.dim))]), at.dim)


@converts("copy")
def copy(at: Site, target: Tensor, source: Tensor, non_blocking: bool) -> Tensor:
    return at.full(source, at.dim, at.dtype)


@converts("repeat")
def repeat(at: Site, x: Tensor, counts: Sequence[int]) -> Tensor:
    dim = (1,) * (len(counts) - len(x.dim)) + x.dim
    spread = at.reshape(x, [n for size in dim for n in (1, size)])
    return at.broadcast(spread, [n for pair in zip(counts or [1], dim, strict=True) for n in pair])


converts("slice.Tensor")(Site.slice)


@converts("select.int")
def select(at: Site, x: Tensor, axis: int, index: int) -> Tensor:
    return at.slice(x, axis, index, index + 1 or None)


@converts("split.Tensor", "split_with_sizes", "unsafe_split.Tensor", "unsafe_split_with_sizes")
def split(at: Site, x: Tensor, sizes: object, axis: int) -> list[Tensor | None]:
    lengths = [form.shape[axis] for form in at.results]
    return [at.slice(x, axis, end - n, end) if n else None for n, end in zip(lengths, accumulate(lengths), strict=True)]


@converts("unbind.int")
def unbind(at: Site, x: Tensor, axis: int) -> list[Tensor]:
    return [select(at, x, axis, index) for index in range(x.dim[axis])]


@converts("flip", "prims.rev")
def flip(at: Site, x: Tensor, axes: Sequence[int]) -> Tensor:
    for axis in axes:
        x = at.slice(x, axis, None, None, -1)
    return x


@converts("as_strided")
def as_strided(at: Site, x: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None) -> Tensor:
    source, result = at.arguments[0], at.results[0]
    require(offset is None or source.offset is not None, "its operand's offset varies")
    start = 0 if offset is None else offset - source.offset
    if not start and source.dim == result.dim and layout.same_strides(x.dim, source.stride, result.stride):
        return x
    memory = Shape(source.dim, source.stride)
    reach = start + layout.span(Shape(result.dim, result.stride))
    require(layout.is_dense(memory) and start >= 0 and reach <= layout.span(memory), "it may read outside its operand")
    index = at.cast(start, torch.int64)
    for axis, step in enumerate(stride):
        index += at.positions(size, axis) * step
    return at.g.gather(at.reshape(permute(at, x, layout.axis_order(source.stride)), [layout.span(memory)]), index)


@converts("as_strided_scatter")
def as_strided_scatter(
    at: Site, x: Tensor, part: Tensor, size: Sequence[int], stride: Sequence[int], offset: int | None
) -> Tensor:
    """The gradient of an `as_strided` that only reorders, as follows a channels-last global pool."""
    view, target = Shape(part.dim, tuple(stride) or (1,)), at.arguments[0]
    is_whole = target.dim == (layout.span(view),) and target.stride == (1,) and target.offset == (offset or 0) == 0
    require(is_whole and layout.is_dense(view), "it does not fill its operand")
    return permute(at, part, layout.axis_order(view.stride))


@converts("unfold")
def unfold(at: Site, x: Tensor, axis: int, size: int, step: int) -> Tensor:
    axis %= len(x.dim)
    grid = (at.dim[axis], size)
    windows = at.g.gather(x, at.positions(grid, 0) * step + at.positions(grid, 1), axis)
    return permute(at, windows, [*range(axis + 1), *range(axis + 2, len(windows.dim)), axis + 1])


@converts("cat", "prims.cat")
def cat(at: Site, tensors: Sequence[Tensor], axis: int) -> Tensor:
    parts = [at.cast(x, at.dtype) for x, form in zip(tensors, at.arguments[0], strict=True) if not form.is_empty]
    return at.g.concat(parts, axis) if len(parts) > 1 else parts[0]


def _pad(mode: str, at: Site, x: Tensor, widths: Sequence[int], value: Scalar = 0) -> Tensor:
    """`widths` come in pairs from the last axis backward, and negative ones crop."""
    before, after = ([0] * (len(x.dim) - len(widths) // 2) + list(widths[side::2])[::-1] for side in (0, 1))
    require(mode == "constant" or min(widths) >= 0, "it crops")
    for axis, (low, high) in enumerate(zip(before, after, strict=True)):
        x = at.slice(x, axis, max(-low, 0), high if high < 0 else None)
    return at.g.pad(x, [max(n, 0) for n in before], [max(n, 0) for n in after], mode, value)


converts("constant_pad_nd")(partial(_pad, "constant"))
converts(*(f"reflection_pad{rank}d" for rank in (1, 2, 3)))(partial(_pad, "reflect"))
converts(*(f"replication_pad{rank}d" for rank in (1, 2, 3)))(partial(_pad, "edge"))


@converts("slice_backward")
def slice_backward(
    at: Site, dy: Tensor, size: Sequence[int], axis: int, start: int | None, stop: int | None, step: int
) -> Tensor:
    cells = range(size[axis])[start:stop:step]
    require(cells, "the slice is empty")
    before, after, between = ([0] * len(size) for _ in range(3))
    before[axis], after[axis], between[axis] = cells[0], size[axis] - 1 - cells[-1], step - 1
    return dy if dy.dim == tuple(size) else at.g.pad(dy, before, after, interior=between)


@converts("slice_scatter")
def slice_scatter(at: Site, x: Tensor, part: Tensor, axis: int, *cells: Any) -> Operand:
    marks = at.full(True, part.dim, torch.bool)
    placed, mask = (slice_backward(at, y, x.dim, axis, *cells) for y in (at.cast(part, at.dtype), marks))
    return at.g.binary_select(placed, x, mask)
