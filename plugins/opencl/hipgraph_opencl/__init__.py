"""The OpenCL provider. pyopencl is imported only when its devices are asked for."""

from collections.abc import Sequence

from hipgraph import compiler
from hipgraph.plugin import HOST, ArrayKind, DataType, Device, Engine, GraphView, NodeInfo, Step, Support, hookimpl
from hipgraph_opencl.arrays import OpenclArrays
from hipgraph_opencl.effort import numpy_keeps_up

HIPGRAPH_API_VERSION = 1
_BELOW_NUMPY, _ABOVE_NUMPY = Support.yes(rank=-1), Support.yes(rank=50)


class OpenclEngine(Engine):
    name = "opencl"
    attribute_types = compiler.ATTRIBUTE_TYPES
    device_families = ("cpu", "opencl")
    data_types = frozenset(DataType)
    takes_size_arguments = True

    def devices(self) -> Sequence[Device]:
        from hipgraph_opencl.queues import queues

        return [queue.device for queue in queues().values()]

    def find_device(self, wish: object) -> Device | None:
        from hipgraph_opencl import contexts, naming

        return contexts.find(wish) or naming.find(wish)

    def device_name(self, device: Device) -> str:
        from hipgraph_opencl.queues import queue_of

        return queue_of(device).name

    def library_versions(self) -> object:
        from hipgraph_opencl.queues import queues

        return [queue.fingerprint for queue in queues().values()]

    def support(self, node: NodeInfo, graph: GraphView, device: Device) -> Support:
        from hipgraph_opencl.building import obstacle

        if problem := obstacle(node, device):
            return Support.no(problem)
        return _BELOW_NUMPY if device is HOST and numpy_keeps_up(graph) else _ABOVE_NUMPY

    def build(self, part: GraphView, device: Device) -> Sequence[Step]:
        from hipgraph_opencl.building import build_steps
        from hipgraph_opencl.queues import queue_of

        return build_steps(part, queue_of(device))


@hookimpl
def hipgraph_engines() -> Sequence[Engine]:
    return [OpenclEngine()]


@hookimpl
def hipgraph_array_kinds() -> Sequence[ArrayKind]:
    return [OpenclArrays()]
