"""Slice, pad and concat. Like views they are index maps, so fusion usually makes them vanish."""

from hipgraph import ops
from hipgraph.compiler import ir
from hipgraph.compiler.ir import Expr, Type
from hipgraph.compiler.lowering.context import Lowering, axes, lowers
from hipgraph.compiler.lowering.movement import view


@lowers(ops.Slice)
def cut(at: Lowering, op: ops.Slice) -> None:
    position, source = axes("a", at.dims("y")), []
    for place, dim, start, step in zip(position, at.dims("x"), op.start, op.step, strict=True):
        start = max(-dim.hi, min(start, dim.hi))
        first = ir.apply("max", dim + start, 0) if start < 0 else ir.apply("min", dim - 1, start)
        source.append(first + place * step)
    view(at, position, source, at.buffer("x").order)


@lowers(ops.Pad)
def pad(at: Lowering, op: ops.Pad) -> None:
    position, source, is_real = axes("a", at.dims("y")), [], ir.TRUE
    for place, dim, before, after, gap in zip(position, at.dims("x"), op.before, op.after, op.interior, strict=True):
        if op.mode is ops.PadMode.CONSTANT:
            is_real &= ir.within(place - before, (dim - 1) * (gap + 1) + 1) if before or after else ir.TRUE
            is_real &= (place - before) % (gap + 1) < 1
            source.append((place - before) // (gap + 1))
        else:
            source.append(_folded_back(op.mode, place - before, dim, before) if before or after else place)
    value, data_type = at.stored("x", source, is_real), at.tensor("x").data_type
    if "value" in at.node.inputs:
        fill = at.stored("value", [ir.ZERO] * len(at.dims("value")))
        value = ir.select(is_real, value, ir.narrow(ir.convert(fill, data_type), data_type))
    at.emit(position, at.store("y", position, value))


def _folded_back(mode: ops.PadMode | None, place: Expr, dim: Expr, before: int) -> Expr:
    if mode is ops.PadMode.EDGE:
        return ir.apply("min", ir.apply("max", place, 0), dim - 1)
    period = dim if mode is ops.PadMode.WRAP else ir.apply("max", 2 * (dim - 1), 1)
    phase = (place + before * period) % period
    return phase if mode is ops.PadMode.WRAP else ir.apply("min", phase, period - phase)


@lowers(ops.Concat)
def concat(at: Lowering, op: ops.Concat) -> None:
    position, length = axes("a", at.dims("y")), at.dims("x")[op.axis]
    is_first, data_type = position[op.axis] < length, at.tensor("y").data_type
    rest = [place - length * (axis == op.axis) for axis, place in enumerate(position)]
    sides = at.stored("x", position, is_first), at.stored("other", rest, position[op.axis] >= length)
    x, other = (side if side.type is Type.of(data_type) else ir.convert(side, data_type) for side in sides)
    at.emit(position, at.store("y", position, ir.select(is_first, x, other)))
