"""Seeded random inputs, each valid for the nodes that read it."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hipgraph import ops
from hipgraph.api import Graph
from hipgraph.plugin import DataType, GraphView, NodeInfo, TensorInfo, layout
from hipgraph.plugin.device import strided

Range = tuple[float, float]  # the upper end is left out

_POSITIVE_OPERANDS = {("LOG", "in_0"), ("SQRT", "in_0"), ("RSQRT", "in_0"), ("RECIPROCAL", "in_0"), ("DIV", "in_1")}


def draw_inputs(graph: Graph, seed: int = 0) -> dict[int, NDArray[Any]]:
    """An array for each input by uid, with its declared strides. A plan takes these for run-time scalars too."""
    view, rng = GraphView.of(graph), np.random.default_rng(seed)
    return {t.uid: _draw(view.tensors[t.uid], view, rng) for t in graph.inputs if t.uid is not None}


def _draw(tensor: TensorInfo, view: GraphView, rng: np.random.Generator) -> NDArray[Any]:
    data_type = tensor.data_type
    ranges = [found for node, port in _readers(tensor, view) if (found := _range(node, port, data_type))]
    default = (-1, 1) if data_type.is_float else (-16, 17)
    low, high = min(ranges, key=lambda found: found[1] - found[0], default=default)
    # The whole span is drawn, so that strides which overlap or leave gaps need no care.
    count = layout.span(tensor.shape)
    values: NDArray[Any]
    if data_type is DataType.BOOLEAN:
        values = rng.random(count) < 0.5
    elif data_type.is_integer:
        limits = np.iinfo(data_type.numpy)
        low = max(math.ceil(low), limits.min)
        values = rng.integers(low, max(min(math.ceil(high), limits.max + 1), low + 1), count)
    else:
        values = rng.uniform(low, high, count)
    return strided(values.astype(data_type.numpy).view(np.uint8), tensor.shape, data_type.numpy)


def _readers(tensor: TensorInfo, view: GraphView) -> Iterator[tuple[NodeInfo, str]]:
    """The ports that the tensor's values reach, through any nodes that only move or cast them."""
    for node in view.consumers(tensor):
        is_cast = isinstance(node.op, ops.Pointwise) and node.op.mode is ops.PointwiseMode.IDENTITY
        for port in (port for port, operand in node.inputs.items() if operand is tensor):
            yield node, port
            if is_cast or (node.op.moves_data and port == "x"):
                yield from _readers(node.outputs[node.op.outputs[0]], view)


def _range(node: NodeInfo, port: str, data_type: DataType) -> Range | None:
    """The values that suit a port, if it is particular."""
    match node.op, port:
        case _, "epsilon":
            return 1e-5, 1e-3
        case _, "variance" | "inv_variance":
            return 0.5, 2
        case ops.Pointwise(mode=mode), _ if (mode.name, port) in _POSITIVE_OPERANDS:
            return 0.5, 4
        case ops.Reduction(mode=ops.ReductionMode.MUL | ops.ReductionMode.MUL_NO_ZEROS), _ if data_type.is_float:
            # A long product of other numbers vanishes, and zero checks nothing.
            spread = 0.5 * math.sqrt(math.prod(node.outputs["out"].dim) / math.prod(node.inputs[port].dim))
            return 1 - spread, 1 + spread
        case ops.Gather(axis=axis), "index":
            return 0, node.inputs["x"].dim[axis]
        case ops.MaxUnpool(index_mode=ops.IndexMode.WINDOW, window=window), "index":
            return 0, math.prod(window)
        case ops.MaxUnpool(index_plane=plane), "index":
            return 0, math.prod(plane or node.outputs["y"].dim[2:])
        case ops.Dequantize(), _:
            return -256, 256
    return None
