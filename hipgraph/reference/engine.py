"""An interpreter that runs a whole part as one step."""

from collections.abc import Mapping, Sequence

from hipgraph.ops import Op
from hipgraph.plugin import DataType, Device, Engine, GraphView, Memory, NodeInfo, Step, Stream, Support, TensorInfo
from hipgraph.reference.kernels import KERNELS, evaluate, has_reference


class NumpyEngine(Engine):
    name = "numpy"
    attribute_types = frozenset(KERNELS)
    data_types = frozenset(DataType)
    device_families = ("cpu",)

    def knows(self, op: Op) -> bool:
        return has_reference(op)

    def support(self, node: NodeInfo, graph: GraphView, device: Device) -> Support:
        return Support.yes(0)

    def build(self, part: GraphView, device: Device) -> Sequence[Step]:
        last_user = {tensor: node for node in part.nodes for tensor in node.tensors}
        phases = [node.tensors for node in part.nodes]
        outputs = set(part.outputs)

        def work(memory: Mapping[TensorInfo, Memory], stream: Stream) -> None:
            live = {tensor: memory[tensor] for tensor in part.inputs}

            def run(node: NodeInfo) -> None:
                results = evaluate(node, {port: live[tensor] for port, tensor in node.inputs.items()})
                for port, tensor in node.outputs.items():
                    live[tensor] = results[port]
                    if tensor in outputs:
                        memory[tensor][...] = results[port]

            for node in part.nodes:
                run(node)
                for tensor in node.tensors:
                    if last_user[tensor] is node:
                        live.pop(tensor, None)

        return [Step("NumPy, node by node", part.inputs, part.outputs, work, phases=phases)]
