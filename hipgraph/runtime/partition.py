"""Cuts an assigned graph into parts, each for one engine, that never form a cycle."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hipgraph.errors import HipgraphError, NotSupportedError
from hipgraph.graph.validation import topological_order
from hipgraph.plugin import GraphView, NodeInfo, Step
from hipgraph.runtime.discovery import describe_failure
from hipgraph.runtime.selection import Assignment
from hipgraph.runtime.support import Candidate


@dataclass(frozen=True)
class Part:
    owner: Candidate
    graph: GraphView
    steps: Sequence[Step]


def build_parts(graph: GraphView, assignment: Assignment) -> list[Part]:
    return [_build(owner, owner.view(part)) for owner, part in _cut(graph, assignment)]


def _cut(graph: GraphView, assignment: Assignment) -> list[tuple[Candidate, GraphView]]:
    """Each group joins its engine's latest part, unless it needs the result of a later one."""
    group_of = {node: number for number, group in enumerate(assignment.groups) for node in group}
    needs: dict[int, set[int]] = {}
    for node in graph.nodes:
        sources = {group_of[p] for p in map(graph.producer, node.inputs.values()) if p}
        needs.setdefault(group_of[node], set()).update(sources - {group_of[node]})
    order = topological_order(needs)
    if len(order) < len(needs):
        stuck = max((assignment.groups[number] for number in needs.keys() - set(order)), key=len)
        raise NotSupportedError(
            f"{assignment.owners[stuck[0]]} claimed a group around {stuck[0]} that depends on its own results",
            "PLUGIN_ERROR",
        )
    parts: list[tuple[Candidate, list[NodeInfo], list[list[NodeInfo]]]] = []
    latest: dict[Candidate, int] = {}
    part_of: dict[int, int] = {}
    members: dict[int, list[NodeInfo]] = {number: [] for number in order}
    for number in order:
        owner = assignment.owners[assignment.groups[number][0]]
        if latest.get(owner, -1) < max((part_of[source] for source in needs[number]), default=0):
            latest[owner] = len(parts)
            parts.append((owner, [], []))
        part_of[number] = latest[owner]
        parts[latest[owner]][2].append(members[number])
    for node in graph.nodes:
        parts[part_of[group_of[node]]][1].append(node)
        members[group_of[node]].append(node)
    return [(owner, replace(graph.part(nodes), groups=tuple(map(tuple, groups)))) for owner, nodes, groups in parts]


def _build(owner: Candidate, part: GraphView) -> Part:
    try:
        steps = list(owner.engine.build(part, owner.device))
        written = {tensor for step in steps for tensor in step.writes}
        for tensor in part.outputs:
            if tensor not in written:
                raise HipgraphError(f"none of its steps writes {tensor}")
    except Exception as error:
        raise NotSupportedError(
            f"{owner} failed to build the part that starts at {part.nodes[0]}: {describe_failure(error)}",
            "GRAPH_EXECUTION_PLAN_CREATION_FAILED",
        ) from error
    return Part(owner, part, steps)
