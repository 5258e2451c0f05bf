"""Override shapes: inferring the rest of a graph from its inputs, and finding which sizes vary."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from hipgraph.errors import ExecutionError, InvalidGraphError
from hipgraph.graph import layout
from hipgraph.graph.layout import Dims, Shape
from hipgraph.graph.node import Node
from hipgraph.graph.structure import GraphStructure
from hipgraph.graph.tensor import Tensor
from hipgraph.graph.validation import infer_shapes
from hipgraph.ops.adjoint import Adjoint
from hipgraph.plugin import GraphView, Size, Sizes, TensorInfo
from hipgraph.runtime.adjoints import ChosenDims, forward_first

WIDEST_VECTOR = 16  # elements; knowing a larger divisor of a size would gain nothing


def check_override(declared: TensorInfo, shape: Shape) -> Shape:
    """Applies hipDNN's rules. Returns the shape with the meaningless strides of size-1 axes made regular."""
    problem = None
    if not len(shape.dim) == len(shape.stride) == len(declared.dim):
        problem = f"its rank must stay {len(declared.dim)}"
    elif not all(0 < d <= limit for d, limit in zip(shape.dim, declared.dim, strict=True)):
        problem = f"each dim must be positive and at most the declared {declared.dim}"
    else:
        axes = list(zip(shape.dim, shape.stride, declared.stride, strict=True))
        shape = _regular(shape, declared.shape)
        rows = _dense(declared.shape, shape.dim) if declared.ragged_offset_uid is not None else None
        orders = [[a for a in layout.axis_order(s) if shape.dim[a] > 1] for s in (shape.stride, declared.stride)]
        if any(stride != regular and min(stride, regular) < 1 for d, stride, regular in axes if d > 1):
            problem = "a stride that changes must be positive"
        elif orders[0] != orders[1]:
            problem = f"its axes must keep the order of the declared strides {declared.stride}"
        elif layout.span(shape) > layout.span(declared.shape):
            problem = "it must not span more memory than it was declared with"
        elif rows and not layout.same_strides(shape.dim, shape.stride, rows.stride):
            problem = "it is ragged, so its strides must leave no gaps"
        else:
            shape = rows or shape
    if problem:
        raise ExecutionError(
            f"tensor {declared} cannot be overridden to dims {shape.dim} and strides {shape.stride}: {problem}",
            "INVALID_VALUE",
        )
    return shape


def _regular(shape: Shape, declared: Shape) -> Shape:
    """Size-1 axes keep their declared strides, so that no kernel is rebuilt for a stride that means nothing."""
    axes = zip(shape.dim, shape.stride, declared.stride, strict=True)
    return Shape(shape.dim, tuple(stride if d > 1 else regular for d, stride, regular in axes))


def _dense(declared: Shape, dim: Dims) -> Shape:
    """The layout of a ragged tensor, whose offsets count in the stride of its rows even if it has only one."""
    return declared if dim == declared.dim else layout.like(declared, dim)


class Reshaper:
    """Runs the shape rules again on a private copy of a validated graph."""

    def __init__(self, graph: GraphStructure) -> None:
        self._graph = graph.copy()
        self._limits = {tensor: tensor.shape for tensor in self._graph.tensors}
        self._ruled: dict[Tensor, Dims] = {}  # what the rules alone give at the limits; the user chose any other dim
        self._nodes = forward_first(self._graph.nodes)
        self._chosen: dict[Node, ChosenDims] = {}
        earlier: dict[Node, None] = {}
        for node in self._nodes:
            if isinstance(node.op, Adjoint) and node.op.has_chosen_dims(node):
                self._chosen[node] = ChosenDims(node.op, node, earlier, self._limits)
            earlier[node] = None
        for node in self._nodes:
            node.op = node.op.pinned(node)
            with suppress(InvalidGraphError):
                self._ruled |= _ruled_dims(node)
            for tensor in node.outputs.values():
                tensor.declared.data_type, tensor.declared.dim = tensor.data_type, self._limits[tensor].dim

    def view(self, given: Mapping[int | None, Shape]) -> GraphView:
        """The graph with the `given` tensors, by uid, reshaped. Virtual tensors keep their strides."""
        for tensor, limit in self._limits.items():
            if tensor.producer is None:
                tensor.declared.dim, tensor.declared.stride = given.get(tensor.uid, limit)
        try:
            for node in self._nodes:
                bound = {tensor: given[tensor.uid].dim for tensor in node.outputs.values() if tensor.uid in given}
                for tensor, dim in self._dims(node, bound).items():
                    tensor.declared.dim, tensor.declared.stride = self._shape(tensor, dim, given.get(tensor.uid))
            return GraphView.of(self._graph).pruned()
        except InvalidGraphError as error:
            raise ExecutionError(f"the overridden shapes do not fit together: {error}", error.status) from None

    def _dims(self, node: Node, bound: Mapping[Tensor, Dims]) -> dict[Tensor, Dims]:
        """A result's dims follow the rules, except those that the user chose, which only `bound` changes."""
        if node in self._chosen:
            return {tensor: self._chosen[node].at(bound.get(tensor)) for tensor in node.outputs.values()}
        dims = {tensor: bound.get(tensor, self._limits[tensor].dim) for tensor in node.outputs.values()}
        for tensor, ruled in _ruled_dims(node).items() if self._ruled.keys() >= dims.keys() else ():
            if len(ruled) >= len(dims[tensor]):  # statistics may omit their last axes
                axes = zip(ruled, dims[tensor], self._ruled[tensor], self._limits[tensor].dim, strict=False)
                dims[tensor] = tuple(now if before == most else chosen for now, chosen, before, most in axes)
        return dims

    def _shape(self, tensor: Tensor, dim: Dims, given: Shape | None) -> Shape:
        limit = self._limits[tensor]
        if any(d > most for d, most in zip(dim, limit.dim, strict=True)):
            raise InvalidGraphError(f"tensor {tensor} would grow from {limit.dim} to {dim}")
        if given and given.dim != dim:
            raise InvalidGraphError(f"tensor {tensor} is given as {given.dim}, but the inputs give {dim}")
        if given:
            return given
        if tensor.ragged_offset:
            return _dense(limit, dim)
        # Only a positive stride can be a launch argument.
        keeps_strides = tensor.is_virtual or dim == limit.dim or min(limit.stride) < 1
        return Shape(dim, limit.stride) if keeps_strides else _regular(layout.like(limit, dim), limit)


def _ruled_dims(node: Node) -> dict[Tensor, Dims]:
    for tensor in node.outputs.values():
        tensor.declared.dim = ()
    infer_shapes(node)
    return {tensor: tensor.dim for tensor in node.outputs.values()}


class SizePattern:
    """Which dims and strides vary, and which vary together, judged by the shapes seen so far.

    Sizes that were always equal share a launch argument, and one that never changed is a constant.
    A call that breaks the pattern refines it, so the shape rules need no symbolic arithmetic.
    """

    def __init__(self, observations: Sequence[Sequence[int]], first_slot: int) -> None:
        self._observations, self._first_slot = observations, first_slot
        symbols: dict[tuple[int, ...], Size] = {}
        self._entries: list[int | Size] = []
        for history in zip(*observations, strict=True):
            if len(set(history)) > 1 and history not in symbols:
                symbols[history] = Size(first_slot + len(symbols), max(history), math.gcd(WIDEST_VECTOR, *history))
            self._entries.append(symbols.get(history, history[0]))

    @classmethod
    def of(cls, *views: GraphView) -> "SizePattern":
        return cls([_flatten(view) for view in views], len(views[0].scalar_slots))

    def refined(self, view: GraphView) -> "SizePattern":
        return SizePattern([*self._observations, _flatten(view)], self._first_slot)

    def arguments(self, view: GraphView) -> tuple[int, ...] | None:
        """The launch arguments that give `view`, or None if it breaks the pattern."""
        values: dict[int, int] = {}
        for entry, size in zip(self._entries, _flatten(view), strict=True):
            if not isinstance(entry, Size):
                if entry != size:
                    return None
            elif values.setdefault(entry.slot, size) != size or size > entry.limit or size % entry.multiple_of:
                return None
        return tuple(values.values())

    def applied(self, view: GraphView) -> GraphView:
        entries, varying = iter(self._entries), {}
        for tensor in view.tensors.values():
            varying[tensor] = Sizes(*(tuple(next(entries) for _ in sizes) for sizes in tensor.shape))
        return replace(view, varying=varying)


def _flatten(view: GraphView) -> list[int]:
    return [size for tensor in view.tensors.values() for sizes in tensor.shape for size in sizes]
