"""Compiles a part's kernels, for the relay or for a device with buffers."""

from collections.abc import Iterable
from functools import partial

from hipgraph import compiler
from hipgraph.compiler.grid import folded
from hipgraph.errors import NotSupportedError
from hipgraph.plugin import HOST, DataType, Device, GraphView, NodeInfo, Step, TensorInfo
from hipgraph_opencl.launcher import DeviceLauncher
from hipgraph_opencl.queues import Queue, queue_of
from hipgraph_opencl.relay import relayed_steps

MOST_THREADS = 2**32 - 1  # along one axis; AMD's runtime takes no more, nor does any device with 32-bit addresses


def obstacle(node: NodeInfo, device: Device) -> str | None:
    queue = queue_of(device)
    if not queue.has_doubles:
        types = {node.compute_data_type, *(tensor.data_type for tensor in node.tensors if tensor.value is None)}
        if DataType.DOUBLE in types:
            return f"{queue.name} has no double precision"
    return None if device is HOST else _oversized(node.tensors, queue)


def build_steps(part: GraphView, queue: Queue) -> list[Step]:
    stages = compiler.fused_stages(part, queue.target)
    if queue.device is HOST:
        return relayed_steps(stages, queue)
    kernels = compiler.kernels_for(stages, partial(compiler.c_kernel, target=queue.target, dialect=queue.dialect))
    kernels = [
        folded(k, queue.target, queue.dialect, "get_group_id(1)") if k.groups.hi * k.threads > MOST_THREADS else k
        for k in kernels
    ]
    if problem := _oversized((tensor for kernel in kernels for tensor in kernel.tensors), queue):
        raise NotSupportedError(problem)
    programs, launcher = queue.programs(kernel.source for kernel in kernels), DeviceLauncher()
    return [kernel.step((kernel, programs[kernel.source]), launcher) for kernel in kernels]


def _oversized(tensors: Iterable[TensorInfo], queue: Queue) -> str | None:
    for tensor in tensors:
        if tensor.nbytes > queue.max_buffer_bytes:
            which = "a temporary" if tensor.uid is None else tensor
            limit = f"the {queue.max_buffer_bytes:,} that one buffer of {queue.name} holds"
            return f"{which} takes {tensor.nbytes:,} bytes, more than {limit}"
    return None
