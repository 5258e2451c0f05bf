"""How far two right answers may lie apart, judged from the ops and types behind each output."""

import math

import ml_dtypes
import numpy as np

from hipgraph import ops
from hipgraph.plugin import GraphView

_EXACT_MODES = {"ABS", "NEG", "CEIL", "FLOOR", "IDENTITY", "GEN_INDEX", "BINARY_SELECT", "MIN", "MAX", "AMAX"}
_FUNCTION_ULPS = 8  # for a library function, or the few operations of one formula


def is_exact(node):
    """Whether equal inputs leave this node only one right result."""
    op = node.op
    if op.moves_data or not node.compute_data_type.is_float or isinstance(op, ops.Quantize | ops.Dequantize):
        return True
    if isinstance(op, ops.ResampleFwd):
        return op.resample_mode is ops.ResampleMode.MAXPOOL
    if isinstance(op, ops.Pointwise) and op.mode.name.startswith("RELU"):
        return not op.relu_lower_clip_slope
    if isinstance(op, ops.Pointwise) and op.mode.is_predicate:
        return True
    return isinstance(op, ops.Pointwise | ops.Reduction) and op.mode.name in _EXACT_MODES


def _terms(node):
    """How many values each result sums or multiplies."""
    op, x = node.op, next(iter(node.inputs.values()))
    match op:
        case ops.ConvolutionFwd():
            return math.prod(node.inputs["w"].dim[1:])
        case ops.Matmul():
            return node.inputs["a"].dim[-1]
        case ops.Reduction():
            return math.prod(x.dim[axis] for axis in op.axes)
        case ops.ResampleFwd():
            return math.prod(op.window)
        case ops.Layernorm():
            return math.prod(x.dim[-op.normalized_dim_count :])
        case ops.Softmax():
            return x.dim[op.axis]
    return 0


def _epsilon(data_type):
    return float(ml_dtypes.finfo(data_type.numpy).eps) if data_type.is_float else 0.0


def relative_errors(view):
    """By output name. Rounding errors are independent, so they add in squares, within a sum and across nodes."""
    behind = {}  # for each tensor, the error that each tensor on the way to it adds
    for node in view.nodes:
        inherited = {t: error for x in node.inputs.values() for t, error in behind.get(x, {}).items()}
        ulps = 0 if is_exact(node) else _FUNCTION_ULPS + 2 * math.sqrt(_terms(node))
        for tensor in node.outputs.values():
            is_copy = not ulps and all(x.data_type is tensor.data_type for x in node.inputs.values())
            own = ulps * _epsilon(node.compute_data_type) + (0 if is_copy else _epsilon(tensor.data_type))
            behind[tensor] = inherited | {tensor: own} if ulps or inherited else {}
    return {tensor.name: math.hypot(*behind[tensor].values()) for tensor in view.outputs}


def _typical(values):
    """A magnitude that neither zeros nor a few special values decide. Cancellation errs in proportion to it."""
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return np.quantile(sizes, 0.75) if sizes.size else 0.0


def assert_agree(graph, actual, expected):
    """Compares the outputs of a case. Integers are exact, but for one step of a quantized inexact value."""
    view, faults = GraphView.of(graph), []
    errors = relative_errors(view)
    for tensor in view.outputs:
        got, want = actual[tensor.name], expected[tensor.name]
        error = 0 if tensor.name in graph.exact else errors[tensor.name]
        assert (got.shape, got.dtype) == (want.shape, want.dtype), tensor.name
        with np.errstate(invalid="ignore", over="ignore"):
            if tensor.data_type.is_float:
                got, want = got.astype(np.float64), want.astype(np.float64)
                allowed = error * (np.abs(want) + _typical(want))
                is_near = np.isfinite(want) & (np.abs(got - want) <= allowed)
                right = is_near | (got == want) | (np.isnan(got) & np.isnan(want))
            elif error and isinstance(view.producer(tensor).op, ops.Quantize):
                right = np.abs(got.astype(np.int64) - want) <= 1
            else:
                right = got == want
        if not right.all():
            first = tuple(np.argwhere(~right)[0].tolist())
            faults.append(
                f"{tensor.name} ({tensor.data_type} {tensor.dim}, tolerance {error:.2g}): {np.sum(~right)} wrong, "
                f"first at {first}: {got[first]} instead of {want[first]}"
            )
    assert not faults, "\n".join([f"case {graph.name}", *faults])
