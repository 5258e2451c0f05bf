"""Reductions, running sums and softmax."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np

from hipgraph.graph.layout import Dims
from hipgraph.onnx import views
from hipgraph.onnx.operators.indexing import positions
from hipgraph.onnx.operators.registry import Context, converts
from hipgraph.onnx.values import Value, call, cast, filled, pointwise, select, widened
from hipgraph.onnx.views import Integers, axes_of, axis_of


def reduced(mode: str, x: Value, axes: Dims) -> Value:
    """The axes stay, with size 1, and so does the type."""
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    if not x.size:
        return filled(shape, _of_nothing(mode, x), x.dtype)
    if not axes:
        return pointwise("abs", x) if mode.startswith("norm") else x
    if x.data_type.is_float or mode not in ("avg", "norm2"):
        return call("reduction", x, mode, axes, dtype=x.dtype)
    if mode == "avg":
        return cast(call("reduction", x, "add", axes) / (x.size // math.prod(shape)), x.dtype)
    return cast(call("reduction", cast(x, np.float64), mode, axes), x.dtype)


def _of_nothing(mode: str, x: Value) -> float:
    if mode not in ("max", "min"):
        return {"mul": 1, "avg": math.nan if x.data_type.is_float else 0}.get(mode, 0)
    if x.data_type.is_integer:
        return np.iinfo(x.dtype).min if mode == "max" else np.iinfo(x.dtype).max
    return mode == "min" if x.dtype == bool else -math.inf if mode == "max" else math.inf


def _real(x: Value) -> Value:
    return widened(x) if x.data_type.is_float else cast(x, np.float64)


def _sum_square(x: Value, axes: Dims) -> Value:
    wide = widened(x)
    return reduced("add", wide * wide, axes)


def _log_sum(x: Value, axes: Dims) -> Value:
    return pointwise("log", reduced("add", _real(x), axes))


def _log_sum_exp(x: Value, axes: Dims) -> Value:
    top = reduced("max", x := _real(x), axes)
    shift = select(pointwise("abs", top) < math.inf, top, 0)
    return _log_sum(pointwise("exp", x - shift), axes) + shift


def _without(x: Value, axes: Dims) -> Value:
    return views.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def _reducer(function: Callable[[Value, Dims], Value]) -> Callable[..., Value]:
    def convert(x: Value, axes: Integers | None = None, *, keepdims: int, noop_with_empty_axes: int = 0) -> Value:
        chosen = axes_of(x, () if axes is None else axes) or axes_of(x, () if noop_with_empty_axes else None)
        y = cast(function(x, chosen), x.dtype)
        return y if keepdims else _without(y, chosen)

    return convert


_MODES = {"L1": "norm1", "L2": "norm2", "Max": "max", "Mean": "avg", "Min": "min", "Prod": "mul", "Sum": "add"}
for _name, _mode in _MODES.items():
    converts(f"Reduce{_name}")(_reducer(partial(reduced, _mode)))
for _name, _function in (("SumSquare", _sum_square), ("LogSum", _log_sum), ("LogSumExp", _log_sum_exp)):
    converts(f"Reduce{_name}")(_reducer(_function))


def _flipped(x: Value, axis: int) -> Value:
    return views.cut(x, {axis: slice(None, None, -1)})


def _locator(method: str) -> Callable[..., Value]:
    def convert(x: Value, *, axis: int, keepdims: int, select_last_index: int = 0) -> Value:
        axis = axis_of(x, axis)
        place = cast(call(method, _flipped(x, axis) if select_last_index else x, axis), np.int64)
        place = pointwise("sub", x.shape[axis] - 1, place) if select_last_index else place
        return place if keepdims else _without(place, (axis,))

    return convert


converts("ArgMax")(_locator("argmax"))
converts("ArgMin")(_locator("argmin"))


@converts("CumSum")
def cumulative_sum(x: Value, axis: Value, *, exclusive: int, reverse: int) -> Value:
    along = axis_of(x, axis.item())
    if not x.size:
        return x
    x = _flipped(x, along) if reverse else x
    if exclusive:
        x = views.cut(call("pad", x, [int(n == along) for n in range(x.rank)], 0), {along: slice(-1)})
    total = call("cumsum", x, along, dtype=x.dtype)
    return _flipped(total, along) if reverse else total


def log_softmax(x: Value, axis: int) -> Value:
    """The largest term, which is 1, is kept out of the sum, or a probability near 1 would have the logarithm 0."""
    shifted = (wide := widened(x)) - reduced("max", wide, (axis,))
    is_top = shifted.equals(0)
    ties = reduced("add", cast(is_top, wide.dtype), (axis,)) - 1
    rest = reduced("add", select(is_top, 0, pointwise("exp", shifted)), (axis,))
    return cast(shifted - pointwise("log1p", rest + ties), x.dtype)


def _hardmax(x: Value, axis: int) -> Value:
    return cast(call("argmax", x, axis).equals(positions(x.shape, axis)), x.dtype)


def _rowwise(function: Callable[[Value, int], Value]) -> Callable[..., Value]:
    def convert(x: Value, *, axis: int, node: Context) -> Value:
        axis = axis_of(x, axis)
        if not x.size:
            return x
        if node.version >= 13 or axis == x.rank - 1:
            return function(x, axis)
        return views.reshape(function(views.matrix(x, axis), 1), x.shape)  # it covered all the axes from there on

    return convert


converts("Softmax")(_rowwise(partial(call, "softmax")))
converts("LogSoftmax")(_rowwise(log_softmax))
converts("Hardmax")(_rowwise(_hardmax))
