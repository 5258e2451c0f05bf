"""The engine under test, and its share of a graph."""

from dataclasses import dataclass

from hipgraph.api import Graph
from hipgraph.errors import NotSupportedError
from hipgraph.ops import BlockScaleDequantize
from hipgraph.plugin import Device, GraphView, NodeInfo
from hipgraph.runtime.discovery import registry
from hipgraph.runtime.knobs import with_settings
from hipgraph.runtime.plan import Plan
from hipgraph.runtime.selection import assign
from hipgraph.runtime.support import Candidate
from hipgraph.testing.cases.case import Case
from hipgraph.testing.guard import Fault


class Declined(Exception):
    """The engine takes no node of a case, or its device lacks what a check needs."""


@dataclass(frozen=True)
class Subject:
    engine: str
    device: str | None = None  # by default, the engine's best
    rest: str | None = "numpy"  # runs the nodes that `engine` declines; with None, to decline one is a fault

    @property
    def engines(self) -> list[str]:
        return list(dict.fromkeys([self.engine, self.rest or self.engine]))

    def open(self) -> Device:
        """The device under test. It raises unless both engines can be used."""
        statuses = [registry().status(name) for name in self.engines]
        for status in statuses:
            if status.reason:
                raise NotSupportedError(f"engine {status.name!r} is unavailable: {status.reason}")
        devices = statuses[0].devices
        if device := devices[0] if self.device is None else registry().find(self.engine, self.device):
            return device
        known = ", ".join(device.id for device in devices)
        raise NotSupportedError(f"engine {self.engine!r} has no device {self.device!r}, only {known}")

    def share(self, graph: Graph) -> tuple[GraphView, set[NodeInfo]]:
        """The nodes that the engine takes, alone or in groups. It builds nothing, and raises if there are none."""
        view = with_settings(GraphView.of(graph).pruned(), None)
        device = self.open()
        candidate = Candidate(registry().engines[self.engine], device)
        assignment = assign(view, [[candidate]])
        refusals = {node: assignment.answers[node][candidate] for node in view.nodes if node not in assignment.owners}
        for node, answer in refusals.items():
            if self.rest is None or answer.reason.startswith("it failed when asked"):
                raise Fault(f"it does not take {node}: {answer.reason}")
        if not assignment.owners:
            # A reason of the engine's own says more than "it does not know such nodes".
            node = max(refusals, key=lambda node: candidate.engine.knows(node.op))
            raise Declined(f"{node}: {refusals[node].reason}")
        return view, set(assignment.owners)

    def expose(self, graph: Case) -> None:
        """Makes outputs of the tensors that pass between the engines, so that they get guard zones too."""
        view, taken = self.share(graph)
        crossing = {
            tensor.uid
            for node in view.nodes
            if not isinstance(node.op, BlockScaleDequantize)  # whose result must be virtual
            for tensor in node.outputs.values()
            if tensor.is_virtual and any((reader in taken) != (node in taken) for reader in view.consumers(tensor))
        }
        for tensor in graph.tensors:
            if tensor.uid in crossing:
                tensor.set_data_type(tensor.data_type).set_output().set_name(f"between{tensor.uid}")
                graph.unjudged.add(tensor.name)

    def build(self, graph: Graph) -> Plan:
        plan = graph.build(engine=self.engines, device=self.open().id)
        if self.engine not in plan.engines:
            raise Declined("it takes its nodes only while their tensors are virtual")
        return plan
