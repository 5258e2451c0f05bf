"""The graph that a command is given."""

from argparse import Namespace

from hipgraph import api
from hipgraph.errors import FormatError


def load(args: Namespace) -> api.Graph:
    if args.file.lower().endswith(".onnx"):
        from hipgraph import onnx  # needs an extra

        return onnx.load(args.file, dict(args.dim))
    if args.dim:
        raise FormatError(f"--dim is for ONNX models, but {args.file!r} does not end in .onnx")
    return api.load(args.file)
