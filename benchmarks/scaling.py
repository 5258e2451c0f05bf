"""Times each step from building a graph to calling its plan, as the graph grows. Run `python -m benchmarks.scaling`."""

import argparse
import gc
import pickle
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from unittest.mock import patch

import hipgraph as hg
from benchmarks.large_graphs import SHAPES, Negations, X, made, planned
from hipgraph import compiler
from hipgraph.runtime.discovery import provider_registered

COMPILER_STEPS = {"lower": "lower", "fused_stages": "lower and fuse", "kernels_for": "write"}


class Clock:
    """This thread's CPU seconds, by step. Kernels are compiled on other threads, and so are left out."""

    def __init__(self):
        self.seconds = defaultdict(float)

    def part(self, step, work, *arguments):
        start = time.thread_time()
        result = work(*arguments)
        self.seconds[step] += time.thread_time() - start
        return result

    def run(self, step, work, *arguments):
        """A whole step also pays for a garbage collection that it has made due."""
        result = self.part(step, work, *arguments)
        self.part(step, lambda: [[] for _ in range(2 * gc.get_threshold()[0])])
        return result


def core_steps(shape, nodes):
    clock = Clock()
    g = clock.run("build", made, shape, nodes)
    clock.run("validate", g.validate)
    with tempfile.TemporaryDirectory() as folder:
        for form, path in (("", Path(folder, "graph.bin")), (" JSON", Path(folder, "graph.json"))):
            clock.run(f"save{form}", g.save, path)
            clock.run(f"load{form}", hg.load, path)
    clock.run("unpickle", pickle.loads, clock.run("pickle", pickle.dumps, g))
    return clock.seconds


def engine_steps(engine, shape, nodes):
    clock, g = Clock(), made(shape, nodes)
    with ExitStack() as patches:
        for name, step in COMPILER_STEPS.items():
            patches.enter_context(patch.object(compiler, name, partial(clock.part, step, getattr(compiler, name))))
        plan = clock.run("plan", planned, g, engine)
    clock.run("describe and explain", lambda: (g.describe(), plan.explain()))
    clock.run("first call", plan, *[X] * len(plan.inputs))
    return clock.seconds


def print_table(title, measure, shapes, sizes, repeats):
    columns = list(measure(SHAPES["chain"], 10))  # which also does the imports
    print(f"\n| {title} | Nodes | {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) + 1)}")
    for name in shapes:
        for nodes in sizes:
            readings = []
            for _ in range(repeats):
                gc.collect()
                readings.append(measure(SHAPES[name], nodes))
            least = (f"{min(seconds[column] for seconds in readings):.2f}" for column in columns)
            print(f"| {name} | {nodes:,} | {' | '.join(least)} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--sizes", nargs="+", type=int, default=[1_000, 10_000, 100_000])
    parser.add_argument("--tables", nargs="+", default=["graph", "numpy", "opencl"], help="'graph', or an engine")
    parser.add_argument("--repeats", type=int, default=1, help="the least time of so many is shown")
    args = parser.parse_args()
    with provider_registered(Negations()):
        for table in args.tables:
            measure = core_steps if table == "graph" else partial(engine_steps, table)
            print_table(table, measure, args.shapes, args.sizes, args.repeats)


if __name__ == "__main__":
    main()
