"""ONNX models as graphs. This needs the extra `onnx`."""

from importlib.util import find_spec

from hipgraph.errors import NotSupportedError

if find_spec("onnx") is None:
    raise NotSupportedError("reading ONNX needs the package onnx: pip install onnx")

from hipgraph.onnx.backend import Backend, PreparedModel
from hipgraph.onnx.signature import load

__all__ = ["Backend", "PreparedModel", "load"]
