"""Where attention's rows are stored: padded, in pages, or ragged."""

import math
from collections.abc import Iterable

import numpy as np

from hipgraph.plugin import NodeInfo, TensorInfo
from hipgraph.reference.numbers import Array, Ports, operands

_FARTHEST = 2**61  # elements


class Sequences:
    """Reads and writes a node's tensors one batch entry at a time, as [heads, rows, depth]."""

    def __init__(self, node: NodeInfo, inputs: Ports) -> None:
        self._node, self._inputs = node, inputs
        self._tensors = {**node.inputs, **node.outputs}
        self._runs = {
            port: array.transpose(_slowest_first(node.inputs[port])).reshape(-1)
            for port, array in inputs.items()
            if self._is_ragged(port)
        }

    def key_count(self, most: int | None) -> int:
        """The fewest that k, v or a bias that does not broadcast holds, up to `most`."""
        dims = {port: tensor.dim for port, tensor in self._node.inputs.items()}
        counts = [dims[port][2] * dims.get(f"page_table_{port}", (1, 1, 1))[2] for port in "kv"]
        width = dims.get("attn_mask", (1,))[-1]
        return min(filter(None, [*counts, most, width if width > 1 else None]))

    def length(self, b: int, given: str, ports: Iterable[str], limit: int) -> int:
        """From the tensor `given`, else from the first of `ports` that is ragged."""
        ragged = next(filter(self._is_ragged, ports), None)
        if given in self._inputs:
            length = int(self._inputs[given].flat[b])
        else:
            length = self._start(ragged, b + 1) - self._start(ragged, b) if ragged else limit
        return min(max(length, 0), limit)

    def read(self, port: str, b: int, count: int) -> Array:
        """The first `count` rows, in the compute type. Those that lie outside the storage are 0."""
        array, table = self._inputs[port], self._inputs.get(f"page_table_{port}")
        if table is not None:
            slot, row = np.divmod(np.arange(count), array.shape[2])
            page = table[b, 0, slot, 0].astype(np.int64)
            exists = (page >= 0) & (page < len(array))
            (rows,) = operands(self._node, array[np.where(exists, page, 0), :, row].swapaxes(0, 1))
            return np.where(exists[:, None], rows, 0)
        if self._is_ragged(port):
            (rows,) = operands(self._node, self._runs[port][self._addresses(port, b, count)])
            return np.pad(rows, [(0, 0), (0, count - rows.shape[1]), (0, 0)])
        return np.atleast_3d(operands(self._node, array[b, :, :count])[0])

    def stored(self, port: str, padded: Array, lengths: Iterable[int]) -> Array:
        """The result at `port`, from its padded form."""
        tensor = self._tensors[port]
        if not self._is_ragged(port):
            return padded.reshape(tensor.dim)
        run, order = np.zeros(padded.size, padded.dtype), _slowest_first(tensor)
        for b, length in enumerate(lengths):
            addresses = self._addresses(port, b, length)
            run[addresses] = padded[b, :, : addresses.shape[1]]
        return run.reshape([tensor.dim[axis] for axis in order]).transpose(np.argsort(order))

    def _is_ragged(self, port: str) -> bool:
        return f"{port}_ragged_offset" in self._inputs

    def _start(self, port: str, b: int) -> int:
        tensor = self._tensors[port]
        elements = int(self._inputs[f"{port}_ragged_offset"].flat[b]) * tensor.ragged_offset_multiplier
        return min(max(elements, -_FARTHEST), _FARTHEST) // _pitch(tensor)

    def _addresses(self, port: str, b: int, count: int) -> Array:
        """Of the first `count` rows, or of as many as fit."""
        tensor, start = self._tensors[port], self._start(port, b)
        depth = np.arange(tensor.dim[3]) * tensor.stride[3] if len(tensor.dim) > 3 else 0
        row = np.arange(tensor.dim[1]).reshape(-1, 1, 1) * tensor.stride[1] + depth
        end = (math.prod(tensor.dim) - 1 - int(row.max())) // _pitch(tensor) + 1
        rows = np.arange(start, min(start + count, end)) if 0 <= start < end else np.arange(0)
        return np.asarray(row + rows[:, None] * _pitch(tensor))


def _pitch(tensor: TensorInfo) -> int:
    return max(tensor.stride[2], 1)  # an axis of size 1 may have any stride


def _slowest_first(tensor: TensorInfo) -> list[int]:
    return sorted(range(len(tensor.dim)), key=lambda axis: -tensor.stride[axis])
