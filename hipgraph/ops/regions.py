"""Ops that cut a tensor down, extend it, or join it to another."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self, Unpack

from hipgraph.errors import InvalidGraphError
from hipgraph.graph import layout
from hipgraph.graph.choice import Choice
from hipgraph.graph.layout import Dims, Shape
from hipgraph.graph.node import Node
from hipgraph.graph.structure import Operand
from hipgraph.graph.tensor import Tensor, integer, integers
from hipgraph.ops.builder import NodeOptions, PerAxis, per_axis
from hipgraph.ops.composition import Composable, CompositionBuilder
from hipgraph.ops.pointwise import Pointwise, PointwiseBuilder, PointwiseMode, broadcast
from hipgraph.ops.rules import check_scalar, checked_axis, required


class PadMode(Choice):
    CONSTANT = 1
    REFLECT = 2
    EDGE = 3
    WRAP = 4


@dataclass(frozen=True)
class Region(Composable):
    moves_data = True

    def operands(self, node: Node) -> list[Tensor]:
        return [tensor for port, tensor in node.inputs.items() if port != "value"]

    def check_rank(self, node: Node, **settings: Dims) -> Dims:
        dim = node.inputs["x"].dim
        for name, values in settings.items():
            if len(values) != len(dim):
                raise InvalidGraphError(f"{name} {values} must have an entry for each axis of {dim}")
        return dim


@dataclass(frozen=True)
class Slice(Region):
    method, label = "slice", "Slice"

    start: Dims
    stop: Dims
    step: Dims

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.start, self.stop, self.step))

    def shapes(self, node: Node) -> dict[str, Shape]:
        dim = self.check_rank(node, start=self.start, stop=self.stop, step=self.step)
        if 0 in self.step:
            raise InvalidGraphError(f"step {self.step} must not hold 0")
        result = tuple(len(range(size)[cut]) for size, cut in zip(dim, self.slices, strict=True))
        if 0 in result:
            raise InvalidGraphError(f"it takes no element of axis {result.index(0)} of {dim}")
        return {"y": layout.like(node.inputs["x"].shape, result)}


@dataclass(frozen=True)
class Pad(Region):
    method, label = "pad", "Pad"
    inputs, optional = ("x", "value"), ("value",)

    before: Dims
    after: Dims
    interior: Dims
    mode: PadMode | None = PadMode.CONSTANT

    def shapes(self, node: Node) -> dict[str, Shape]:
        dim = self.check_rank(node, before=self.before, after=self.after, interior=self.interior)
        if min(*self.before, *self.after, *self.interior) < 0:
            raise InvalidGraphError(f"widths must not be negative, got {self.before}, {self.after} and {self.interior}")
        if required("mode", self.mode) is not PadMode.CONSTANT and ("value" in node.inputs or any(self.interior)):
            raise InvalidGraphError(f"value and interior do not apply to mode {self.mode}")
        if "value" in node.inputs:
            check_scalar("value", node.inputs["value"])
        widths = zip(dim, self.before, self.after, self.interior, strict=True)
        return {"y": layout.like(node.inputs["x"].shape, tuple(a + d + (d - 1) * gap + b for d, a, b, gap in widths))}


@dataclass(frozen=True)
class Concat(Region):
    method, label = "concat", "Concat"
    inputs = ("x", "other")

    axis: int = 0

    def shapes(self, node: Node) -> dict[str, Shape]:
        (x, other), axis = (node.inputs[port] for port in self.inputs), self.settled(node).axis
        if len(x.dim) != len(other.dim) or any(
            a != b for n, (a, b) in enumerate(zip(x.dim, other.dim, strict=True)) if n != axis
        ):
            raise InvalidGraphError(f"dims {x.dim} and {other.dim} must be equal but for axis {axis}")
        return {"y": layout.like(x.shape, (*x.dim[:axis], x.dim[axis] + other.dim[axis], *x.dim[axis + 1 :]))}

    def settled(self, node: Node) -> Self:
        return replace(self, axis=checked_axis(self.axis, node.inputs["x"].dim))


class RegionBuilder(CompositionBuilder, PointwiseBuilder):
    def slice(
        self,
        x: Tensor,
        start: Iterable[int | None],
        stop: Iterable[int | None],
        step: Iterable[int | None] | None = None,
        **options: Unpack[NodeOptions],
    ) -> Tensor:
        """x[start[0]:stop[0]:step[0], ...], as in Python."""
        rank = self.rank_of(x)
        steps = _filled("step", [None] * rank if step is None else step, (1,) * rank)
        ends = tuple(sys.maxsize if stride > 0 else -sys.maxsize for stride in steps)
        starts = _filled("start", start, tuple(0 if stride > 0 else -1 for stride in steps))
        return self.apply(Slice(starts, _filled("stop", stop, ends), steps), {"x": x}, **options)

    def pad(
        self,
        x: Tensor,
        before: PerAxis,
        after: PerAxis,
        mode: PadMode | str = "constant",
        value: Operand = 0,
        interior: PerAxis | None = None,
        **options: Unpack[NodeOptions],
    ) -> Tensor:
        """NumPy's `pad`, with a width for each axis. `interior` puts so many values between neighbours."""
        widths = {"before": before, "after": after, "interior": 0 if interior is None else interior}
        first, last, gaps = (per_axis(name, width, self.rank_of(x)) for name, width in widths.items())
        fill = None if repr(value) in ("0", "0.0", "False") else value
        return self.apply(Pad(first, last, gaps, PadMode.parse(mode)), {"x": x, "value": fill}, **options)

    def concat(self, tensors: Iterable[Tensor], axis: int = 0, **options: Unpack[NodeOptions]) -> Tensor:
        """The tensors one after another along `axis`."""
        with self._composing("concat", options, real_valued=False):
            if isinstance(tensors, Tensor) or not (parts := list(tensors)):
                raise InvalidGraphError("it takes a list of at least one tensor")
            return self._joined(parts, integer("axis", axis)) if len(parts) > 1 else self.identity(parts[0])

    def _joined(self, parts: list[Tensor], axis: int) -> Tensor:
        """In halves, so that an engine which fuses nothing copies each element only a few times."""
        if len(parts) == 1:
            return parts[0]
        x, other = (self._joined(half, axis) for half in (parts[: len(parts) // 2], parts[len(parts) // 2 :]))
        return self.apply(Concat(axis), {"x": x, "other": other})

    def broadcast_to(self, x: Operand, dim: Iterable[int], **options: Unpack[NodeOptions]) -> Tensor:
        """x repeated along its axes of size 1, and along new leading ones."""
        with self._acting_as("broadcast_to", options) as name:
            wanted, own = integers("dim", dim), self.operand(x).dim
            if min(wanted, default=0) < 1 or broadcast([own, wanted]) != wanted:
                raise InvalidGraphError(f"dims {own} do not broadcast to {wanted}")
            return self.apply(Pointwise(PointwiseMode.IDENTITY), {"in_0": x}, wanted, **(options | {"name": name}))

    def cumsum(self, x: Tensor, axis: int = -1, **options: Unpack[NodeOptions]) -> Tensor:
        """The running sum along `axis`, made by adding shifted copies, each twice as far as the last."""
        with self._composing("cumsum", options, real_valued=False):
            axes = range(self.rank_of(x))
            axis = checked_axis(integer("axis", axis), x.dim)
            total = x if x.dim[axis] > 1 else self.identity(x)
            for level in range((x.dim[axis] - 1).bit_length()):
                shifted = self.pad(total, [(n == axis) << level for n in axes], 0)
                total += self.slice(shifted, [0] * len(axes), [-(1 << level) if n == axis else None for n in axes])
            return total


def _filled(what: str, values: Iterable[int | None], defaults: Dims) -> Dims:
    given = list(values) if isinstance(values, Iterable) else []
    if len(given) != len(defaults):
        raise InvalidGraphError(
            f"slice: {what} must have an entry for each of the {len(defaults)} axes, got {values!r}"
        )
    return integers(what, [default if value is None else value for value, default in zip(given, defaults, strict=True)])
