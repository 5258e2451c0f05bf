"""The provider for NVIDIA's cuDNN. It is a guest on the devices of `cupy`, and loads cuDNN only if it could win."""

from collections.abc import Sequence
from importlib.util import find_spec

from hipgraph import ops
from hipgraph.errors import NotSupportedError
from hipgraph.plugin import DataType, Device, Engine, GraphView, Knob, NodeInfo, Step, Support, hookimpl
from hipgraph_cudnn import groups

HIPGRAPH_API_VERSION = 1
LONG_SEQUENCE = 1024  # from here, attention gains more from cuDNN's kernels than it loses by fusing nothing around them


class CudnnEngine(Engine):
    name = "cudnn"
    guest_of = "cupy"
    attribute_types = groups.ANCHORS
    device_families = ("cuda",)
    data_types = frozenset({DataType.HALF, DataType.BFLOAT16, DataType.FLOAT})
    knobs = (Knob("cudnn.plan", 0, "How many plans to skip in cuDNN's own ranking", minimum=0, trials=(1, 2, 3)),)

    def devices_among(self, offered: Sequence[Device]) -> Sequence[Device]:
        if not find_spec("cudnn"):
            raise NotSupportedError("nvidia-cudnn-frontend is not installed")
        return [device for device in offered if device.id.startswith("cuda:")]

    def library_versions(self) -> object:
        from hipgraph_cudnn.library import versions

        return versions()

    def highest_rank(self, node: NodeInfo, graph: GraphView) -> int:
        """Below cupy, which fuses more, but for long attention. New shapes would cost cuDNN a compilation each."""
        is_attention = isinstance(node.op, ops.Sdpa | ops.SdpaBackward)
        is_long = is_attention and min(node.inputs["q"].dim[2], node.inputs["k"].dim[2]) >= LONG_SEQUENCE
        return 110 if is_long and not graph.allows_overrides else 90

    def support(self, node: NodeInfo, graph: GraphView, device: Device) -> Support:
        from hipgraph_cudnn.library import step

        for group in groups.around(node, graph):
            try:
                return Support.yes(self.highest_rank(node, graph), step(group, graph, device).nodes)
            except NotSupportedError as refusal:
                reason = str(refusal)
        return Support.no(reason)

    def build(self, part: GraphView, device: Device) -> Sequence[Step]:
        from hipgraph_cudnn.library import step

        return [step(groups.claimed(nodes), part, device) for nodes in part.groups]


@hookimpl
def hipgraph_engines() -> Sequence[Engine]:
    return [CudnnEngine()]
