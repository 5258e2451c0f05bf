"""Arithmetic, comparisons, activations and their gradients."""

import math
from functools import partial
from typing import Any

import torch

from hipgraph.graph.structure import Operand
from hipgraph.graph.tensor import Scalar, Tensor
from hipgraph.torch.converters.site import Site, converts, require
from hipgraph.torch.forms import Form

_UNARY = (
    *("abs", "neg", "ceil", "floor", "round", "exp", "expm1", "log", "log1p", "sqrt", "rsqrt", "reciprocal", "erf"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)
_BINARY = {"mul": "mul", "div": "div", "fmod": "fmod", **{f"bitwise_{n}": f"bitwise_{n}" for n in ("and", "or", "xor")}}
_COMPARISONS = {"eq": "cmp_eq", "ne": "cmp_neq", "lt": "cmp_lt", "le": "cmp_le", "gt": "cmp_gt", "ge": "cmp_ge"}
_GELU = {"none": "gelu", "tanh": "gelu_approx_tanh"}


def _unary(method: str, at: Site, x: Tensor) -> Any:
    return getattr(at.g, method)(at.promoted(x))


def _binary(method: str, at: Site, a: Operand, b: Operand) -> Any:
    return getattr(at.g, method)(at.promoted(a), at.promoted(b))


def _compare(mode: str, at: Site, a: Operand, b: Operand) -> Tensor:
    models = (torch.empty(x.shape, dtype=x.dtype, device="meta") if isinstance(x, Form) else x for x in at.arguments)
    common = torch.result_type(*models)
    return at.g.pointwise(mode, at.cast(a, common), at.cast(b, common))


def _logical(mode: str, at: Site, *operands: Tensor) -> Tensor:
    return at.g.pointwise(mode, *operands)


def _sum(mode: str, at: Site, a: Operand, b: Operand, alpha: Scalar = 1) -> Tensor:
    return at.g.pointwise(mode, at.promoted(a), at.promoted(b) if alpha == 1 else at.widened(b) * alpha)


for _name in _UNARY:
    converts(_name, f"prims.{_name}")(partial(_unary, _name))
for _name, _method in {"relu": "relu", "sigmoid": "sigmoid", "silu": "swish"}.items():
    converts(_name)(partial(_unary, _method))
for _family, _methods in ((_binary, _BINARY), (_compare, _COMPARISONS), (_sum, {"add": "add", "sub": "sub"})):
    for _name, _method in _methods.items():
        converts(f"{_name}.Tensor", f"{_name}.Scalar", f"prims.{_name}")(partial(_family, _method))
for _name in ("logical_and", "logical_or", "logical_not"):
    converts(_name)(partial(_logical, _name))
converts("maximum", "prims.maximum")(partial(_binary, "max"))
converts("minimum", "prims.minimum")(partial(_binary, "min"))


@converts("bitwise_not", "prims.bitwise_not")
def bitwise_not(at: Site, x: Tensor) -> Tensor:
    return at.g.logical_not(x) if at.dtype is torch.bool else at.g.sub(-1, x)


@converts("sign", "prims.sign")
def sign(at: Site, x: Tensor) -> Tensor:
    """PyTorch's is 0 for NaN."""
    return at.cast(at.g.cmp_gt(x, 0), at.dtype) - at.cast(at.g.cmp_lt(x, 0), at.dtype)


@converts("trunc", "prims.trunc")
def trunc(at: Site, x: Tensor) -> Tensor:
    return at.g.binary_select(at.g.ceil(x), at.g.floor(x), at.g.cmp_lt(x, 0))


@converts("prims.isfinite")
def isfinite(at: Site, x: Tensor) -> Tensor:
    return at.g.cmp_lt(at.g.abs(x), math.inf)


@converts("log2", "prims.log2")
def log2(at: Site, x: Tensor) -> Tensor:
    """The exponent is taken out first, so that a power of two gives a whole number."""
    x = at.widened(x)
    rough = at.g.log(x) / math.log(2)
    whole = at.g.round(rough)
    return at.g.binary_select(whole, rough, at.g.cmp_eq(at.g.pow(2, whole), x))


@converts("remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor", "prims.remainder")
def remainder(at: Site, a: Operand, b: Operand) -> Tensor:
    g, b = at.g, at.widened(b)
    rest = g.fmod(at.widened(a), b)
    has_wrong_sign = g.logical_and(rest, g.cmp_neq(g.cmp_lt(rest, 0), g.cmp_lt(b, 0)))
    return g.binary_select(rest + b, rest, has_wrong_sign)


@converts("div.Tensor_mode", "div.Scalar_mode", "floor_divide")
def divide(at: Site, a: Operand, b: Operand, rounding_mode: str | None = "floor") -> Tensor:
    g, a, b = at.g, at.widened(a), at.widened(b)
    if rounding_mode != "floor":
        return trunc(at, a / b) if rounding_mode and at.dtype.is_floating_point else a / b
    if not at.dtype.is_floating_point:
        return g.floor_div(a, b)
    # As in Python, 1 // 0.1 is 9: the quotient is that of the exact multiple.
    multiples = g.round((a - g.fmod(a, b)) / b) - g.cmp_neq(remainder(at, a, b), g.fmod(a, b))
    return g.binary_select(a / b, multiples, g.cmp_eq(b, 0))


@converts("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar", "prims.pow")
def power(at: Site, a: Operand, b: Operand) -> Tensor:
    x = at.widened(a)
    match b:
        case 1:
            return x
        case 2:
            return x * x
        case 3:
            return x * x * x
        case 0.5 | -0.5 | -1 if at.dtype.is_floating_point:
            return at.g.pointwise({0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}[b], x)
    require(at.dtype.is_floating_point, "a power of integers would be rounded")
    return at.g.pow(x, at.promoted(b))


@converts("exp2", "prims.exp2")
def exp2(at: Site, x: Tensor) -> Tensor:
    return power(at, 2, x)


@converts("where.self", "prims.where")
def where(at: Site, condition: Tensor, a: Operand, b: Operand) -> Tensor:
    return at.g.binary_select(at.cast(a, at.dtype), at.cast(b, at.dtype), condition)


@converts("masked_fill.Scalar", "masked_fill.Tensor")
def masked_fill(at: Site, x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return where(at, mask, value, x)


@converts("clamp", "clamp.Tensor")
def clamp(at: Site, x: Tensor, low: Operand | None, high: Operand | None) -> Operand:
    y = at.promoted(x) if low is None else at.g.max(at.promoted(x), at.promoted(low))
    return y if high is None else at.g.min(y, at.promoted(high))


@converts("hardtanh")
def hardtanh(at: Site, x: Tensor, low: float, high: float) -> Tensor:
    return at.g.relu(x, lower_clip=at.setting(low) or None, upper_clip=at.setting(high))


@converts("leaky_relu")
def leaky_relu(at: Site, x: Tensor, slope: float) -> Tensor:
    return at.g.relu(x, negative_slope=at.setting(slope))


@converts("gelu")
def gelu(at: Site, x: Tensor, approximate: str) -> Tensor:
    return at.g.pointwise(_GELU[approximate], x)


@converts("elu")
def elu(at: Site, x: Tensor, alpha: float, scale: float, input_scale: float) -> Tensor:
    require(scale == input_scale == 1, "it is scaled")
    return at.g.elu(x, at.setting(alpha))


@converts("softplus")
def softplus(at: Site, x: Tensor, beta: float, threshold: float) -> Tensor:
    require(threshold == 20, "its threshold is not 20")
    return at.g.softplus(x, at.setting(beta))


@converts("threshold_backward")
def threshold_backward(at: Site, dy: Tensor, x: Tensor, threshold: float) -> Tensor:
    require(threshold == 0, "its threshold is not 0")
    return at.g.pointwise("relu_bwd", dy, x)


@converts("gelu_backward")
def gelu_backward(at: Site, dy: Tensor, x: Tensor, approximate: str) -> Tensor:
    return at.g.pointwise(f"{_GELU[approximate]}_bwd", dy, x)


@converts("silu_backward")
def silu_backward(at: Site, dy: Tensor, x: Tensor) -> Tensor:
    return at.g.pointwise("swish_bwd", dy, x)


@converts("elu_backward")
def elu_backward(
    at: Site, dy: Tensor, alpha: float, scale: float, input_scale: float, is_result: bool, x: Tensor
) -> Tensor:
    require(scale == input_scale == 1 and not is_result, "it is scaled, or has no input")
    return at.g.pointwise("elu_bwd", dy, x, elu_alpha=at.setting(alpha))
