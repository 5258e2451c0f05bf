"""What a converter works with.

A converter takes a Site and then every argument of its op, in the order of the schema. Its results need only the right
elements in row-major order: they are cast and reshaped for it. So arguments such as `keepdim`, `dtype` and
`memory_format`, which say only what form a result has, are honoured without being read.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch

from hipgraph.api import Graph
from hipgraph.graph.layout import Dims
from hipgraph.graph.structure import Operand
from hipgraph.graph.tensor import Scalar, Tensor
from hipgraph.torch.forms import UnsupportedError
from hipgraph.torch.segment import TYPES, unshaped

Converter = TypeVar("Converter", bound=Callable[..., Any])
CONVERTERS: dict[str, Callable[..., Any]] = {}


def converts(*names: str) -> Callable[[Converter], Converter]:
    """Registers a converter for ops named as "relu", "add.Tensor" or "prims.add"."""

    def register(converter: Converter) -> Converter:
        for name in names:
            full = name if name.startswith("prims.") else f"aten.{name}"
            CONVERTERS[full if full.count(".") == 2 else f"{full}.default"] = converter
        return converter

    return register


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(reason)


def per_axis(values: Sequence[int], count: int) -> Dims:
    """ATen lets one entry stand for every spatial axis."""
    return tuple(values) * (count if len(values) == 1 else 1)


@dataclass
class Site:
    g: Graph
    arguments: Sequence[Any]  # the op's, with a Form for each tensor
    results: Sequence[Any]  # their Forms
    unused: Collection[int]  # the results that nothing reads

    @property
    def dim(self) -> Dims:
        dim: Dims = self.results[0].dim
        return dim

    @property
    def dtype(self) -> torch.dtype:
        return self.results[0].dtype

    @property
    def wide(self) -> torch.dtype:
        """The type in which PyTorch computes the result."""
        return torch.float32 if self.dtype in (torch.float16, torch.bfloat16) else self.dtype

    def cast(self, x: Operand, dtype: torch.dtype) -> Tensor:
        require(dtype in TYPES, f"it is on {dtype}")
        if isinstance(x, Scalar):
            return self.g.cast(self.g.scalar(x), TYPES[dtype])
        return x if x.data_type is TYPES[dtype] else self.g.cast(x, TYPES[dtype])

    def promoted(self, x: Operand) -> Operand:
        """An operand of arithmetic. Numbers stay weak, and a wider scalar is not rounded to 16 bits."""
        if isinstance(x, Scalar):
            return x
        is_wider = x.data_type in (TYPES[torch.float32], TYPES[torch.float64])
        return self.cast(x, self.wide if is_wider else self.dtype)

    def widened(self, x: Operand) -> Tensor:
        """An operand of a formula of several nodes, which must not round between them."""
        return self.cast(x, self.wide)

    def setting(self, value: float) -> float:
        """A number that a node stores as float32."""
        with np.errstate(over="ignore"):
            require(self.dtype.is_floating_point, "it is on integers")
            require(self.dtype is not torch.float64 or float(np.float32(value)) == value, "a setting needs float64")
        return value

    def reshape(self, x: Tensor, dim: Sequence[int]) -> Tensor:
        """Reshapes that undo each other leave nothing, so they cannot come between nodes that would fuse."""
        if x.dim == tuple(dim):
            return x
        source = unshaped(x)
        return source if source.dim == tuple(dim) else self.g.reshape(source, dim)

    def broadcast(self, x: Tensor, dim: Sequence[int]) -> Tensor:
        return x if x.dim == tuple(dim) else self.g.broadcast_to(x, dim)

    def full(self, value: Operand, dim: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self.broadcast(self.cast(value, dtype), dim)

    def positions(self, dim: Sequence[int], axis: int) -> Tensor:
        """0, 1, ... along one axis of `dim`, with size 1 on the others."""
        line = [size if other == axis % len(dim) else 1 for other, size in enumerate(dim)]
        return self.cast(self.g.gen_index(self.full(0, line, torch.int32), axis % len(dim)), torch.int64)

    def slice(self, x: Tensor, axis: int, start: int | None, stop: int | None, step: int = 1) -> Tensor:
        if range(x.dim[axis])[start:stop:step] == range(x.dim[axis]):
            return x
        entries: list[Any] = [(None, None, None)] * len(x.dim)
        entries[axis] = start, stop, step
        starts, stops, steps = zip(*entries, strict=True)
        return self.g.slice(x, starts, stops, steps)
