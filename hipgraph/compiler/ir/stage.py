"""Buffers, and the stages that fill them. A kernel is a stage into which others were fused."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple

from numpy.typing import NDArray

from hipgraph.compiler.ir.algebra import substitute
from hipgraph.compiler.ir.expr import FALSE, MOST_REMEMBERED, TRUE, Expr, Type, const, node, postorder, remembered, var
from hipgraph.compiler.ir.reducer import picks
from hipgraph.graph.lazy import fill_in, lazy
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
        shape, strides = _dense(tuple([dim.hi for dim in dims]), None if order is None else tuple(order))
        return cls(tuple(dims), strides, TensorInfo(*shape, data_type))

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
        return _axis_order(self.tensor.stride)

    def load(self, position: Iterable[Expr], mask: Expr = TRUE) -> Expr:
        type = Type.of(self.data_type)
        return const(0, type) if mask is FALSE else node("load", type, (mask, *position), self)

    def offset(self, position: Sequence[Expr]) -> Expr:
        """In elements, from the lowest address."""
        origin = [(dim - 1) * -s for dim, s in zip(self.dims, self.tensor.stride, strict=True) if s < 0]
        return sum(origin, _dot(*position, *self.strides))


_axis_order = lru_cache(MOST_REMEMBERED)(layout.axis_order)


@lru_cache(MOST_REMEMBERED)
def _dense(dim: tuple[int, ...], order: tuple[int, ...] | None) -> tuple[layout.Shape, tuple[Expr, ...]]:
    shape = layout.packed(dim, order)
    return shape, tuple(map(const, shape.stride))


@remembered
def _dot(*vectors: Expr) -> Expr:
    """Of the first half with the second."""
    rank = len(vectors) // 2
    return sum((a * b for a, b in zip(vectors[:rank], vectors[rank:], strict=True)), const(0))


class Writes(Enum):
    ALL = "every element of the buffer, once"
    SOME = "some elements; other stages write the rest"
    LARGEST = "a scatter of int32 in which the largest wins, whatever the order of the writers"

    __hash__ = object.__hash__  # Enum's own runs in Python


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


class Window(NamedTuple):
    """The vars of a contraction that is a 2-D convolution: its left side moves only with pixel * stride + tap."""

    image: Expr
    pixel: tuple[Expr, ...]
    group: Expr
    filter: Expr  # in the group, as is the channel
    taps: tuple[Expr, ...]
    channel: Expr
    stride: tuple[int, ...]
    data_type: DataType  # of both sides
    weights: Buffer | None = None  # a copy of the right side, in the layout that the target asked for
    source: Expr | None = None  # if the left side is itself a sum of products: the var that it sums over


@dataclass(frozen=True, eq=False)
class Stage:
    """For each point of `outer`: the reductions, then each store at every point of the `inner` vars it uses."""

    outer: tuple[Expr, ...]
    inner: tuple[Expr, ...]
    stores: tuple[Store, ...]
    nodes: tuple[NodeInfo, ...]
    is_contraction: bool = False  # it is a sum of products, or attention's chain of two
    window: Window | None = None  # if it is for the provider's own window kernel, which needs its vars kept
    is_backward: bool = False  # its groups should start from the last

    @property
    def roots(self) -> list[Expr]:
        return [expr for store in self.stores for expr in store.exprs]

    @lazy
    def exprs(self) -> list[Expr]:
        return postorder(self.roots)

    def borrow_exprs(self, sources: Iterable["Stage"]) -> None:
        """Fills in `exprs` without another walk through what it has taken unchanged from the maps `sources`."""
        known = {}
        for source in sources:
            value, exprs = source.stores[0].value, source.exprs.copy()
            while exprs[-1] is not value:  # what only its mask or position has
                exprs.pop()
            known[value] = exprs
        fill_in(self, "exprs", postorder(self.roots, known=known))

    @lazy
    def loads(self) -> list[Expr]:
        return [expr for expr in self.exprs if expr.op == "load"]

    @lazy
    def reductions(self) -> list[Expr]:
        return [expr for expr in self.exprs if expr.op == "reduce"]

    @lazy
    def nested_reductions(self) -> list[Expr]:
        """Those that run anew for each term of another."""
        return [reduction for reduction in self.reductions if not reduction.vars <= set(self.outer)]

    @property
    def early_loads(self) -> list[Expr]:
        """Those outside the reductions that need none of their results."""
        outside = (expr for expr in postorder(self.roots, lambda e: e.op == "reduce") if expr.op == "load")
        return [load for load in outside if all(expr.op != "reduce" for expr in postorder([load]))]

    @lazy
    def scatters(self) -> bool:
        return any(store.writes is not Writes.ALL for store in self.stores)

    @lazy
    def reads(self) -> list[Buffer]:
        packed = [self.window.weights] if self.window and self.window.weights else []
        return [*{expr.attr: None for expr in self.exprs if expr.op == "load"}, *packed]

    @lazy
    def writes(self) -> list[Buffer]:
        return [store.buffer for store in self.stores]

    @lazy
    def buffers(self) -> list[Buffer]:
        """Each once, in the order of a kernel's parameters."""
        return [*dict.fromkeys(self.writes + self.reads)]

    @property
    def bound_exprs(self) -> list[Expr]:
        """The operations that would be others on other buffers."""
        return [expr for expr in self.exprs if expr.args and not expr.is_pure]

    @lazy
    def form(self) -> Hashable:
        """Equal for stages that differ only in which tensors they touch and in their nodes."""
        form: list[Hashable] = [self.outer, self.inner, self.is_contraction, self.window is None, self.is_backward]
        places: dict[Any, Hashable] = {}  # in `form`, which stand for the buffers and for what is bound to them
        for b in self.buffers:
            places[b] = len(form)
            form.append((b.data_type, b.dims, b.strides, b.tensor.dim, b.tensor.stride, b.tensor.alignment))
        for expr in self.bound_exprs:
            places[expr] = len(form)
            label = places[expr.attr] if expr.op == "load" else None if expr.op == "mod" else expr.attr
            form.append((expr.op, expr.type, label, *map(places.get, expr.args, expr.args)))
        for store in self.stores:
            exprs = store.exprs
            form.append((places[store.buffer], store.writes, *map(places.get, exprs, exprs)))
        return tuple(form)

    @property
    def is_map(self) -> bool:
        """Whether it gives each element of one buffer as a plain expression of that element's position."""
        store = self.stores[0]
        if len(self.stores) > 1 or self.inner or store.mask is not TRUE or store.writes is not Writes.ALL:
            return False
        return all(p.op == "var" or p.is_const for p in store.position) and not self.reductions

    @property
    def is_plain(self) -> bool:
        """Whether it fills one buffer, with one element for each point and an axis for each var."""
        store = self.stores[0]
        is_whole = self.visits_once(store.position) and store.mask is TRUE
        return len(self.stores) == 1 and is_whole and not (self.inner or self.scatters)

    def visits_once(self, position: Sequence[Expr]) -> bool:
        """Whether `position` has an axis for each outer var, and no other that moves."""
        return len(loops(position)) == len(self.outer) and set(loops(position)) == set(self.outer)

    def value_at(self, position: Sequence[Expr], prefix: str) -> Expr:
        """What a plain stage with one sum stores at `position`. The sum's vars get new names, so none is captured."""
        (store,), (reduction,) = self.stores, self.reductions
        reducer, variables = reduction.attr
        renamed = {old: var(f"{prefix}{number}", old.extent) for number, old in enumerate(variables)}
        total = reducer.over(renamed.values(), *substitute(reduction.args, renamed))
        (value,) = substitute([store.value], dict(zip(picks(reduction), total, strict=True)))
        place = {axis: p for axis, p in zip(store.position, position, strict=True) if not axis.is_const}
        return substitute([value], place)[0]

    def mapped(self, change: Callable[[list[Expr]], list[Expr]]) -> "Stage":
        """The stage with its roots replaced by `change(roots)`."""
        roots = self.roots
        return self if (changed := change(roots)) == roots else self.with_roots(changed, self.nodes)

    def with_roots(self, roots: Iterable[Expr], nodes: tuple[NodeInfo, ...]) -> "Stage":
        new = iter(roots)
        stores = [
            Store(
                s.buffer, value=next(new), mask=next(new), position=tuple(islice(new, len(s.position))), writes=s.writes
            )
            for s in self.stores
        ]
        return Stage(self.outer, self.inner, tuple(stores), nodes, self.is_contraction, self.window, self.is_backward)

    def substituted(self, replacements: Mapping[Expr, Expr]) -> "Stage":
        return self.mapped(lambda roots: substitute(roots, replacements))


def loops(axes: Iterable[Expr]) -> tuple[Expr, ...]:
    """The axes that are not the constant 0."""
    return tuple([axis for axis in axes if not axis.is_const])


def points(variables: Iterable[Expr]) -> int:
    """How many points the vars span, at most."""
    count = 1
    for variable in variables:
        count *= variable.hi + 1
    return count
