"""Norms."""

from typing import Any

import numpy as np

from hipgraph.onnx import views
from hipgraph.onnx.operators.reductions import reduced
from hipgraph.onnx.operators.registry import Context, converts, one_of, require
from hipgraph.onnx.operators.windows import Window
from hipgraph.onnx.values import Value, call, cast, known, pointwise, results, select, widened
from hipgraph.onnx.views import axis_of

_FLOAT = 1  # as a stash_type


@converts("BatchNormalization")
def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    spatial: int = 1,
    node: Context,
) -> list[Value]:
    one_of("spatial", spatial, 1)
    require(training_mode or not any(node.outputs[1:]), "a statistic without training_mode")
    image, running = x if x.rank > 1 else views.reshape(x, (-1, 1)), []
    if training_mode:
        moments = results("moments", widened(image), (0, *range(2, image.rank)))
        batch = [views.reshape(moment, [-1]) for moment in moments]
        running = [
            cast(widened(old) * momentum + new * (1 - momentum), old.dtype)
            for old, new in zip((mean, variance), batch, strict=True)
        ]
        mean, variance = batch
    y = call("batchnorm_inference_variance_ext", image, mean, variance, scale, bias, epsilon, shape=x.shape)
    return [y, *running]


@converts("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float) -> Value:
    return call("instance_norm", x, scale, bias, epsilon)


def _row_parameters(x: Value, axis: int, *parameters: Value | None) -> list[Value] | None:
    """Each in the shape of the normalized axes, with zeros if absent. None if one varies along the other axes."""
    row = x.shape[axis_of(x, axis) :]
    given = [parameter or known(0, x.dtype) for parameter in parameters]
    if not x.size or any(size > 1 for parameter in given for size in parameter.shape[: -len(row)]):
        return None
    return [views.broadcast(views.reshape(parameter, parameter.shape[-len(row) :]), row) for parameter in given]


@converts("LayerNormalization")
def layer_norm(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int, epsilon: float, stash_type: int, node: Context
) -> Any:
    parameters = _row_parameters(x, axis, scale, bias)
    if not parameters or stash_type != _FLOAT:
        return NotImplemented
    phase = "training" if any(node.outputs[1:]) else "inference"
    settings: dict[str, Any] = {"normalized_dim_count": parameters[0].rank, "forward_phase": phase}
    y, *statistics = results("layernorm", x, *parameters, epsilon, **settings)
    return [y, *(cast(statistic, np.float32) for statistic in statistics)]


@converts("RMSNormalization")
def rms_norm(x: Value, scale: Value, *, axis: int, epsilon: float, stash_type: int) -> Any:
    parameters = _row_parameters(x, axis, scale)
    if not parameters or stash_type != _FLOAT or scale.dtype != x.dtype:
        return NotImplemented
    rows = views.matrix(x, axis_of(x, axis))
    return call("rmsnorm", rows, views.reshape(parameters[0], (1, -1)), None, epsilon, shape=x.shape)


@converts("GroupNormalization")
def group_norm(
    x: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float, stash_type: int = _FLOAT, node: Context
) -> Any:
    """ONNX's own definition takes the variance from the mean square, which a large mean ruins."""
    if stash_type != _FLOAT:
        return NotImplemented
    y = call("instance_norm", views.reshape(widened(x), (x.shape[0], num_groups, -1)), None, None, epsilon)
    y = views.reshape(y, x.shape) if node.version >= 21 else y  # before that, the parameters were for each group
    return views.reshape(cast(y * views.along(scale, 1, y.rank) + views.along(bias, 1, y.rank), x.dtype), x.shape)


@converts("LpNormalization")
def lp_norm(x: Value, *, axis: int, p: int) -> Value:
    norm = reduced(f"norm{one_of('p', p, 1, 2)}", wide := widened(x), (axis_of(x, axis),))
    return cast(select(norm.equals(0), 0, wide / norm), x.dtype)


@converts("LRN")
def local_response_norm(x: Value, *, size: int, alpha: float, beta: float, bias: float) -> Value:
    wide = widened(x)
    squares = views.reshape(wide * wide, (x.shape[0], 1, x.shape[1], -1))
    window = Window.of(squares, (size, 1), None, None, None, "SAME_UPPER")
    means = call("avg_pool", squares, window.size, 1, shape=x.shape, **window.padding)
    return cast(wide / pointwise("pow", means * alpha + bias, beta), x.dtype)
