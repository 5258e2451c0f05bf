"""Seeded random inputs, each valid for the nodes that read it."""

import math
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hipgraph import ops
from hipgraph.api import Graph
from hipgraph.plugin import DataType, GraphView, NodeInfo, TensorInfo, layout
from hipgraph.plugin.device import strided
from hipgraph.reference import evaluate
from hipgraph.reference.kernels import has_reference
from hipgraph.reference.numbers import limits
from hipgraph.testing.structured import draw_structured

Range = tuple[float, float]  # the upper end is left out

_POSITIVE_OPERANDS = {("LOG", "in_0"), ("SQRT", "in_0"), ("RSQRT", "in_0"), ("RECIPROCAL", "in_0"), ("DIV", "in_1")}
_DEFAULTS: dict[DataType, Range] = {DataType.FP8_E8M0: (0.125, 4), DataType.FP4_E2M1: (-6, 6)}  # few values below 1


def draw_inputs(graph: Graph, seed: int = 0) -> dict[int, NDArray[Any]]:
    """An array for each input by uid, with its declared strides. A plan takes these for run-time scalars too."""
    view, rng = GraphView.of(graph), np.random.default_rng(seed)
    tensors = {t.uid: view.tensors[t.uid] for t in graph.inputs if t.uid is not None}
    arrays = {tensor: _draw(tensor, view, rng) for tensor in tensors.values()}
    for tensor, array in arrays.items():
        for node, port in _readers(tensor, view):
            if (values := draw_structured(node, port, seed)) is not None:
                array[...] = values.reshape(tensor.dim)
    _settle_attention(view, arrays)
    return {uid: arrays[tensor] for uid, tensor in tensors.items()}


def _settle_attention(view: GraphView, arrays: dict[TensorInfo, NDArray[Any]]) -> None:
    """Gives each backward node the o and stats of its forward pass, without which its weights would not sum to 1."""
    known = {t: t.data for t in view.inputs if t.data is not None} | arrays
    waiting = [
        node
        for node in view.nodes
        if isinstance(node.op, ops.SdpaBackward) and any(node.inputs[port] in arrays for port in ("o", "stats"))
    ]
    for node in view.nodes[: view.nodes.index(waiting[-1]) + 1] if waiting else ():
        if node.obstacle or not has_reference(node.op) or not all(t in known for t in node.inputs.values()):
            continue
        operands = {port: known[tensor] for port, tensor in node.inputs.items()}
        if node in waiting:
            saved = {port: node.inputs[port] for port in ("o", "stats")}
            op = ops.Sdpa(**{field.name: getattr(node.op, field.name) for field in fields(node.op)})
            for port, values in evaluate(replace(node, op=op, outputs=saved), operands).items():
                if saved[port] in arrays:
                    arrays[saved[port]][...] = values
        if node is not waiting[-1]:
            known |= {node.outputs[port]: values for port, values in evaluate(node, operands).items()}


def _draw(tensor: TensorInfo, view: GraphView, rng: np.random.Generator) -> NDArray[Any]:
    data_type = tensor.data_type
    ranges = [found for node, port in _readers(tensor, view) if (found := _range(node, port, data_type))]
    default = _DEFAULTS.get(data_type, (-1, 1) if data_type.is_float else (-16, 17))
    low, high = min(ranges, key=lambda found: found[1] - found[0], default=default)
    # The whole span is drawn, so that strides which overlap or leave gaps need no care.
    count = layout.span(tensor.shape)
    values: NDArray[Any]
    if data_type is DataType.BOOLEAN:
        values = rng.random(count) < 0.5
    elif data_type.is_integer:
        lowest, largest = map(int, limits(data_type))
        low = max(math.ceil(low), lowest)
        values = rng.integers(low, max(min(math.ceil(high), largest + 1), low + 1), count)
    else:
        values = rng.uniform(low, high, count).clip(*limits(data_type))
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
        case _, "variance" | "inv_variance" | "inv_rms" | "prev_running_variance":
            return 0.5, 2
        case _, "momentum" | "dropout_scale_inv":
            return 0.05, 1
        case _, "dropout_mask":
            return 0, 1 if data_type.is_float else 2
        case _, "dropout_scale":
            return 1, 2
        case _, "seed" | "offset":
            return 0, 2**62
        case _, "page_table_k" | "page_table_v":
            return 0, node.inputs[port[-1]].dim[0]
        case ops.Sdpa() | ops.SdpaBackward(), "scale":
            usual = 1 / math.sqrt(node.inputs["q"].dim[-1])
            return usual, 2 * usual
        case ops.SdpaBackward(), "stats":  # about the log of the number of keys, if no forward pass can replace it
            return math.log(node.inputs["k"].dim[2]), math.log(node.inputs["k"].dim[2]) + 1
        case ops.MoeGroupedMatmul(), "token_index":
            return 0, node.inputs["token"].dim[1]
        case ops.BlockScaleDequantize(), "scale":
            return 0.25, 4
        case ops.Pointwise(mode=mode), _ if (mode.name, port) in _POSITIVE_OPERANDS:
            return 0.5, 4
        case ops.Reduction(mode=ops.ReductionMode.MUL | ops.ReductionMode.MUL_NO_ZEROS), _ if data_type.is_float:
            # A long product of other numbers vanishes, and zero checks nothing.
            spread = 0.5 * math.sqrt(math.prod(node.outputs["out"].dim) / math.prod(node.inputs[port].dim))
            return 1 - spread, 1 + spread
        case ops.Gather(axis=axis) | ops.TakeAlongAxis(axis=axis), "index":
            return 0, node.inputs["x"].dim[axis]
        case ops.MaxUnpool(index_mode=ops.IndexMode.WINDOW, window=window) | ops.ResampleBwd(window=window), "index":
            return 0, math.prod(window)
        case ops.MaxUnpool(index_plane=plane), "index":
            return 0, math.prod(plane or node.outputs["y"].dim[2:])
        case ops.Dequantize(), _:
            return -256, 256
    return None
