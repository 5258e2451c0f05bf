"""Whether NumPy would finish a graph as soon as an OpenCL runtime, which must first wake its threads."""

import math
from itertools import accumulate
from weakref import WeakKeyDictionary

from hipgraph import ops
from hipgraph.plugin import DataType, GraphView, NodeInfo

# The unit is what NumPy takes to read or write one float in a simple pass, about 0.1 ns.
_WAKING = 600_000
_NODE = 100_000  # in Python, whatever its size
_PASSES = 4  # of a node that is more than a map
_CONVERSION = 16  # of a float narrower than 32 bits, on which NumPy does not compute
_PRODUCTS = 10  # that BLAS sums in one unit
# By mode. NumPy lacks erf, so that is composed. The others take an OpenCL runtime nearly as long as they take NumPy.
_MODES = {"ERF": 64, "GELU_FWD": 64, "GELU_BWD": 64, "SIN": 0.25, "TANH_FWD": 0.25, "TAN": 0}
_EXTREMES = 0.125  # likewise
_verdicts: WeakKeyDictionary[GraphView, bool] = WeakKeyDictionary()  # since each node asks


def numpy_keeps_up(graph: GraphView) -> bool:
    if (verdict := _verdicts.get(graph)) is None:
        is_tiny = all(total < _WAKING for total in accumulate(map(_effort, graph.nodes)))
        verdict = _verdicts[graph] = is_tiny or (len(graph.nodes) == 1 and _is_blas_on_a_vector(graph.nodes[0]))
    return verdict


def _is_blas_on_a_vector(node: NodeInfo) -> bool:
    """That runs at the speed of memory, on every core."""
    is_blas = {tensor.data_type for tensor in node.tensors} in ({DataType.FLOAT}, {DataType.DOUBLE})
    dim = node.tensors[-1].dim
    return isinstance(node.op, ops.Matmul) and is_blas and 1 in dim[-2:] and math.prod(dim[:-2]) == 1


def _effort(node: NodeInfo) -> float:
    sizes = [math.prod(tensor.dim) for tensor in node.tensors]
    is_narrow = any(tensor.data_type.is_float and tensor.data_type.itemsize < 4 for tensor in node.tensors)
    traffic = sum(sizes) * (_CONVERSION if is_narrow else 1)
    if isinstance(node.op, ops.Pointwise):
        return _NODE + traffic + sum(sizes) * (_MODES.get(node.op.mode.name, 1) - 1)
    if isinstance(node.op, ops.ResampleFwd | ops.ResampleBwd):
        return _NODE + _PASSES * (traffic + min(sizes) * math.prod(node.op.window))
    if node.op.moves_data:
        return _NODE + traffic // 2
    if isinstance(node.op, ops.Reduction):
        is_extreme = node.op.mode in (ops.ReductionMode.MIN, ops.ReductionMode.MAX) and sizes[-1] == 1
        return _NODE + traffic * (_EXTREMES if is_extreme and not is_narrow else 1)
    # Each index of a contraction runs along two of its three tensors.
    products = math.sqrt(math.prod(sorted(sizes)[-3:]))
    return _NODE + _PASSES * traffic + products / _PRODUCTS
