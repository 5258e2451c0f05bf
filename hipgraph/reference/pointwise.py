"""The pointwise modes and functions."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from hipgraph.ops import Math, Pointwise
from hipgraph.ops import PointwiseMode as Mode
from hipgraph.plugin import NodeInfo
from hipgraph.reference.blocks import elementwise
from hipgraph.reference.numbers import Array, Ports, operands, unpacked
from hipgraph.reference.special import erf, normal_cdf, normal_density, sigmoid, sigmoid_slope

_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def pointwise(op: Pointwise, node: NodeInfo, inputs: Ports) -> Ports:
    if op.mode is Mode.GEN_INDEX:
        return {"out_0": np.indices(node.outputs["out_0"].dim, sparse=True)[op.axis or 0]}

    def apply(*arrays: Array) -> Array:
        if op.mode in _LOGICAL:
            return _LOGICAL[op.mode](*(unpacked(array) != 0 for array in arrays))
        if op.mode is Mode.BINARY_SELECT:
            return np.where(unpacked(arrays[2]) != 0, *operands(node, *arrays[:2]))
        if op.mode in _WITH_SETTINGS:
            return _WITH_SETTINGS[op.mode](op, *operands(node, *arrays))
        return _PLAIN[op.mode](*operands(node, *arrays))

    return elementwise(node, apply, *(inputs[port] for port in op.inputs[: op.mode.arity]))


def function(op: Math, node: NodeInfo, inputs: Ports) -> Ports:
    """Each has the name of one of NumPy's. Bits are integers, whatever the node would compute in."""

    def apply(*arrays: Array) -> Array:
        values = (
            [unpacked(array).astype(np.int64) for array in arrays] if op.chosen.is_bitwise else operands(node, *arrays)
        )
        # With one exponent for all, NumPy would take a square root for 0.5, which differs at -inf and -0.
        return np.asarray(getattr(np, op.chosen.name.lower())(*map(np.array, np.broadcast_arrays(*values))))

    return elementwise(node, apply, *(inputs[port] for port in op.inputs[: op.chosen.arity]))


def _divide(a: Array, b: Array) -> Any:
    if a.dtype.kind == "f":
        return a / b
    # Without its remainder the division is exact, so flooring truncates. NumPy gives 0 for a zero divisor.
    return (a - np.fmod(a, b)) // b


def _clips(op: Pointwise, x: Array) -> list[Any]:
    """The lower clip, the slope and the upper clip, in the type of x."""
    settings = (op.relu_lower_clip, op.relu_lower_clip_slope, op.relu_upper_clip)
    return [None if setting is None else x.dtype.type(setting) for setting in settings]


def _relu(op: Pointwise, x: Array) -> Any:
    low, slope, high = _clips(op, x)
    if high is None and not slope:
        return np.maximum(x, low)
    return np.where(x <= low, low + slope * (x - low) if slope else low, x if high is None else np.minimum(x, high))


def _relu_bwd(op: Pointwise, dy: Array, x: Array) -> Any:
    low, slope, high = _clips(op, x)
    return np.where(x <= low, dy * slope if slope else 0, dy if high is None else np.where(x > high, 0, dy))


def _gelu_angle(x: Array) -> Any:
    """Twice the argument of tanh, since (1 + tanh(u)) / 2 = sigmoid(2 u)."""
    return 2 * _GELU_SCALE * (x + _GELU_CUBIC * x * x * x)


def _gelu_tanh_bwd(dy: Array, x: Array) -> Any:
    x = np.clip(x, -100, 100)  # flat long before, and further out the cubic would overflow
    angle, rate = _gelu_angle(x), 2 * _GELU_SCALE * (1 + 3 * _GELU_CUBIC * x * x)
    return dy * (sigmoid(angle) + x * sigmoid_slope(angle) * rate)


def _softplus(op: Any, x: Array) -> Any:
    scaled = op.softplus_beta * x
    return np.where(scaled > 20, x, np.log1p(np.exp(scaled)) / op.softplus_beta)


def _swish_bwd(op: Any, dy: Array, x: Array) -> Any:
    scaled = op.swish_beta * x
    return dy * (sigmoid(scaled) + op.swish_beta * (x * sigmoid_slope(scaled)))


_LOGICAL: dict[Mode, Callable[..., Array]] = {
    Mode.LOGICAL_AND: np.logical_and,
    Mode.LOGICAL_NOT: np.logical_not,
    Mode.LOGICAL_OR: np.logical_or,
}
_PLAIN: dict[Mode, Callable[..., Array]] = {
    Mode.ABS: np.abs,
    Mode.ADD: np.add,
    Mode.ADD_SQUARE: lambda a, b: a + b * b,
    Mode.CEIL: lambda x: np.ceil(x) if x.dtype.kind == "f" else x,
    Mode.CMP_EQ: np.equal,
    Mode.CMP_GE: np.greater_equal,
    Mode.CMP_GT: np.greater,
    Mode.CMP_LE: np.less_equal,
    Mode.CMP_LT: np.less,
    Mode.CMP_NEQ: np.not_equal,
    Mode.DIV: _divide,
    Mode.ERF: erf,
    Mode.EXP: np.exp,
    Mode.FLOOR: lambda x: np.floor(x) if x.dtype.kind == "f" else x,
    Mode.GELU_APPROX_TANH_BWD: _gelu_tanh_bwd,
    Mode.GELU_APPROX_TANH_FWD: lambda x: x * sigmoid(_gelu_angle(x)),
    Mode.GELU_BWD: lambda dy, x: dy * (normal_cdf(x) + x * normal_density(x)),
    Mode.GELU_FWD: lambda x: x * normal_cdf(x),
    Mode.IDENTITY: lambda x: x,
    Mode.LOG: np.log,
    Mode.MAX: np.maximum,
    Mode.MIN: np.minimum,
    Mode.MUL: np.multiply,
    Mode.NEG: np.negative,
    Mode.RECIPROCAL: lambda x: 1 / x,
    Mode.RSQRT: lambda x: 1 / np.sqrt(x),
    Mode.SIGMOID_BWD: lambda dy, x: dy * sigmoid_slope(x),
    Mode.SIGMOID_FWD: sigmoid,
    Mode.SIN: np.sin,
    Mode.SQRT: np.sqrt,
    Mode.SUB: np.subtract,
    Mode.TAN: np.tan,
    Mode.TANH_BWD: lambda dy, x: dy * (4 * sigmoid_slope(2 * x)),
    Mode.TANH_FWD: np.tanh,
}
_WITH_SETTINGS: dict[Mode, Callable[..., Array]] = {
    Mode.ELU_BWD: lambda op, dy, x: dy * np.where(x > 0, 1, op.elu_alpha * np.exp(x)),
    Mode.ELU_FWD: lambda op, x: np.where(x > 0, x, op.elu_alpha * np.expm1(x)),
    Mode.RELU_BWD: _relu_bwd,
    Mode.RELU_FWD: _relu,
    Mode.SOFTPLUS_BWD: lambda op, dy, x: dy * sigmoid(op.softplus_beta * x),
    Mode.SOFTPLUS_FWD: _softplus,
    Mode.SWISH_BWD: _swish_bwd,
    Mode.SWISH_FWD: lambda op, x: x * sigmoid(op.swish_beta * x),
}
