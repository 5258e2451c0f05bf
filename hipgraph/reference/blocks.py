"""Working in blocks, so that temporaries stay small however large the tensors are."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from hipgraph.plugin import NodeInfo
from hipgraph.reference.numbers import Array, Ports, convert

BLOCK_ELEMENTS = 1 << 20


def blocks(dim: Sequence[int], cost: int = 1) -> list[tuple[slice, ...]]:
    """Boxes that tile `dim`, where each index stands for `cost` elements."""
    steps = [max(BLOCK_ELEMENTS // (cost * math.prod(dim[axis + 1 :])), 1) for axis in range(len(dim))]
    cuts = ([slice(start, start + step) for start in range(0, d, step)] for d, step in zip(dim, steps, strict=True))
    return list(itertools.product(*cuts))


def blockwise(
    node: NodeInfo, function: Callable[..., Ports], arrays: Sequence[Array], dim: Sequence[int], cost: int = 1
) -> Ports:
    """The results of `function(*arrays)`, which treats each index of the leading axes `dim` on its own.

    The arrays all have those axes, with size 1 where they broadcast.
    """
    boxes = blocks(dim, cost)
    if len(boxes) == 1:
        return function(*arrays)
    results = {port: np.empty(tensor.dim, tensor.data_type.numpy) for port, tensor in node.outputs.items()}
    for box in boxes:
        pieces = function(*(_piece(array, box) for array in arrays))
        for port, tensor in node.outputs.items():
            results[port][box] = convert(pieces[port], tensor.data_type)
    return results


def elementwise(node: NodeInfo, function: Callable[..., Array], *arrays: Array) -> Ports:
    """The node's one result, `function(*arrays)`, where the arrays broadcast."""
    ((port, tensor),) = node.outputs.items()
    aligned = [array[(None,) * (len(tensor.dim) - array.ndim)] for array in arrays]
    return blockwise(node, lambda *pieces: {port: function(*pieces)}, aligned, tensor.dim)


def _piece(array: Array, box: tuple[slice, ...]) -> Array:
    return array[tuple(cut if d > 1 else slice(None) for cut, d in zip(box, array.shape, strict=False))]
