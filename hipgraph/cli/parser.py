"""The commands and their options."""

import argparse
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from hipgraph.cli import cache, conformance, inspection, new_provider, running
from hipgraph.cli.terminal import say


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        say(f"{self.format_usage()}{self.prog}: error: {message}", sys.stderr)
        sys.exit(2)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    """The options, with the function that carries them out as `command`."""
    parser = _Parser("hipgraph", description="Inspects, converts, draws, runs and times hipDNN graphs and ONNX models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def add(function: Callable[[argparse.Namespace], int | None], source: str | None = "FILE") -> _Parser:
        name = function.__name__.replace("_", "-")
        command = commands.add_parser(name, help=function.__doc__, description=function.__doc__)
        command.set_defaults(command=function)
        if source:
            command.add_argument("file", metavar=source, help="a hipDNN graph, JSON or binary, or a .onnx model")
            command.add_argument(
                "--dim",
                metavar="NAME=SIZE",
                type=_dim,
                action="append",
                default=[],
                help="fix a symbolic dim of an ONNX model, as batch=8, or an input's shape, as image=8,3,224,224",
            )
        return command

    add(inspection.engines, None).add_argument("--json", action="store_true", help="print them as JSON")
    add(inspection.describe)
    add(inspection.validate)
    add(inspection.convert, "IN").add_argument("target", metavar="OUT", help="JSON if it ends in .json, else binary")
    add(new_provider.new_provider, None).add_argument("name", metavar="NAME", help="such as acme")
    add(cache.cache, None).add_argument("action", choices=["info", "clear"])

    draw, run, bench = add(inspection.draw), add(running.run), add(running.bench)
    draw.add_argument("target", metavar="OUT.svg")
    file_pair = _pair("a tensor's name or uid", "a file")
    for command in (draw, run, bench):
        option = command.add_argument
        option("--engine", metavar="E", type=_names, help="an engine, or several with commas, in order of preference")
        option("--device", metavar="D", help="an id from `hipgraph engines`, or a name that a provider knows")
    for command in (run, bench):
        option = command.add_argument
        option(
            "--knob",
            metavar="ID=VALUE",
            type=_pair("a knob's id", "a value"),
            action="append",
            default=[],
            help="set a knob from `hipgraph engines`",
        )
        option("--inputs", metavar="IN.npz", help="the inputs, by name or uid")
        option(
            "--input",
            metavar="KEY=FILE",
            type=file_pair,
            action="append",
            default=[],
            help="one, as .npy or a raw dump",
        )
        option("--seed", metavar="N", type=_at_least(0), default=0, help="for the inputs that are drawn (default: 0)")
        option("--explain", action="store_true", help="show who runs which nodes, as which kernels")
    option = run.add_argument
    option("--outputs", metavar="OUT.npz", help="save the outputs")
    option(
        "--expect",
        metavar="KEY=FILE",
        type=file_pair,
        action="append",
        default=[],
        help="compare an output with a file",
    )
    option("--check", action="store_true", help="compare with the NumPy engine")
    option("--against", metavar="E", type=_names, help="compare with another engine")
    bench.add_argument("--repeats", metavar="N", type=_at_least(1), help="calls in each round (default: about 50 ms)")

    option = add(conformance.conformance, None).add_argument
    option("--engine", metavar="E", required=True, help="the engine to test")
    option("--device", metavar="D", help="one of its devices (default: its best)")
    option("--with", dest="rest", metavar="E", default="numpy", help="runs the nodes that it declines (default: numpy)")
    option("--report", metavar="FILE.json", help="save the outcome of each case")
    option("--failures", metavar="DIR", default="conformance-failures", help="for failed graphs (default: %(default)s)")
    option("-k", dest="pattern", metavar="PATTERN", default="", help="only cases whose names contain it; * is any text")
    option("--jobs", metavar="N", type=_at_least(1), help="use N worker processes, and so outlive a crash")
    return parser.parse_args(argv)


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


def _pair(left: str, right: str) -> Callable[[str], tuple[str, str]]:
    def pair(text: str) -> tuple[str, str]:
        key, _, value = text.partition("=")
        if not (key and value):
            raise argparse.ArgumentTypeError(f"expected {left}, '=' and {right}, got {text!r}")
        return key, value

    return pair


def _dim(text: str) -> tuple[str, int | list[int]]:
    name, _, value = text.rpartition("=")
    if not (name and all(size.isdecimal() for size in value.split(","))):
        raise argparse.ArgumentTypeError(f"expected a name, '=' and a size, or sizes with commas, got {text!r}")
    return name, list(map(int, value.split(","))) if "," in value else int(value)


def _at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"it must be at least {least}, got {text}")
        return int(text)

    return integer
