"""Pointwise ops."""

import math
from collections.abc import Callable

from hipgraph import ops
from hipgraph.compiler import ir
from hipgraph.compiler.ir import Expr, Type, apply, select
from hipgraph.compiler.lowering.context import Lowering, axes, broadcast, lowers

Mode = ops.PointwiseMode
_CUBIC, _ROOT_2_OVER_PI = 0.044715, math.sqrt(2 / math.pi)
# A minimax fit of log2 of the normal distribution's tail, from the highest power down. The tail errs by under 2e-8.
_LOG2_TAIL = (
    *(-2.33490273e-06, 3.37372385e-05, -0.000161290996, -0.000191710563),
    *(0.0071268744, -0.0525336195, -0.45919828, -1.15110604, -1.0),
)


def magnitude(x: Expr) -> Expr:
    return apply("abs", x) if x.type.is_float else select(x < 0, -x, x)


def _divide(a: Expr, b: Expr) -> Expr:
    if a.type.is_float:
        return a / b
    traps = b.equals(0) | b.equals(-1)  # and a * b is the defined result for both
    return select(traps, a * b, a / select(traps, 1, b))


def _sigmoid(x: Expr) -> Expr:
    return apply("reciprocal", 1 + apply("exp", -x))


def _bell(x: Expr) -> Expr:
    """The sigmoid's derivative, in a form that keeps its precision in both tails."""
    tail = apply("exp", -apply("abs", x))
    return tail * apply("reciprocal", (1 + tail) * (1 + tail))


def _normal_cdf(x: Expr) -> Expr:
    """In float32 it takes a third of the instructions of erf, which would outlast many a matrix product."""
    if x.type is not Type.F32:
        return 0.5 + 0.5 * apply("erf", x * math.sqrt(0.5))
    size, exponent = apply("abs", x), ir.const(_LOG2_TAIL[0], x.type)
    for coefficient in _LOG2_TAIL[1:]:
        exponent = exponent * size + coefficient
    tail = apply("exp2", exponent)
    return select(x < 0, tail, 1 - tail)


def _gelu_argument(x: Expr) -> Expr:
    """2u, since (1 + tanh(u)) / 2 is the sigmoid of 2u."""
    return (x + _CUBIC * x * x * x) * (2 * _ROOT_2_OVER_PI)


def _gelu_tanh_slope(x: Expr) -> Expr:
    bell = _bell(_gelu_argument(x))
    growth = (1 + 3 * _CUBIC * x * x) * (2 * _ROOT_2_OVER_PI)
    return _sigmoid(_gelu_argument(x)) + select(bell.equals(0), 0, x * bell * growth)


_PLAIN: dict[Mode, Callable[..., Expr]] = {
    Mode.ABS: magnitude,
    Mode.ADD: lambda a, b: a + b,
    Mode.ADD_SQUARE: lambda a, b: a + b * b,
    Mode.CEIL: lambda x: apply("ceil", x) if x.type.is_float else x,
    Mode.CMP_EQ: lambda a, b: a.equals(b),
    Mode.CMP_GE: lambda a, b: a >= b,
    Mode.CMP_GT: lambda a, b: a > b,
    Mode.CMP_LE: lambda a, b: a <= b,
    Mode.CMP_LT: lambda a, b: a < b,
    Mode.CMP_NEQ: lambda a, b: ~a.equals(b),
    Mode.DIV: _divide,
    Mode.ERF: lambda x: apply("erf", x),
    Mode.EXP: lambda x: apply("exp", x),
    Mode.FLOOR: lambda x: apply("floor", x) if x.type.is_float else x,
    Mode.GELU_APPROX_TANH_BWD: lambda dy, x: dy * _gelu_tanh_slope(x),
    Mode.GELU_APPROX_TANH_FWD: lambda x: x * _sigmoid(_gelu_argument(x)),
    Mode.GELU_BWD: lambda dy, x: dy * (_normal_cdf(x) + x * apply("exp", x * x * -0.5) * (0.5 * _ROOT_2_OVER_PI)),
    Mode.GELU_FWD: lambda x: x * _normal_cdf(x),
    Mode.IDENTITY: lambda x: x,
    Mode.LOG: lambda x: apply("log", x),
    Mode.MAX: lambda a, b: apply("max", a, b),
    Mode.MIN: lambda a, b: apply("min", a, b),
    Mode.MUL: lambda a, b: a * b,
    Mode.NEG: lambda x: -x,
    Mode.RECIPROCAL: lambda x: 1 / x,
    Mode.RSQRT: lambda x: apply("rsqrt", x),
    Mode.SIGMOID_BWD: lambda dy, x: dy * _bell(x),
    Mode.SIGMOID_FWD: _sigmoid,
    Mode.SIN: lambda x: apply("sin", x),
    Mode.SQRT: lambda x: apply("sqrt", x),
    Mode.SUB: lambda a, b: a - b,
    Mode.TAN: lambda x: apply("tan", x),
    Mode.TANH_BWD: lambda dy, x: dy * (4 * _bell(x + x)),
    Mode.TANH_FWD: lambda x: apply("tanh", x),
}
_LOGICAL: dict[Mode, Callable[..., Expr]] = {
    Mode.LOGICAL_AND: lambda a, b: a & b,
    Mode.LOGICAL_NOT: lambda a: ~a,
    Mode.LOGICAL_OR: lambda a, b: a | b,
}


def _relu(op: ops.Pointwise, x: Expr) -> Expr:
    low, high, slope = op.relu_lower_clip or 0.0, op.relu_upper_clip, op.relu_lower_clip_slope
    clipped = x if high is None else apply("min", x, high)
    if not slope and (high is None or low <= high):
        return apply("max", clipped, low)
    return select(x <= low, low + (x - low) * slope if slope else low, clipped)


def _with_settings(op: ops.Pointwise, first: Expr, x: Expr) -> Expr:
    """The modes that have settings. `first` is dy in a backward mode, and x itself in a forward one."""
    swish, alpha, softplus = op.swish_beta or 0.0, op.elu_alpha or 0.0, op.softplus_beta or 0.0
    match op.mode:
        case Mode.RELU_FWD:
            return _relu(op, x)
        case Mode.RELU_BWD:
            above = first if op.relu_upper_clip is None else select(x > op.relu_upper_clip, 0, first)
            below = first * op.relu_lower_clip_slope if op.relu_lower_clip_slope else 0
            return select(x <= (op.relu_lower_clip or 0.0), below, above)
        case Mode.SWISH_FWD:
            return x * _sigmoid(x * swish)
        case Mode.SWISH_BWD:
            return first * (_sigmoid(x * swish) + x * swish * _bell(x * swish))
        case Mode.ELU_FWD:
            return select(x > 0, x, apply("expm1", x) * alpha)
        case Mode.ELU_BWD:
            return first * select(x > 0, 1, apply("exp", x) * alpha)
        case Mode.SOFTPLUS_FWD:
            return select(x * softplus > 20, x, apply("log1p", apply("exp", x * softplus)) / softplus)
        case Mode.SOFTPLUS_BWD:
            return first * _sigmoid(x * softplus)
    raise NotImplementedError(op.mode)


@lowers(ops.Pointwise)
def pointwise(at: Lowering, op: ops.Pointwise) -> None:
    dims, mode = at.dims("out_0"), op.mode
    position = axes("a", dims)
    stored = [at.stored(port, broadcast(position, dims, at.dims(port))) for port in op.inputs[: mode.arity]]
    values = [ir.cast(value, at.type) for value in stored]
    if mode is Mode.GEN_INDEX:
        value = ir.cast(position[op.axis or 0], Type.I64 if dims[op.axis or 0].hi > 2**31 else Type.I32)
    elif mode is Mode.BINARY_SELECT:
        value = select(ir.cast(stored[2], Type.BOOL), *values[:2])
    elif mode in _LOGICAL:
        value = _LOGICAL[mode](*(ir.cast(value, Type.BOOL) for value in stored))
    elif mode in _PLAIN:
        value = _PLAIN[mode](*values)
    else:
        value = _with_settings(op, values[0], values[-1])
    at.emit(position, at.store("out_0", position, value, rounds=mode is Mode.IDENTITY))


@lowers(ops.Math)
def function(at: Lowering, op: ops.Math) -> None:
    dims, chosen = at.dims("y"), op.chosen
    position = axes("a", dims)
    stored = [at.stored(port, broadcast(position, dims, at.dims(port))) for port in op.inputs[: chosen.arity]]
    whole = Type.I64 if any(value.type is Type.I64 for value in stored) else Type.I32
    x, *rest = (ir.cast(value, whole if chosen.is_bitwise else at.type) for value in stored)
    if chosen.is_bitwise:
        both, either = apply("bitand", x, *rest), apply("xor", x, *rest)
        value = {"BITWISE_AND": both, "BITWISE_XOR": either, "BITWISE_OR": both + either}[chosen.name]
    elif chosen is ops.Function.FMOD and not x.type.is_float:
        value = select(rest[0].equals(0), 0, x - _divide(x, rest[0]) * rest[0])
    elif chosen is ops.Function.POW and rest[0].is_const and rest[0].attr in (1, 2, 3, 4):
        value = math.prod([x] * (int(rest[0].attr) - 1), start=x)
    elif chosen is ops.Function.POW and rest[0] is ir.const(0.5, x.type):
        value = select(x.equals(-math.inf), math.inf, apply("abs", apply("sqrt", x)))
    else:
        value = apply(chosen.name.lower(), x, *rest)
    at.emit(position, at.store("y", position, value))
