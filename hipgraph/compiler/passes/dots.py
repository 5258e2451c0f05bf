"""Turns sums of products of bytes into the device's dot instruction, which takes four of each at a time."""

from dataclasses import replace

from hipgraph.compiler import ir
from hipgraph.compiler.ir import Buffer, Expr, Stage, Type
from hipgraph.compiler.target import Target
from hipgraph.plugin import DataType

_BYTE = ir.var("byte", 4)


def pack_dots(stage: Stage, target: Target) -> Stage:
    """For a flat stage. A sum whose bytes do not lie in aligned words is left as it is."""
    if not (target.has_byte_dot and stage.is_contraction):
        return stage
    as_words = {buffer: replace(buffer, is_read_as_words=True) for buffer in stage.reads}

    def packed(expr: Expr) -> Expr:
        if expr.op != "reduce" or expr.type is not Type.I32 or expr.attr[0] is not ir.SUM:
            return expr
        (*others, last), (term,) = expr.attr[1], expr.args
        if ir.alignment(last.extent) % 4:
            return expr
        quad = ir.var(last.attr[0], last.extent // 4)
        sides = ir.substitute(
            term.args if term.op == "mul" else [term, ir.const(1, Type.I32)], {last: quad * 4 + _BYTE}
        )
        left, right = map(_word, sides, (DataType.UINT8, DataType.INT8), [as_words] * 2)
        if not (left and right and (variables := ir.loops([*others, quad]))):
            return expr
        return ir.node("reduce", Type.I32, (ir.apply("byte_dot", left, right, 0),), (ir.SUM, variables))

    return stage.mapped(lambda roots: ir.rewrite(roots, packed))


def _word(value: Expr, data_type: DataType, as_words: dict[Buffer, Buffer]) -> Expr | None:
    """The four values along `_BYTE` in one int32, if each is a byte of `data_type`."""
    is_signed = data_type is DataType.INT8
    if value.is_const and 0 <= value.attr + 128 * is_signed < 256:
        return ir.const(int.from_bytes(bytes([value.attr % 256] * 4), signed=True), Type.I32)
    if value.op == "load" and value.attr.data_type is data_type and _BYTE not in value.args[0].vars:
        start = ir.run_along(value.args[1], _BYTE)
        if start and ir.alignment(start) % 4 == 0 and value.attr.tensor.alignment % 4 == 0:
            return ir.node("load", Type.I32, (value.args[0], start // 4), as_words[value.attr])
    if value.op == "select" and _BYTE not in value.args[0].vars:
        a, b = (_word(side, data_type, as_words) for side in value.args[1:])
        return a and b and ir.select(value.args[0], a, b)
    if value.op == "add" and value.args[1] is ir.const(128, Type.I32) and not is_signed:
        signed = _word(value.args[0], DataType.INT8, as_words)
        return signed and ir.apply("xor", signed, ir.const(0x80808080 - 2**32, Type.I32))
    return None
