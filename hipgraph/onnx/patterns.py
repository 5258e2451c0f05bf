"""Recognises GELU, layer norm, log-softmax and attention where an exporter has spelt them out.

A match adds the fused op and leaves the old nodes, which stay only if something else reads them.
"""

import math
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

from hipgraph.onnx import views
from hipgraph.onnx.operators.reductions import log_softmax
from hipgraph.onnx.values import Value, call, filled, pointwise, results, select

# A tuple is a Graph method and its leading arguments, and a list has alternatives. A string names a value, and a number
# is a constant scalar that equals it.
Pattern = Any
Names = dict[str, Any]

_COMMUTING = ("add", "mul")
_PICKING = {"binary_select": 2, "reshape": 1, "broadcast_to": 1, "slice": 1}  # from so many of their first arguments
_GATES: dict[str, Pattern] = {
    "gelu": ("erf", [("div", "x", math.sqrt(2)), ("mul", "x", math.sqrt(0.5))]),
    "gelu_approx_tanh": (
        "tanh",
        (
            "mul",
            ("add", "x", ("mul", ("mul", ("mul", "x", "x"), "x"), 0.044715)),
            math.sqrt(2 / math.pi),
        ),
    ),
}
_GELUS = {
    method: [("mul", ("mul", a, b), c) for a, b, c in (("x", gate, 0.5), ("x", 0.5, gate), (gate, 0.5, "x"))]
    for method, curve in _GATES.items()
    for gate in [("add", curve, 1)]
}
_CENTRED = ("sub", "x", ("reduction", "x", "=avg", "axes"))
_DEVIATION = ("sqrt", ("add", ("reduction", ("mul", _CENTRED, _CENTRED), "=avg", "axes"), "epsilon"))
_STANDARDIZED = [("div", _CENTRED, _DEVIATION), ("mul", _CENTRED, ("reciprocal", _DEVIATION))]
_LAYERNORM = ("layernorm", "x", "scale", "bias", "epsilon")
_SOFTMAX = ("softmax", "scores", "axis")
# How PyTorch, and ONNX's Attention, zero the weights of a query that sees no key.
_IS_EMPTY = [("cmp_neq", _SOFTMAX, _SOFTMAX), ("cmp_eq", ("reduction", "bias", "=max", "axes"), -math.inf)]
_GUARDED = ("binary_select", 0, _SOFTMAX, _IS_EMPTY)
_SHIFTED = ("sub", "x", ("reduction", "x", "=max", "axes"))
_LOG_SOFTMAX = ("sub", _SHIFTED, ("log", ("reduction", ("exp", _SHIFTED), "=add", "axes")))


def fused(value: Value) -> Value:
    if (
        not value.origin
        or value.origin[0] not in ("add", "sub", "mul", "div", "matmul")
        or not value.data_type.is_float
    ):
        return value
    for rule in (_gelu, _layernorm, _affine, _log_softmax, _attention):
        for found in rule(value):
            if (found.shape, found.dtype) == (value.shape, value.dtype):  # else an operand broadcasts or widens it
                return found
    return value


def _gelu(value: Value) -> Iterator[Value]:
    for method, forms in _GELUS.items():
        for names in _matches(forms, value, {}):
            yield pointwise(method, names["x"])


def _layernorm(value: Value) -> Iterator[Value]:
    for names in _matches(_STANDARDIZED, value, {}):
        x, count, epsilon = names["x"], len(names["axes"]), _number(names["epsilon"])
        if sorted(names["axes"]) == list(range(x.rank - count, x.rank)) and epsilon is not None and epsilon > 0:
            ones, zeros = (filled(x.shape[-count:], fill, x.dtype) for fill in (1, 0))
            yield call("layernorm", x, ones, zeros, epsilon, normalized_dim_count=count)


def _affine(value: Value) -> Iterator[Value]:
    """Takes a scale, and then a bias, into a layer norm that has none."""
    for method, port, neutral in (("mul", "scale", {"scale": 1, "bias": 0}), ("add", "bias", {"bias": 0})):
        for names in _matches((method, _LAYERNORM, "term"), value, {}):
            term, row = names["term"], names["scale"].shape
            is_free = all(names[key].is_known and (names[key].array == n).all() for key, n in neutral.items())
            if is_free and isinstance(term, Value) and term.is_known and term.shape == row:
                operands = ((names | {port: term})[key] for key in _LAYERNORM[1:])
                yield call("layernorm", *operands, normalized_dim_count=len(row))


def _log_softmax(value: Value) -> Iterator[Value]:
    for names in _matches(_LOG_SOFTMAX, value, {}):
        if len(names["axes"]) == 1:
            yield log_softmax(names["x"], *names["axes"])


def _attention(value: Value) -> Iterator[Value]:
    for weights in (_SOFTMAX, _GUARDED):
        for names in _matches(("matmul", weights, "v"), value, {}):
            scores, v = names["scores"], names["v"]
            if names["axis"] != scores.rank - 1 or scores.rank not in (3, 4):
                continue
            if "bias" in names and names["axes"] != (names["bias"].rank - 1,):
                continue
            forms = [("add", "product", "bias")] + ["product"] * ("bias" not in names)  # a guard's bias must be added
            for parts in _matches(forms[::-1], scores, names):
                product, scale = _unscaled(parts["product"])
                for pair in _matches(("matmul", "q", "k"), product, {}):
                    (q, q_scale), (k, k_scale) = _unscaled(pair["q"]), _unscaled(pair["k"])
                    bias = parts.get("bias")
                    is_aligned = product.shape == scores.shape and isinstance(bias, Value | None)
                    if is_aligned and q.shape[:-2] == k.shape[:-2] == v.shape[:-2] == scores.shape[:-2]:
                        hides_nan = weights is _GUARDED and "bias" not in names
                        o = _sdpa(q, views.swapped(k), v, scale * q_scale * k_scale, bias, hides_nan)
                        yield o if weights is _GUARDED or bias is None else _with_empty_rows(o, bias)


def _sdpa(q: Value, k: Value, v: Value, scale: float, bias: Value | None, hides_nan: bool) -> Value:
    """A score that is NaN or +inf makes every weight of its row NaN, and shows in the row's statistic."""
    *operands, mask = (x and views.raised(x, 4) for x in (q, k, v, bias))
    o, *stats = results("sdpa", *operands, scale, bias=mask, generate_stats=hides_nan, dtype=q.dtype)
    return views.reshape(
        select(views.broadcast(stats[0], o.shape) < math.inf, o, 0) if stats else o, (*q.shape[:-1], v.shape[-1])
    )


def _with_empty_rows(o: Value, bias: Value) -> Value:
    """A softmax over a row of -inf is NaN, where sdpa gives 0."""
    if _is_finite(bias):
        return o
    if "empty" not in bias.derived:
        rows = views.reshape(bias, bias.shape or (1,))
        bias.derived["empty"] = call("reduction", rows, "max", (rows.rank - 1,)).equals(-math.inf)
    empty = bias.derived["empty"]
    return o if empty.array is not None and not empty.array.any() else select(empty, math.nan, o)


def _is_finite(x: Value) -> bool:
    pending: list[Value | float] = [x]
    seen = set()
    while pending:
        if (source := pending.pop()) in seen:
            continue
        seen.add(source)
        if isinstance(source, Value) and not source.is_known:
            method, *arguments = source.origin or ("",)
            if method not in _PICKING:
                return False
            pending += arguments[: _PICKING[method]]
        elif not np.isfinite(source.constant() if isinstance(source, Value) else source).all():
            return False
    return True


def _unscaled(x: Value) -> tuple[Value, float]:
    """x as another value times a number. sdpa holds its scale in float32, so doubles keep theirs."""
    for method, power in (("mul", 1), ("div", -1)):
        for names in _matches((method, "x", "factor"), x, {}):
            inner, factor = names["x"], _number(names["factor"])
            if factor and 2**-20 < abs(factor) < 2**20 and inner.shape == x.shape and x.dtype != np.float64:
                return inner, factor**power
    return x, 1.0


def _number(x: object) -> float | None:
    if isinstance(x, Value):
        return float(x.item()) if x.is_known and x.size == 1 else None
    return x if isinstance(x, int | float) else None


def _matches(pattern: Pattern, x: Any, names: Names) -> Iterator[Names]:
    if isinstance(pattern, list):
        for choice in pattern:
            yield from _matches(choice, x, names)
    elif isinstance(pattern, tuple):
        if isinstance(x, Value) and x.origin[:1] == pattern[:1]:
            yield from _all_match(pattern[1:], x.origin[1:], names)
            if pattern[0] in _COMMUTING:
                yield from _all_match(pattern[1:], x.origin[:0:-1], names)
    elif isinstance(pattern, str):
        if (pattern[1:] if pattern[0] == "=" else names.get(pattern, x)) == x:
            yield names | {pattern: x}
    elif (number := _number(x)) is not None:
        # Exporters round a constant such as the root of 2 once or twice, and 0.5 or 1 not at all.
        is_rounded = isinstance(x, Value) and x.data_type.is_float and pattern % 0.5 > 0
        if math.isclose(number, pattern, rel_tol=float(ml_dtypes.finfo(x.dtype).eps) if is_rounded else 0):
            yield names


def _all_match(patterns: tuple[Pattern, ...], arguments: tuple[Any, ...], names: Names) -> Iterator[Names]:
    if not patterns:
        yield names
    elif arguments:
        for found in _matches(patterns[0], arguments[0], names):
            yield from _all_match(patterns[1:], arguments[1:], found)
