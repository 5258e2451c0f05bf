"""The commands that build a graph and run it."""

import statistics
import time
from argparse import Namespace
from contextlib import suppress
from functools import partial

import numpy as np

from hipgraph.api import Graph
from hipgraph.cli.array_files import Array, Tensors
from hipgraph.cli.files import load, write
from hipgraph.cli.terminal import say
from hipgraph.errors import FormatError, HipgraphError
from hipgraph.plugin import KnobValue
from hipgraph.reference.numbers import unpacked
from hipgraph.runtime.discovery import registry
from hipgraph.runtime.knobs import knobs_of
from hipgraph.runtime.plan import Plan
from hipgraph.testing import Comparison, Oracle, draw_inputs, resident
from hipgraph.testing.comparison import Builder

_ROUNDS, _ROUND_SECONDS = 7, 0.05


def run(args: Namespace) -> int:
    """Run a graph, on seeded random inputs unless others are given, and optionally check its results."""
    graph = load(args)
    build = partial(Graph.build, engine=args.engine, device=args.device, knobs=_knobs(args))
    build_other = partial(Graph.build, engine=args.against)
    plan, other = build(graph), build_other(graph) if args.against else None
    outputs = Tensors("outputs", plan.outputs)
    inputs, expected = _inputs(args, graph, plan), outputs.read_files(args.expect)

    by_key = plan(inputs)
    results = {uid: by_key[uid] for uid in outputs.by_uid}
    say(plan.explain() if args.explain else f"ran on {_who(plan)}")
    for uid, tensor in outputs.by_uid.items():
        say(f"output {tensor}: {tensor.data_type} {list(tensor.dim)}, {_range(results[uid])}")
    if args.outputs:
        write(args.outputs, partial(outputs.write_archive, results))
    if not (args.check or other or expected):
        return 0

    oracle, verdicts = Oracle(graph, inputs), []
    if args.check:
        verdicts.append(_report("numpy", [oracle.compare(uid, results[uid]) for uid in results]))
        if not verdicts[-1]:
            _trace(oracle, build, None)
    if other:
        theirs = other(inputs)
        verdicts.append(_report(_who(other), [oracle.compare(uid, results[uid], theirs[uid]) for uid in results]))
        if not verdicts[-1]:
            _trace(oracle, build, build_other)
    if expected:
        verdicts.append(_report("the files", [oracle.compare(uid, results[uid], expected[uid]) for uid in expected]))
    return 0 if all(verdicts) else 1


def bench(args: Namespace) -> None:
    """Time a graph's build, and a bound call whose arrays stay on the device."""
    graph = load(args)
    knobs, start = _knobs(args), time.perf_counter()
    plan = graph.build(args.engine, args.device, knobs)
    build_seconds = time.perf_counter() - start
    inputs = _inputs(args, graph, plan)
    tensors = Tensors("tensors", [*plan.inputs, *plan.outputs]).by_uid
    call = plan.bind({uid: resident(plan.device, tensor, inputs.get(uid)) for uid, tensor in tensors.items()})
    plan.device.time(call, 2)  # the first calls allocate and capture
    repeats = args.repeats or max(1, min(10_000, int(_ROUND_SECONDS / max(plan.device.time(call, 1), 1e-9))))
    rounds = [plan.device.time(call, repeats) for _ in range(_ROUNDS)]
    median, best, worst = (_duration(pick(rounds)) for pick in (statistics.median, min, max))
    say(plan.explain() if args.explain else f"ran on {_who(plan)}")
    say(f"build {_duration(build_seconds)}, workspace {plan.workspace_size:,} bytes")
    say(f"call {median} (the median of {_ROUNDS} rounds of {repeats:,}, from {best} to {worst})")


def _knobs(args: Namespace) -> dict[str, KnobValue]:
    """Text that is not of its knob's type stays text, for the build to refuse."""
    types = {knob.id: knob.type for engine in registry().engines.values() for knob in knobs_of(engine)}
    settings: dict[str, KnobValue] = dict(args.knob)
    for name, text in settings.items():
        with suppress(KeyError, ValueError):
            settings[name] = types[name](text)
    return settings


def _inputs(args: Namespace, graph: Graph, plan: Plan) -> dict[int, Array]:
    tensors = Tensors("inputs", plan.inputs)
    given = (tensors.read_archive(args.inputs) if args.inputs else {}) | tensors.read_files(args.input)
    missing = ", ".join(str(tensor) for uid, tensor in tensors.by_uid.items() if uid not in given)
    if missing and args.inputs:
        raise FormatError(f"{args.inputs!r} has no array for {missing}")
    if missing and given:
        say(f"drew random values for {missing}")
    return draw_inputs(graph, args.seed) | given if missing else given


def _report(rival: str, comparisons: list[Comparison]) -> bool:
    passed = all(comparison.passed for comparison in comparisons)
    say(f"check against {rival}: {'passed' if passed else 'FAILED'}")
    for comparison in comparisons:
        say(f"  {comparison}")
    return passed


def _trace(oracle: Oracle, build: Builder, other: Builder | None) -> None:
    try:
        found = oracle.first_difference(build, other)
    except HipgraphError as error:
        say(f"  the first node that differs is unknown, since writing out every tensor fails: {error}")
        return
    if found:
        say(f"  the first node that differs is {found[0]}: {found[1]}")
    else:
        say("  no node differs when every tensor is written out, so the fault is in how they are fused")


def _who(plan: Plan) -> str:
    return f"{' and '.join(plan.engines)}, device {plan.device!r}"


def _range(array: Array) -> str:
    with np.errstate(invalid="ignore"):
        numbers = unpacked(array[array == array])
    nans = array.size - numbers.size
    parts = [f"from {float(numbers.min()):.6g} to {float(numbers.max()):.6g}"] if numbers.size else []
    return ", ".join(parts + [f"{nans:,} NaN"] * bool(nans))


def _duration(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{seconds * scale:.4g} {unit}"
