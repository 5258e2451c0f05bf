"""Runs a plan so that a missing or stray write shows."""

import numpy as np

from hipgraph.plugin import HOST, raw_bytes

POISON = 0x5B  # not 0, -1 or NaN, which are all right answers somewhere
MARGIN = 64  # bytes


def run(plan, inputs):
    """The outputs by name. They start out poisoned, and nothing else may change: inputs, gaps or neighbours."""
    arrays = {name: array for name, array in inputs.items() if isinstance(array, np.ndarray)}
    before = {name: raw_bytes(array).copy() for name, array in arrays.items()}
    blocks, outputs = {}, {}
    for tensor in plan.outputs:
        block = blocks[tensor.name] = HOST.allocate(tensor.nbytes + 2 * MARGIN)
        block.fill(POISON)
        outputs[tensor.name] = HOST.place(block, MARGIN, tensor)

    plan.execute({**inputs, **outputs})

    for name, array in arrays.items():
        assert np.array_equal(raw_bytes(array), before[name]), f"input {name} was changed"
    results = {}
    for name, output in outputs.items():
        results[name], bits = output.copy(), output.view(f"u{output.itemsize}")
        assert output.dtype != bool or bits.max() <= 1, f"{name} holds bytes other than 0 and 1"
        bits[...] = int.from_bytes([POISON] * output.itemsize)
        assert (blocks[name] == POISON).all(), f"memory beside the elements of {name} was written"
    return results
