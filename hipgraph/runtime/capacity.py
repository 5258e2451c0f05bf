"""Refuses a graph that cannot fit in its device's memory, before any of that memory is asked for."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from hipgraph.errors import NotSupportedError
from hipgraph.plugin import HOST, Device, GraphView, TensorInfo
from hipgraph.runtime.partition import Part


def check_arrays_fit(graph: GraphView, device: Device) -> None:
    """It needs no kernels, so it can come first."""
    if not _all_fit(tensors := _caller_tensors(graph), device):
        _check(device, _caller_bytes(graph), tensors)


def check_parts_fit(graph: GraphView, parts: Sequence[Part]) -> None:
    """A virtual tensor that an engine fuses away takes no room."""
    uses: dict[Device, list[Sequence[TensorInfo]]] = defaultdict(list)
    for part in parts:
        for step in part.steps:
            uses[part.owner.device] += step.phases or [(*step.reads, *step.writes)]
    callers = {*graph.inputs, *graph.outputs}
    for device, steps in uses.items():
        tensors = dict.fromkeys(tensor for step in steps for tensor in step)
        if _all_fit(tensors, device):
            continue
        constants = sum(tensor.nbytes for tensor in tensors if tensor.data is not None)
        peak = _peak([[t for t in step if t.data is None and t not in callers] for step in steps])
        # On another device, copies of the caller's arrays may share the room of intermediates.
        _check(device, constants + peak + (_caller_bytes(graph) if uses.keys() == {HOST} else 0), tensors)


def _all_fit(tensors: Iterable[TensorInfo], device: Device) -> bool:
    """Even side by side, as for nearly every graph."""
    return sum(tensor.nbytes for tensor in tensors) <= device.memory_bytes


def _caller_tensors(graph: GraphView) -> list[TensorInfo]:
    """With override shapes the declared dims are only limits, and each call brings what it needs."""
    return [] if graph.allows_overrides else [*graph.inputs, *graph.outputs]


def _caller_bytes(graph: GraphView) -> int:
    """The least that they can take: inputs may share memory, and gaps may hold other tensors."""
    outputs = set(graph.outputs)
    sizes = {
        t: min(t.nbytes, math.prod(t.dim) * t.data_type.itemsize) for t in _caller_tensors(graph) if t.data is None
    }
    largest_input = max((size for tensor, size in sizes.items() if tensor not in outputs), default=0)
    return largest_input + sum(size for tensor, size in sizes.items() if tensor in outputs)


def _peak(steps: Sequence[Sequence[TensorInfo]]) -> int:
    """The most bytes that are live at once."""
    last_use = {tensor: number for number, step in enumerate(steps) for tensor in step}
    live: set[TensorInfo] = set()
    now = peak = 0
    for number, step in enumerate(steps):
        for tensor in step:
            now += 0 if tensor in live else tensor.nbytes
            live.add(tensor)
        peak = max(peak, now)
        now -= sum(tensor.nbytes for tensor in set(step) if last_use[tensor] == number)
    return peak


def _check(device: Device, nbytes: int, tensors: Iterable[TensorInfo]) -> None:
    if nbytes > device.memory_bytes:
        largest = max(tensors, key=lambda tensor: tensor.nbytes)
        raise NotSupportedError(
            f"the graph needs at least {nbytes:,} bytes of memory, but {device.id} has {device.memory_bytes:,}; "
            f"its largest tensor is {'a temporary' if largest.uid is None else largest}, of dims {largest.dim}",
            "ALLOC_FAILED",
        )
