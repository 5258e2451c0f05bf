"""How far each element of a result may lie from the reference's.

A node's tolerance is its own rounding, which follows its types and the length of its sums, and what the
tolerances of its inputs can do to it. The second is found by running the reference on nudged inputs. So an
element that sits on a step (a comparison, a quantization, a tie in a pool) may fall either way, and no other.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from hipgraph import ops
from hipgraph.plugin import DataType, NodeInfo
from hipgraph.reference import evaluate
from hipgraph.reference.numbers import Array, convert, limits
from hipgraph.testing.rivals import Rivals
from hipgraph.testing.rounding import epsilon, is_exact, term_count

_ARITHMETIC_ULPS = 4  # what GPUs allow their float32 functions
_STORAGE_ULPS = 2  # both sides round, and an engine may also round what it has folded
_CONTRACTIONS = (
    ops.ConvolutionFwd,
    ops.ConvolutionBwd,
    ops.ConvolutionWrw,
    ops.Matmul,
    ops.MoeGroupedMatmul,
    ops.MoeGroupedMatmulBwd,
)
_ROUTING = {"first_token_offset", "token_index", "token_ks"}
_WEIGHTED_SUMS = {"o", "dq", "dk", "dv"}  # attention's results whose weights a device rounds to 16 bits
# Moving a whole input up, and then down, finds the most that these can change.
_MONOTONE = (
    ops.Pointwise,
    ops.Quantize,
    ops.Dequantize,
    ops.BlockScaleDequantize,
    ops.ResampleFwd,
    ops.ResampleBwd,
    ops.BatchnormInference,
    ops.BatchnormInferenceVarianceExt,
)


class Expected(NamedTuple):
    value: Array
    tolerance: Array  # absolute; it broadcasts to the value
    rivals: Rivals | None = None  # for a pool's index

    @classmethod
    def exactly(cls, value: Array) -> "Expected":
        return cls(value, np.zeros(()))


def expect(node: NodeInfo, inputs: Mapping[str, Expected]) -> dict[str, Expected]:
    """The reference's results by port, with their tolerances."""
    values = evaluate(node, {port: given.value for port, given in inputs.items()})
    coarse = {port: t for port, t in node.outputs.items() if _is_coarse(t.data_type)}
    if coarse and not isinstance(node.op, ops.BlockScaleQuantize):
        wide = DataType.DOUBLE if node.compute_data_type is DataType.DOUBLE else DataType.FLOAT
        outputs = {**node.outputs, **{port: replace(t, data_type=wide) for port, t in coarse.items()}}
        results = expect(replace(node, outputs=outputs), inputs)
        return results | {port: _stepped(node, port, values[port], results[port]) for port in coarse}
    with np.errstate(all="ignore"):
        squares = dict(_inherited(node, _with_operand_rounding(node, inputs)))
        results = {}
        for port, value in values.items():
            square = squares.get(port, 0) + _rounding(node, port, value) ** 2
            results[port] = Expected(value, np.sqrt(_finite(square)))
        if isinstance(node.op, ops.ResampleFwd) and "index" in results:
            rivals = Rivals.find(node.op, *inputs["x"][:2], *results["y"][:2])
            results["index"] = Expected(values["index"], rivals.contested * float(rivals.names.max()), rivals)
        if isinstance(node.op, ops.MaxUnpool | ops.ResampleBwd) and "index" in inputs and inputs["index"].rivals:
            (port,), cells = results, _contested_cells(node, inputs[node.op.inputs[0]], inputs["index"].rivals)
            results[port] = Expected(values[port], results[port].tolerance + cells)
    return results


def _is_coarse(data_type: DataType) -> bool:
    return data_type.is_float and data_type.itemsize == 1


def _stepped(node: NodeInfo, port: str, value: Array, wide: Expected) -> Expected:
    """Two ulps of a float8 would pass anything, so it may be out only if an allowed wide result rounds elsewhere."""
    tensor = node.outputs[port]
    with np.errstate(all="ignore"):
        ends = [convert(_wide(wide.value) + sign * wide.tolerance, tensor.data_type) for sign in (-1, 1)]
        tolerance = np.maximum(*(np.abs(_finite(_wide(end) - _wide(value))) for end in ends))
        if tensor.is_virtual and not is_exact(node):  # an engine may keep it wide
            tolerance = np.maximum(tolerance, np.abs(_finite(_wide(wide.value) - _wide(value))) + wide.tolerance)
    return Expected(value, tolerance)


def _rounding(node: NodeInfo, port: str, value: Array) -> Array:
    """The error of computing a result from exact inputs, and of storing it."""
    exact, data_type = is_exact(node), node.outputs[port].data_type
    sources = {t.data_type for t in node.inputs.values() if t.data_type.is_float} or {node.compute_data_type}
    is_copy = exact and sources == {data_type} and epsilon(node.compute_data_type) <= epsilon(data_type)
    if is_copy or not data_type.is_float or _is_coarse(data_type) or port == "rng_dump":
        return np.zeros(())
    size = np.abs(_finite(value))
    error = _STORAGE_ULPS * epsilon(data_type) * size
    if not exact:
        # The typical size counts too, since a small result may be the difference of larger numbers.
        error += (
            _ARITHMETIC_ULPS
            * epsilon(node.compute_data_type)
            * math.sqrt(term_count(node, port) or 1)
            * (size + _typical(size))
        )
    if isinstance(node.op, ops.Sdpa | ops.SdpaBackward) and port in _WEIGHTED_SUMS:
        # A row's elements share their weights, so its size tells how large the terms are.
        terms = np.maximum(np.sqrt(np.mean(size**2, -1, keepdims=True)), _typical(size))
        error += _STORAGE_ULPS * _weight_epsilon(node) * terms
    return np.asarray(error + float(ml_dtypes.finfo(data_type.numpy).smallest_subnormal) * (not exact or size > 0))


def _weight_epsilon(node: NodeInfo) -> float:
    return min(max(epsilon(node.inputs[port].data_type) for port in "qkv"), epsilon(DataType.BFLOAT16))


def _with_operand_rounding(node: NodeInfo, inputs: Mapping[str, Expected]) -> Mapping[str, Expected]:
    """Inexact arithmetic acts like an error in its first operand. That covers cancellation and steep functions."""
    if is_exact(node):
        return inputs
    loosened = dict(inputs)
    may_fold = isinstance(node.op, _CONTRACTIONS) and any(
        t.data is not None or t.is_virtual for t in node.inputs.values()
    )
    # Attention's gradient subtracts one sum from another, and only an error in o parts them.
    for port in ("q", "o") if isinstance(node.op, ops.SdpaBackward) else node.op.inputs[:1]:
        data_type, (value, tolerance, _) = node.inputs[port].data_type, inputs[port]
        relative = _ARITHMETIC_ULPS * epsilon(node.compute_data_type)
        if may_fold and not _is_coarse(data_type):  # folding a scale into weights rounds them again
            relative = max(relative, _STORAGE_ULPS * epsilon(data_type))
        if data_type.is_float:
            loosened[port] = Expected(value, np.hypot(tolerance, relative * _finite(value)))
    return loosened


def _inherited(node: NodeInfo, inputs: Mapping[str, Expected]) -> Iterator[tuple[str, Array]]:
    """For each result, the square of what the inputs' tolerances can move it by. They count as independent."""
    loose = {port: given.tolerance for port, given in inputs.items() if given.tolerance.any() and not given.rivals}
    if isinstance(node.op, ops.Pointwise):
        loose |= {port: given.tolerance for port, given in inputs.items() if given.rivals}
    if not loose:
        return
    wide = _in_doubles(node)
    values = {
        port: given.value.astype(np.float64) if node.inputs[port].data_type.is_float else given.value
        for port, given in inputs.items()
    }
    if isinstance(node.op, _CONTRACTIONS) and _ROUTING.isdisjoint(loose):
        output = node.op.outputs[0]
        wide = replace(wide, compute_data_type=DataType.DOUBLE)
        wide = replace(wide, outputs={output: replace(node.outputs[output], data_type=DataType.DOUBLE)})
        squares = {port: value if port in _ROUTING else _finite(value) ** 2 for port, value in values.items()}
        parts = ({**squares, port: np.broadcast_to(t**2, squares[port].shape)} for port, t in loose.items())
        square = sum(evaluate(wide, part)[output] for part in parts)
        yield output, np.asarray(square if node.outputs[output].data_type.is_float else np.ceil(np.sqrt(square)) ** 2)
        return
    is_monotone = node.op.moves_data or isinstance(node.op, _MONOTONE)
    centre = evaluate(wide, values)
    totals = dict.fromkeys(centre, np.zeros(()))
    for port, tolerance in loose.items():
        directions: list[Any] = [1, -1]
        if not is_monotone:
            shape = values[port].shape
            directions += [np.where(values[port] < 0, -1, 1), np.random.default_rng(0).choice((-1, 1), shape)]
        moves = dict.fromkeys(centre, np.zeros(()))
        for direction in directions:
            nudged = evaluate(wide, {**values, port: _nudged(values[port], direction * tolerance)})
            moves = {p: np.maximum(move, np.abs(_finite(_wide(nudged[p]) - centre[p]))) for p, move in moves.items()}
        for output, move in moves.items():
            # Where many inputs mix, a few directions may all happen to cancel at some element.
            totals[output] = totals[output] + (move if is_monotone else np.maximum(move, _typical(move))) ** 2
    yield from totals.items()


def _contested_cells(node: NodeInfo, x: Expected, rivals: Rivals) -> Array:
    """An unpool or a pool's gradient may put its value in any cell that could have won, or leave that to another."""
    wide, size = _in_doubles(node), 2 * (np.abs(_finite(x.value)) + x.tolerance)
    source, result = node.op.inputs[0], node.op.outputs[0]
    wide = replace(wide, outputs={result: replace(node.outputs[result], data_type=DataType.DOUBLE)})
    cells = np.zeros(())
    for name, could_win in zip(rivals.names, rivals.could_win, strict=True):
        ports = {source: size * (could_win & rivals.contested), "index": np.broadcast_to(name, size.shape)}
        cells = (np.maximum if node.op.moves_data else np.add)(cells, evaluate(wide, ports)[result])
    return cells


def _in_doubles(node: NodeInfo) -> NodeInfo:
    """The node with no rounding of its floats, which would swallow a nudge."""
    inputs, outputs = (
        {port: replace(t, data_type=DataType.DOUBLE) if t.data_type.is_float else t for port, t in side.items()}
        for side in (node.inputs, node.outputs)
    )
    if isinstance(node.op, ops.BlockScaleQuantize):  # its types are part of its meaning
        outputs = dict(node.outputs)
    compute = DataType.DOUBLE if node.compute_data_type.is_float else node.compute_data_type
    return replace(node, inputs=inputs, outputs=outputs, compute_data_type=compute)


def _nudged(value: Array, step: Array) -> Array:
    if value.dtype.kind == "f":
        return np.asarray(value + step)
    low, high = (0, 1) if value.dtype.kind == "b" else limits(DataType.parse(value.dtype))
    return np.where(step == 0, value, np.clip(_wide(value) + np.round(step), low, high).astype(value.dtype))


def _wide(value: Array) -> Array:
    return np.asarray(value, np.float64)


def _finite(value: Array) -> Array:
    """In doubles, with 0 for what is not a number: infinity and NaN earn no tolerance."""
    return np.nan_to_num(_wide(value), nan=0, posinf=0, neginf=0)


def _typical(size: Array) -> float:
    return math.sqrt(np.mean(size**2))
