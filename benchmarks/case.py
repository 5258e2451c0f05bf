"""A row's arrays on one device, and the check of a result."""

import math
import re

import torch

from benchmarks.exact import FLOAT32_ERROR, ExactLayers, NudgedLayers
from benchmarks.peers import Module, TorchLayers, TrainingStep, configure
from benchmarks.row import Index, Labels, Offsets, Picks, Row, Tokens
from hipgraph import ops

# The relative error that is always allowed: a few roundings of the type, or a long float32 sum.
_TOLERANCE = {torch.float32: FLOAT32_ERROR, torch.float16: 2e-3, torch.bfloat16: 1.6e-2, torch.uint8: 0.0}


class WrongResultError(Exception):
    pass


class Case:
    """`graph.build(...).bind(case.arrays)` runs the row, and `case.check(case.outputs)` judges it."""

    def __init__(self, row: Row, device: str) -> None:
        configure()
        self.row, self.device, self.dtype = row, device, getattr(torch, row.data_type)
        self.graph, self.weights = row.graph_and_weights()
        weight_type = torch.float32 if row.is_training else self.dtype
        self.peer_weights = [torch.from_numpy(w).to(device, weight_type) for w in self.weights]
        outputs = sorted(self.graph.outputs, key=lambda t: int(t.name[1:]))  # in the order of the peers' results
        self.outputs = [self._empty(tensor) for tensor in outputs]
        self.inputs = arrays = [self._empty(t) for t in self.graph.tensors if re.fullmatch(r"x\d+", t.name)]
        given = {"x": arrays, "w": self.peer_weights}
        self.arrays = {tensor.name: given[tensor.name[0]][int(tensor.name[1:])] for tensor in self.graph.inputs}
        self.arrays |= {tensor.name: array for tensor, array in zip(outputs, self.outputs, strict=True)}
        torch.manual_seed(0)
        self.peer_inputs = [_fill(dim, array, arrays[0]) for dim, array in zip(row.inputs, arrays, strict=False)]
        self._wide = torch.float64 if self.dtype is torch.float32 or row.is_quantized else torch.float32
        if row.saved:
            for value, array in zip(self._exactly(row.saved), arrays[len(row.inputs) :], strict=True):
                array.copy_(value.reshape(array.shape))
                self.peer_inputs.append(array.reshape(value.shape) if value.is_floating_point() else value)
        self._expected = self._exactly(row.work if row.is_training else row.final_work)
        self._tolerance = _TOLERANCE[self.dtype]
        if row.is_quantized:  # one value that rounds the other way is a whole step off, and moves many later ones
            self._tolerance = max(self._tolerance, 2 * self._error(self._exactly(row.final_work, NudgedLayers)))
        elif row.is_model:  # errors grow with depth, and a rounding may move a pool's index
            self._tolerance = max(self._tolerance, 2 * self._error(self.module()(*self.peer_inputs)))
        if math.isinf(self._tolerance):
            raise WrongResultError("PyTorch's own result is not finite, so the check could not fail")

    def module(self, layers=TorchLayers) -> Module | TrainingStep:
        return self._module(self.row.work, self.peer_weights, layers)

    def results_of(self, bound) -> list[torch.Tensor]:
        bound()
        return self.outputs

    def poison(self) -> None:
        for array in self.outputs:
            _poisoned(array)

    def blank_results(self) -> list[torch.Tensor]:
        """For a peer to write into. Its indices are int64."""
        pairs = zip(self.outputs, self._expected, strict=True)
        return [_poisoned(torch.empty_like(wide if wide.dtype is torch.int64 else ours)) for ours, wide in pairs]

    def check(self, results) -> float:
        """The relative error against PyTorch in a wider type. It raises if that is too large."""
        error = self._error(results)
        if math.isinf(error) or error > self._tolerance:
            raise WrongResultError(f"relative error {error:.1e}, above {self._tolerance:.1e}")
        return error

    @property
    def nbytes(self) -> int:
        """The least that must cross the memory bus."""
        return sum(array.nbytes for array in {*self.arrays.values(), *self.peer_weights})

    @property
    def flop(self) -> int:
        return 2 * sum(map(_products, self.graph.nodes))

    def _module(self, work, weights, layers):
        return TrainingStep(work, weights) if self.row.is_training else Module(work, weights, layers)

    def _exactly(self, work, layers=ExactLayers):
        module = self._module(work, [w.to(self._wide) for w in self.peer_weights], layers)
        return module(*[x.to(self._wide) if x.dtype in _TOLERANCE else x for x in self.peer_inputs])

    def _error(self, results) -> float:
        errors = []
        for result, expected in zip(results, self._expected, strict=True):
            if expected.dtype is torch.int64:
                height, width = self.row.inputs[0][2:]  # ONNX counts through the whole tensor, PyTorch through a plane
                index = _flat(result, width) if result.dtype is torch.uint8 else result % (height * width)
                errors.append(0.0 if torch.equal(index, expected) else math.inf)
            else:
                result, expected = result.int_repr() if result.is_quantized else result, expected.to(self._wide)
                error = float((result.to(self._wide).reshape(expected.shape) - expected).norm() / expected.norm())
                errors.append(math.inf if math.isnan(error) else error)
        return max(errors)

    def _empty(self, tensor):
        dtype = getattr(torch, tensor.data_type.numpy.name)
        return torch.empty_strided(tensor.dim, tensor.stride, dtype=dtype, device=self.device)


def _poisoned(array):
    array.view(getattr(torch, f"int{8 * array.itemsize}")).fill_(-1)  # NaN in every float type
    return array


def _fill(dim, array, first):
    """Fills an input, and returns it in the form that PyTorch takes."""
    if isinstance(dim, Index):
        return _flat(array.random_(4), 2 * dim[3])
    if isinstance(dim, Picks):
        return array.random_(len(first))
    if isinstance(dim, Tokens | Labels):
        return array.random_(dim.limit)
    if isinstance(dim, Offsets):  # uneven groups, in the multiples of 16 that PyTorch needs
        bounds = [16 * round(first.shape[1] / 16 * (number / len(array)) ** 1.5) for number in range(len(array) + 1)]
        array.view(-1).copy_(torch.tensor(bounds[:-1]))
        return array.new_tensor(bounds[1:])
    return array.normal_() if array.is_floating_point() else array.random_()


def _products(node) -> int:
    """The multiplications that a node cannot avoid."""
    dim = {port: tensor.dim for port, tensor in (node.inputs | node.outputs).items()}
    match node.op:
        case ops.ConvolutionFwd() | ops.ConvolutionBwd() | ops.ConvolutionWrw():
            return math.prod(dim.get("y") or dim["dy"]) * math.prod((dim.get("w") or dim["dw"])[1:])
        case ops.Matmul():
            return math.prod(dim["c"]) * dim["a"][-1]
        case ops.MoeGroupedMatmul() | ops.MoeGroupedMatmulBwd():
            return math.prod(dim.get("output") or dim["doutput"]) * dim["token"][-1]
        case ops.Sdpa(right_bound=bound) | ops.SdpaBackward(right_bound=bound):
            return math.prod(dim["q"]) * dim["k"][2] * (5 if "do" in dim else 2) // (2 if bound == 0 else 1)
    return 0


def _flat(index, width):
    """Positions in the 2x2 windows of a plane this wide, as PyTorch's positions in the plane."""
    rows, columns = (2 * torch.arange(extent, device=index.device) for extent in index.shape[2:])
    index = index.long()
    return (index // 2 + rows[:, None]) * width + index % 2 + columns
