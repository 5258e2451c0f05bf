"""Chooses the device, and an engine for each node."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field

from hipgraph.errors import NotSupportedError
from hipgraph.graph.engine_id import engine_id, parse_engine_id
from hipgraph.plugin import HOST, Device, GraphView, NodeInfo, Support
from hipgraph.runtime.discovery import engines, registry
from hipgraph.runtime.support import Candidate, ask

# Earlier tiers choose first. Within a tier, the best rank wins.
Tiers = Sequence[Sequence[Candidate]]


@dataclass
class Assignment:
    tiers: Tiers
    owners: dict[NodeInfo, Candidate] = field(default_factory=dict)
    groups: list[tuple[NodeInfo, ...]] = field(default_factory=list)  # each must stay in one part
    answers: dict[NodeInfo, dict[Candidate, Support]] = field(default_factory=dict)

    @property
    def devices(self) -> dict[str, Device]:
        """Where the caller's arrays may live, beside the host."""
        return {candidate.device.id: candidate.device for tier in self.tiers for candidate in tier}


def assign(graph: GraphView, tiers: Tiers) -> Assignment:
    """Gives each node that some candidate accepts to the best one."""
    result = Assignment(tiers)
    claims = []
    for position, node in enumerate(graph.nodes):
        answers = result.answers[node] = {}
        for level, tier in enumerate(tiers):
            for candidate in tier:
                answer = answers[candidate] = ask(candidate, node, graph)
                if answer.rank is not None:
                    members = tuple(dict.fromkeys((node, *answer.group)))
                    priority = (level, -answer.rank, candidate.engine.name, -len(members), position)
                    claims.append((priority, candidate, members))
    for _, candidate, members in sorted(claims, key=lambda claim: claim[0]):
        if result.owners.keys().isdisjoint(members):
            result.owners.update(dict.fromkeys(members, candidate))
            result.groups.append(members)
    return result


def select(
    graph: GraphView,
    engine: str | Sequence[str] | None,
    device: str | None,
    preferred: str | int | None,
    example_device: str | None,
) -> Assignment:
    if device is not None and not registry().on_device(device):
        known = ", ".join(dict.fromkeys(d.id for status in engines() for d in status.devices))
        raise NotSupportedError(f"no engine has a device {device!r}; the devices are {known}")
    if engine is not None:
        names = [engine] if isinstance(engine, str) else list(engine)
        return require_covered(graph, assign(graph, _named(names, device, example_device)))
    home = device or example_device
    if home and not registry().on_device(home):
        reasons = "".join(f"\n  {s.name}: {s.reason}" for s in engines() if s.reason)
        raise NotSupportedError(f"the example arrays are on {home}, where no engine runs{reasons}")
    attempts = []
    for device_id in [home] if home else _default_devices():
        attempts.append(assign(graph, [[Candidate(*pair) for pair in registry().on_device(device_id)]]))
        if _covers(graph, attempts[-1]):
            attempts = attempts[-1:]
            break
    if preferred is not None:
        for position, attempt in enumerate(attempts):
            attempts[position] = _with_preference(graph, attempt, preferred)
    return require_covered(graph, next((a for a in attempts if _covers(graph, a)), attempts[0]))


def require_covered(graph: GraphView, assignment: Assignment) -> Assignment:
    node = next((node for node in graph.nodes if node not in assignment.owners), None)
    if node is None:
        return assignment
    lines = [f"no allowed engine runs {node}:"]
    for candidate, answer in assignment.answers[node].items():
        lines.append(f"  {candidate}: {answer.reason or 'it runs the node only in a group that another engine split'}")
    tried = [candidate.engine.name for candidate in assignment.answers[node]]
    for status in engines():
        if status.name not in tried and any(
            ask(Candidate(registry().engines[status.name], device), node, graph) for device in status.devices
        ):
            lines.append(f"build(engine={[*tried, status.name]!r}) would allow {status.name} to run it")
            break
    raise NotSupportedError("\n".join(lines))


def _covers(graph: GraphView, assignment: Assignment) -> bool:
    return all(node in assignment.owners for node in graph.nodes)


def _default_devices() -> list[str]:
    discrete = [device.id for status in engines() for device in status.devices if device.is_discrete]
    return [*dict.fromkeys(discrete), HOST.id]


def _candidate(name: str, devices: Sequence[Device], *wishes: str | None) -> Candidate:
    """The engine on the first wished-for device that it has, or else on its best."""
    wished = (device for wish in wishes for device in devices if device.id == wish)
    return Candidate(registry().engines[name], next(wished, devices[0]))


def _named(names: Sequence[str], device: str | None, example_device: str | None) -> Tiers:
    if not names:
        raise NotSupportedError("engine=[] allows no engine")
    candidates = []
    for name in names:
        status = registry().status(name)
        if status.reason:
            raise NotSupportedError(f"engine {name!r} is unavailable: {status.reason}")
        candidates.append(_candidate(name, status.devices, device, example_device))
    if device is not None and all(candidate.device.id != device for candidate in candidates):
        raise NotSupportedError(f"device {device!r} was asked for, but there is only {', '.join(map(str, candidates))}")
    return [[candidate] for candidate in candidates]


def _with_preference(graph: GraphView, plain: Assignment, preferred: str | int) -> Assignment:
    known = registry()
    by_id = {engine_id(name): name for name in (*known.failures, *known.engines)}
    number = parse_engine_id(preferred) if isinstance(preferred, str) else preferred
    name = by_id.get(number, preferred if isinstance(preferred, str) else f"0x{number % 2**64:016X}")
    status = known.status(name)
    if status.reason:
        _warn(f"the preferred engine {name!r} is unavailable: {status.reason}")
        return plain
    favourite = _candidate(name, status.devices, *plain.devices)
    result = assign(graph, [[favourite], *plain.tiers])
    if favourite not in result.owners.values():
        first = graph.nodes[0]
        _warn(f"the preferred engine {name!r} takes no node; for {first}, {result.answers[first][favourite].reason}")
        return plain
    devices = sorted({owner.device.id for owner in result.owners.values()})
    if len(devices) > 1:
        _warn(f"the preferred engine {name!r} takes only some nodes, so data is copied between {' and '.join(devices)}")
    return result


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)  # the caller of Graph.build
