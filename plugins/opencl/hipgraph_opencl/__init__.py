"""The OpenCL provider. pyopencl is imported only when its devices are asked for."""

from collections.abc import Sequence

from hipgraph import compiler
from hipgraph.plugin import DataType, Device, Engine, GraphView, NodeInfo, Step, Support, hookimpl

HIPGRAPH_API_VERSION = 1


class OpenclEngine(Engine):
    name = "opencl"
    attribute_types = compiler.ATTRIBUTE_TYPES
    device_families = ("cpu", "opencl")
    data_types = frozenset(DataType)
    takes_size_arguments = True

    def devices(self) -> Sequence[Device]:
        from hipgraph_opencl.queues import queues

        return [queue.device for queue in queues().values()]

    def library_versions(self) -> object:
        from hipgraph_opencl.queues import queues

        return [queue.fingerprint for queue in queues().values()]

    def support(self, node: NodeInfo, graph: GraphView, device: Device) -> Support:
        from hipgraph_opencl.queues import queues

        queue = queues()[device.id]
        types = {node.compute_data_type, *(tensor.data_type for tensor in node.tensors if tensor.value is None)}
        if DataType.DOUBLE in types and not queue.has_doubles:
            return Support.no(f"{queue.name} has no double precision")
        for tensor in node.tensors:
            if tensor.nbytes > queue.max_buffer_bytes:
                return Support.no(f"{tensor} takes {tensor.nbytes:,} bytes, more than one buffer of {queue.name} holds")
        return Support.yes(rank=50)

    def build(self, part: GraphView, device: Device) -> Sequence[Step]:
        from hipgraph_opencl.launcher import build_steps
        from hipgraph_opencl.queues import queues

        return build_steps(part, queues()[device.id])


@hookimpl
def hipgraph_engines() -> Sequence[Engine]:
    return [OpenclEngine()]
