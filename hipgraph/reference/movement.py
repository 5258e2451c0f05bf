"""Ops that move elements without arithmetic."""

from typing import Any

import numpy as np

from hipgraph.ops import Concat, Gather, Pad, PadMode, Reshape, Slice, TakeAlongAxis, Transpose
from hipgraph.plugin import NodeInfo
from hipgraph.reference.numbers import Ports, convert


def reshape(op: Reshape, node: NodeInfo, inputs: Ports) -> Ports:
    return {"y": inputs["x"].reshape(node.outputs["y"].dim)}


def transpose(op: Transpose, node: NodeInfo, inputs: Ports) -> Ports:
    return {"y": inputs["x"].transpose(op.permutation)}


def gather(op: Gather, node: NodeInfo, inputs: Ports) -> Ports:
    x, index = inputs["x"], inputs["index"].astype(np.int64)
    outside = (index < -x.shape[op.axis]) | (index >= x.shape[op.axis])
    y = np.take(x, np.where(outside, 0, index), op.axis)
    y[(slice(None),) * op.axis + (outside,)] = convert(np.zeros(()), node.inputs["x"].data_type)
    return {"y": y}


def take_along_axis(op: TakeAlongAxis, node: NodeInfo, inputs: Ports) -> Ports:
    x, index = inputs["x"], inputs["index"].astype(np.int64)
    outside = (index < -x.shape[op.axis]) | (index >= x.shape[op.axis])
    x = x[tuple(slice(None if axis == op.axis else size) for axis, size in enumerate(index.shape))]
    y = np.take_along_axis(x, np.where(outside, 0, index), op.axis)
    y[outside] = convert(np.zeros(()), node.inputs["x"].data_type)
    return {"y": y}


def cut(op: Slice, node: NodeInfo, inputs: Ports) -> Ports:
    return {"y": inputs["x"][op.slices]}


def pad(op: Pad, node: NodeInfo, inputs: Ports) -> Ports:
    x, dim = inputs["x"], node.outputs["y"].dim
    if op.mode is not PadMode.CONSTANT:
        mode: Any = str(op.mode).lower()
        return {"y": np.pad(x, list(zip(op.before, op.after, strict=True)), mode)}
    y = np.full(dim, convert(inputs.get("value", np.zeros(1)).reshape(1), node.inputs["x"].data_type), x.dtype)
    y[tuple(slice(a, d - b, gap + 1) for d, a, b, gap in zip(dim, op.before, op.after, op.interior, strict=True))] = x
    return {"y": y}


def concat(op: Concat, node: NodeInfo, inputs: Ports) -> Ports:
    return {"y": np.concatenate([convert(inputs[port], node.outputs["y"].data_type) for port in op.inputs], op.axis)}
