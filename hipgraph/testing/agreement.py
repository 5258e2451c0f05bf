"""How far two right answers to a case may lie apart, judged from the ops and types behind each output.

A case's inputs keep inexact values away from steps such as ties and comparisons, so integers must be equal. Arbitrary
inputs promise no such thing, and `tolerance` serves those.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from hipgraph import ops
from hipgraph.api import Graph
from hipgraph.plugin import DataType, GraphView, NodeInfo, TensorInfo
from hipgraph.reference import evaluate
from hipgraph.testing.cases.case import Array, Case
from hipgraph.testing.guard import Fault
from hipgraph.testing.rounding import epsilon, is_exact, term_count

_FUNCTION_ULPS = 8  # for a library function, or the few operations of one formula


def _is_exact(node: NodeInfo) -> bool:
    """Whether equal inputs leave this node only one right result. That includes ops whose rounding is prescribed."""
    match node.op:
        case ops.Quantize() | ops.Dequantize() | ops.BlockScaleQuantize():
            return True
        case ops.BlockScaleDequantize(is_negative_scale=False):
            return True
        case ops.Pointwise(mode=ops.PointwiseMode.RELU_BWD, relu_lower_clip_slope=0):
            return True
    return is_exact(node)


def _is_attended(node: NodeInfo, tensor: TensorInfo) -> bool:
    """Whether `tensor` sums over attention's probabilities or their gradients, which may be rounded to 16 bits."""
    is_attention = isinstance(node.op, ops.Sdpa | ops.SdpaBackward)
    return is_attention and any(node.outputs.get(port) is tensor for port in ("o", "dq", "dk", "dv"))


def relative_errors(view: GraphView) -> dict[str, float]:
    """By output name. Rounding errors are independent, so they add in squares, within a sum and across nodes."""
    behind: dict[TensorInfo, dict[TensorInfo, float]] = {}  # the error that each tensor on the way to one adds
    for node in view.nodes:
        inherited = {t: error for x in node.inputs.values() for t, error in behind.get(x, {}).items()}
        for port, tensor in node.outputs.items():
            is_certain = _is_exact(node) or port == "rng_dump"
            ulps = 0 if is_certain else _FUNCTION_ULPS + 2 * math.sqrt(term_count(node, port))
            is_copy = not ulps and all(x.data_type is tensor.data_type for x in node.inputs.values())
            own = ulps * epsilon(node.compute_data_type) + (0 if is_copy else epsilon(tensor.data_type))
            if _is_attended(node, tensor) and node.inputs["q"].data_type.itemsize == 2:
                own += epsilon(node.inputs["q"].data_type)
            behind[tensor] = inherited | {tensor: own} if ulps or inherited else {}
    return {tensor.name: math.hypot(*behind[tensor].values()) for tensor in view.outputs}


def _typical(values: Array) -> Any:
    """A magnitude that neither zeros nor a few special values decide. Cancellation errs in proportion to it."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return np.quantile(sizes, 0.75) if sizes.size else 0.0


def assert_agree(
    graph: Case, actual: Mapping[Any, Array], expected: Mapping[Any, Array], ignored: Collection[str] = ()
) -> None:
    """Compares the outputs of a case. Integers are exact, but for one step of a quantized inexact value."""
    view, faults = GraphView.of(graph), []
    errors = relative_errors(view)
    for node, tensor in ((n, t) for n in view.nodes for t in n.outputs.values()):
        if tensor.is_virtual or tensor.name in ignored:
            continue
        got, want = actual[tensor.name], expected[tensor.name]
        error = 0 if tensor.name in graph.exact else errors[tensor.name]
        if (got.shape, got.dtype) != (want.shape, want.dtype):
            raise Fault(f"{tensor.name} is {got.dtype} {got.shape}, not {want.dtype} {want.shape}")
        with np.errstate(invalid="ignore", over="ignore"):
            if tensor.data_type.is_float:
                got, want = got.astype(np.float64), want.astype(np.float64)
                typical = _typical(want)
                if _is_attended(node, tensor):  # a row with few keys is larger than the others
                    typical = np.fmax(typical, np.sqrt(np.mean(want**2, -1, keepdims=True)))
                allowed = error * (np.abs(want) + typical)
                is_near = np.isfinite(want) & (np.abs(got - want) <= allowed)
                right = is_near | (got == want) | (np.isnan(got) & np.isnan(want))
            elif error and isinstance(node.op, ops.Quantize):
                right = np.abs(got.astype(np.int64) - want) <= 1
            else:
                right = got == want
        if not right.all():
            first = tuple(np.argwhere(~right)[0].tolist())
            faults.append(
                f"{tensor.name} ({tensor.data_type} {tensor.dim}, tolerance {error:.2g}): {np.sum(~right)} wrong, "
                f"first at {first}: {got[first]} instead of {want[first]}"
            )
    if faults:
        raise Fault("\n".join(faults))


def assert_as_stated(graph: Case, actual: Mapping[str, Array]) -> None:
    for name, (values, rtol) in graph.stated.items():
        got, want = actual[name].astype(np.float64).ravel(), np.ravel(values)
        if not np.allclose(got, want, rtol, atol=0, equal_nan=True):
            raise Fault(f"{name} is {got.tolist()} instead of {want.tolist()}")


def in_doubles(graph: Graph, inputs: Mapping[str, Any]) -> dict[str, Array]:
    """The results of the most exact engine allowed: inexact arithmetic in doubles, and its virtual floats unrounded."""
    view = GraphView.of(graph).pruned()
    values = {t: np.full(t.dim, inputs[t.name], t.data_type.numpy) if t.data is None else t.data for t in view.inputs}
    for node in view.nodes:
        wide = node
        if not _is_exact(node):
            outputs = {
                port: replace(t, data_type=DataType.DOUBLE) if t.is_virtual and t.data_type.is_float else t
                for port, t in node.outputs.items()
            }
            wide = replace(node, outputs=outputs, compute_data_type=DataType.DOUBLE)
        results = evaluate(wide, {port: values[t] for port, t in node.inputs.items()})
        values |= {t: results[port] for port, t in node.outputs.items()}
    return {t.name: values[t] for t in view.outputs}
