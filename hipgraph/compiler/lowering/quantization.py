"""Quantize and dequantize, and the way of codes through the ops that only choose among values."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from hipgraph import ops
from hipgraph.compiler import ir
from hipgraph.compiler.ir import Buffer, Expr, Store, Type, apply, select
from hipgraph.compiler.lowering.codes import Codes
from hipgraph.compiler.lowering.context import Lowering, axes, lowers
from hipgraph.plugin import DataType, NodeInfo, TensorInfo

_ROUNDER = 1.5 * 2**23  # in a float32 near this, the last bit counts 1
_TAME = 2.0**48  # the product of two scales within this of 1, times any sum of codes, neither overflows nor underflows


@lowers(ops.Quantize)
def quantize(at: Lowering, op: ops.Quantize) -> None:
    position, y = axes("a", at.dims("x")), at.tensor("y")
    (zero, scale), codes = _parameters(at, op, position), at.codes.get(at.tensor("x"))
    limits = np.iinfo(y.data_type.numpy)
    if codes and (codes := codes.at(position)).scale is scale and limits.bits == 8:
        is_same = codes.zero is zero and codes.code.attr.data_type is y.data_type
        value = codes.code if is_same else _clamped(codes.code - codes.zero + zero, limits.min, limits.max)
    elif limits.bits == 8 and at.type is Type.F32:
        value = (
            _byte(at, position, scale, *(ir.cast(limit - zero, Type.F32) for limit in (limits.min, limits.max))) + zero
        )
    else:
        x = at.read("x", position)
        value = select(ir.is_nan(x), 0, nearest_even(x / ir.cast(scale, at.type))) + ir.cast(zero, at.type)
    at.emit(position, at.store("y", position, value))


def _byte(at: Lowering, position: Sequence[Expr], scale: Expr, low: Expr, high: Expr) -> Expr:
    """The steps from the zero point. This ends every quantized layer, and often costs more than its sums."""
    x, relu = at.read("x", position), at.part.producer(at.tensor("x"))
    if relu and (clips := _clips(relu)) and scale.is_const and low.is_const:  # one clamp serves both
        with np.errstate(over="ignore"):
            ends = np.clip(np.array(clips, np.float32) / np.float32(scale.attr), low.attr, high.attr)
        x, (low, high) = at.stored_in(relu.inputs["in_0"], position), (ir.const(end, Type.F32) for end in ends)
    steps = x / scale
    if low is ir.const(0, Type.F32):
        steps = apply("min", select(steps > 0, steps, 0), high)
    else:
        steps = select(ir.is_nan(x), 0, _clamped(steps, low, high))
    return ir.to_bits(steps + _ROUNDER) - int(np.float32(_ROUNDER).view(np.int32))


def _clips(node: NodeInfo) -> tuple[float, float] | None:
    """The bounds of a ReLU that only clamps float32."""
    op, types = node.op, {node.compute_data_type, *(tensor.data_type for tensor in node.tensors)}
    if not isinstance(op, ops.Pointwise) or op.mode is not ops.PointwiseMode.RELU_FWD or types != {DataType.FLOAT}:
        return None
    low, high = op.relu_lower_clip or 0.0, math.inf if op.relu_upper_clip is None else op.relu_upper_clip
    is_plain = low <= high and not op.relu_lower_clip_slope and len({tensor.dim for tensor in node.tensors}) == 1
    return (low, high) if is_plain else None


@lowers(ops.Dequantize)
def dequantize(at: Lowering, op: ops.Dequantize) -> None:
    position, scales = axes("a", at.dims("x")), op.quantization.scale
    codes = Codes(position, at.stored("x", position), *_parameters(at, op, position))
    is_tame = min(scales) > 1 / _TAME and max(scales) < _TAME
    if codes.code.op == "load" and at.tensor("x").data_type.itemsize == 1 and is_tame:
        _decode(at, codes)
    else:
        code, zero, scale = (ir.cast(part, at.type) for part in codes[1:])
        at.emit(position, at.store("y", position, (code - zero) * scale))


def _decode(at: Lowering, codes: Codes) -> None:
    """Defines y as real numbers. That stage is dropped if every reader takes the codes instead."""
    value = ir.cast(codes.code - codes.zero, at.type) * ir.cast(codes.scale, at.type)
    at.emit(codes.position, at.store("y", codes.position, value, order=codes.code.attr.order))
    at.keep_codes("y", codes)


class Choice:
    """For an op whose y holds elements of x, and zeros. A quantized x then never turns into floats."""

    def __init__(self, at: Lowering, codes: Codes | None) -> None:
        self._at, self.codes = at, codes
        if codes:
            self.result = Buffer.temporary(at.dims("y"), codes.code.attr.data_type, at.buffer("x").order)

    def read(self, position: Sequence[Expr], mask: Expr = ir.TRUE) -> Expr:
        """An element of x, or real zero where `mask` fails."""
        if not self.codes:
            return self._at.stored("x", position, mask)
        return self.kept(mask, self.codes.load(position, mask), position)

    def kept(self, mask: Expr, value: Expr, position: Sequence[Expr]) -> Expr:
        return select(mask, value, self.codes.at(position).zero if self.codes else 0)

    def store(self, position: Sequence[Expr], value: Expr, mask: Expr = ir.TRUE) -> Store:
        if not self.codes:
            return self._at.store("y", position, value, mask=mask, order=self._at.buffer("x").order)
        return Store(self.result, tuple(position), value, mask)


@contextmanager
def choosing(at: Lowering, keeps_values: bool = True) -> Iterator[Choice]:
    """Around the stages of such an op, which moves nothing along the first two axes."""
    codes, position = at.codes.get(at.tensor("x")), axes("a", at.dims("y"))
    is_usable = keeps_values and at.type.is_float and codes and codes.is_uniform_along(codes.position[2:])
    choice = Choice(at, codes if is_usable else None)
    yield choice
    if choice.codes:
        _decode(at, choice.codes.at(position)._replace(code=choice.result.load(position)))


def nearest_even(x: Expr) -> Expr:
    """Adding a number with no fraction bits rounds x. Not every kernel language has rint."""
    whole = ir.const(2.0 ** (23 if x.type is Type.F32 else 52), x.type)
    shift = select(x < 0, -whole, whole)
    return select(apply("abs", x) < whole, x + shift - shift, x)


def _clamped(x: Expr, low: Expr | int, high: Expr | int) -> Expr:
    return apply("min", apply("max", x, low), high)


def _parameters(at: Lowering, op: ops.Quantize | ops.Dequantize, position: Sequence[Expr]) -> tuple[Expr, Expr]:
    """The zero point and the scale. Equal quantizations give the same expressions."""
    q = op.quantization
    channel = ir.ZERO if q.axis is None else position[q.axis]

    def entry(values: tuple[float, ...], data_type: DataType) -> Expr:
        if len(set(values)) == 1:
            return ir.const(values[0], Type.of(data_type))
        tensor = TensorInfo((len(values),), (1,), data_type, data=np.array(values, data_type.numpy))
        table = at.tables.setdefault((values, data_type), Buffer((ir.const(len(values)),), (ir.ONE,), tensor))
        return table.load([channel])

    return entry(q.zero_point, DataType.INT32), entry(q.scale, DataType.FLOAT)
