"""Who runs what: the text of Plan.explain(), and a plan's picture."""

from collections import Counter
from collections.abc import Sequence

from hipgraph import drawing
from hipgraph.plugin import GraphView, NodeInfo
from hipgraph.runtime.discovery import engines
from hipgraph.runtime.partition import Part
from hipgraph.runtime.selection import Assignment


def explain(parts: Sequence[Part], assignment: Assignment, workspace_size: int) -> str:
    lines = []
    for part in parts:
        lines.append(f"{part.owner} runs {_count(len(part.graph.nodes), 'node')} in {_count(len(part.steps), 'step')}")
        lines.append(f"  nodes: {', '.join(repr(node.name) for node in part.graph.nodes)}")
        lines += [f"  step: {step.label}" for step in part.steps]
    lines.append(f"workspace: {workspace_size:,} bytes")
    outranked: Counter[str] = Counter()
    asked = set()
    for node, answers in assignment.answers.items():
        for candidate, answer in answers.items():
            asked.add(candidate.engine.name)
            if candidate.engine is assignment.owners[node].engine:
                continue
            if answer:
                outranked[str(candidate)] += 1
            else:
                lines.append(f"{candidate} declined {node}: {answer.reason}")
    lines += [f"{who} would run {_count(count, 'node')}, but ranks lower" for who, count in outranked.items()]
    for status in engines():
        if status.name not in asked:
            why = (
                f"is unavailable: {status.reason}"
                if status.reason
                else "was not asked: another engine or device was chosen"
            )
            lines.append(f"{status.name} {why}")
    return "\n".join(lines)


def picture(graph: GraphView, parts: Sequence[Part]) -> str:
    """Steps are numbered from 1, in the order in which they run."""
    numbers: dict[NodeInfo, list[int]] = {node: [] for node in graph.nodes}
    for number, step in enumerate((step for part in parts for step in part.steps), 1):
        for node in step.nodes:
            numbers[node].append(number)
    owners = {node: part.owner.engine.name for part in parts for node in part.graph.nodes}
    return drawing.draw(graph.name, graph.nodes, {n: drawing.Placement(owners[n], numbers[n]) for n in graph.nodes})


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
