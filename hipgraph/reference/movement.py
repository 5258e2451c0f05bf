"""Ops that move elements without arithmetic."""

import numpy as np

from hipgraph.ops import Gather, Reshape, Transpose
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
