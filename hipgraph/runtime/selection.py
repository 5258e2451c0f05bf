"""Chooses the device, and an engine for each node."""

import heapq
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hipgraph.errors import NotSupportedError
from hipgraph.graph.engine_id import engine_id, parse_engine_id
from hipgraph.plugin import HOST, Device, GraphView, NodeInfo, Support
from hipgraph.runtime.discovery import engines, registry
from hipgraph.runtime.support import Candidate, ask, highest_rank

# Earlier tiers choose first. Within a tier, the best rank wins.
Tiers = Sequence[Sequence[Candidate]]


@dataclass
class Assignment:
    tiers: Tiers
    owners: dict[NodeInfo, Candidate] = field(default_factory=dict)
    groups: list[tuple[NodeInfo, ...]] = field(default_factory=list)  # each must stay in one part
    answers: dict[NodeInfo, dict[Candidate, Support]] = field(default_factory=dict)
    favourite: Candidate | None = None  # the preferred engine, which autotuning leaves its nodes

    @property
    def devices(self) -> dict[str, Device]:
        """Where the caller's arrays may live, beside the host."""
        return {candidate.device.id: candidate.device for tier in self.tiers for candidate in tier}

    def note_refusals(self, other: "Assignment") -> None:
        """Keeps the reasons why another device was passed over, for `Plan.explain`."""
        for node, answers in other.answers.items():
            self.answers[node] |= {candidate: answer for candidate, answer in answers.items() if not answer}


class _Claim(NamedTuple):
    """The least is served first, so the rank and the size of the group are negated."""

    level: int
    rank: float
    name: str
    size: float
    position: int
    offer: int
    members: tuple[NodeInfo, ...]


def assign(graph: GraphView, tiers: Tiers) -> Assignment:
    """Gives each node that some candidate accepts to the best one."""
    result = Assignment(tiers, answers={node: {} for node in graph.nodes})
    offers = [(level, candidate, candidate.view(graph)) for level, tier in enumerate(tiers) for candidate in tier]
    # A claim with no members is a question, which waits at the best place that its answer could take.
    claims = [
        _Claim(level, -highest_rank(candidate, node, view), candidate.engine.name, -math.inf, position, number, ())
        for position, node in enumerate(graph.nodes)
        for number, (level, candidate, view) in enumerate(offers)
    ]
    heapq.heapify(claims)
    while claims:
        level, rank, name, _, position, offer, members = heapq.heappop(claims)
        node, (_, candidate, view) = graph.nodes[position], offers[offer]
        if members and result.owners.keys().isdisjoint(members):
            result.owners.update(dict.fromkeys(members, candidate))
            result.groups.append(members)
        elif not members and (node not in result.owners or rank == -math.inf):
            answer = result.answers[node][candidate] = ask(candidate, node, view)
            if answer.rank is not None:
                members = tuple(dict.fromkeys((node, *answer.group))) if answer.group else (node,)
                heapq.heappush(claims, _Claim(level, -answer.rank, name, -len(members), position, offer, members))
    return result


def select(
    graph: GraphView,
    engine: str | Sequence[str] | None,
    device: object,
    preferred: str | int | None,
    example_device: str | None,
) -> Assignment:
    if device is not None and not registry().on_device(device):
        known = ", ".join(dict.fromkeys(d.id for status in engines() for d in status.devices))
        raise NotSupportedError("\n".join([f"no engine has a device {device!r}; the devices are {known}", *_absent()]))
    if engine is not None:
        return require_covered(graph, assign(graph, _named(engine, device, example_device)))
    home = example_device if device is None else device
    if home is not None and not registry().on_device(home):
        raise NotSupportedError("\n".join([f"the example arrays are on {home}, where no engine runs", *_absent()]))
    attempts = _attempts(graph, _default_devices() if home is None else [home])
    return require_covered(graph, attempts[0] if preferred is None else _with_preference(graph, attempts, preferred))


def require_covered(graph: GraphView, assignment: Assignment) -> Assignment:
    node = next((node for node in graph.nodes if node not in assignment.owners), None)
    if node is None:
        return assignment
    allowed = list(dict.fromkeys(candidate.engine.name for tier in assignment.tiers for candidate in tier))
    others = [_candidate(s.name, s.devices) for s in engines() if s.available and s.name not in allowed]
    answers = {candidate: ask(candidate, node, candidate.view(graph)) for candidate in others}
    willing = sorted((candidate for candidate in others if answers[candidate]), key=lambda c: -(answers[c].rank or 0))
    answers = assignment.answers[node] | {candidate: answer for candidate, answer in answers.items() if not answer}
    lines = [f"no allowed engine runs {node}:"]
    for candidate, answer in answers.items():
        lines.append(f"  {candidate}: {answer.reason or 'it runs the node only in a group that another engine split'}")
    lines += _absent()
    if willing:
        name = willing[0].engine.name
        lines.append(f"build(engine={[*allowed, name]!r}) would allow {name} to run it")
    raise NotSupportedError("\n".join(lines))


def _absent() -> list[str]:
    return [f"  {status.name} is unavailable: {status.reason}" for status in engines() if status.reason]


def _attempts(graph: GraphView, devices: Sequence[object]) -> list[Assignment]:
    """The assignment on the first device that covers the graph, or else those on every device."""
    attempts: list[Assignment] = []
    for device in devices:
        attempt = assign(graph, [[Candidate(*pair) for pair in registry().on_device(device)]])
        if _covers(graph, attempt):
            for earlier in attempts:
                attempt.note_refusals(earlier)
            return [attempt]
        attempts.append(attempt)
    return attempts


def _covers(graph: GraphView, assignment: Assignment) -> bool:
    return all(node in assignment.owners for node in graph.nodes)


def _default_devices() -> list[str]:
    discrete = [device.id for status in engines() for device in status.devices if device.is_discrete]
    return [*dict.fromkeys(discrete), HOST.id]


def _candidate(name: str, devices: Sequence[Device], *wishes: object) -> Candidate:
    """The engine on the first wished-for device that it has, or else on its best."""
    wished = (device for wish in wishes if wish is not None and (device := registry().find(name, wish)))
    return Candidate(registry().engines[name], next(wished, devices[0]))


def _named(engine: str | Sequence[str], device: object, example_device: str | None) -> Tiers:
    names = [engine] if isinstance(engine, str) else engine
    if not (isinstance(names, Sequence) and names and all(isinstance(name, str) for name in names)):
        raise NotSupportedError(f"engine= takes a name or a list of at least one, got {engine!r}", "BAD_PARAM")
    candidates = []
    for name in names:
        status = registry().status(name)
        if status.reason:
            raise NotSupportedError(f"engine {name!r} is unavailable: {status.reason}")
        candidates.append(_candidate(name, status.devices, device, example_device))
    if device is not None and not any(registry().find(name, device) for name in names):
        raise NotSupportedError(f"device {device!r} was asked for, but there is only {', '.join(map(str, candidates))}")
    return [[candidate] for candidate in candidates]


def _with_preference(graph: GraphView, attempts: Sequence[Assignment], preferred: str | int) -> Assignment:
    name = _name_of(preferred)
    status = registry().status(name)
    if status.reason:
        _warn(f"the preferred engine {name!r} is unavailable: {status.reason}")
        return attempts[0]
    options = [assign(graph, [[_candidate(name, status.devices, *a.devices)], *a.tiers]) for a in attempts]
    result = next((option for option in options if _covers(graph, option)), options[0])
    favourite = result.favourite = result.tiers[0][0]
    first = graph.nodes[0]
    devices = sorted({owner.device.id for owner in result.owners.values()})
    result.note_refusals(attempts[0])
    if favourite not in result.owners.values():
        _warn(f"the preferred engine {name!r} takes no node; for {first}, {result.answers[first][favourite].reason}")
    elif len(devices) > 1:
        _warn(f"the preferred engine {name!r} takes only some nodes, so data is copied between {' and '.join(devices)}")
    return result


def _name_of(preferred: str | int) -> str:
    """As in hipDNN, text is a known name, or else a number, or else an unknown name."""
    by_id = {engine_id(name): name for name in (*registry().failures, *registry().engines)}
    if isinstance(preferred, str):
        return preferred if preferred in by_id.values() else by_id.get(parse_engine_id(preferred), preferred)
    return by_id.get(preferred, f"0x{preferred % 2**64:016X}")


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)  # the caller of Graph.build
