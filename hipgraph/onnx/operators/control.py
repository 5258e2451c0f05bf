"""Control flow that is decided at import: a branch is inlined, and a loop is unrolled."""

import itertools
from collections.abc import Sequence

import numpy as np
from onnx import GraphProto

from hipgraph.errors import NotSupportedError
from hipgraph.onnx import views
from hipgraph.onnx.operators.registry import Context, converts, require
from hipgraph.onnx.values import Value, known

LONGEST_LOOP = 1024


def stack(parts: Sequence[Value], axis: int = 0) -> Value:
    require(parts, "a loop that never runs")
    shape = np.expand_dims(views.outline(parts[0]), axis).shape
    return views.concat([views.reshape(part, shape) for part in parts], axis % len(shape))


def _iteration(node: Context, body: GraphProto, inputs: Sequence[Value], turns: int) -> list[Value]:
    made = node.inline(body, inputs, turns)
    if not all(made):
        raise NotSupportedError("its body has a node that is not supported")
    return [value for value in made if value]


@converts("If")
def branch(condition: Value, *, then_branch: GraphProto, else_branch: GraphProto, node: Context) -> list[Value | None]:
    return node.inline(then_branch if condition.item() else else_branch, [], 1)


@converts("Loop")
def loop(count: Value | None, condition: Value | None, *state: Value, body: GraphProto, node: Context) -> list[Value]:
    rows, goes_on = [], condition or known(True)
    turns = count.item() if count and count.item() <= LONGEST_LOOP else 1  # or the condition ends it
    for turn in itertools.count():
        if (count and turn >= count.item()) or (condition and not goes_on.item()):
            break
        require(turn < LONGEST_LOOP, f"a loop of more than {LONGEST_LOOP} turns")
        goes_on, *made = _iteration(node, body, [known(turn, np.int64), goes_on, *state], turns)
        state, row = tuple(made[: len(state)]), made[len(state) :]
        rows.append(row)
    return [*state, *(stack([row[place] for row in rows]) for place in range(len(node.outputs) - len(state)))]


@converts("Scan")
def scan(
    *operands: Value,
    body: GraphProto,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
    node: Context,
) -> list[Value]:
    require(node.version >= 9, "version 8")
    state, scanned, rows = list(operands[:-num_scan_inputs]), operands[-num_scan_inputs:], []
    axes = [views.axis_of(x, axis) for x, axis in zip(scanned, scan_input_axes or [0] * len(scanned), strict=True)]
    sources = list(zip(scanned, axes, scan_input_directions or [0] * len(axes), strict=True))
    require((turns := scanned[0].shape[axes[0]]) <= LONGEST_LOOP, f"a loop of more than {LONGEST_LOOP} turns")
    for turn in range(turns):
        slices = [views.take(x, known(~turn if is_reversed else turn), axis) for x, axis, is_reversed in sources]
        made = _iteration(node, body, [*state, *slices], turns)
        state, row = made[: len(state)], made[len(state) :]
        rows.append(row)
    zeros = [0] * (len(body.output) - len(state))
    targets = enumerate(zip(scan_output_axes or zeros, scan_output_directions or zeros, strict=True))
    return state + [stack([row[n] for row in rows[:: -1 if back else 1]], axis) for n, (axis, back) in targets]
