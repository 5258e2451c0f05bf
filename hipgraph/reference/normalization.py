"""Batch, layer and RMS norm with their gradients, and softmax."""

import numpy as np

from hipgraph.ops import (
    Batchnorm,
    BatchnormBackward,
    Layernorm,
    LayernormBackward,
    Op,
    RMSNorm,
    RMSNormBackward,
    Softmax,
)
from hipgraph.plugin import NodeInfo
from hipgraph.reference.blocks import elementwise
from hipgraph.reference.numbers import Array, Ports, operands, total

Axes = tuple[int, ...]

_DEFAULT_EPSILON = 1e-5


def batchnorm_inference(op: Op, node: NodeInfo, inputs: Ports) -> Ports:
    if "variance" in inputs:
        variance, epsilon = operands(node, inputs["variance"], inputs["epsilon"])
        inv_variance = 1 / np.sqrt(variance + epsilon.reshape(()))
    else:
        inv_variance = inputs["inv_variance"]

    def normalize(*arrays: Array) -> Array:
        x, mean, inv_variance, scale, bias = operands(node, *arrays)
        y: Array = x - mean
        y *= scale * inv_variance
        y += bias
        return y

    return elementwise(node, normalize, inputs["x"], inputs["mean"], inv_variance, inputs["scale"], inputs["bias"])


def batchnorm(op: Batchnorm, node: NodeInfo, inputs: Ports) -> Ports:
    given = _computable(node, inputs)
    x = given["x"]
    results = _normalized(given, (0, *range(2, x.ndim)))
    if (momentum := given.get("momentum")) is not None:
        count = x.size // x.shape[1]
        batch = {"mean": results["mean"], "variance": results["variance"] * (count / (count - 1))}
        for name, value in batch.items():
            results[f"next_running_{name}"] = (1 - momentum) * given[f"prev_running_{name}"] + momentum * value
    return results


def layernorm(op: Layernorm, node: NodeInfo, inputs: Ports) -> Ports:
    return _shaped(node, _normalized(_computable(node, inputs), _row_axes(node, op.normalized_dim_count)[1]))


def rmsnorm(op: RMSNorm, node: NodeInfo, inputs: Ports) -> Ports:
    given = _computable(node, inputs)
    x = given["x"]
    inv_rms = 1 / np.sqrt(_mean(x * x, _row_axes(node, op.normalized_dim_count)[1]) + given["epsilon"])
    y = x * inv_rms * given["scale"]
    return _shaped(node, {"y": y + given["bias"] if "bias" in given else y, "inv_rms": inv_rms})


def batchnorm_backward(op: BatchnormBackward, node: NodeInfo, inputs: Ports) -> Ports:
    axes = (0, *range(2, inputs["x"].ndim))
    return _gradients(_computable(node, inputs), axes, axes)


def row_norm_backward(op: LayernormBackward | RMSNormBackward, node: NodeInfo, inputs: Ports) -> Ports:
    return _shaped(node, _gradients(_computable(node, inputs), *_row_axes(node, op.normalized_dim_count)))


def _statistics(given: Ports, axes: Axes) -> dict[str, Array]:
    mean = _mean(given["x"], axes)
    variance = _mean(np.square(given["x"] - mean), axes)
    inv_variance = 1 / np.sqrt(variance + given.get("epsilon", _DEFAULT_EPSILON))
    return {"mean": mean, "variance": variance, "inv_variance": inv_variance}


def _normalized(given: Ports, axes: Axes) -> dict[str, Array]:
    found = _statistics(given, axes)
    return found | {"y": (given["x"] - found["mean"]) * found["inv_variance"] * given["scale"] + given["bias"]}


def _gradients(given: Ports, shared: Axes, normalized: Axes) -> Ports:
    """Statistics are taken over the `normalized` axes, and each parameter serves all of the `shared` ones."""
    x, dy = given["x"], given["dy"]
    dim = [1 if axis in normalized else d for axis, d in enumerate(x.shape)]
    g = dy * given["scale"]
    if "inv_rms" in given:
        factor, centred_g = given["inv_rms"].reshape(dim), g
        unit = x * factor
    else:
        saved = given if "mean" in given else _statistics(given, normalized)
        factor, centred_g = saved["inv_variance"].reshape(dim), g - _mean(g, normalized)
        unit = (x - saved["mean"].reshape(dim)) * factor
    dx = factor * (centred_g - unit * _mean(g * unit, normalized))
    return {"dx": dx, "dscale": total(dy * unit, shared), "dbias": total(dy, shared)}


def _computable(node: NodeInfo, inputs: Ports) -> Ports:
    """The inputs in the compute type. Scalars lose their axes."""
    given = dict(zip(inputs, operands(node, *inputs.values()), strict=True))
    return given | {port: given[port].reshape(()) for port in given.keys() & {"epsilon", "momentum"}}


def _row_axes(node: NodeInfo, count: int) -> tuple[Axes, Axes]:
    """The leading axes of x, and the last `count`."""
    axes = tuple(range(len(node.inputs["x"].dim)))
    return axes[:-count], axes[-count:]


def _mean(x: Array, axes: Axes) -> Array:
    """Divides before it narrows, since the sum alone may overflow."""
    return np.asarray(x.mean(axes, np.float64, keepdims=True), x.dtype)


def _shaped(node: NodeInfo, results: Ports) -> Ports:
    return {port: results[port].reshape(tensor.dim) for port, tensor in node.outputs.items()}


def softmax(op: Softmax, node: NodeInfo, inputs: Ports) -> Ports:
    (x,) = operands(node, inputs["x"])
    weights = np.exp(x - x.max(op.axis, keepdims=True))
    return {"y": weights / total(weights, (op.axis,))}
