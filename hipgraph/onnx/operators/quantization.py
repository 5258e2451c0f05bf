"""Quantized tensors. Constant scales give hipgraph's own nodes, which engines fuse into integer kernels."""

import inspect
from collections.abc import Callable
from typing import Any, TypeGuard

import ml_dtypes
import numpy as np

from hipgraph.errors import InvalidGraphError
from hipgraph.graph.quantization import Quantization
from hipgraph.onnx import views
from hipgraph.onnx.operators.conversion import converted
from hipgraph.onnx.operators.products import matmul, product
from hipgraph.onnx.operators.reductions import reduced
from hipgraph.onnx.operators.registry import Context, converts
from hipgraph.onnx.operators.windows import conv
from hipgraph.onnx.types import data_type_of, dtype_of
from hipgraph.onnx.values import Value, call, cast, known, numbered, pointwise, select, symbolic, widened
from hipgraph.onnx.views import axis_of


def _native(x: Value, stored: Any, scale: Value, zero: Value | None, axis: int, block_size: int) -> Quantization | None:
    zeros = np.zeros((), int) if zero is None else zero.array
    if scale.array is None or zeros is None or block_size or scale.rank > 1 or not x.size:
        return None
    if stored not in (np.uint8, np.int8, np.int32) or not np.all((scale.array > 0) & np.isfinite(scale.array)):
        return None
    return Quantization(scale.array, zeros, axis_of(x, axis) if scale.size > 1 else None)


def _spread(parameter: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point, in a shape that broadcasts to x."""
    if parameter.size == 1:
        return views.reshape(parameter, ())
    axis = axis_of(x, axis)
    if block_size:
        return views.take(parameter, known(numbered(x.shape[axis]) // block_size), axis)
    if parameter.rank == 1 and parameter.size != x.shape[axis]:
        raise InvalidGraphError(f"{parameter.size} scales or zero points do not fit axis {axis} of {list(x.shape)}")
    return views.along(parameter, axis, x.rank) if parameter.rank == 1 else parameter


@converts("QuantizeLinear")
def quantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,
    node: Context,
) -> Value:
    stored = zero.dtype if zero else dtype_of(output_dtype) if output_dtype else np.dtype(np.uint8)
    if output_dtype and dtype_of(output_dtype) != stored:
        raise InvalidGraphError(f"output_dtype is {dtype_of(output_dtype)}, but the zero point is {stored}")
    real = dtype_of(precision) if precision else scale.dtype
    real = real if data_type_of(real).is_float and real.itemsize > 1 else np.dtype(np.float32)
    x, scale = cast(x, real), cast(scale, real)
    if real == np.float32 and (native := _native(x, stored, scale, zero, axis, block_size)):
        return call("quantize", x, native, stored, shape=x.shape)
    steps = widened(x / _spread(scale, x, axis, block_size))
    offset = cast(_spread(zero, x, axis, block_size), steps.dtype) if zero else None
    if data_type_of(stored).is_float:
        return converted(steps + offset if offset else steps, stored, saturate, node.version)
    limits, steps = ml_dtypes.iinfo(stored), pointwise("round", select(steps.equals(steps), steps, 0))
    return cast(pointwise("relu", steps + (offset or 0), lower_clip=limits.min, upper_clip=limits.max), stored)


@converts("DequantizeLinear")
def dequantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    node: Context,
) -> Value:
    real = dtype_of(output_dtype) if output_dtype else scale.dtype
    if native := _native(x, x.dtype, cast(scale, np.float32), zero, axis, block_size):
        # Weights stay as integers, though they could be folded.
        return call("dequantize", symbolic(x.on(node.graph), x.shape), native, shape=x.shape, dtype=real)
    steps = widened(x) - widened(_spread(zero, x, axis, block_size)) if zero else x
    return cast(cast(steps, np.float32) * cast(_spread(scale, x, axis, block_size), np.float32), real)


@converts("DynamicQuantizeLinear")
def dynamic_quantize(x: Value, *, node: Context) -> list[Value]:
    flat = views.reshape(x, [-1])
    low, high = (views.reshape(pointwise(mode, reduced(mode, flat, (0,)), 0), ()) for mode in ("min", "max"))
    scale = select(high.equals(low), 1, (high - low) / 255)
    zero = cast(pointwise("round", -low / scale), np.uint8)
    return [quantize(x, scale, zero, node=node), scale, zero]


def _with_conv_attributes(function: Callable[..., Value]) -> Callable[..., Value]:
    """Lists Conv's attributes in the signature, in place of the keywords that `function` hands on to it."""
    own, theirs = (list(inspect.signature(f).parameters.values()) for f in (function, conv))
    function.__signature__ = inspect.Signature(own[:-1] + [p for p in theirs if p.kind is p.KEYWORD_ONLY])  # type: ignore[attr-defined]
    return function


def _centred(x: Value, zero: Value | None, axis: int) -> Value:
    return widened(x) - widened(_spread(zero, x, axis)) if zero else x


@converts("ConvInteger")
@_with_conv_attributes
def conv_integer(x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **window: Any) -> Value:
    return conv(_centred(x, x_zero, 1), _centred(w, w_zero, 0), **window)


@converts("MatMulInteger")
def matmul_integer(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    if min(a.rank, b.rank) < 2:
        return product(_centred(a, a_zero, -2), _centred(b, b_zero, -1), np.int32)
    # The zero points are taken out of the sum, which then stays one of bytes.
    y = product(a, b, np.int32)
    if _is_needed(a_zero):
        y = y - widened(_spread(a_zero, a, -2)) * call("reduction", b, "add", (b.rank - 2,), dtype=np.int32)
    if _is_needed(b_zero):
        y = y - widened(_spread(b_zero, b, -1)) * reduced("add", widened(_centred(a, a_zero, -2)), (a.rank - 1,))
    return y


def _is_needed(zero: Value | None) -> TypeGuard[Value]:
    return zero is not None and (zero.array is None or bool(zero.array.any()))


@converts("QLinearMatMul")
def quantized_matmul(*operands: Value, node: Context) -> Value:
    a, b = (
        dequantize(*operands[first : first + 3], axis=axis, output_dtype=1, node=node)
        for first, axis in ((0, -2), (3, -1))
    )
    return quantize(matmul(a, b), *operands[6:], axis=-2, precision=1, node=node)


@converts("QLinearConv")
@_with_conv_attributes
def quantized_conv(*operands: Value, node: Context, **window: Any) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, *rest = operands
    bias = dequantize(rest[0], x_scale * w_scale, axis=0, node=node) if any(rest) else None
    y = conv(
        dequantize(x, x_scale, x_zero, node=node), dequantize(w, w_scale, w_zero, axis=0, node=node), bias, **window
    )
    return quantize(y, y_scale, y_zero, node=node)
