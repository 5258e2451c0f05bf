"""Whether NumPy would finish a graph in about the time that an OpenCL runtime takes to wake its threads."""

import math
from itertools import accumulate

from hipgraph import ops
from hipgraph.plugin import GraphView, NodeInfo

# The unit is what NumPy takes to read or write one float in a simple pass, about 0.1 ns.
_WAKING = 600_000
_NODE = 100_000  # in Python, whatever its size
_PASSES = 4  # of a node that is more than a map
_CONVERSION = 16  # of a float narrower than 32 bits, on which NumPy does not compute
_ERF = 64  # which NumPy lacks, so that it is composed
_PRODUCTS = 10  # that BLAS sums in one unit
_ERF_MODES = {ops.PointwiseMode.ERF, ops.PointwiseMode.GELU_FWD, ops.PointwiseMode.GELU_BWD}


def is_tiny(graph: GraphView) -> bool:
    return all(total < _WAKING for total in accumulate(map(_effort, graph.nodes)))


def _effort(node: NodeInfo) -> float:
    sizes = [math.prod(tensor.dim) for tensor in node.tensors]
    is_narrow = any(tensor.data_type.is_float and tensor.data_type.itemsize < 4 for tensor in node.tensors)
    traffic = sum(sizes) * (_CONVERSION if is_narrow else 1)
    if isinstance(node.op, ops.Pointwise):
        return _NODE + traffic * (_ERF if node.op.mode in _ERF_MODES else 1)
    if node.op.moves_data:
        return _NODE + traffic
    # Each index of a contraction runs along two of its three tensors.
    products = math.sqrt(math.prod(sorted(sizes)[-3:]))
    return _NODE + _PASSES * traffic + products / _PRODUCTS
