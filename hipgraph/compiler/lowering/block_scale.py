"""Quantization with one scale for each block."""

import math

import ml_dtypes

from hipgraph import ops
from hipgraph.compiler import ir
from hipgraph.compiler.ir import Expr, Type, apply, select, small_types
from hipgraph.compiler.lowering.context import Lowering, axes, lowers
from hipgraph.compiler.lowering.quantization import nearest_even
from hipgraph.plugin import DataType


@lowers(ops.BlockScaleDequantize)
def dequantize(at: Lowering, op: ops.BlockScaleDequantize) -> None:
    position = axes("a", at.dims("x"))
    scale = at.read("scale", [p // size for p, size in zip(position, op.block_size, strict=True)])
    value = at.read("x", position) * (apply("exp2", -scale) if op.is_negative_scale else scale)
    at.emit(position, at.store("y", position, value, order=at.buffer("x").order))


@lowers(ops.BlockScaleQuantize)
def quantize(at: Lowering, op: ops.BlockScaleQuantize) -> None:
    block, (swept,), (inner,) = axes("a", at.dims("scale")), axes("r", [op.block_size]), axes("j", [op.block_size])
    y_type, scale_type = (at.node.outputs[port].data_type for port in op.outputs)
    limits = (ml_dtypes.finfo if y_type.is_float else ml_dtypes.iinfo)(y_type.numpy)

    def position(offset: Expr) -> list[Expr]:
        return [b * op.block_size + offset if axis == op.axis else b for axis, b in enumerate(block)]

    (peak,) = ir.MAX.over([swept], apply("abs", at.read("x", position(swept))))
    scale = select(peak < math.inf, _rounded_up(peak / float(limits.max), scale_type), math.nan)
    y = select(scale.equals(0), 0, at.read("x", position(inner)) / scale)
    y = apply("max", apply("min", y, float(limits.max)), float(limits.min))
    y_store = at.store("y", position(inner), y if y_type.is_float else nearest_even(y), rounds=True)
    at.emit(block, y_store, at.store("scale", block, scale, rounds=True), inner=[inner])


def _rounded_up(ratio: Expr, data_type: DataType) -> Expr:
    if data_type.itemsize >= 4:
        return ir.cast(ir.cast(ratio, Type.of(data_type)), ratio.type)
    form = small_types.format_of(data_type)
    ratio = apply("min", ratio, form.largest)
    unit, steps = ir.cast(small_types.binade(ir.cast(ratio, Type.F32), data_type), ratio.type), 2.0**form.fraction_bits
    raised = apply("ceil", ratio / unit * steps) / steps * unit
    return apply("max", raised, unit) if data_type is DataType.FP8_E8M0 else raised
