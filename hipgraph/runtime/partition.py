"""Cuts an assigned graph into parts, each for one engine, that never form a cycle."""

from collections.abc import Mapping, Sequence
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
    group_of = {node: number for number, group in enumerate(assignment.groups) for node in group}
    owners, part_of = _parts_of_groups(graph, assignment, group_of)
    # A node of constants moves to the part that reads it, whose engine can then fold it.
    for node in reversed(_of_constants(graph)):
        number = group_of[node]
        places = [part_of[group_of[reader]] for t in node.outputs.values() for reader in graph.consumers(t)]
        if places and len(assignment.groups[number]) == 1 and owners[min(places)] == assignment.owners[node]:
            part_of[number] = min(places)
    nodes: list[list[NodeInfo]] = [[] for _ in owners]
    for node in graph.nodes:
        nodes[part_of[group_of[node]]].append(node)
    position = {node: place for place, node in enumerate(graph.nodes)}
    groups: list[list[tuple[NodeInfo, ...]]] = [[] for _ in owners]
    for number, part in part_of.items():
        group = assignment.groups[number]
        groups[part].append(group if len(group) == 1 else tuple(sorted(group, key=position.__getitem__)))
    return [
        (owner, replace(graph.part(members), groups=tuple(claims)))
        for owner, members, claims in zip(owners, nodes, groups, strict=True)
        if members
    ]


def _parts_of_groups(
    graph: GraphView, assignment: Assignment, group_of: Mapping[NodeInfo, int]
) -> tuple[list[Candidate], dict[int, int]]:
    """The owner of each part, and the part of each group, with the groups in an order to run.

    A group joins its engine's latest part, unless it needs the result of a later one.
    """
    needs = _needs(graph, group_of)
    owners: list[Candidate] = []
    latest: dict[Candidate, int] = {}
    part_of: dict[int, int] = {}
    for number in topological_order(needs):
        owner = assignment.owners[assignment.groups[number][0]]
        if latest.get(owner, -1) < max(map(part_of.__getitem__, needs[number]), default=0):
            latest[owner] = len(owners)
            owners.append(owner)
        part_of[number] = latest[owner]
    if len(part_of) < len(needs):
        stuck = max((assignment.groups[number] for number in needs.keys() - part_of.keys()), key=len)
        raise NotSupportedError(
            f"{assignment.owners[stuck[0]]} claimed a group around {stuck[0]} that depends on its own results",
            "PLUGIN_ERROR",
        )
    return owners, part_of


def _needs(graph: GraphView, group_of: Mapping[NodeInfo, int]) -> dict[int, list[int]]:
    """The other groups whose results each group reads."""
    needs: dict[int, list[int]] = {}
    for node in graph.nodes:
        own = group_of[node]
        sources = needs.setdefault(own, [])
        sources += [group_of[p] for p in map(graph.producer, node.inputs.values()) if p and group_of[p] != own]
    return needs


def _of_constants(graph: GraphView) -> list[NodeInfo]:
    found: dict[NodeInfo, None] = {}
    for node in graph.nodes:
        if all(t.data is not None or graph.producer(t) in found for t in node.inputs.values()):
            found[node] = None
    return list(found)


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
