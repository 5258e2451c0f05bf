"""The float8, float6, float4 and int4 types in plain arithmetic, so that no dialect needs to know them.

Each element takes one byte, with its code in the low bits.
"""

import math
from functools import cache
from typing import NamedTuple

import ml_dtypes

from hipgraph.compiler.ir.algebra import apply, cast, from_bits, is_nan, select, to_bits
from hipgraph.compiler.ir.expr import Expr, Type, const
from hipgraph.plugin import DataType

_UNSIGNED_ZERO = (DataType.FP8_E4M3_FNUZ, DataType.FP8_E5M2_FNUZ)  # their NaN has the code of -0
_NAN_CODES = {DataType.FP8_E4M3: 0x7F, DataType.FP8_E5M2: 0x7E, DataType.FP8_E8M0: 0xFF} | dict.fromkeys(
    _UNSIGNED_ZERO, 0x80
)


class Format(NamedTuple):
    fraction_bits: int
    least_exponent: int  # of a normal number
    largest: float
    sign: int  # the bit

    @property
    def rebias(self) -> int:
        """From a code to float32's bits, both without their low fraction bits."""
        return (126 + self.least_exponent) << self.fraction_bits


@cache
def format_of(data_type: DataType) -> Format:
    info = ml_dtypes.finfo(data_type.numpy)
    least = -126 if data_type is DataType.FP8_E8M0 else int(info.minexp)
    return Format(int(info.nmant), least, float(info.max), 1 << (int(info.bits) - 1))


def binade(magnitude: Expr, data_type: DataType) -> Expr:
    """The power of two at or below a float32, but no less than the type's smallest normal number."""
    floor = from_bits(apply("bitand", to_bits(magnitude), 0x7F800000))
    return apply("max", floor, 2.0 ** format_of(data_type).least_exponent)


def rounded(x: Expr, data_type: DataType) -> Expr:
    """The nearest value of the type. A float saturates, and an integer wraps."""
    if data_type is DataType.INT4:
        return decoded(x, data_type)
    form = format_of(data_type)
    if data_type is DataType.FP8_E8M0:
        clamped = apply("min", apply("max", x, 2.0**form.least_exponent), form.largest)
        return select(is_nan(x), x, from_bits(apply("bitand", to_bits(clamped) + 0x400000, 0x7F800000)))
    size = apply("min", apply("abs", x), form.largest)
    shift = binade(size, data_type) * 2.0 ** (23 - form.fraction_bits)  # adding it pushes the extra bits out
    size = size + shift - shift
    if data_type is DataType.FP8_E5M2:
        size = select(apply("abs", x).equals(math.inf), math.inf, size)
    value = from_bits(apply("xor", to_bits(size), apply("bitand", to_bits(x), -(2**31))))
    return select(is_nan(x), x if data_type in _NAN_CODES else 0, value + 0 if data_type in _UNSIGNED_ZERO else value)


def encoded(x: Expr, data_type: DataType) -> Expr:
    """The code of a value that the type can hold."""
    if data_type is DataType.INT4:
        return apply("bitand", x, 15)
    form, size = format_of(data_type), apply("abs", x)
    code = apply("shr", to_bits(size), 23 - form.fraction_bits) - form.rebias
    if data_type is not DataType.FP8_E8M0:
        is_subnormal = size < 2.0**form.least_exponent
        steps = select(is_subnormal, size, 0) * 2.0 ** (form.fraction_bits - form.least_exponent)
        code = select(is_subnormal, cast(steps, Type.I32), code)
        code = select(size.equals(math.inf), 0x7C, code) if data_type is DataType.FP8_E5M2 else code
        code += select(to_bits(x) < 0, const(form.sign, Type.I32), 0)
    return select(is_nan(x), _NAN_CODES.get(data_type, 0), code)


def decoded(code: Expr, data_type: DataType) -> Expr:
    if data_type is DataType.INT4:
        return apply("xor", apply("bitand", code, 15), 8) - 8
    if data_type is DataType.FP8_E8M0:
        return select(code.equals(0xFF), math.nan, from_bits(select(code.equals(0), 0x400000, code * 2**23)))
    form = format_of(data_type)
    digits = apply("bitand", code, form.sign - 1)
    subnormal = cast(digits, Type.F32) * 2.0 ** (form.least_exponent - form.fraction_bits)
    normal = from_bits((digits + form.rebias) * 2 ** (23 - form.fraction_bits))
    size = select(digits < 1 << form.fraction_bits, subnormal, normal)
    if data_type in (DataType.FP8_E4M3, DataType.FP8_E5M2):
        size = select(size > form.largest, select(digits.equals(0x7C), const(math.inf, Type.F32), math.nan), size)
    value = select(code < form.sign, size, -size)
    return select(code.equals(0x80), math.nan, value) if data_type in _UNSIGNED_ZERO else value
