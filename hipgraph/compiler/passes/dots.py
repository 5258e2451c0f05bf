"""Turns sums of products of bytes into the device's dot instruction, which takes four of each at a time."""

from collections.abc import Callable
from dataclasses import replace

from hipgraph.compiler import ir
from hipgraph.compiler.ir import Expr, Stage, Type
from hipgraph.compiler.target import Target
from hipgraph.plugin import DataType

_BYTE, _ONE = ir.var("byte", 4), ir.const(1, Type.I32)
_SIDES = DataType.UINT8, DataType.INT8


def pack_dots(stage: Stage, target: Target) -> Stage:
    """For a flat stage. Where bytes do not lie in aligned words, a CPU takes them one to a word."""
    if not (target.has_byte_dot and stage.is_contraction and any(b.data_type in _SIDES for b in stage.buffers)):
        return stage
    as_words = {buffer: replace(buffer, is_read_as_words=True) for buffer in stage.reads}

    def word(load: Expr) -> Expr | None:
        (mask, offset), start = load.args, ir.run_along(load.args[1], _BYTE)
        if start is None or _BYTE in mask.vars or ir.alignment(start) % 4 or load.attr.tensor.alignment % 4:
            return None
        return ir.node("load", Type.I32, (mask, (offset - _BYTE) // 4), as_words[load.attr])

    def packed(expr: Expr) -> Expr:
        if expr.op != "reduce" or expr.type is not Type.I32 or expr.attr[0] is not ir.SUM:
            return expr
        (*others, last), (term,) = expr.attr[1], expr.args
        sides = term.args if term.op == "mul" else (term, _ONE)
        if ir.alignment(last.extent) % 4 == 0 and (others or last.hi >= 4):
            quad = ir.var(last.attr[0], last.extent // 4)
            left, right = map(_in_word, ir.substitute(sides, {last: quad * 4 + _BYTE}), _SIDES, [word] * 2)
            if left and right:
                return _dots(left, right, ir.loops([*others, quad]))
        are_bytes = all(map(_in_word, sides, _SIDES, [lambda load: load] * 2))
        return _dots(sides[0], sides[1], expr.attr[1]) if are_bytes and term.op == "mul" and not target.is_gpu else expr

    return stage.mapped(lambda roots: ir.rewrite(roots, packed))


def _dots(left: Expr, right: Expr, variables: tuple[Expr, ...]) -> Expr:
    return ir.node("reduce", Type.I32, (ir.apply("byte_dot", left, right, 0),), (ir.SUM, variables))


def _in_word(value: Expr, data_type: DataType, word: Callable[[Expr], Expr | None]) -> Expr | None:
    """The four values along `_BYTE` in one int32, if each is a byte of `data_type` and `word` takes its loads."""
    is_signed = data_type is DataType.INT8
    if value.is_const and 0 <= value.attr + 128 * is_signed < 256:
        return _repeated(value.attr)
    if value.op == "load" and value.attr.data_type is data_type:
        return word(value)
    if value.op == "select" and _BYTE not in value.args[0].vars:
        a, b = (_in_word(side, data_type, word) for side in value.args[1:])
        return a and b and ir.select(value.args[0], a, b)
    if value.op == "add" and value.args[1] is ir.const(128, Type.I32) and not is_signed:
        signed = _in_word(value.args[0], DataType.INT8, word)
        return signed and ir.apply("xor", signed, _repeated(128))
    return None


def _repeated(byte: int) -> Expr:
    return ir.const(int.from_bytes(bytes([byte % 256] * 4), "little", signed=True), Type.I32)
