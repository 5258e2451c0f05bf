"""Ops whose positions come from a tensor."""

import math
from collections.abc import Sequence

import torch

from hipgraph.graph.structure import Operand
from hipgraph.graph.tensor import Tensor
from hipgraph.torch.converters.site import Site, converts, require
from hipgraph.torch.converters.views import permute


@converts("embedding")
def embedding(at: Site, table: Tensor, index: Tensor, *gradient_settings: object) -> Tensor:
    return at.g.gather(table, index)


@converts("index_select")
def index_select(at: Site, x: Tensor, axis: int, index: Tensor) -> Tensor:
    return at.g.gather(x, index, axis)


@converts("gather")
def gather(at: Site, x: Tensor, axis: int, index: Tensor, sparse_grad: bool) -> Tensor:
    for other, size in enumerate(index.dim):
        if other != axis % len(x.dim):
            x = at.slice(x, other, 0, size)
    return at.g.take_along_axis(x, index, axis)


@converts("index.Tensor", "_unsafe_index.Tensor")
def index(at: Site, x: Tensor, indices: Sequence[Tensor | None]) -> Tensor:
    """The indexed axes are merged into one. They stay in place if they are adjacent, and else go to the front."""
    require(not any(map(_is_mask, at.arguments[1])), "its index is a mask")
    given = {axis: index for axis, index in enumerate(indices) if index}
    first, *later = given
    if not later:
        return at.g.gather(x, given[first], first)
    flat = at.cast(0, torch.int64)
    for axis, index in given.items():
        flat = flat * x.dim[axis] + at.g.binary_select(index + x.dim[axis], index, at.g.cmp_lt(index, 0))
    place = first if later[-1] - first == len(later) else 0
    others = [axis for axis in range(len(x.dim)) if axis not in given]
    dim = [x.dim[axis] for axis in others]
    dim.insert(place, math.prod(x.dim[axis] for axis in given))
    return at.g.gather(at.reshape(permute(at, x, [*others[:place], *given, *others[place:]]), dim), flat, place)


@converts("scatter.value", "scatter.src")
def scatter(at: Site, x: Tensor, axis: int, index: Tensor, values: Operand) -> Tensor:
    """One cell of each line, as a loss's gradient or a one-hot code has, needs only a comparison."""
    lines = list(x.dim)
    lines[axis] = 1
    require(index.dim == tuple(lines) == getattr(values, "dim", index.dim), "it does not set one cell of each line")
    return at.g.binary_select(at.cast(values, at.dtype), x, at.g.cmp_eq(at.positions(x.dim, axis), index))


@converts("index_put")
def index_put(at: Site, x: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool) -> Tensor:
    require(len(indices) == 1 and _is_mask(at.arguments[1][0]) and values.dim == (1,), "it scatters")
    mask = at.reshape(indices[0], indices[0].dim + (1,) * (len(x.dim) - len(indices[0].dim)))
    return at.g.binary_select(x + values if accumulate else at.cast(values, at.dtype), x, mask)


def _is_mask(form: object) -> bool:
    return getattr(form, "dtype", None) in (torch.bool, torch.uint8)
