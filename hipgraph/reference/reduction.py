"""The reduction modes."""

import math
from collections.abc import Callable

import numpy as np

from hipgraph.ops import Reduction, ReductionMode
from hipgraph.plugin import NodeInfo
from hipgraph.reference.numbers import Array, Ports, operands, total

_MODES: dict[ReductionMode | None, Callable[[Array, tuple[int, ...]], Array]] = {
    ReductionMode.ADD: total,
    ReductionMode.MUL: lambda x, axes: x.prod(axes, x.dtype, keepdims=True),
    ReductionMode.MIN: lambda x, axes: x.min(axes, keepdims=True),
    ReductionMode.MAX: lambda x, axes: x.max(axes, keepdims=True),
    ReductionMode.AMAX: lambda x, axes: np.abs(x).max(axes, keepdims=True),
    ReductionMode.AVG: lambda x, axes: total(x, axes) / math.prod(x.shape[axis] for axis in axes),
    ReductionMode.NORM1: lambda x, axes: total(np.abs(x), axes),
    ReductionMode.NORM2: lambda x, axes: np.sqrt(total(x * x, axes)),
    ReductionMode.MUL_NO_ZEROS: lambda x, axes: x.prod(axes, x.dtype, keepdims=True, where=x != 0),
}


def reduction(op: Reduction, node: NodeInfo, inputs: Ports) -> Ports:
    (x,) = operands(node, inputs["in"])
    return {"out": _MODES[op.mode](x, op.axes or ())}
