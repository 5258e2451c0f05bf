"""Ranks engines and their knobs by measurement, for each fused group, and remembers the winners."""

import json
import math
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from hipgraph.errors import NotSupportedError
from hipgraph.plugin import HOST, WORKSPACE_SIZE_LIMIT, Engine, GraphView, NodeInfo, TensorInfo
from hipgraph.plugin.cache import cached
from hipgraph.plugin.parallel import in_parallel
from hipgraph.runtime.capacity import check_arrays_fit, check_parts_fit
from hipgraph.runtime.discovery import describe_failure, registry
from hipgraph.runtime.partition import Part, build_parts
from hipgraph.runtime.schedule import Constants, Schedule
from hipgraph.runtime.selection import Assignment, assign
from hipgraph.runtime.stopwatch import Stopwatch
from hipgraph.runtime.support import Candidate

LEAST_GAIN = 0.03  # less may be noise, and is not worth cutting a part for

Unit = Sequence[NodeInfo]
Winners = Sequence[tuple[Unit, Candidate]]


def tuned(graph: GraphView, default: Assignment) -> Assignment:
    """Nodes stay on the devices that `default` gave them."""
    options = _options(graph, default)
    versions = [sorted(registry().versions.items()), *map(_versions, dict.fromkeys(o.engine for o in options))]
    positions = {node: position for position, node in enumerate(graph.nodes)}
    owners = [(str(default.owners[group[0]]), [positions[node] for node in group]) for group in default.groups]
    offers = [(str(option), option.device.name) for option in options]

    def measure() -> bytes:
        winners = _find_winners(graph, default, options)
        return json.dumps([([positions[n] for n in unit], options.index(best)) for unit, best in winners]).encode()

    key = ("tuning", _signature(graph), sorted(graph.knobs.items()), owners, offers, versions, bool(default.favourite))
    remembered = json.loads(cached(key, measure))
    return _with(graph, default, [([graph.nodes[p] for p in unit], options[number]) for unit, number in remembered])


def _versions(engine: Engine) -> object:
    """An engine that cannot tell, perhaps because its library does not load, must not stop the others."""
    try:
        return engine.library_versions()
    except Exception as error:
        warnings.warn(f"{engine.name} cannot tell its versions: {describe_failure(error)}", stacklevel=2)
        return None


def _options(graph: GraphView, default: Assignment) -> list[Candidate]:
    """Each allowed engine as it is, and with one knob at a time changed. What the caller set stays."""
    owners = set(default.owners.values())
    options = []
    for candidate in dict.fromkeys(candidate for tier in default.tiers for candidate in tier):
        if candidate in owners or candidate.engine.takes_size_arguments or not graph.allows_overrides:
            knobs = [knob for knob in candidate.engine.knobs if knob.id not in graph.knobs]
            options += [candidate, *(candidate._replace(settings=((k.id, v),)) for k in knobs for v in k.trials)]
    return options


def _find_winners(graph: GraphView, default: Assignment, options: Sequence[Candidate]) -> Winners:
    from tqdm import tqdm  # slow to import

    check_arrays_fit(graph, default.owners[graph.nodes[0]].device)
    parts = build_parts(graph, default)
    check_parts_fit(graph, parts)
    alike: dict[Hashable, list[Unit]] = {}
    for unit in _units(graph, default, parts, options):
        alike.setdefault((_signature(graph.part(unit)), default.owners[unit[0]]), []).append(unit)
    winners = []
    for units in tqdm(alike.values(), "autotuning", unit=" groups", leave=False, disable=None):
        if best := _fastest(graph.part(units[0]), default, options):
            winners += [(unit, best) for unit in units]
    limit, devices = graph.knobs.get(WORKSPACE_SIZE_LIMIT.id), {part.owner.device for part in parts}
    # An engine may choose layouts across its whole part, which timing the groups alone cannot see.
    is_retimed = winners and len(devices) == 1 and len(winners[0][0]) < graph.node_count
    if not (is_retimed or (winners and limit is not None)):
        return winners
    changed = build_parts(graph, _with(graph, default, winners))
    if limit is not None and _workspace_size(graph, changed) > limit:
        return []
    before, after = Stopwatch(graph, *devices).seconds([parts, changed]) if is_retimed else (0, 0)
    return winners if after <= before else []


def _workspace_size(graph: GraphView, parts: Sequence[Part]) -> int:
    devices = (part.owner.device for part in parts)
    device = next((device for device in devices if device is not HOST), HOST)
    homes = {t: HOST if t.is_runtime_scalar else device for t in (*graph.inputs, *graph.outputs) if t.data is None}
    return Schedule(parts, Constants.upload(parts), homes, device).workspace_size


def _units(graph: GraphView, default: Assignment, parts: Sequence[Part], options: Sequence[Candidate]) -> list[Unit]:
    """The sets of nodes that share a step, or that some engine claims together. One with no step joins its reader."""
    claims = [group for option in options if not option.settings for group in assign(graph, [[option]]).groups]
    bundles = [*default.groups, *(step.nodes for part in parts for step in part.steps)]
    bundles += [group for group in claims if len({default.owners[node] for node in group}) == 1]
    stepped = {node for part in parts for step in part.steps for node in step.nodes}
    for node in (node for node in graph.nodes if node not in stepped):
        readers = [reader for tensor in node.outputs.values() for reader in graph.consumers(tensor)]
        bundles += [(node, reader) for reader in readers[:1] if default.owners[reader] == default.owners[node]]
    leaders = {node: node for node in graph.nodes}

    def leader(node: NodeInfo) -> NodeInfo:
        while leaders[node] is not node:
            leaders[node] = leaders[leaders[node]]
            node = leaders[node]
        return node

    for bundle in bundles:
        for node in bundle[1:]:
            leaders[leader(node)] = leader(bundle[0])
    units: dict[NodeInfo, list[NodeInfo]] = {}
    for node in graph.nodes:
        units.setdefault(leader(node), []).append(node)
    return list(units.values())


def _fastest(unit: GraphView, default: Assignment, options: Sequence[Candidate]) -> Candidate | None:
    """The option that beats the unit's owner, if any does."""
    owner = default.owners[unit.nodes[0]]
    rivals = [
        o for o in options if o.device is owner.device and (o.engine is owner.engine or owner != default.favourite)
    ]
    distinct: dict[Hashable, tuple[Candidate, list[Part]]] = {}
    for option, parts in in_parallel(partial(_built, unit, default), [owner, *rivals]).items():
        if isinstance(parts, NotSupportedError):
            warnings.warn(f"autotuning leaves out a candidate: {parts}", stacklevel=2)
        elif parts:
            labels = tuple((part.owner.engine.name, step.label) for part in parts for step in part.steps)
            distinct.setdefault(labels, (option, parts))
    if len(distinct) < 2:
        return None
    contenders, built = zip(*distinct.values(), strict=True)
    seconds = Stopwatch(unit, owner.device).seconds(built)
    return contenders[seconds.index(min(seconds))] if min(seconds) < seconds[0] * (1 - LEAST_GAIN) < math.inf else None


def _built(unit: GraphView, default: Assignment, option: Candidate) -> list[Part] | NotSupportedError:
    """The unit with `option` choosing first. There are no parts if it takes nothing, or leaves a node stranded."""
    assignment = _led_by(option, unit, default)
    if option not in assignment.owners.values() or len(assignment.owners) < unit.node_count:
        return []
    try:
        return build_parts(unit, assignment)
    except NotSupportedError as error:
        return error


def _led_by(option: Candidate, unit: GraphView, default: Assignment) -> Assignment:
    return assign(unit, [[option], [default.owners[unit.nodes[0]]]])


def _with(graph: GraphView, default: Assignment, winners: Winners) -> Assignment:
    """A winner may decline a unit that only looks like the one that was timed, which then stays as it was."""
    owners: dict[NodeInfo, Candidate] = {}
    groups = []
    for unit, option in winners:
        assignment = _led_by(option, graph.part(unit), default)
        if len(assignment.owners) == len(unit):
            owners |= assignment.owners
            groups += assignment.groups
    kept = [group for group in default.groups if group[0] not in owners]
    return replace(default, owners=default.owners | owners, groups=kept + groups)


def _signature(graph: GraphView) -> str:
    """All that the speed of a graph depends on: not its names, nor the contents of its constants."""
    numbers: dict[TensorInfo, int] = {}
    outputs = set(graph.outputs)

    def described(tensors: Mapping[str, TensorInfo]) -> list[object]:
        return [
            (port, numbers.setdefault(t, len(numbers)), t.shape, t.data_type, t.alignment, t.data is None, t in outputs)
            for port, t in tensors.items()
        ]

    return repr([(n.op, n.compute_data_type, described(n.inputs), described(n.outputs)) for n in graph.nodes])
