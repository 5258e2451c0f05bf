"""Views and gather. Each is only an index map, so fusion usually makes it vanish."""

import math
from collections.abc import Sequence

from hipgraph import ops
from hipgraph.compiler import ir
from hipgraph.compiler.ir import Expr, Type
from hipgraph.compiler.lowering.context import Lowering, axes, checked_index, lowers


@lowers(ops.Reshape)
def reshape(at: Lowering, op: ops.Reshape) -> None:
    """The axes take the order that they have in memory, since later results inherit it."""
    position = axes("a", at.dims("y"))
    source = _same_element(position, at.dims("y"), at.dims("x"))
    steps = [ir.step_along(at.buffer("x").offset(source), axis) or math.inf for axis in position]
    view(at, position, source, sorted(range(len(position)), key=lambda axis: -steps[axis]))


def view(at: Lowering, position: list[Expr], source: list[Expr], order: Sequence[int]) -> None:
    at.emit(position, at.store("y", position, at.stored("x", source), order=order))
    if codes := at.codes.get(at.tensor("x")):
        at.keep_codes("y", codes.at(source)._replace(position=position))


def _same_element(position: list[Expr], dims: tuple[Expr, ...], source: tuple[Expr, ...]) -> list[Expr]:
    """Leading axes that match are carried over, since a varying size would not cancel in a division."""
    shared = 0
    while shared < min(len(dims), len(source)) and dims[shared] is source[shared]:
        shared += 1
    return position[:shared] + ir.unravel(ir.ravel(position[shared:], dims[shared:]), source[shared:])


@lowers(ops.Transpose)
def transpose(at: Lowering, op: ops.Transpose) -> None:
    position = axes("a", at.dims("y"))
    source = [position[op.permutation.index(axis)] for axis in range(len(position))]
    view(at, position, source, [op.permutation.index(axis) for axis in at.buffer("x").order])


@lowers(ops.Gather)
def gather(at: Lowering, op: ops.Gather) -> None:
    position = axes("a", at.dims("y"))
    end = op.axis + len(at.dims("index"))
    index = at.stored("index", position[op.axis : end])
    value = _picked(at, position[: op.axis], index, position[end:])
    at.emit(position, at.store("y", position, value, order=range(len(position))))


@lowers(ops.TakeAlongAxis)
def take_along_axis(at: Lowering, op: ops.TakeAlongAxis) -> None:
    position = axes("a", at.dims("y"))
    value = _picked(at, position[: op.axis], at.stored("index", position), position[op.axis + 1 :])
    at.emit(position, at.store("y", position, value))


def _picked(at: Lowering, before: list[Expr], index: Expr, after: list[Expr]) -> Expr:
    extent = at.dims("x")[len(before)]
    index = ir.cast(index, Type.I64) if extent.hi >= 2**31 else index
    row, is_valid = checked_index(ir.select(index < 0, index + ir.cast(extent, index.type), index), extent)
    return at.stored("x", [*before, row, *after], is_valid)
