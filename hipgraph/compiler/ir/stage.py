"""Buffers, and the stages that fill them. A kernel is a stage into which others were fused."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property
from typing import Any, NamedTuple

from numpy.typing import NDArray

from hipgraph.compiler.ir.algebra import substitute
from hipgraph.compiler.ir.expr import FALSE, TRUE, Expr, Type, const, node, postorder
from hipgraph.plugin import DataType, NodeInfo, TensorInfo, layout


@dataclass(eq=False, repr=False)
class Buffer:
    dims: tuple[Expr, ...]
    strides: tuple[Expr, ...]
    tensor: TensorInfo  # its largest form, and what steps declare
    is_external: bool = False  # someone outside the part reads it
    is_pinned: bool = False  # it exists for its layout, so it must not be inlined
    is_read_as_words: bool = False  # in a flat stage: its bytes are loaded four at a time, as int32

    @classmethod
    def temporary(cls, dims: Sequence[Expr], data_type: DataType, order: Sequence[int] | None = None) -> "Buffer":
        """Dense at its largest dims, with the axes in `order`."""
        shape = layout.packed([dim.hi for dim in dims], order)
        return cls(tuple(dims), tuple(map(const, shape.stride)), TensorInfo(*shape, data_type))

    @property
    def data_type(self) -> DataType:
        return DataType.INT32 if self.is_read_as_words else self.tensor.data_type

    @property
    def data(self) -> NDArray[Any] | None:
        return self.tensor.data

    @property
    def size(self) -> int:
        return math.prod(self.tensor.dim) // (4 if self.is_read_as_words else 1)

    @property
    def span(self) -> Expr:
        """The elements from its lowest address to its highest, at the dims of this call."""
        sizes = zip(self.dims, self.strides, self.tensor.stride, strict=True)
        span = sum(((dim - 1) * (stride if largest >= 0 else -stride) for dim, stride, largest in sizes), const(1))
        return span // 4 if self.is_read_as_words else span

    @property
    def order(self) -> tuple[int, ...]:
        return layout.axis_order(self.tensor.stride)

    def load(self, position: Iterable[Expr], mask: Expr = TRUE) -> Expr:
        type = Type.of(self.data_type)
        return const(0, type) if mask is FALSE else node("load", type, (mask, *position), self)

    def offset(self, position: Sequence[Expr]) -> Expr:
        """In elements, from the lowest address."""
        steps = (p * stride for p, stride in zip(position, self.strides, strict=True))
        origin = ((dim - 1) * -s for dim, s in zip(self.dims, self.tensor.stride, strict=True) if s < 0)
        return sum((*steps, *origin), const(0))


class Writes(Enum):
    ALL = "every element of the buffer, once"
    SOME = "some elements; other stages write the rest"
    LARGEST = "a scatter of int32 in which the largest wins, whatever the order of the writers"


class Store(NamedTuple):
    buffer: Buffer
    position: tuple[Expr, ...]
    value: Expr
    mask: Expr = TRUE
    writes: Writes = Writes.ALL

    @property
    def exprs(self) -> tuple[Expr, ...]:
        return (self.value, self.mask, *self.position)

    @property
    def vars(self) -> frozenset[Expr]:
        return frozenset().union(*(expr.vars for expr in self.exprs))


@dataclass(frozen=True, eq=False)
class Stage:
    """For each point of `outer`: the reductions, then each store at every point of the `inner` vars it uses."""

    outer: tuple[Expr, ...]
    inner: tuple[Expr, ...]
    stores: tuple[Store, ...]
    nodes: tuple[NodeInfo, ...]
    is_contraction: bool = False  # it is a sum of products, or attention's chain of two

    @property
    def roots(self) -> list[Expr]:
        return [expr for store in self.stores for expr in store.exprs]

    @cached_property
    def exprs(self) -> list[Expr]:
        return postorder(self.roots)

    @cached_property
    def loads(self) -> list[Expr]:
        return [expr for expr in self.exprs if expr.op == "load"]

    @cached_property
    def reductions(self) -> list[Expr]:
        return [expr for expr in self.exprs if expr.op == "reduce"]

    @cached_property
    def nested_reductions(self) -> list[Expr]:
        """Those that run anew for each term of another."""
        return [reduction for reduction in self.reductions if not reduction.vars <= set(self.outer)]

    @property
    def scatters(self) -> bool:
        return any(store.writes is not Writes.ALL for store in self.stores)

    @cached_property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(load.attr for load in self.loads))

    @property
    def writes(self) -> list[Buffer]:
        return [store.buffer for store in self.stores]

    @property
    def is_map(self) -> bool:
        """Whether it gives each element of one buffer as a plain expression of that element's position."""
        store = self.stores[0]
        is_plain = all(p.op == "var" or p.is_const for p in store.position) and store.mask is TRUE
        return len(self.stores) == 1 and is_plain and not (self.inner or self.reductions or self.scatters)

    def mapped(self, change: Callable[[list[Expr]], list[Expr]]) -> "Stage":
        """The stage with its roots replaced by `change(roots)`."""
        new = iter(change(self.roots))
        stores = tuple(
            store._replace(value=next(new), mask=next(new), position=tuple(next(new) for _ in store.position))
            for store in self.stores
        )
        return replace(self, stores=stores)

    def substituted(self, replacements: Mapping[Expr, Expr]) -> "Stage":
        return self.mapped(lambda roots: substitute(roots, replacements))


def loops(axes: Iterable[Expr]) -> tuple[Expr, ...]:
    """The axes that are not the constant 0."""
    return tuple(axis for axis in axes if not axis.is_const)


def points(variables: Iterable[Expr]) -> int:
    """How many points the vars span, at most."""
    return math.prod(variable.hi + 1 for variable in variables)
