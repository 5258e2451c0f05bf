"""Pooling and unpooling."""

import math
from dataclasses import dataclass, field, replace
from typing import Self, Unpack

import numpy as np

from hipgraph.errors import InvalidGraphError
from hipgraph.graph import layout
from hipgraph.graph.choice import Choice
from hipgraph.graph.data_type import DataType
from hipgraph.graph.layout import Dims, Shape
from hipgraph.graph.node import Node, Op, not_set, type_of
from hipgraph.graph.tensor import Tensor
from hipgraph.ops.adjoint import Adjoint
from hipgraph.ops.builder import Builder, NodeOptions, PerAxis, paddings, per_axis
from hipgraph.ops.movement import Movement
from hipgraph.ops.rules import check_dims, check_integer, check_per_axis, required, spatial_rank


class ResampleMode(Choice):
    MAXPOOL = 1
    AVGPOOL_EXCLUDE_PADDING = 2
    AVGPOOL_INCLUDE_PADDING = 3


class PaddingMode(Choice):
    NEG_INF_PAD = 1
    ZERO_PAD = 2


class IndexMode(Choice):
    FLAT = 1  # the row-major position in the input's plane
    WINDOW = 2  # the row-major position in the window


_INDEX_TYPES = {
    IndexMode.FLAT: (DataType.INT32, DataType.INT8),
    IndexMode.WINDOW: (DataType.UINT8, DataType.INT8, DataType.INT32),
}


@dataclass(frozen=True)
class Windowed(Op):
    pre_padding: Dims
    post_padding: Dims
    stride: Dims
    window: Dims

    def check_window(self, x: Tensor) -> None:
        count = spatial_rank(x)
        check_per_axis(count, 0, pre_padding=self.pre_padding, post_padding=self.post_padding)
        check_per_axis(count, 1, stride=self.stride, window=self.window)

    @property
    def geometry(self) -> tuple[Dims, ...]:
        return self.pre_padding, self.post_padding, self.stride, self.window

    @property
    def margins(self) -> Dims:
        """Along each axis, how much longer the window is than the two paddings."""
        return tuple(w - a - b for w, a, b in zip(self.window, self.pre_padding, self.post_padding, strict=True))


@dataclass(frozen=True)
class ResampleFwd(Windowed):
    method, label = "resample", "ResampleFwd"
    outputs, optional = ("y", "index"), ("index",)

    resample_mode: ResampleMode | None
    padding_mode: PaddingMode | None = None
    generate_index: bool | None = None
    index_mode: IndexMode = IndexMode.FLAT

    @property
    def real_valued(self) -> bool:
        return self.resample_mode is not ResampleMode.MAXPOOL

    def shapes(self, node: Node) -> dict[str, Shape]:
        x, y = node.inputs["x"], node.outputs["y"].declared
        is_max = required("resample_mode", self.resample_mode) is ResampleMode.MAXPOOL
        self.check_window(x)
        if "index" in node.outputs and not is_max:
            raise InvalidGraphError(f"only maxpool has an index, but the mode is {self.resample_mode}")
        # hipDNN divides toward zero, so a window too large by less than the stride still gives one output.
        slack = [d - margin for d, margin in zip(x.dim[2:], self.margins, strict=True)]
        if any(room <= -s for room, s in zip(slack, self.stride, strict=True)):
            raise InvalidGraphError(f"window {self.window} does not fit the padded input {x.dim}")
        dim = (*x.dim[:2], *(max(room, 0) // s + 1 for room, s in zip(slack, self.stride, strict=True)))
        if len(y.dim) == len(dim) and y.dim[:2] == dim[:2]:
            dim = y.dim
        shape = layout.like(x.shape, dim)
        return {port: shape if port == "y" else Shape(dim, y.stride or shape.stride) for port in node.outputs}

    def fixed_types(self, node: Node) -> dict[str, DataType]:
        allowed = _INDEX_TYPES[self.index_mode]
        given = node.outputs["index"].declared.data_type if "index" in node.outputs else None
        if given and given not in allowed:
            raise InvalidGraphError(f"a {self.index_mode} index is {' or '.join(map(str, allowed))}, got {given}")
        return {"index": allowed[0]}

    def settled(self, node: Node) -> Self:
        return replace(self, padding_mode=self.padding_mode or PaddingMode.ZERO_PAD)

    def obstacle(self, node: Node) -> str | None:
        if "index" not in node.outputs:
            return None
        cells = math.prod(node.inputs["x"].dim[2:] if self.index_mode is IndexMode.FLAT else self.window)
        index_type = type_of(node.outputs["index"])
        if cells - 1 > np.iinfo(index_type.numpy).max:
            return f"a {self.index_mode} index of type {index_type} cannot name {cells} positions"
        return None


@dataclass(frozen=True)
class Unpooling(Windowed, Adjoint):
    """Leads from the pooled tensor at its first port back to the pool's input side."""

    def has_flat_index(self, node: Node) -> bool:
        raise NotImplementedError

    def unpooled(self, node: Node, plane: Dims | None) -> Shape:
        pooled = node.inputs[self.inputs[0]]
        if self.has_flat_index(node) and not plane:
            raise not_set("a flat index from outside the graph needs output_dim=, the dims that it counts in")
        plane = plane or self.default_dims(node)[2:]
        check_per_axis(len(self.window), 1, output_dim=plane)
        return layout.like(pooled.shape, (*pooled.dim[:2], *plane))

    def default_dims(self, node: Node) -> Dims:
        """The smallest plane that fits. A flat index has none, since a guessed width would decode it wrongly."""
        pooled, is_flat = node.inputs[self.inputs[0]].dim, self.has_flat_index(node)
        axes = zip(pooled[2:], self.stride, self.margins, strict=True)
        return (*pooled[:2], *(0 if is_flat else (d - 1) * stride + margin for d, stride, margin in axes))

    def fits(self, node: Node, dim: Dims) -> bool:
        """The pool may have rounded its division either way."""
        pooled = node.inputs[self.inputs[0]].dim
        axes = zip(dim[2:], pooled[2:], self.stride, self.margins, strict=True)
        return dim[:2] == pooled[:2] and all(abs(d - margin - (p - 1) * s) < s for d, p, s, margin in axes)

    def mirrored(self, node: Node, other: Node) -> Tensor | None:
        is_pool = isinstance(other.op, ResampleFwd) and other.op.geometry == self.geometry
        return other.inputs["x"] if is_pool and other.outputs["y"].dim == node.inputs[self.inputs[0]].dim else None


@dataclass(frozen=True)
class MaxUnpool(Unpooling, Movement):
    method, label = "max_unpool", "MaxUnpool"
    inputs = ("x", "index")

    index_mode: IndexMode | None = None
    output_dim: Dims | None = field(default=None, compare=False)  # spatial axes only; engines read the dims of y
    index_plane: Dims | None = None  # what a flat index counts in, if that is not the output's plane

    def settled(self, node: Node) -> Self:
        pool, plane = _pool_behind(node.inputs["index"])
        _check_index_mode(self.index_mode, pool)
        mode = pool.index_mode if pool else self.index_mode or IndexMode.FLAT
        wanted = self.output_dim or node.outputs["y"].declared.dim[2:] or plane
        is_cropped = mode is IndexMode.FLAT and plane != wanted
        return replace(self, index_mode=mode, index_plane=self.index_plane or (plane if is_cropped else None))

    def pinned(self, node: Node) -> Self:
        return replace(self, output_dim=None)

    def has_chosen_dims(self, node: Node) -> bool:
        """Dims that differ from those of the index's own pool are a crop, which stays as it is."""
        return not _pool_behind(node.inputs["index"])[0] and (bool(self.output_dim) or super().has_chosen_dims(node))

    def has_flat_index(self, node: Node) -> bool:
        return self.settled(node).index_mode is IndexMode.FLAT

    def shapes(self, node: Node) -> dict[str, Shape]:
        x, index = node.inputs["x"], node.inputs["index"]
        self.check_window(x)
        if index.dim != x.dim:
            raise InvalidGraphError(f"index {index.dim} and x {x.dim} must have the same dims")
        plane = self.output_dim or node.outputs["y"].declared.dim[2:] or _pool_behind(index)[1]
        if self.index_plane:
            check_per_axis(len(self.window), 1, index_plane=self.index_plane)
        return {"y": self.unpooled(node, plane)}


@dataclass(frozen=True)
class ResampleBwd(Unpooling):
    method, label = "resample_bwd", "ResampleBwd"
    inputs, outputs, optional = ("dy", "index"), ("dx",), ("index",)

    resample_mode: ResampleMode | None
    padding_mode: PaddingMode | None = None  # it changes no gradient, since padding's index names no cell
    index_mode: IndexMode = IndexMode.FLAT

    @property
    def real_valued(self) -> bool:
        return self.resample_mode is not ResampleMode.MAXPOOL

    def operands(self, node: Node) -> list[Tensor]:
        return [node.inputs["dy"]]

    def has_flat_index(self, node: Node) -> bool:
        return "index" in node.inputs and self.index_mode is IndexMode.FLAT

    def shapes(self, node: Node) -> dict[str, Shape]:
        dy, index, dim = node.inputs["dy"], node.inputs.get("index"), node.outputs["dx"].declared.dim
        is_max = required("resample_mode", self.resample_mode) is ResampleMode.MAXPOOL
        self.check_window(dy)
        if is_max != bool(index):
            raise not_set("maxpool needs its index") if is_max else InvalidGraphError("only maxpool has an index")
        plane: Dims | None = dim[2:]
        if index:
            check_dims("index", index, *dy.dim)
            pool, source = _pool_behind(index)
            _check_index_mode(self.index_mode, pool)
            plane = plane or source
        return {"dx": self.unpooled(node, plane)}

    def fixed_types(self, node: Node) -> dict[str, DataType]:
        if "index" in node.inputs:
            check_integer("index", node.inputs["index"])
        return {}


def _pool_behind(index: Tensor) -> tuple[ResampleFwd | None, Dims | None]:
    """The pool in this graph that made `index`, and the plane of its input."""
    node = index.producer
    if node and isinstance(node.op, ResampleFwd) and node.outputs.get("index") is index:
        return node.op, node.inputs["x"].dim[2:]
    return None, None


def _check_index_mode(mode: IndexMode | None, pool: ResampleFwd | None) -> None:
    if pool and mode not in (None, pool.index_mode):
        raise InvalidGraphError(f"index_mode is {mode}, but the pool makes a {pool.index_mode} index")


def _plane(pooled: Tensor, output_dim: PerAxis | None) -> Dims | None:
    dim = None if output_dim is None else per_axis("output_dim", output_dim, len(pooled.dim) - 2)
    return dim[2:] if dim and len(dim) == len(pooled.dim) and dim[:2] == pooled.dim[:2] else dim


class PaddedOptions(NodeOptions, total=False):
    pre_padding: PerAxis | None
    post_padding: PerAxis | None


class ResampleBuilder(Builder):
    def resample(
        self,
        x: Tensor,
        mode: ResampleMode | str,
        window: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        *,
        pre_padding: PerAxis | None = None,
        post_padding: PerAxis | None = None,
        padding_mode: PaddingMode | str = PaddingMode.NEG_INF_PAD,
        generate_index: bool | None = None,
        index_mode: IndexMode | str = IndexMode.FLAT,
        **options: Unpack[NodeOptions],
    ) -> tuple[Tensor, Tensor | None]:
        """Pools x. The stride defaults to the window. The index is None unless a max pool generates it."""
        op = ResampleFwd(
            *self._geometry(x, window, stride, padding, pre_padding, post_padding),
            ResampleMode.parse(mode),
            PaddingMode.parse(padding_mode),
            None if generate_index is None else bool(generate_index),
            IndexMode.parse(index_mode),
        )
        has_index = op.generate_index and op.resample_mode is ResampleMode.MAXPOOL
        results = self.add_node(op, {"x": x}, op.outputs if has_index else ("y",), **options)
        return results["y"], results.get("index")

    def max_pool(
        self,
        x: Tensor,
        window: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        *,
        padding_mode: PaddingMode | str = PaddingMode.NEG_INF_PAD,
        **options: Unpack[PaddedOptions],
    ) -> Tensor:
        return self.resample(x, "maxpool", window, stride, padding, padding_mode=padding_mode, **options)[0]

    def avg_pool(
        self,
        x: Tensor,
        window: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        *,
        count_include_pad: bool = True,
        **options: Unpack[PaddedOptions],
    ) -> Tensor:
        mode = "avgpool_include_padding" if count_include_pad else "avgpool_exclude_padding"
        return self.resample(x, mode, window, stride, padding, padding_mode="zero_pad", **options)[0]

    def max_unpool(
        self,
        x: Tensor,
        index: Tensor,
        window: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        *,
        pre_padding: PerAxis | None = None,
        post_padding: PerAxis | None = None,
        output_dim: PerAxis | None = None,
        index_mode: IndexMode | str | None = None,
        **options: Unpack[NodeOptions],
    ) -> Tensor:
        """Puts each element of x where its index points, and zero elsewhere. The last source wins.

        `output_dim` gives the result's dims, whole or spatial only.
        """
        geometry = self._geometry(x, window, stride, padding, pre_padding, post_padding)
        plane = _plane(self.operand(x), output_dim)
        op = MaxUnpool(*geometry, None if index_mode is None else IndexMode.parse(index_mode), plane)
        return self.apply(op, {"x": x, "index": index}, **options)

    def resample_bwd(
        self,
        dy: Tensor,
        mode: ResampleMode | str,
        window: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        *,
        index: Tensor | None = None,
        pre_padding: PerAxis | None = None,
        post_padding: PerAxis | None = None,
        output_dim: PerAxis | None = None,
        index_mode: IndexMode | str | None = None,
        **options: Unpack[NodeOptions],
    ) -> Tensor:
        """The gradient of a pool's input. `output_dim` gives that input's dims, whole or spatial only."""
        dy = self.operand(dy)
        geometry = self._geometry(dy, window, stride, padding, pre_padding, post_padding)
        pool = None if index is None else _pool_behind(self.operand(index))[0]
        counted = IndexMode.parse(index_mode or (pool.index_mode if pool else IndexMode.FLAT))
        op, plane = (
            ResampleBwd(*geometry, ResampleMode.parse(mode), PaddingMode.ZERO_PAD, counted),
            _plane(dy, output_dim),
        )
        return self.apply(op, {"dy": dy, "index": index}, plane and (*dy.dim[:2], *plane), **options)

    def _geometry(
        self,
        x: Tensor,
        window: PerAxis,
        stride: PerAxis | None,
        padding: PerAxis,
        pre_padding: PerAxis | None,
        post_padding: PerAxis | None,
    ) -> tuple[Dims, Dims, Dims, Dims]:
        count = self.rank_of(x) - 2
        extents = per_axis("window", window, count)
        steps = extents if stride is None else per_axis("stride", stride, count)
        return (*paddings(padding, pre_padding, post_padding, count), steps, extents)
