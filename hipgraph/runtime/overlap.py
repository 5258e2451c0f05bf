"""Finds a call's arrays that share memory, which would make its results depend on the order of the work."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hipgraph.plugin import TensorInfo, layout
from hipgraph.runtime.arrays import bad_argument
from hipgraph.runtime.binding import Bound


def check_disjoint(tensors: Sequence[TensorInfo], arrays: Sequence[Bound], first_output: int) -> None:
    """An output may share no element with another array. Interleaved views of one buffer are fine."""
    spans = sorted([(bound.address, slot) for slot, bound in enumerate(arrays)])
    reach = 0
    inputs: list[int] = []  # the slots of the arrays that start lower and may reach this far
    outputs: list[int] = []
    for start, slot in spans:
        is_output = slot >= first_output
        if start >= reach:
            inputs, outputs = [], []
        else:
            for rivals in (inputs, outputs) if is_output else (outputs,):
                rivals[:] = [other for other in rivals if arrays[other].address + tensors[other].nbytes > start]
                for other in rivals:
                    _check_pair(tensors, arrays, *sorted((slot, other)))
        (outputs if is_output else inputs).append(slot)
        if (end := start + tensors[slot].nbytes) > reach:
            reach = end


def _check_pair(tensors: Sequence[TensorInfo], arrays: Sequence[Bound], other: int, output: int) -> None:
    if arrays[other].form[0] != arrays[output].form[0]:  # each device has its own addresses
        return
    base = min(arrays[other].address, arrays[output].address) - 1  # a device's addresses may pass 64 bits
    first, second = (_outline(tensors[slot], arrays[slot].address - base) for slot in (other, output))
    try:
        overlap = "overlaps" if np.shares_memory(first, second, max_work=10_000) else None  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        overlap = "may overlap"
    if overlap:
        raise bad_argument(f"the array for output {tensors[output]} {overlap} the one for {tensors[other]}")


def _outline(tensor: TensorInfo, address: int) -> NDArray[Any]:
    """An array over the tensor's addresses, which may be a device's. It is compared and never read."""
    size = tensor.data_type.itemsize
    interface = {
        "version": 3,
        "typestr": f"V{size}",
        "data": (address + layout.origin(tensor.shape) * size, True),
        "shape": tensor.dim,
        "strides": tuple(stride * size for stride in tensor.stride),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))
