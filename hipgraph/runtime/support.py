"""Asks engines which nodes they run."""

import math
from collections.abc import Iterable
from dataclasses import replace
from numbers import Real
from typing import NamedTuple

from hipgraph.ops import CustomOp
from hipgraph.plugin import Device, Engine, GraphView, KnobValue, NodeInfo, Support
from hipgraph.runtime.discovery import describe_failure, engines, registry
from hipgraph.runtime.knobs import seen_by

_RANK = (int, type(None), Real)  # the abstract class comes last, since it is slow to test


class Candidate(NamedTuple):
    engine: Engine
    device: Device
    settings: tuple[tuple[str, KnobValue], ...] = ()  # knobs that autotuning chose

    def view(self, graph: GraphView) -> GraphView:
        """The core's view as this candidate gets it."""
        return seen_by(self.engine, replace(graph, knobs={**graph.knobs, **dict(self.settings)}))

    def __str__(self) -> str:
        settings = "".join(f" with {knob}={value!r}" for knob, value in self.settings)
        return f"{self.engine.name} on {self.device.id}{settings}"


def ask(candidate: Candidate, node: NodeInfo, graph: GraphView) -> Support:
    """Checks the attribute type first, then the tensors, and only then asks the engine. `graph` has its knobs."""
    engine = candidate.engine
    try:
        if not engine.knows(node.op):
            which = f" (this one is {node.op.custom_op_id!r})" if isinstance(node.op, CustomOp) else ""
            return Support.no(f"it does not know {type(node.op).__name__} nodes{which}")
        for tensor in node.tensors:
            if tensor.data_type not in engine.data_types and tensor.value is None:
                return Support.no(f"it does not take {tensor.data_type}, the type of {tensor}")
        if node.obstacle:
            return Support.no(node.obstacle)
        answer = engine.support(node, graph, candidate.device)
        if not isinstance(answer, Support):
            raise TypeError(f"support() returned {answer!r}, not a Support")
        if not isinstance(answer.rank, _RANK):
            raise TypeError(f"support() gave the rank {answer.rank!r}, not a number")
        reason = next((member.obstacle for member in answer.group if member.obstacle), None)
    except Exception as error:
        return Support.no(f"it failed when asked: {describe_failure(error)}")
    return Support.no(reason) if reason else answer


def highest_rank(candidate: Candidate, node: NodeInfo, graph: GraphView) -> float:
    """An engine that fails here is asked, and so reported."""
    try:
        return float(candidate.engine.highest_rank(node, graph))
    except Exception:
        return math.inf


class Verdict(NamedTuple):
    engine: str
    device: str | None  # None if the engine is unavailable
    node: str
    supported: bool
    reason: str

    def __str__(self) -> str:
        where = f"{self.engine} on {self.device}" if self.device else self.engine
        return f"{where}, {self.node!r}: {'yes' if self.supported else f'no, {self.reason}'}"


def check_support(graph: GraphView) -> list[Verdict]:
    verdicts = []
    for status in engines():
        if status.reason:
            verdicts += [Verdict(status.name, None, node.name, False, status.reason) for node in graph.nodes]
        for device in status.devices:
            verdicts += _verdicts(Candidate(registry().engines[status.name], device), graph)
    return verdicts


def _verdicts(candidate: Candidate, graph: GraphView) -> Iterable[Verdict]:
    graph = candidate.view(graph)
    answers = {node: ask(candidate, node, graph) for node in graph.nodes}
    grouped = {member for answer in answers.values() for member in answer.group}
    for node, answer in answers.items():
        supported = bool(answer) or node in grouped
        yield Verdict(
            candidate.engine.name,
            candidate.device.id,
            node.name,
            supported,
            "" if supported else answer.reason,
        )
