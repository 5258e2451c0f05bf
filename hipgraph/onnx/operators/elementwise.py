"""Arithmetic, comparisons and activations."""

import math
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from hipgraph.onnx.operators.registry import Context, converts, one_of, require
from hipgraph.onnx.values import Value, cast, known, pointwise, select, widened
from hipgraph.onnx.views import broadcast, take

_SAME_NAMES = (
    *("Abs", "Acos", "Acosh", "Add", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Div", "Erf", "Exp"),
    *("Expm1", "Floor", "Log", "Log1p", "Mul", "Neg", "Reciprocal", "Relu", "Round", "Sigmoid", "Sign", "Sin", "Sinh"),
    *("Sqrt", "Sub", "Tan", "Tanh"),
)
_METHODS = {op_type: op_type.lower() for op_type in _SAME_NAMES} | {
    "And": "logical_and",
    "BitwiseAnd": "bitwise_and",
    "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor",
    "Equal": "cmp_eq",
    "Greater": "cmp_gt",
    "GreaterOrEqual": "cmp_ge",
    "HardSwish": "hard_swish",
    "Less": "cmp_lt",
    "LessOrEqual": "cmp_le",
    "Not": "logical_not",
    "Or": "logical_or",
    "Xor": "cmp_neq",
}


def _plain(method: str) -> Callable[..., Value]:
    return lambda *operands: pointwise(method, *operands)


def _variadic(method: str) -> Callable[..., Value]:
    return lambda *operands: reduce(partial(pointwise, method), operands)


for _op_type, _method in _METHODS.items():
    converts(_op_type)(_plain(_method))
for _op_type, _method in (("Max", "max"), ("Min", "min"), ("Sum", "add")):
    converts(_op_type)(_variadic(_method))


@converts("Mean")
def mean(*operands: Value) -> Value:
    return cast(reduce(Value.__add__, map(widened, operands)) / len(operands), operands[0].dtype)


@converts("Pow")
def power(x: Value, y: Value) -> Value:
    if y.is_known and y.size == 1 and y.rank <= x.rank and y.item() in (1, 2, 3):
        return reduce(Value.__mul__, [x] * int(y.item()))
    if x.data_type.is_integer and y.data_type.is_integer:
        return _integer_power(x, y)
    is_narrow = x.data_type.is_float and y.data_type.is_float and np.float64 not in (x.dtype, y.dtype)
    real = np.float32 if is_narrow else np.float64
    return cast(pointwise("pow", cast(x, real), cast(y, real)), x.dtype)


def _integer_power(x: Value, y: Value) -> Value:
    """By repeated squaring, since no float holds every int64. Exponents from 64 up overflow unless |x| < 2."""
    is_odd = pointwise("bitwise_and", y, 1)
    result, square = select(is_odd, x, 1), x
    for bit in range(1, 6):
        square = square * square
        result = result * select(pointwise("bitwise_and", y, 1 << bit), square, 1)
    is_zero = (y.differs(0) & x.equals(0)) | ((y < 0) & (pointwise("abs", x) > 1))
    return select(is_zero, 0, result)


@converts("Mod")
def modulo(a: Value, b: Value, *, fmod: int) -> Value:
    rest = pointwise("fmod", a, b)
    if one_of("fmod", fmod, 0, 1):
        return rest
    rest = select(rest.differs(0) & (rest < 0).differs(b < 0), rest + b, rest)
    if not a.data_type.is_float:
        return rest
    return select(rest.equals(0), pointwise("sign", b) * 0, rest)  # a zero has the sign of b too


@converts("BitwiseNot")
def bitwise_not(x: Value) -> Value:
    return pointwise("bitwise_xor", x, known(~np.zeros((), x.dtype)))


@converts("BitShift")
def bit_shift(x: Value, y: Value, *, direction: str) -> Value:
    bits, wide = 8 * x.data_type.itemsize, widened(x)
    is_within = pointwise("cmp_ge", y, 0) & (y < bits)
    count = select(is_within, widened(y), 0)
    powers = known(np.left_shift(1, np.arange(bits, dtype=wide.dtype)))
    if one_of("direction", direction, "LEFT", "RIGHT") == "LEFT":
        return cast(select(is_within, wide * take(powers, count, 0), 0), x.dtype)
    is_signed = x.dtype.kind == "i"
    is_within = is_within & (y < bits - is_signed)  # the top power of a signed type is negative
    return cast(
        select(is_within, pointwise("floor_div", wide, take(powers, count, 0)), -cast(x < 0, wide.dtype)), x.dtype
    )


@converts("Where")
def where(mask: Value, a: Value, b: Value) -> Value:
    if mask.array is not None and (mask.array.all() or not mask.array.any()):
        return broadcast(a if mask.array.any() else b, np.broadcast_shapes(mask.shape, a.shape, b.shape))
    return select(mask, a, b)


@converts("IsNaN")
def is_nan(x: Value) -> Value:
    return x.differs(x)


@converts("IsInf")
def is_inf(x: Value, *, detect_negative: int, detect_positive: int) -> Value:
    x = widened(x)
    return x.equals(-math.inf if detect_negative else math.nan) | x.equals(math.inf if detect_positive else math.nan)


@converts("Clip")
def clip(x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    for method, bound in (("max", min), ("min", max)):
        x = x if bound is None else pointwise(method, x, bound)
    return x


@converts("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float) -> Value:
    return pointwise("relu", x, negative_slope=alpha)


@converts("PRelu")
def prelu(x: Value, slope: Value) -> Value:
    return select(x < 0, x * slope, x)


@converts("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float) -> Value:
    return select(widened(x) > alpha, x, 0)


@converts("Elu")
def elu(x: Value, *, alpha: float) -> Value:
    return pointwise("elu", x, alpha=alpha)


@converts("Celu")
def celu(x: Value, *, alpha: float) -> Value:
    require(alpha > 0, f"alpha={alpha}")
    return pointwise("celu", x, alpha=alpha)


@converts("Selu")
def selu(x: Value, *, alpha: float, gamma: float) -> Value:
    return pointwise("selu", x, alpha=alpha, gamma=gamma)


@converts("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float, beta: float) -> Value:
    return pointwise("hard_sigmoid", x, alpha=alpha, beta=beta)


@converts("Swish")
def swish(x: Value, *, alpha: float) -> Value:
    return pointwise("swish", x, beta=alpha)


@converts("Gelu")
def gelu(x: Value, *, approximate: str) -> Value:
    return pointwise("gelu" if one_of("approximate", approximate, "none", "tanh") == "none" else "gelu_approx_tanh", x)


@converts("Softplus")
def softplus(x: Value) -> Value:
    if x.dtype != np.float64:
        return pointwise("softplus", x)
    # hipDNN's softplus is x from 20 up, which only a double can tell from the truth.
    return pointwise("relu", x) + pointwise("log1p", pointwise("exp", -pointwise("abs", x)))


@converts("Softsign")
def softsign(x: Value) -> Value:
    return cast(widened(x) / (pointwise("abs", widened(x)) + 1), x.dtype)


@converts("Identity")
def identity(x: Value) -> Value:
    return x


@converts("Dropout")
def dropout(
    x: Value, ratio: Value | float | None = None, training: Value | None = None, *, seed: int = 0, node: Context
) -> list[Value]:
    """The seed has no effect where nothing is dropped."""
    if training and training.item():
        require(isinstance(ratio, Value) and not ratio.item(), "random dropout")
    return [x, known(np.broadcast_to(np.ones((), bool if node.version >= 10 else x.dtype), x.shape))]
