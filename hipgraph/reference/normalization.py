"""Batch norm inference, layer norm and softmax."""

import math

import numpy as np

from hipgraph.ops import Layernorm, Op, Softmax
from hipgraph.plugin import NodeInfo
from hipgraph.reference.blocks import elementwise
from hipgraph.reference.numbers import Array, Ports, operands, total


def batchnorm(op: Op, node: NodeInfo, inputs: Ports) -> Ports:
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


def layernorm(op: Layernorm, node: NodeInfo, inputs: Ports) -> Ports:
    x, scale, bias, epsilon = operands(node, *(inputs[port] for port in op.inputs))
    axes = tuple(range(x.ndim - op.normalized_dim_count, x.ndim))
    count = math.prod(x.shape[axes[0] :])
    mean = total(x, axes) / count
    centred = x - mean
    inv_variance = 1 / np.sqrt(total(centred * centred, axes) / count + epsilon.reshape(()))
    results = {"y": centred * inv_variance * scale + bias, "mean": mean, "inv_variance": inv_variance}
    return {port: results[port].reshape(tensor.dim) for port, tensor in node.outputs.items()}


def softmax(op: Softmax, node: NodeInfo, inputs: Ports) -> Ports:
    (x,) = operands(node, inputs["x"])
    weights = np.exp(x - x.max(op.axis, keepdims=True))
    return {"y": weights / total(weights, (op.axis,))}
