"""A row's arrays on one device, and the check of a result."""

import math

import torch

from benchmarks.peers import Module, configure
from benchmarks.rows import Index, Row
from hipgraph import ops

# The relative error that is always allowed: a few roundings of the type, or a long float32 sum.
_TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.uint8: 0.0}


class WrongResultError(Exception):
    pass


class Case:
    """`graph.build(...).bind(case.arrays)` runs the row, and `case.check(case.outputs)` judges it."""

    def __init__(self, row: Row, device: str) -> None:
        configure()
        self.row, self.device, self.dtype = row, device, getattr(torch, row.data_type)
        self.graph, weights = row.graph_and_weights()
        self._weights = [torch.from_numpy(w).to(device, self.dtype) for w in weights]
        self.arrays = {t.name: self._empty(t) for t in (*self.graph.inputs, *self.graph.outputs)}
        self.outputs = [self.arrays[t.name] for t in self.graph.outputs]
        self.peer_inputs = []
        torch.manual_seed(0)
        for dim, tensor in zip(row.inputs, self.graph.inputs, strict=True):
            array = self.arrays[tensor.name]
            if isinstance(dim, Index):
                self.peer_inputs.append(_flat(array.random_(4)))
            else:
                self.peer_inputs.append(array.normal_() if array.is_floating_point() else array.random_())
        wide = torch.float64 if self.dtype is torch.float32 else torch.float32
        self._expected = self.module(wide)(*[x if x.dtype is torch.int64 else x.to(wide) for x in self.peer_inputs])
        self._tolerance = _TOLERANCE[self.dtype]
        if row.is_model:  # errors grow with depth, and a rounding may move a pool's index
            self._tolerance = max(self._tolerance, 2 * self._error(self.module()(*self.peer_inputs)))

    def module(self, dtype=None) -> Module:
        return Module(self.row.work, [w.to(dtype or self.dtype) for w in self._weights])

    def poison(self) -> None:
        for array in self.outputs:
            array.fill_(math.nan if array.is_floating_point() else 99)

    def check(self, results) -> float:
        """The relative error against PyTorch in a wider type. It raises if that is too large."""
        error = self._error(results)
        if math.isinf(error) or error > self._tolerance:
            raise WrongResultError(f"relative error {error:.1e}, above {self._tolerance:.1e}")
        return error

    @property
    def nbytes(self) -> int:
        """The least that must cross the memory bus."""
        return sum(array.nbytes for array in (*self.arrays.values(), *self._weights))

    @property
    def flop(self) -> int:
        total = 0
        for node in self.graph.nodes:
            if isinstance(node.op, ops.ConvolutionFwd):
                total += 2 * math.prod(node.outputs["y"].dim) * math.prod(node.inputs["w"].dim[1:])
            elif isinstance(node.op, ops.Matmul):
                total += 2 * math.prod(node.outputs["c"].dim) * node.inputs["a"].dim[-1]
        return total

    def _error(self, results) -> float:
        errors = []
        for result, expected in zip(results, self._expected, strict=True):
            if expected.dtype is torch.int64:
                index = _flat(result) if result.dtype is torch.uint8 else result
                errors.append(0.0 if torch.equal(index, expected) else math.inf)
            else:
                error = float((result.to(expected.dtype) - expected).norm() / expected.norm())
                errors.append(math.inf if math.isnan(error) else error)
        return max(errors)

    def _empty(self, tensor):
        dtype = getattr(torch, tensor.data_type.numpy.name)
        return torch.empty_strided(tensor.dim, tensor.stride, dtype=dtype, device=self.device)


def _flat(index):
    """Positions in the 2x2 windows of an even plane, as PyTorch's positions in the plane."""
    rows, columns = (2 * torch.arange(extent, device=index.device) for extent in index.shape[2:])
    index = index.long()
    return (index // 2 + rows[:, None]) * (2 * len(columns)) + index % 2 + columns
