"""The graph that a command is given, and the files that it writes."""

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hipgraph import api
from hipgraph.errors import FormatError, reason
from hipgraph.formats import atomic


def is_onnx(path: str) -> bool:
    return path.lower().endswith(".onnx")


def load(args: Namespace) -> api.Graph:
    if is_onnx(args.file):
        from hipgraph import onnx  # needs an extra

        return onnx.load(args.file, dict(args.dim))
    if args.dim:
        raise FormatError(f"--dim is for ONNX models, but {args.file!r} does not end in .onnx")
    return api.load(args.file)


def write(path: str, contents: atomic.Contents) -> None:
    with reported("write", path):
        atomic.replace(Path(path), contents)


@contextmanager
def reported(verb: str, path: str) -> Iterator[None]:
    """A damaged file makes zipfile, its codecs and NumPy's header parser raise a great many types of error."""
    try:
        yield
    except Exception as error:
        raise FormatError(f"cannot {verb} {path!r}: {reason(error)}") from None
