"""Tensors made from numbers. Their dims, type and device are those of the expected result."""

from functools import partial
from typing import Any

import torch

from hipgraph.graph.structure import Operand
from hipgraph.graph.tensor import Scalar, Tensor
from hipgraph.torch.converters.site import Site, converts


@converts("scalar_tensor")
def filled(at: Site, value: Operand, *form: Any) -> Tensor:
    return at.full(value, at.dim, at.dtype)


def _constant(value: int, at: Site, *form: Any) -> Tensor:
    return filled(at, value)


converts("ones", "ones_like", "new_ones")(partial(_constant, 1))
converts("zeros", "zeros_like", "new_zeros")(partial(_constant, 0))
converts("empty.memory_format", "empty_like", "empty_strided", "new_empty", "new_empty_strided")(partial(_constant, 0))


@converts("full", "full_like", "fill.Scalar", "fill.Tensor")
def full(at: Site, model: object, value: Operand, *form: Any) -> Tensor:
    return filled(at, value)


@converts("new_full")
def new_full(at: Site, model: object, size: object, value: Scalar, *form: Any) -> Tensor:
    return filled(at, value)


@converts("arange.start_step")
def arange(at: Site, start: Scalar, end: object, step: Scalar, *form: Any) -> Tensor:
    index = at.positions(at.dim, 0)
    if isinstance(start, float) or isinstance(step, float):
        index = at.cast(index, torch.float64)  # as PyTorch does, so that a long range does not drift
    return index if (start, step) == (0, 1) else index * step + start


@converts("prims.iota")
def iota(at: Site, length: int, start: int, step: int, *form: Any) -> Tensor:
    return arange(at, start, None, step)
