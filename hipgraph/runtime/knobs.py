"""Hands the caller's knob settings to the engines that declare them."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from types import MappingProxyType

from hipgraph.errors import HipgraphError
from hipgraph.plugin import WORKSPACE_SIZE_LIMIT, Engine, GraphView, Knob, KnobValue


def knobs_of(engine: Engine) -> tuple[Knob, ...]:
    return (*engine.knobs, WORKSPACE_SIZE_LIMIT)


def with_settings(graph: GraphView, settings: Mapping[str, KnobValue] | None) -> GraphView:
    """The core's own view, whose knobs are what the caller set, for any engine."""
    if not isinstance(settings, Mapping | None):
        raise HipgraphError(f"knobs= maps knob ids to values, got {settings!r}", "BAD_PARAM")
    return replace(graph, knobs=dict(settings or {}))


def seen_by(engine: Engine, graph: GraphView) -> GraphView:
    """The core's view as `engine` gets it: with all its own knobs, and no others."""
    values = {knob.id: knob.checked(graph.knobs.get(knob.id, knob.default)) for knob in knobs_of(engine)}
    return replace(graph, knobs=MappingProxyType(values))


def warn_about(settings: Iterable[str], engines: Iterable[Engine]) -> None:
    known = {knob.id: knob for engine in engines for knob in knobs_of(engine)}
    for name in settings:
        if name not in known:
            message = f"knob {name!r} is ignored: the engines that were asked have only {', '.join(sorted(known))}"
            warnings.warn(message, stacklevel=3)
        elif known[name].deprecated:
            warnings.warn(f"knob {name!r} is deprecated", FutureWarning, stacklevel=3)
