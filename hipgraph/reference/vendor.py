"""Runs a vendor's op by the reference that comes with it."""

from collections.abc import Mapping

import numpy as np

from hipgraph.errors import ExecutionError
from hipgraph.ops import VendorOp
from hipgraph.plugin import NodeInfo
from hipgraph.reference.numbers import Array, Ports, operands


def vendor_op(op: VendorOp, node: NodeInfo, inputs: Ports) -> Ports:
    def given(port: str) -> Array:
        array = (operands(node, inputs[port])[0] if node.inputs[port].data_type.is_float else inputs[port]).view()
        array.flags.writeable = False  # it may be the caller's own
        return array

    try:
        found = op.reference(**{port: given(port) for port in inputs})
    except Exception as error:
        raise ExecutionError(f"{node}: its reference failed: {type(error).__name__}: {error}") from error
    results = found if isinstance(found, Mapping) else {op.outputs[0]: found}
    for port, tensor in node.outputs.items():
        dim = None if results.get(port) is None else np.shape(results[port])
        if dim != tensor.dim:
            raise ExecutionError(f"{node}: its shape rule gives {tensor.dim} for {port}, but its reference gives {dim}")
    return {port: np.asarray(results[port]) for port in node.outputs}
