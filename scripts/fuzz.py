"""Fuzzes a reader of graph files with atheris. Any outcome but a graph or a HipgraphError is a failure.

python scripts/fuzz.py {binary,json,payloads} FOLDER [--minutes 30]

FOLDER keeps the corpus, and one input for each place that failed. With --minutes 0, they are only run again.
"""

import argparse
import json
import random
import sys
import traceback
import warnings
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from enum import Enum
from functools import cache
from pathlib import Path

if __name__ == "__main__":
    import atheris

# atheris never frees the result of a comparison that it traces, and in these modules the results are arrays.
UNTRACED = ["hipgraph.formats.binary_limits", "hipgraph.formats.json_limits"]
with atheris.instrument_imports(["hipgraph"], UNTRACED) if __name__ == "__main__" else nullcontext():
    import hipgraph as hg
    from hipgraph import formats, ops
from hipgraph.testing.catalog import SEEDED  # noqa: E402 - it must follow the traced imports

TARGETS = ("binary", "json", "payloads")
ODD_NUMBERS = [-(2**63), -2, -1, 0, 1, 2, 3, 2**31, 2**63 - 1, 2**70, 0.5, 1e300, 10**400, float("nan")]
ODD_VALUES = [*ODD_NUMBERS, None, True, "", "add", "\x1b[2J\n", "\ud800", [], [0], [-1, 5], [[]], {}]


@dataclass(frozen=True)
class Sample(ops.VendorOp):
    """A vendor's op with each kind of attribute."""

    id, inputs, optional = "fuzz.sample", ("x", "bias"), ("bias",)

    side: Enum("Side", "LEFT RIGHT") = "LEFT"
    flag: bool = True
    note: str = "a"
    count: int | None = 1
    gains: tuple[float, ...] = (0.5, float("inf"))

    def shapes(self, node):
        return {"y": node.inputs["x"].shape}

    def reference(self, x, bias=0):
        return x


def load(buffer):
    return formats.read_bytes(buffer, hg.Graph, {Sample.id: Sample}.get)


def outcome(target, data):
    """Loads, writes, validates and describes. Returns "valid", or the name of the HipgraphError that stopped it."""
    try:
        graph = load(with_payload(data) if target == "payloads" else data)
        with suppress(hg.FormatError):  # JSON has no infinity
            graph.to_json()
        written = graph.to_binary()
        assert load(written).to_binary() == written
        graph.validate().describe()
    except hg.HipgraphError as error:
        assert str(error).isprintable()
        return type(error).__name__
    return "valid"


@cache
def graphs():
    """The first of the conformance cases with each set of ops and ports. Their constants become inputs."""
    g, found = hg.Graph(), {}
    x = g.add_node(Sample(), {"x": g.tensor((4, 3), data_type="float")})["y"]
    g.take_along_axis(g.concat([g.slice(x, (1, 0), (3, 3)), x]), g.tensor((6, 2), data_type="int32"))
    for graph in (g, *(make()[0] for make in SEEDED.values())):
        for tensor in graph.tensors:
            tensor.data = None
        kinds = frozenset((type(node.op), *node.inputs, *node.outputs) for node in graph.nodes)
        with suppress(hg.FormatError):
            if kinds not in found and len(graph.nodes) <= 5 and graph.to_json():
                found[kinds] = graph
    return list(found.values())


@cache
def hosts():
    """For each custom op's id, the smallest document that has one, and that node."""
    documents = sorted((json.loads(graph.to_json()) for graph in graphs()), key=lambda d: -len(d["nodes"]))
    return list({n["custom_op_id"]: (d, n) for d in documents for n in d["nodes"] if "data" in n}.values())


def with_payload(data):
    """The first byte picks a custom op, and the rest is its payload."""
    document, node = hosts()[int.from_bytes(data[:1]) % len(hosts())]
    nodes = [entry | {"data": list(data[1:])} if entry is node else entry for entry in document["nodes"]]
    return json.dumps(document | {"nodes": nodes}).encode()


def seeds(target):
    if target == "payloads":
        return [bytes([number, *node["data"]]) for number, (_, node) in enumerate(hosts())]
    return [graph.to_binary() if target == "binary" else graph.to_json().encode() for graph in graphs()]


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def spoiled(target, data, rng):
    """`data` with one change that often leaves its syntax whole, so that the checks behind the parser are reached."""
    if target == "binary":
        at = rng.randrange(len(data))
        return data[:at] + bytes([rng.choice((0, 1, 4, 0x80, 0xFF, rng.randrange(256)))]) + data[at + 1 :]
    head = data[: target == "payloads"]
    document = json.loads(data[len(head) :])
    (holder, key), (other, other_key) = rng.choices(list(places(document)), k=2)
    if rng.random() < 0.15:
        del holder[key]
    else:
        values = rng.choice((ODD_VALUES, ODD_NUMBERS, [json.loads(json.dumps(other[other_key]))]))
        holder[key] = rng.choice(values)
    return head + json.dumps(document).encode()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--minutes", type=int, default=30)
    args = parser.parse_args()
    corpus, failures = args.folder / "corpus", args.folder / "failures"
    for folder in (corpus, failures):
        folder.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds(args.target)):
        (corpus / f"seed-{number}").write_bytes(seed)
    warnings.simplefilter("error")
    failed = set()

    def run(data):
        try:
            outcome(args.target, data)
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            if (place := f"{type(error).__name__}-{Path(frame.filename).stem}-{frame.lineno}") not in failed:
                failed.add(place)
                (failures / place).write_bytes(data)
                print(f"FAILED {place}", traceback.format_exc(), sep="\n", flush=True)

    def mutate(data, max_size, seed):
        with suppress(ValueError, IndexError, RecursionError):  # it is empty, or not JSON
            if seed % 2:
                return spoiled(args.target, data, random.Random(seed))[:max_size]
        return atheris.Mutate(data, max_size)

    length = f"-max_total_time={60 * args.minutes}" if args.minutes else "-runs=0"
    options = [length, "-timeout=10", "-rss_limit_mb=1024", "-print_final_stats=1", f"-artifact_prefix={failures}/"]
    atheris.Setup([sys.argv[0], str(corpus), str(failures), *options], run, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
