"""Views and gather. Each is only an index map, so fusion usually makes it vanish."""

from collections.abc import Sequence

from hipgraph import ops
from hipgraph.compiler import ir
from hipgraph.compiler.ir import Expr, Type
from hipgraph.compiler.lowering.context import Lowering, axes, checked_index, lowers


@lowers(ops.Reshape)
def reshape(at: Lowering, op: ops.Reshape) -> None:
    position = axes("a", at.dims("y"))
    source = _same_element(position, at.dims("y"), at.dims("x"))
    _view(at, position, source, range(len(position)))


def _view(at: Lowering, position: list[Expr], source: list[Expr], order: Sequence[int]) -> None:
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
    _view(at, position, source, [op.permutation.index(axis) for axis in at.buffer("x").order])


@lowers(ops.Gather)
def gather(at: Lowering, op: ops.Gather) -> None:
    position, extent = axes("a", at.dims("y")), at.dims("x")[op.axis]
    end = op.axis + len(at.dims("index"))
    index = at.stored("index", position[op.axis : end])
    index = ir.cast(index, Type.I64) if extent.hi >= 2**31 else index
    row, is_valid = checked_index(ir.select(index < 0, index + ir.cast(extent, index.type), index), extent)
    value = at.stored("x", [*position[: op.axis], row, *position[end:]], is_valid)
    at.emit(position, at.store("y", position, value, order=range(len(position))))
